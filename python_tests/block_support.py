"""The tiny checkpoints of the models that came after the paper's four."""

import json
from functools import cache

from support import DATA, add_tokenizer, copy_checkpoint, write_random_checkpoint

from dlmengine import Engine

MASK = 94  # in the oracles that have one
ORACLES = ("llada2", "sdar", "qwen3-mdlm", "qwen3-bd3lm", "diffusiongemma")
RECIPES = (*ORACLES, "llada2.1", "causal")
# Settings under which a few tokens take several blocks and passes.
SMALL = {
    "llada2": {"block": 4, "threshold": 0.5},
    "llada2.1": {"block": 4, "threshold": 0.5, "edit_threshold": 0.4},
    "sdar": {"steps": 2},
    "qwen3-mdlm": {"block": 4, "steps": 4},
    "qwen3-bd3lm": {"block": 4, "steps": 4},
    "diffusiongemma": {"block": 4, "steps": 2},
    "causal": {},
}
TINY_CAUSAL = {
    "model_type": "qwen3",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 96,
    "max_position_embeddings": 256,
    "eos_token_id": 91,
}


@cache
def oracle_engine(recipe):
    mask = None if recipe == "diffusiongemma" else MASK
    return Engine.load(DATA / recipe.removesuffix(".1"), device="cpu", recipe=recipe, mask_id=mask)


def cases_of(folder):
    return json.loads((DATA / folder / "cases.json").read_text())["cases"]


def whole_checkpoint(recipe, folder):
    """One that loads with no option, and has a tokenizer of single characters."""
    if recipe == "causal":
        return add_tokenizer(write_random_checkpoint(folder, TINY_CAUSAL))
    source = DATA / recipe.removesuffix(".1")
    return add_tokenizer(
        copy_checkpoint(source, folder, dlmengine_recipe=recipe, mask_token_id=MASK, block_size=4)
    )
