"""A LLaDA of the real width with random weights, on disk: as a checkpoint, and for llama.cpp.

Every block holds the same numbers, which saves drawing 8 billion and changes no timing.
"""

import functools
import re
import subprocess
import zlib

import torch
from safetensors.torch import save_file

from dlmengine.io.files import write_json
from dlmengine.loading.backbone import dry_run
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.loading.recipe import load_recipe

WORDS = range(16, 80)  # the ids that a prompt for llama.cpp may use
GGUF_NAMES = {
    "wte": "token_embd",
    "ln_f": "output_norm",
    "ff_out": "output",
    "blocks.attn_norm": "attn_norm",
    "blocks.q_proj": "attn_q",
    "blocks.k_proj": "attn_k",
    "blocks.v_proj": "attn_v",
    "blocks.attn_out": "attn_output",
    "blocks.ff_norm": "ffn_norm",
    "blocks.ff_proj": "ffn_gate",
    "blocks.up_proj": "ffn_up",
    "blocks.ff_out": "ffn_down",
}


def _parts(name):
    """A tensor's role, and its block if it has one."""
    block, role = re.fullmatch(
        r"model\.transformer\.(?:blocks\.(\d+)\.)?(\w+)\.weight", name
    ).groups()
    return (role if block is None else f"blocks.{role}"), block


def checkpoint(place, depth):
    """Write it in bfloat16 to a folder under `place`, unless it is there."""
    folder = place / f"{depth}-blocks" / "llada"
    if (folder / "config.json").exists():
        return folder

    @functools.cache
    def draw(role, shape):
        generator = torch.Generator().manual_seed(zlib.crc32(role.encode()))
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        spread = 1 if role == "wte" else shape[1] ** -0.5
        return torch.empty(shape, dtype=torch.bfloat16).normal_(0, spread, generator=generator)

    folder.mkdir(parents=True, exist_ok=True)
    config = load_recipe("llada").config | {"n_layers": depth}
    shapes = dry_run(config)[1].shapes
    files = {name: f"{name}.safetensors" for name in shapes}
    for name, shape in shapes.items():
        save_file({name: draw(_parts(name)[0], shape)}, folder / files[name])
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    write_json(folder / "config.json", config)
    return folder


def gguf_file(source, programs, kind):
    """The checkpoint in one of llama.cpp's formats, beside its folder."""
    floats, path = source.parent / "F16.gguf", source.parent / f"{kind}.gguf"
    if not path.exists():
        if not floats.exists():
            _convert(Checkpoint(source), floats)
        # Without --pure, the head of Q4_0 has six bits.
        subprocess.run([programs / "llama-quantize", "--pure", floats, path, kind], check=True)
    return path


def _convert(source, path):
    import gguf

    config, writer = source.config, gguf.GGUFWriter(path, "llada")
    heads, tokens = config["n_heads"], range(config["embedding_size"])
    user, normal = gguf.TokenType.USER_DEFINED, gguf.TokenType.NORMAL
    settings = {
        "block_count": config["n_layers"],
        "embedding_length": config["d_model"],
        "feed_forward_length": config["mlp_hidden_size"],
        "context_length": config["max_sequence_length"],
        "head_count": heads,
        "head_count_kv": heads,
        "rope_dimension_count": config["d_model"] // heads,
        "rope_freq_base": config["rope_theta"],
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "causal_attention": False,
        "diffusion_shift_logits": False,
        # A tokenizer that reads "[17]" as the id 17, and adds nothing.
        "tokenizer_model": "llama",
        "token_list": [f"[{token}]" for token in tokens],
        "token_types": [user if token in WORDS else normal for token in tokens],
        "mask_token_id": config["mask_token_id"],
        "eos_token_id": config["eos_token_id"],
        "add_bos_token": False,
        "add_space_prefix": False,
        "chat_template": "{{ messages[0]['content'] }}",
    }
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)

    dtypes = {1: torch.float32, 2: torch.float16}
    for name, (_, shape) in source.contents.items():
        role, block = _parts(name)
        place = "" if block is None else f"blk.{block}."
        like = torch.empty(1, dtype=dtypes[len(shape)]).expand(shape).numpy()
        writer.add_tensor_info(f"{place}{GGUF_NAMES[role]}.weight", shape, like.dtype, like.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in source.contents:
        tensor = source.read(name)
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it turns neighbouring channels
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.write_tensor_data(tensor.to(dtypes[tensor.ndim]).numpy())
    writer.close()
