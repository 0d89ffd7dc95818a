"""A checkpoint's recipe and special tokens, where its config does not say. Nothing is guessed."""

import re
from typing import Any

from dlmengine.backbones.families import RECIPE_KEY, config_class, model_type, parsed
from dlmengine.errors import InputError, LoadError, unknown
from dlmengine.io.files import PathLike, read_json, reading
from dlmengine.limits import MAX_LENGTH, whole_number
from dlmengine.loading.checkpoint import Checkpoint
from dlmengine.loading.recipe import Recipe, load_recipe, locate, recipe_names

MASK = re.compile(r"<\|?mask\|?>", re.IGNORECASE)
PUBLISHED_SDAR = re.compile(r"sdar(?:-[\d.]+b-chat(?:-b(\d+))?)?")  # or the recipe's name


def open_checkpoint(
    model: PathLike | None,
    revision: str | None = None,
    recipe: str | None = None,
    mask_id: int | None = None,
    block_size: int | None = None,
    base: PathLike | None = None,
) -> tuple[Checkpoint, Recipe]:
    """The checkpoint's config is then whole. No weights are read."""
    if recipe is not None and recipe not in recipe_names():
        raise unknown("recipe", recipe, recipe_names())
    checkpoint = Checkpoint(locate(model), revision, base and locate(base))
    config, names = checkpoint.config, [checkpoint.name, checkpoint.base.name]
    config_class(config, names)  # refuses what cannot run
    chosen = _recipe(checkpoint, recipe or config.get(RECIPE_KEY), names)
    config[RECIPE_KEY] = chosen.name
    if mask_id is not None:
        config["mask_token_id"] = mask_id = whole_number("mask_id", mask_id, 0, 2**31)
    if chosen.end_of_turn is not None:
        _add_tokens(checkpoint, chosen, names)
    if block_size is not None:
        if chosen.name != "sdar":
            raise InputError("block_size is for SDAR. Other models take block= as they generate.")
        config["block_size"] = whole_number("block_size", block_size, 1, MAX_LENGTH)
    if chosen.name == "sdar" and config.get("block_size") is None:
        config["block_size"] = _sdar_block_size(checkpoint.id, names)
    if mask_id is not None and parsed(config).spec().mask_id != mask_id:
        raise InputError(f"{checkpoint.id} has no mask token that mask_id could set.")
    return checkpoint, chosen


def check_graphs(config: dict[str, Any], graphs: bool) -> None:
    if graphs and parsed(config).spec().has_experts:
        raise InputError("A CUDA graph cannot hold a mixture of experts, as its work varies.")


def _recipe(checkpoint: Checkpoint, given: Any, names: list[str]) -> Recipe:
    kind = config_class(checkpoint.config)
    fitting = [
        r for r in map(load_recipe, recipe_names()) if issubclass(kind, config_class(r.config))
    ]
    choices = " or ".join(repr(recipe.name) for recipe in fitting)
    if given is not None:
        for recipe in fitting:
            if recipe.name == given:
                return recipe
        raise InputError(f"{checkpoint.id} takes the recipe {choices}, not {given!r:.80}.")
    if len(fitting) == 1:
        return fitting[0]
    for name in names:
        if len(named := [recipe for recipe in fitting if recipe.is_named(name)]) == 1:
            return named[0]
    raise LoadError(
        f"Neither the name nor the config of {checkpoint.id} says how this "
        f"{model_type(checkpoint.config)} model samples. Give recipe= or --recipe: {choices}."
    )


def _sdar_block_size(model: str, names: list[str]) -> int:
    for name in names:
        if found := PUBLISHED_SDAR.fullmatch(name):
            return int(found[1] or 4)
    raise LoadError(
        f"The config of {model} does not say which block size it was trained with. Give "
        "block_size= or --block-size: it is 4 for SDAR's checkpoints with no -b in their names."
    )


def _add_tokens(checkpoint: Checkpoint, recipe: Recipe, names: list[str]) -> None:
    config, tokens = checkpoint.config, _added_tokens(checkpoint)
    if config.get("eot_token_id") is None:
        config["eot_token_id"] = tokens.get(recipe.end_of_turn or "")
    if config.get("mask_token_id") is not None:
        return
    published = recipe.config["mask_token_id"]
    masks = {token for text, token in tokens.items() if MASK.fullmatch(text)}
    is_alike = config.get("vocab_size") == recipe.config["vocab_size"]
    if published in masks or (is_alike and not masks and any(map(recipe.is_named, names))):
        masks = {published}
    if len(masks) != 1:
        raise LoadError(
            f"Neither the config nor the tokenizer of {checkpoint.id} says which token is the "
            f"mask. Give mask_id= or --mask-id; in {recipe.model} it is {published}."
        )
    [config["mask_token_id"]] = masks


def _added_tokens(checkpoint: Checkpoint) -> dict[str, int]:
    """From the files: a tokenizer gives a new id to a mask token that its settings misspell."""
    folder = checkpoint.tokenizer_folder or checkpoint.base.folder
    with reading(f"the tokenizer in {folder}"):
        if (path := folder / "tokenizer.json").is_file():
            return {token["content"]: token["id"] for token in read_json(path)["added_tokens"]}
        found = read_json(path) if (path := folder / "added_tokens.json").is_file() else {}
        if (path := folder / "tokenizer_config.json").is_file():
            added = read_json(path).get("added_tokens_decoder", {})
            found |= {token["content"]: int(number) for number, token in added.items()}
        return found
