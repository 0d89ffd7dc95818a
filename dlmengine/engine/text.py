"""Between text and token ids: tokenizers, [MASK] gaps, chat templates and end tokens."""

import logging
import re
from collections.abc import Sequence
from itertools import dropwhile, takewhile
from numbers import Integral
from typing import Any

from dlmengine.backbones import Checkpoint, Spec
from dlmengine.backbones.checkpoint import TOKENIZER_FILES
from dlmengine.engine.recipe import Recipe
from dlmengine.errors import InputError, LoadError
from dlmengine.files import download_matching, reading
from dlmengine.limits import MAX_PROMPT_CHARACTERS

logger = logging.getLogger(__name__)

# A token carries the space before it, so a gap takes that space too.
GAP = re.compile(r" ?\[MASK(?:\s*\*\s*(-?\d{1,9}))?\]")
SHOWN_MASK = " ░░░"


def load_tokenizer(checkpoint: Checkpoint, recipe: Recipe) -> Any:
    """Built from a named class, as the auto classes would want the checkpoint's own code."""
    folder = checkpoint.folder
    if not (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").is_file():
        sizes = [(c.get("vocab_size"), c.get("tokens")) for c in (checkpoint.config, recipe.config)]
        if recipe.tokenizer is None or sizes[0] != sizes[1]:
            return None
        try:
            folder = download_matching(recipe.tokenizer, TOKENIZER_FILES)
        except LoadError as failure:
            if checkpoint.revision is not None:
                raise
            # A folder must load with no network.
            logger.warning("Prompts and samples will be token ids only. %s", failure)
            return None

    import transformers

    is_whole = (folder / "tokenizer.json").is_file()
    kind = getattr(transformers, "PreTrainedTokenizerFast" if is_whole else recipe.tokenizer_class)
    with reading(f"the tokenizer in {folder}"):
        return kind.from_pretrained(folder)


class Codec:
    def __init__(self, tokenizer: Any, spec: Spec, text_start: int | None) -> None:
        self.tokenizer, self.spec = tokenizer, spec
        self.start = [text_start] if text_start is not None and text_start < spec.vocabulary else []
        self.opening, self.closing = ([spec.frame[0]], [spec.frame[1]]) if spec.frame else ([], [])

    def ids(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError("This checkpoint has no tokenizer, so a prompt must be token ids.")
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def framed(self, text: str, most_tokens: int) -> list[int]:
        """The start of a text, as the model is shown it: for fitting."""
        opening = self.opening or self.start
        room = min(most_tokens, self.spec.max_length - len(opening) - len(self.closing))
        # Few tokens have as many as 16 characters, so the rest need not be tokenized.
        return opening + self.ids(text[: 16 * room])[:room] + self.closing

    def encode(self, prompt: object, chat: bool) -> list[int]:
        """All that comes before the continuation."""
        if isinstance(prompt, str):
            return self._encode_text(prompt, chat)
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"A prompt is text or token ids, not {prompt!r:.80}.")
        for token in prompt:
            if not isinstance(token, Integral) or not 0 <= int(token) < self.spec.vocabulary:
                last = self.spec.vocabulary - 1
                raise InputError(
                    f"Token ids run from 0 to {last}, but the prompt has {token!r:.80}."
                )
        ids = [int(token) for token in prompt]
        if self.closing and ids[-1:] == self.closing:
            ids.pop()
        return ids if ids[:1] == self.opening else self.opening + ids

    def _encode_text(self, prompt: str, chat: bool) -> list[int]:
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"A prompt may have {MAX_PROMPT_CHARACTERS} characters at most.")
        if re.search("[\ud800-\udfff]", prompt):
            raise InputError(f"The prompt {prompt!a:.80} is not valid Unicode.")
        if chat:
            return self.ids(self._templated(prompt))
        if not prompt:
            return self.opening + self.start * self.spec.shift  # a shifted model needs one token
        first, *rest = GAP.split(prompt)
        ids = (self.opening or self.start) + self.ids(first)
        for count, text in zip(rest[::2], rest[1::2], strict=True):
            size = 1 if count is None else int(count)
            if size < 1:
                raise InputError(f"[MASK*{count}] must ask for 1 token or more.")
            if len(ids) + size > self.spec.max_length:
                limit = self.spec.max_length
                raise InputError(f"The prompt's gaps take it past the model's limit of {limit}.")
            ids += [self.spec.mask_id] * size + self.ids(text)
        return ids

    def _templated(self, prompt: str) -> str:
        if not getattr(self.tokenizer, "chat_template", None):
            raise InputError("chat needs a chat template, and this checkpoint has none.")
        if GAP.search(prompt):
            raise InputError("[MASK] gaps are filled in plain text: turn chat off.")
        turn = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)

    def decode(self, prompt: object, chat: bool, given: int, canvas: list[int]) -> str | None:
        """The text of a canvas whose first `given` tokens came from `encode`."""
        if self.tokenizer is None:
            return None
        ends = self.spec.end_ids
        head, tail = canvas[:given], canvas[given:]
        if not head:
            # With no prompt, MDLM and SEDD open a document with their end token.
            tail = list(dropwhile(ends.__contains__, tail))
        tail = list(takewhile(lambda token: token not in ends, tail))
        if chat and isinstance(prompt, str):
            return f"{prompt}\n{self.text(tail)}"
        return self.text(head + tail)

    def text(self, ids: list[int]) -> str:
        pieces: list[list[int]] = [[]]
        for token in ids:
            if token == self.spec.mask_id:
                pieces.append([])
            else:
                pieces[-1].append(token)
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return SHOWN_MASK.join(self.tokenizer.decode(piece, **options) for piece in pieces)
