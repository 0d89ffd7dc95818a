"""A checkpoint's tokenizer, and whether its prompts go in the chat template."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from dlmengine.backbones import Spec
from dlmengine.backbones.config import listed
from dlmengine.backbones.families import model_type
from dlmengine.errors import LoadError, unknown
from dlmengine.io.files import read_json, reading
from dlmengine.loading.checkpoint import Checkpoint, Source
from dlmengine.loading.recipe import Recipe

logger = logging.getLogger(__name__)

PROMPT_FORMATS = {"chat": True, "plain": False}
PROMPT_FORMAT_KEY = "dlmengine_prompt_format"  # in a config


def load_tokenizer(checkpoint: Checkpoint, recipe: Recipe) -> Any:
    """Built from a named class, as the auto classes would want the checkpoint's own code."""
    folder = checkpoint.tokenizer_folder or _family_tokenizer(checkpoint, recipe)
    if folder is None:
        return None

    import transformers

    is_whole = (folder / "tokenizer.json").is_file()
    kind = getattr(transformers, "PreTrainedTokenizerFast" if is_whole else recipe.tokenizer_class)
    library = logging.getLogger("transformers.tokenization_utils_base")
    library.addFilter(_is_not_about_the_class)
    try:
        with reading(f"the tokenizer in {folder}"):
            tokenizer = kind.from_pretrained(folder, **_for_transformers_4(folder))
    finally:
        library.removeFilter(_is_not_about_the_class)
    tokenizer.chat_template = tokenizer.chat_template or recipe.chat_template
    return tokenizer


def _family_tokenizer(checkpoint: Checkpoint, recipe: Recipe) -> Path | None:
    sizes = [(c.get("vocab_size"), c.get("tokens")) for c in (checkpoint.config, recipe.config)]
    if recipe.tokenizer is None or sizes[0] != sizes[1]:
        return None
    try:
        source = Source(recipe.tokenizer, None)
        return source.folder if source.has_tokenizer else source.required("tokenizer.json").parent
    except LoadError as failure:
        if checkpoint.revision is not None:
            raise
        # A folder must load with no network.
        logger.warning("Prompts and samples will be token ids only. %s", failure)
        return None


def _is_not_about_the_class(record: logging.LogRecord) -> bool:
    """transformers 4 warns of any class but the checkpoint's own, which we avoid on purpose."""
    return not record.getMessage().startswith("The tokenizer class you load")


def _for_transformers_4(folder: Path) -> dict[str, Any]:
    """Version 5 saves a list under a key where 4 expects a dict. Both read the older spelling."""
    path = folder / "tokenizer_config.json"
    extra = read_json(path).get("extra_special_tokens") if path.is_file() else None
    if not isinstance(extra, list):
        return {}
    return {"extra_special_tokens": {}, "additional_special_tokens": extra}


def name_special_tokens(tokenizer: Any, spec: Spec) -> None:
    """Many checkpoints leave these to a tokenizer class that we do not use."""
    ids = {"mask": spec.mask_id, "pad": spec.pad_id, "eos": spec.end_ids[0]}
    if spec.frame is not None:
        ids |= dict(zip(("bos", "eos", "cls", "sep"), spec.frame * 2, strict=True))
    for role, token in ids.items():
        if getattr(tokenizer, f"{role}_token") is None and token < len(tokenizer):
            setattr(tokenizer, f"{role}_token", tokenizer.convert_ids_to_tokens(token))


def with_end_token(spec: Spec, tokenizer: Any) -> Spec:
    """A fine-tune often changes the tokenizer's end token, and leaves the config's as it was."""
    token = tokenizer.eos_token_id
    if token is None or token >= spec.vocabulary or token == spec.mask_id:
        return spec
    return replace(spec, end_ids=listed(*spec.end_ids, token))


def is_chat_tuned(
    checkpoint: Checkpoint, tokenizer: Any, recipe: Recipe, prompt_format: str | None = None
) -> bool | None:
    """None if nothing says: many base checkpoints ship a chat template too."""
    config, template = checkpoint.config, str(getattr(tokenizer, "chat_template", None) or "")
    if (given := prompt_format or config.get(PROMPT_FORMAT_KEY)) is not None:
        if str(given) not in PROMPT_FORMATS:
            raise unknown("prompt format", given, PROMPT_FORMATS)
        if given == "chat" and not template:
            raise LoadError(f"{checkpoint.id} has no chat template.")
        return PROMPT_FORMATS[given]
    if not template:
        return False
    if (known := recipe.is_chat_model(checkpoint.name)) is not None:
        return known
    if recipe.chat_template:  # such a recipe is for chat models alone
        return True
    # The base checkpoints of Llama and SmolLM have no template.
    if recipe.is_chat_model(checkpoint.base.name) or model_type(config) == "llama":
        return True
    # A checkpoint that stops at the end of its template's turn was trained on turns.
    sections = config, config.get("generation_config", {})
    ends = listed(tokenizer.eos_token_id, *(each.get("eos_token_id") for each in sections))
    spelled = tokenizer.convert_ids_to_tokens([token for token in ends if token < len(tokenizer)])
    return any(text and text in template for text in ["eos_token", *spelled]) or None
