"""sparsify's files."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from dlmengine.errors import validate
from dlmengine.io.files import read_json, read_tensors
from dlmengine.sae.model import SAE
from dlmengine.sae.reading import check_agree, exactly, layer_of


class _Config(BaseModel):
    k: PositiveInt
    d_in: int | None = None
    num_latents: int | None = None
    activation: Literal["topk"] = "topk"
    signed: Literal[False] = False
    transcode: Literal[False] = False
    skip_connection: Literal[False] = False


def read(path: Path) -> SAE:
    config_path = path.with_name("cfg.json")
    config = validate(_Config, read_json(config_path), config_path)
    names = ["encoder.weight", "encoder.bias", "W_dec", "b_dec"]
    w_enc, b_enc, w_dec, b_dec = exactly(read_tensors(path)[0], names, path)
    check_agree(path, d_in=(config.d_in, len(b_dec)), num_latents=(config.num_latents, len(b_enc)))
    # Only a folder's name records the hook point, and users rename folders. A run of several seeds
    # saves each one level down.
    folder = path.parent
    hook = (folder.parent if re.fullmatch(r"seed\d+", folder.name) else folder).name
    names_a_module = re.search(r"(^|\.)(blocks|layers?|h)\.\d+|^embed_", hook)
    layer = layer_of(hook, path) if names_a_module else None
    return SAE(w_enc, b_enc - w_enc @ b_dec, w_dec, b_dec, layer, config.k)
