"""Between text and token ids: [MASK] gaps and chat templates."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from os.path import commonprefix
from typing import Any, NamedTuple

from dlmengine.backbones import Spec
from dlmengine.errors import InputError
from dlmengine.limits import MAX_PROMPT_CHARACTERS

# A token carries the space before it, so a gap takes that space too.
GAP = re.compile(r" ?\[MASK(?:\s*\*\s*([-+]?\d[\d.,_]*)\s*)?\]")
SHOWN_MASK = " ░░░"


class Encoded(NamedTuple):
    prompt: Any  # as a sample shows it
    ids: list[int]  # all that comes before the continuation
    is_chat: bool


class Codec:
    def __init__(
        self, tokenizer: Any, spec: Spec, text_start: int | None, template: Mapping[str, Any] = {}
    ) -> None:
        self.tokenizer, self.spec, self.template = tokenizer, spec, template
        self.start = [text_start] if text_start is not None and text_start < spec.vocabulary else []
        if spec.noise == "none" and tokenizer is not None:
            self.start = tokenizer.encode("")[:1]  # Llama's puts a token first, and Qwen's none
        self.opening, self.closing = ([spec.frame[0]], [spec.frame[1]]) if spec.frame else ([], [])
        self._known = 0 if tokenizer is None else len(tokenizer)

    def ids(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError("This checkpoint has no tokenizer, so a prompt must be token ids.")
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def plain_ids(self, text: str) -> list[int]:
        """With what spells a special token kept as text."""
        return self._ids_without(text, self._special_tokens)

    def framed(self, text: str, most_tokens: int) -> list[int]:
        """The start of a text, as the model is shown it: for fitting."""
        opening = self.opening or self.start
        room = min(most_tokens, self.spec.max_length - len(opening) - len(self.closing))
        # Few tokens have as many as 16 characters, so the rest need not be tokenized.
        return opening + self.plain_ids(text[: 16 * room])[:room] + self.closing

    def padded(self, texts: Sequence[str]) -> tuple[list[list[int]], list[list[bool]]]:
        """Whole texts with their [MASK] gaps, padded on the right, and what is not padding."""
        rows = [self.encode(text, chat=False).ids + self.closing for text in texts]
        if not all(rows):
            raise InputError("An empty text has no tokens to run.")
        longest = max(map(len, rows))
        ids = [row + [self.spec.pad_id] * (longest - len(row)) for row in rows]
        return ids, [[at < len(row) for at in range(longest)] for row in rows]

    def has_gaps(self, text: str) -> bool:
        return bool(GAP.search(text)) or any(token in text for token in self._mask_token)

    def encode(self, prompt: object, chat: bool, gaps: bool = True) -> Encoded:
        if isinstance(prompt, str):
            _check_text(prompt)
            if chat:
                return Encoded(
                    prompt, self._chat([{"role": "user", "content": prompt}], gaps), True
                )
            return Encoded(prompt, self._encode_text(prompt, gaps), False)
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"A prompt is text or token ids, not {prompt!r:.80}.")
        if prompt and isinstance(prompt[0], Mapping):
            if not chat:
                raise InputError("Messages go in the chat template, so chat cannot be off.")
            messages = _checked_messages(prompt)
            return Encoded(messages, self._chat(messages, gaps), True)

        for token in prompt:
            is_id = isinstance(token, Integral) and not isinstance(token, bool)
            if not is_id or not 0 <= token < self.spec.vocabulary:
                last = self.spec.vocabulary - 1
                raise InputError(
                    f"Token ids run from 0 to {last}, but the prompt has {token!r:.80}."
                )
        given = [int(token) for token in prompt]
        if not given and self.spec.start_id is not None:
            return Encoded(given, [self.spec.start_id], False)
        ids = given[:-1] if self.closing and given[-1:] == self.closing else given
        return Encoded(given, ids if ids[:1] == self.opening else self.opening + ids, False)

    def text(self, ids: Iterable[int]) -> str:
        pieces: list[list[int]] = [[]]
        for token in ids:
            if token == self.spec.mask_id:
                pieces.append([])
            elif token < self._known:  # a model may have more rows than its tokenizer has tokens
                pieces[-1].append(token)
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return SHOWN_MASK.join(self.tokenizer.decode(piece, **options) for piece in pieces)

    def continuation(self, before: list[int], ids: list[int]) -> str:
        """The text that `ids` add. Alone they might lose their first space, or half a letter."""
        context = before[-4:]
        whole = self.text(context + ids)
        return whole[len(commonprefix([self.text(context), whole])) :]  # noqa: RUF071

    def _encode_text(self, prompt: str, gaps: bool) -> list[int]:
        if not prompt and self.spec.start_id is not None:
            return [self.spec.start_id]
        if not prompt:
            return self.opening + self.start * self.spec.shift  # a shifted model needs one token
        if not gaps:
            return (self.opening or self.start) + self.plain_ids(prompt)
        first, *rest = GAP.split(prompt)
        ids, limit = (self.opening or self.start) + self.ids(first), self.spec.max_length
        for count, text in zip(rest[::2], rest[1::2], strict=True):
            digits = (count or "1").lstrip("+0")
            if not digits.isdecimal():
                raise InputError(f"[MASK*{count:.20}] must ask for 1 token or more, in digits.")
            if len(digits) > 9 or len(ids) + int(digits) > limit:
                raise InputError(f"The prompt's gaps take it past the model's limit of {limit}.")
            ids += [self.spec.mask_id] * int(digits) + self.ids(text)
        return ids

    def _chat(self, messages: list[dict[str, Any]], gaps: bool) -> list[int]:
        if not getattr(self.tokenizer, "chat_template", None):
            raise InputError("chat needs a chat template, and this checkpoint has none.")
        if gaps and any(self.has_gaps(message["content"]) for message in messages):
            raise InputError(
                "[MASK] gaps are filled in plain text: turn chat off, or keep them as text with "
                "gaps=False or --no-gaps."
            )
        try:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **self.template
            )
        except Exception as failure:  # a template may raise anything
            raise InputError(f"The chat template refuses these messages: {failure}") from None
        return self._ids_without(text, self._mask_token)

    def _ids_without(self, text: str, tokens: list[str]) -> list[int]:
        """Cut inside each of `tokens`. The tokenizer's own switch for this is not thread-safe."""
        found = re.finditer("|".join(map(re.escape, tokens)), text) if tokens else ()
        cuts = [0, *(match.start() + 1 for match in found), len(text)]
        return [token for start, end in pairwise(cuts) for token in self.ids(text[start:end])]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `text` leaves out, and those that end a text."""
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return frozenset([*self.spec.end_ids, *(i for i, token in added.items() if token.special)])

    @cached_property
    def _mask_token(self) -> list[str]:
        has_text = self.spec.mask_id < self._known
        return [self.tokenizer.convert_ids_to_tokens(self.spec.mask_id)] if has_text else []

    @cached_property
    def _special_tokens(self) -> list[str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {}).values()
        return self._mask_token + [token.content for token in added if token.special]


def _check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"A prompt may have {MAX_PROMPT_CHARACTERS} characters at most.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"The prompt {text!a:.80} is not valid Unicode.")


def _checked_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    for message in messages:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(parts, list) and any(
            isinstance(part, Mapping) and "image" in str(part.get("type")) for part in parts
        ):
            raise InputError("dlmengine takes no image inputs: a message's content is text.")
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(f"A message has a role and a content, both text: not {message!r:.80}.")
    _check_text("".join(message["role"] + message["content"] for message in messages))
    return [dict(message) for message in messages]
