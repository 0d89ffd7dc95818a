"""Rows' progress in OpenAI's shapes: one whole reply, or the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from dlmengine.rewriting.rewrite import Rewritten
from dlmengine.serve.incremental import IncrementalDecoder, Progress

DONE = "data: [DONE]\n\n"


def event(data: dict[str, Any]) -> str:
    # In ASCII, as some readers would end the line at a U+2028 or U+0085 in the text.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def heading(prefix: str, kind: str, model: str, seed: int) -> dict[str, Any]:
    name, now = f"{prefix}-{secrets.token_hex(12)}", int(time.time())
    return {"id": name, "object": kind, "created": now, "model": model, "seed": seed}


class CompletionReply:
    """`echoes` is what goes before each choice's text."""

    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        model: str,
        seed: int,
        decoders: Sequence[IncrementalDecoder],
        n: int,
        echoes: Sequence[str],
    ) -> None:
        self.decoders, self.n = decoders, n
        self.head = heading(self.prefix, self.kind, model, seed)
        self._echoes = [echo for echo in echoes for _ in range(n)]
        self._sent: list[Progress | None] = [None] * len(decoders)

    @property
    def usage(self) -> dict[str, int]:
        read = sum(decoder.prompt_tokens for decoder in self.decoders[:: self.n])
        written = sum(decoder.completion_tokens for decoder in self.decoders)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def whole(self) -> dict[str, Any]:
        choices = [
            _choice(index, now) | self.text(self._echoes[index] + now.text)
            for index, now in enumerate(decoder.progress for decoder in self.decoders)
        ]
        return self.head | {"choices": choices, "usage": self.usage}

    def chunks(self) -> Iterator[dict[str, Any]]:
        """One for each choice that has changed since the last call."""
        for index, decoder in enumerate(self.decoders):
            now, sent = decoder.progress, self._sent[index]
            if now != (sent or Progress()):
                self._sent[index] = now
                text = now.text[len(sent.text) :] if sent else self._echoes[index] + now.text
                yield self.chunk([_choice(index, now) | self.piece(text, sent is None)])

    def chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self.head | {"object": self.chunk_kind, "choices": choices}

    def text(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatReply(CompletionReply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}

    def piece(self, text: str, is_first: bool) -> dict[str, Any]:
        return {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}


class RewriteReply(CompletionReply):
    prefix, kind = "rewrite", "rewrite"

    def whole(self) -> dict[str, Any]:
        whole = super().whole()
        for choice, decoder in zip(whole["choices"], self.decoders, strict=True):
            sample = decoder.progress.sample
            assert isinstance(sample, Rewritten)
            choice.update(text=sample.text, edits=sample.edits, turned=sample.turned)
        return whole


def _choice(index: int, now: Progress) -> dict[str, Any]:
    choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": None}
    if now.canvas is not None:
        choice["canvas"] = [span._asdict() for span in now.canvas]
    if sample := now.sample:
        choice.update(finish_reason=sample.finish_reason, steer=sample.steer, passes=sample.passes)
        choice["repetitive"] = sample.repetitive
    return choice
