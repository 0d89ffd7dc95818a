"""Requests, checked and made concrete, and their grouping into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from dlmengine.engine.requests import Request, Sample
from dlmengine.engine.text import GAP, Codec
from dlmengine.errors import InputError
from dlmengine.limits import MAX_LENGTH, MAX_SEED, MAX_STEPS, whole_number
from dlmengine.samplers import Row, Sampling
from dlmengine.samplers.random import fresh_seed, row_seed
from dlmengine.steering import Pack
from dlmengine.steering.schedule import (
    Dose,
    Schedule,
    Steer,
    checked_weights,
    named_strengths,
    resolve,
)

# Without a batch size, a batch holds this many rows or this many tokens, whichever is less.
BATCH_ROWS = 64
BATCH_TOKENS = {"cpu": 2_048, "cuda": 16_384}


@dataclass(frozen=True)
class Task:
    prompt: str | list[int]
    chat: bool
    given: int  # tokens before the continuation
    row: Row
    doses: list[Dose]


@dataclass(frozen=True)
class Call:
    """What the rows of one call share."""

    codec: Codec
    sampling: Sampling
    named: frozenset[str]  # the sampling keywords that the caller gave
    pack: Pack | None
    no_pack: str  # what to say if steering is asked for without one
    steer: Steer
    schedule: Schedule
    seed: int | None

    def task(self, request: Request, index: int) -> Task:
        """Check the call's `index`-th row. This raises every error that a row's input can cause."""
        spec, prompt = self.codec.spec, _as_list(request.prompt)
        chat = self.sampling.chat
        if "chat" not in self.named and isinstance(prompt, str) and GAP.search(prompt):
            chat = False
        head = self.codec.encode(prompt, chat)
        ids = head + [spec.mask_id] * self._length(request, head) + self.codec.closing
        masks = ids.count(spec.mask_id)
        if masks == 0:
            raise InputError("There is nothing to generate: length is 0 and no [MASK] is given.")

        if request.seed is not None:
            seed = whole_number("seed", request.seed, 0, MAX_SEED)
        else:
            seed = fresh_seed() if self.seed is None else row_seed(self.seed, index)
        row = Row(ids, seed, self.sampling.steps or min(masks, MAX_STEPS))
        shown = prompt if isinstance(prompt, str) else [int(token) for token in prompt]
        return Task(shown, chat, len(head), row, self._doses(request))

    def sample(self, task: Task, canvas: list[int]) -> Sample:
        mask = self.codec.spec.mask_id
        return Sample(
            prompt=task.prompt,
            text=self.codec.decode(task.prompt, task.chat, task.given, canvas),
            tokens=[new for old, new in zip(task.row.ids, canvas, strict=True) if old == mask],
            steer={dose.pole: dose.strength for dose in task.doses},
            seed=task.row.seed,
        )

    def _length(self, request: Request, head: list[int]) -> int:
        limit, used = self.codec.spec.max_length, len(head) + len(self.codec.closing)
        if request.length is not None:
            length = whole_number("length", request.length, 0, MAX_LENGTH)
        elif "length" in self.named:
            length = self.sampling.length
        elif self.codec.spec.mask_id in head:
            length = 0  # a prompt with gaps asks only for them
        else:
            length = max(min(self.sampling.length, limit - used), 1)
        if used + length > limit:
            raise InputError(
                f"A prompt of {used} tokens and length {length} pass the model's limit of "
                f"{limit} tokens."
            )
        return length

    def _doses(self, request: Request) -> list[Dose]:
        steer = self.steer if request.steer is None else request.steer
        schedule = self.schedule if request.schedule is None else request.schedule
        if self.pack is not None:
            return resolve(self.pack, steer, schedule)
        if named_strengths(steer):
            raise InputError(self.no_pack)
        if isinstance(schedule, str):
            checked_weights(schedule)
        return []


def _as_list(value: Any) -> Any:
    """Tensors and arrays of ids count as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_requests(prompts: Any) -> list[Request]:
    prompts = _as_list(prompts)
    if isinstance(prompts, str | Request):
        prompts = [prompts]
    elif not isinstance(prompts, Sequence) or isinstance(prompts, bytes):
        raise InputError(f"Give a prompt or a list of prompts, not {prompts!r:.80}.")
    elif prompts and isinstance(prompts[0], Integral):
        prompts = [prompts]
    return [p if isinstance(p, Request) else Request(p) for p in prompts]


def batches(tasks: Sequence[Task], size: int | None, device_type: str) -> Iterator[list[int]]:
    """Indices into `tasks`, with rows of like length together so that little is padding."""
    batch: list[int] = []
    for index in sorted(range(len(tasks)), key=lambda i: len(tasks[i].row.ids)):
        fitting = BATCH_TOKENS[device_type] // len(tasks[index].row.ids)
        if batch and len(batch) >= (size or min(fitting, BATCH_ROWS)):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
