"""Between text and token ids: [MASK] gaps, chat templates and decoding."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from numbers import Integral
from os.path import commonprefix
from typing import Any, NamedTuple

from dlmengine.backbones import Spec
from dlmengine.errors import InputError
from dlmengine.limits import MAX_PROMPT_CHARACTERS

# A token carries the space before it, so a gap takes that space too.
GAP = re.compile(r" ?\[MASK(?:\s*\*\s*([-+]?\d[\d.,_]*)\s*)?\]")
# Such as [mask], [MASK 4] and [MASK*four], but not [masked] or the code `rows[mask]`.
NEAR_GAP = re.compile(
    r"(?:(?<![\w\])])|(?=\[MASK|\[\w{4}\*))"
    r"\[ ?(?i:mask)(?: ?\*[^\]\[\n]{0,12}|[ x:_-]{0,3}\d+| )?\]|\[MASK\*\d+"
)
SHOWN_MASK = " ░░░"
# Lone surrogates, which no valid text holds. The tokenizer never sees across a CUT.
CUT, REPLY = "\ud800", "\ud801"
# Clients send this to every model, and one that cannot think obeys it as it is.
NO_THINKING = ("enable_thinking", False)
KEEP_AS_TEXT = "To keep it as text, pass gaps=False or --no-gaps."


class Encoded(NamedTuple):
    prompt: Any  # as a sample shows it
    ids: list[int]  # all that comes before the continuation
    is_chat: bool


class Codec:
    """`template` has the recipe's variables for the chat template."""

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
        return self._ids_with_cuts(self._escaped(text))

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
        """Whether it has a gap, or what looks like a misspelt one."""
        return self._has_exact_gaps(text) or bool(NEAR_GAP.search(text))

    def encode(
        self, prompt: object, chat: bool, gaps: bool = True, variables: Mapping[str, Any] = {}
    ) -> Encoded:
        """`variables` are for the chat template."""
        if isinstance(prompt, str):
            _check_text(prompt)
            if chat:
                messages = [{"role": "user", "content": prompt}]
                return Encoded(prompt, self._chat(messages, gaps, variables), True)
            return Encoded(prompt, self._encode_text(prompt, gaps), False)
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise InputError(f"A prompt is text or token ids, not {prompt!r:.80}.")
        if prompt and isinstance(prompt[0], Mapping):
            if not chat:
                raise InputError("Messages go in the chat template, so chat cannot be off.")
            messages = checked_messages(prompt)
            return Encoded(messages, self._chat(messages, gaps, variables), True)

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
        return Encoded(given, self._opened_once(given, self.opening), False)

    def chat_with_reply(
        self, messages: Sequence[Any], variables: Mapping[str, Any] = {}
    ) -> tuple[list[int], int]:
        """A chat's ids up to its last end-of-turn token, and where its last message begins.

        The ids before that are the prompt that `generate` makes of the earlier messages.
        """
        checked = checked_messages(messages)
        if len(checked) < 2 or checked[-1]["role"] != "assistant":
            raise InputError("A chat to learn from has a question, and ends with the assistant.")
        *earlier, reply = checked
        prompt = self._render(self._escaped(earlier), True, variables)
        whole = self._render(
            [*self._escaped(earlier), {"role": "assistant", "content": REPLY}], False, variables
        )
        before, is_shown, after = whole.partition(REPLY)
        if not is_shown:
            raise InputError("The chat template leaves out the last message.")
        lead = before[len(prompt) :] if before.startswith(prompt) else ""  # such as a space
        ending = self._ids_after(after.rstrip())
        ends = [at for at, token in enumerate(ending) if token in self.special_ids]
        ending = ending[: ends[0] + 1] if ends else [*ending, self.spec.end_ids[0]]
        ids = self._ids_with_cuts(prompt)
        own = self._ids_with_cuts(CUT + lead + self._escaped(reply["content"]))
        return ids + own + ending, len(ids)

    def text(self, ids: Iterable[int]) -> str:
        """Without special tokens, and with a sign for each mask."""
        pieces: list[list[int]] = [[]]
        for token in ids:
            if token == self.spec.mask_id:
                pieces.append([])
            # A model may have more rows than its tokenizer has tokens.
            elif token < self._known and token not in self._special_tokens:
                pieces[-1].append(token)
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return SHOWN_MASK.join(self.tokenizer.decode(self._valid(p), **options) for p in pieces)

    def continuation(self, before: list[int], ids: list[int]) -> str:
        """The text that `ids` add. Alone they might lose their first space, or half a letter."""
        context = before[-4:]
        whole = self.text(context + ids)
        return whole[len(commonprefix([self.text(context), whole])) :]  # noqa: RUF071

    def drops_space_after(self, before: list[int]) -> bool:
        """SentencePiece drops the first space of a text."""
        return not self.continuation(before, self._ids_after(" a")).startswith(" ")

    def token_bytes(self) -> list[bytes]:
        """What each id adds to the middle of a text. A special or barred one adds nothing."""
        decode, word = self.tokenizer.backend_tokenizer.decode, self.ids("a")
        skipped, start = {*self.special_ids, *self.spec.barred_ids}, len(decode(word))
        # Byte-level BPE spells a byte as that character if it is visible, and else from U+0100 on.
        visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        hidden = sorted({*range(256)} - {*visible})
        spelt = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(hidden)}

        def added(token: int) -> bytes:
            if token in skipped or token >= self._known:
                return b""
            if token in self._bytes:
                return bytes([self._bytes[token]])
            text = decode([*word, token])[start:]
            if "\ufffd" in text:  # it has part of a character
                name = self.tokenizer.convert_ids_to_tokens(token)
                if spelt.keys() >= set(name):
                    return bytes(spelt[character] for character in name)
            return text.encode()

        return list(map(added, range(self.spec.vocabulary)))

    def special_tokens_in(self, text: str) -> dict[int, str]:
        return {token: name for token, name in self._special_tokens.items() if name in text}

    @property
    def has_template(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    @cached_property
    def joins_spaces(self) -> bool:
        """Whether a word's token holds the space before it, so that none is wanted in a prompt."""
        spaced = self.ids("a ")
        return self.ids("a the")[: len(spaced)] != spaced

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `text` leaves out, and those that end a text."""
        return frozenset([*self.spec.end_ids, *self._special_tokens])

    def _encode_text(self, prompt: str, gaps: bool) -> list[int]:
        if not prompt and self.spec.start_id is not None:
            return [self.spec.start_id]
        if not prompt:
            return self.opening + self.start * self.spec.shift  # a shifted model needs one token
        if not gaps:
            return (self.opening or self.start) + self.plain_ids(prompt)
        first, *rest = GAP.split(prompt)
        for text in (first, *rest[1::2]):
            if near := NEAR_GAP.search(text):
                raise InputError(
                    f"{near[0]:.40} is no gap: write [MASK] or [MASK*4]. {KEEP_AS_TEXT}"
                )
        ids, limit = self.ids(first), self.spec.max_length
        for count, text in zip(rest[::2], rest[1::2], strict=True):
            digits = (count or "1").lstrip("+0")
            if not digits.isdecimal():
                raise InputError(f"[MASK*{count:.20}] must ask for 1 token or more, in digits.")
            if len(digits) > 9 or len(ids) + int(digits) > limit:
                raise InputError(f"The prompt's gaps take it past the model's limit of {limit}.")
            ids += [self.spec.mask_id] * int(digits) + self.ids(text)
        return self._opened_once(ids, self.opening or self.start)

    def _opened_once(self, ids: list[int], opening: list[int]) -> list[int]:
        """A prompt that is already rendered has its own first and last tokens."""
        ids = ids[:-1] if self.closing and ids[-1:] == self.closing else ids
        return ids if ids[:1] == opening else opening + ids

    def _has_exact_gaps(self, text: str) -> bool:
        mask = self._special_tokens.get(self.spec.mask_id)
        return bool(GAP.search(text)) or (mask is not None and mask in text)

    def _chat(
        self, messages: list[dict[str, Any]], gaps: bool, variables: Mapping[str, Any]
    ) -> list[int]:
        text = self._render(self._escaped(messages), True, self._escaped(variables))
        if gaps and any(self._has_exact_gaps(message["content"]) for message in messages):
            raise InputError(f"A [MASK] gap is filled in plain text: turn chat off. {KEEP_AS_TEXT}")
        return self._ids_with_cuts(text)

    def _render(
        self, messages: list[Any], is_prompt: bool = False, variables: Mapping[str, Any] = {}
    ) -> str:
        if not self.has_template:
            raise InputError("chat needs a chat template, and this checkpoint has none.")
        for name in variables:
            # The method's own arguments would let a server's client send a template to run.
            arguments = inspect.signature(self.tokenizer.apply_chat_template).parameters
            is_argument = name in {*arguments, "messages"} - {"tools", "documents"}
            is_read = name in re.findall(r"\w+", str(self.tokenizer.chat_template))
            if is_argument or not (is_read or (name, variables[name]) == NO_THINKING):
                raise InputError(f"The chat template has no variable {name!r:.80} to set.")
        options = {"add_generation_prompt": is_prompt, "tokenize": False}
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, **options, **{**self.template, **variables}
                )
            )
        except Exception as failure:  # a template may raise anything
            raise InputError(f"The chat template refuses these messages: {failure}") from None

    def _escaped(self, value: Any) -> Any:
        """With a cut inside whatever spells a control token, in all of its strings.

        The tokenizer's own switch for this is not thread-safe, and would split the template's too.
        """
        if isinstance(value, str):
            _check_unicode(value)
            return self._control_tokens.sub(rf"\g<0>{CUT}", value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list | tuple) else value

    def _ids_with_cuts(self, text: str) -> list[int]:
        first, *rest = text.split(CUT)
        return self.ids(first) + [token for piece in rest for token in self._ids_after(piece)]

    def _ids_after(self, text: str) -> list[int]:
        """For the middle of a text: SentencePiece would put a space before its start."""
        line, whole = self._newline, self.ids(f"\n{text}")
        return whole[len(line) :] if whole[: len(line)] == line else self.ids(text)

    def _valid(self, ids: list[int]) -> list[int]:
        """With U+FFFD for each broken character, under byte fallback.

        For one bad byte, `decode` would garble its whole run of bytes, and `DecodeStream` raise.
        """
        if not self._bytes:
            return ids
        valid, tokens = [], list(self._bytes)
        for is_byte, run in groupby(ids, self._bytes.__contains__):
            if is_byte:
                text = bytes(map(self._bytes.__getitem__, run)).decode(errors="replace")
                valid += [tokens[byte] for byte in text.encode()]
            else:
                valid += run
        return valid

    @cached_property
    def _newline(self) -> list[int]:
        return self.ids("\n")

    @cached_property
    def _bytes(self) -> dict[int, int]:
        """Each byte's value by its token, in order. Empty with no byte fallback."""
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        tokens = self.tokenizer.convert_tokens_to_ids(names)
        return dict(zip(tokens, range(256), strict=True)) if len(set(tokens)) == 256 else {}

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        names = {token: each.content for token, each in added.items() if each.special}
        if self.spec.mask_id < self._known:
            names[self.spec.mask_id] = self.tokenizer.convert_ids_to_tokens(self.spec.mask_id)
        return names

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """Matches the first character of a special token, or of one that marks a chat's turns."""
        names = set(self._special_tokens.values())
        with suppress(InputError):  # there is no template, or it wants another kind of chat
            turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
            shown = self._render(turns)
            added = (each.content for each in self.tokenizer.added_tokens_decoder.values())
            names |= {name for name in added if name.strip() and name in shown}
        spelt = "|".join(re.escape(name) for name in sorted(names) if len(name) > 1)
        return re.compile(f"(?={spelt or '(?!)'}).", re.DOTALL)


def _check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"A prompt may have {MAX_PROMPT_CHARACTERS} characters at most.")
    _check_unicode(text)


def _check_unicode(text: str) -> None:
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text {text!a:.80} is not valid Unicode.")


def checked_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Copies, with each content as one string."""
    checked = []
    for message in messages:
        own = dict(message) if isinstance(message, Mapping) else {}
        if isinstance(own.get("content"), list | tuple):
            own["content"] = "\n".join(map(_text_of, own["content"]))
        if not all(isinstance(own.get(key), str) for key in ("role", "content")):
            raise InputError(f"A message has a role and a content, both text: not {message!r:.80}.")
        checked.append(own)
    _check_text("".join(message["role"] + message["content"] for message in checked))
    return checked


def _text_of(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise InputError(
        f"dlmengine takes no image inputs: a content's parts are text, not {part!r:.80}."
    )
