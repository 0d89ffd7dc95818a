"""A checkpoint's tokenizer, and whether its prompts go in the chat template."""

import logging
import re
from pathlib import Path
from typing import Any

from dlmengine.backbones import Spec
from dlmengine.errors import LoadError
from dlmengine.io.files import read_json, reading
from dlmengine.io.hub import download_matching, served_commit
from dlmengine.loading.checkpoint import TOKENIZER_FILES, Checkpoint
from dlmengine.loading.recipe import Recipe

logger = logging.getLogger(__name__)


def load_tokenizer(checkpoint: Checkpoint, recipe: Recipe) -> Any:
    """Built from a named class, as the auto classes would want the checkpoint's own code."""
    folder = checkpoint.tokenizer_folder
    if not (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").is_file():
        sizes = [(c.get("vocab_size"), c.get("tokens")) for c in (checkpoint.config, recipe.config)]
        if recipe.tokenizer is None or sizes[0] != sizes[1]:
            return None
        try:
            commit = served_commit(recipe.tokenizer, ["tokenizer_config.json"])
            folder = download_matching(recipe.tokenizer, TOKENIZER_FILES, commit)
        except LoadError as failure:
            if checkpoint.revision is not None:
                raise
            # A folder must load with no network.
            logger.warning("Prompts and samples will be token ids only. %s", failure)
            return None

    import transformers

    is_whole = (folder / "tokenizer.json").is_file()
    kind = getattr(transformers, "PreTrainedTokenizerFast" if is_whole else recipe.tokenizer_class)
    library = logging.getLogger("transformers.tokenization_utils_base")
    library.addFilter(_is_not_about_the_class)
    try:
        with reading(f"the tokenizer in {folder}"):
            return kind.from_pretrained(folder, **_for_transformers_4(folder))
    finally:
        library.removeFilter(_is_not_about_the_class)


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


def is_chat_tuned(checkpoint: Checkpoint, tokenizer: Any, recipe: Recipe) -> bool:
    """Base checkpoints ship a template too, so only the name can tell."""
    if not getattr(tokenizer, "chat_template", None):
        return False
    name = f"{checkpoint.name} {checkpoint.base.name}"
    words = set(re.split(r"[^a-z]+", name))
    is_known = "base" not in words and any(known.casefold() in name for known in recipe.chat_names)
    if is_known or words & {"instruct", "chat", "it", "sft"}:
        return True
    if "base" not in words:
        logger.warning(
            "%s has a chat template, but its name does not say that it is tuned for chat, so text "
            "prompts go in as they are. To use the template, pass chat=True or --chat.",
            checkpoint.id,
        )
    return False
