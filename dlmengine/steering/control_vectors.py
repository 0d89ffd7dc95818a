"""llama.cpp's control vectors: a GGUF file with `direction.N` to add after block N."""

import re
from pathlib import Path

import torch
from torch import Tensor

from dlmengine.errors import InputError, LoadError
from dlmengine.io.files import PathLike, reading, replacing

SUFFIX, ARCHITECTURE = ".gguf", "controlvector"
POLE_KEY = "dlmengine.pole"  # other programs ignore it


def write_control_vector(path: PathLike, pole: str, vectors: dict[int, Tensor], model: str) -> None:
    import gguf

    if 0 in vectors:
        raise InputError(f"{pole!r} steers layer 0, which llama.cpp's control vectors cannot hold.")
    with replacing(path) as draft:
        writer = gguf.GGUFWriter(draft, ARCHITECTURE)
        writer.add_string(f"{ARCHITECTURE}.model_hint", model)
        writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(vectors))
        writer.add_string(POLE_KEY, pole)
        for layer, vector in vectors.items():
            writer.add_tensor(f"direction.{layer}", vector.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def read_control_vector(path: Path) -> dict[str, dict[int, Tensor]]:
    """{pole: {layer: vector}}. The pole of another program's file is the file's stem."""
    import gguf

    with reading(path):
        file, vectors = gguf.GGUFReader(path), {}
        text = {
            key: file.fields[key].contents()
            for key in file.fields.keys() & {POLE_KEY, "general.architecture"}
        }
        if (found := text.get("general.architecture")) != ARCHITECTURE:
            raise LoadError(f"{path} is no control vector: its architecture is {found!r:.40}.")
        for tensor in file.tensors:
            layer = re.fullmatch(r"direction\.([1-9]\d*)", tensor.name)
            if not layer or tensor.tensor_type != gguf.GGMLQuantizationType.F32:
                raise LoadError(
                    f"{path}: {tensor.name!r:.40} is not a float32 direction.N, N from 1."
                )
            vectors[int(layer[1])] = torch.from_numpy(tensor.data.copy())
    return {text.get(POLE_KEY, path.stem): vectors}
