"""Many callers' requests on one worker: their limits, their rows, and waiting for them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from dlmengine.engine import Engine
from dlmengine.errors import Error, InputError, LoadError
from dlmengine.limits import MAX_SEED
from dlmengine.rewriting.rewrite import Rewriter, RewriteRow, rewrite_options
from dlmengine.runtime import BatchLimits, Row
from dlmengine.samplers.random import fresh_seed
from dlmengine.sampling import REVEAL_RULES
from dlmengine.serve.incremental import IncrementalDecoder
from dlmengine.serve.worker import Worker
from dlmengine.steering.schedule import Schedule, Steer
from dlmengine.tasks.requests import Prompt, Request
from dlmengine.tasks.task import Options, Task, make_task

MOST_CHOICES = 128
DEFAULT_CONTEXT = 4_096


class BusyError(Error):
    """The queue is full."""


class Ask(NamedTuple):
    """What the rows of one request share."""

    steer: Steer
    schedule: Schedule
    seed: int
    keywords: Mapping[str, Any]


def seed_of(given: int | None) -> int:
    """Clients send any 64-bit integer. A fresh seed is drawn here so that a reply can name it."""
    return fresh_seed() if given is None else given % (MAX_SEED + 1)


class Service:
    """`defaults` are sampling keywords, for the requests that do not name them."""

    def __init__(
        self,
        engine: Engine,
        batch_size: int,
        queue: int,
        context: int | None = None,
        batch_tokens: int | None = None,
        defaults: Mapping[str, Any] = {},
    ) -> None:
        if engine.codec.tokenizer is None:
            raise LoadError(f"A server answers in text, and {engine.identity.id} has no tokenizer.")
        longest = engine.model.spec.max_length
        if context is not None and context > longest:
            raise InputError(f"A context of {context} passes the model's limit of {longest}.")
        self.engine, self.defaults = engine, dict(defaults)
        self.sampling = engine.options(keywords=defaults).sampling
        self.context = context or min(longest, DEFAULT_CONTEXT, batch_tokens or longest)
        tokens = batch_tokens or engine.runner.limits(batch_size, self.context, None, True).tokens
        if tokens < self.context:
            raise InputError(f"A batch of {tokens} tokens cannot hold a context of {self.context}.")
        self.places, self.taken = batch_size + queue, 0
        self.most_choices = min(MOST_CHOICES, self.places)
        self.worker = Worker(engine, engine.pack, BatchLimits(batch_size, tokens))

    def __enter__(self) -> "Service":
        self.engine.runner.check_model()  # so that a model that cannot run never looks ready
        self.worker.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self.worker.close()

    @contextmanager
    def ticket(self, choices: int) -> Iterator["Ticket"]:
        """Places for a request, taken before any work is spent on it. Leaving aborts its rows.

        For the event loop's thread only.
        """
        if choices > self.most_choices:
            raise InputError(
                f"A request may ask for {self.most_choices} texts at most (its prompts times n), "
                f"not {choices}."
            )
        if self.taken + choices > self.places:
            raise BusyError(f"The queue is full, with {self.taken} texts in hand. Try again soon.")
        ticket = Ticket(self.worker)
        self.taken += choices
        try:
            yield ticket
        finally:
            self.taken -= choices
            self.worker.abort(ticket.rows)

    def rows(
        self, prompts: Sequence[Prompt], n: int, ask: Ask, suffix: str | None = None
    ) -> list[Row]:
        """`n` for each prompt, seeded as `generate` seeds that list. Bad input fails here."""
        tasks: list[Task] = []
        for prompt in prompts:
            options = self._call(ask, self._unless_asked(ask, prompt, suffix))
            request = self._gap(options, prompt, suffix) if suffix else Request(prompt)
            tasks += [self._task(options, request, len(tasks) + k) for k in range(n)]
        return [self._started(task) for task in tasks]

    def rewrites(self, texts: Sequence[str], ask: Ask, share: float) -> list[Row]:
        options = rewrite_options(self.engine, ask.steer, ask.seed, None, ask.keywords)
        rewriter = Rewriter(self.engine, share)
        tasks = [rewriter.task(options, Request(text), i) for i, text in enumerate(texts)]
        return [self._started(task, RewriteRow) for task in tasks]

    def conversation(self, turns: list[dict[str, str]], ask: Ask) -> Prompt:
        """With `chat` off, the turns' text is continued, so chat clients can use any model."""
        if not {**self.defaults, **ask.keywords}.get("chat", True):
            return "\n".join(turn["content"] for turn in turns)
        if not getattr(self.engine.codec.tokenizer, "chat_template", None):
            raise InputError(
                "This model has no chat template. Send it a prompt or, to have it continue the "
                'messages as plain text, send "chat": false or start the server with --no-chat.'
            )
        return turns

    def as_text(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.engine.codec.text(prompt)

    def _call(self, ask: Ask, fallbacks: Mapping[str, Any]) -> Options:
        defaults = self.defaults
        if any(rule in ask.keywords for rule in REVEAL_RULES):
            defaults = {name: v for name, v in defaults.items() if name not in REVEAL_RULES}
        keywords = {**fallbacks, **defaults, **ask.keywords}
        if defaults.get("ban") and (own := ask.keywords.get("ban")):
            keywords["ban"] = [*defaults["ban"], *([own] if isinstance(own, str) else own)]
        options = self.engine.options(ask.steer, ask.schedule, ask.seed, None, keywords)
        self._check_steps(options.sampling.steps or 0)
        return options

    def _check_steps(self, steps: int) -> None:
        if steps > (most := max(self.context, self.sampling.steps or 0)):
            raise InputError(f"A text may take {most} steps at most on this server, not {steps}.")

    def _started(self, task: Task, kind: type[Row] = Row) -> Row:
        if len(task.ids) > self.context:
            raise InputError(
                f"The prompt and its new text have {len(task.ids)} tokens, and this server's "
                f"context is {self.context}."
            )
        if task.size > self.worker.limits.tokens:
            raise InputError(
                f"With its guidance and whole blocks this text has {task.size} tokens, and this "
                f"server runs {self.worker.limits.tokens} at once."
            )
        row = kind(task)
        self._check_steps(row.policy.ticks)  # some samplers take `steps` for each block
        return row

    def _unless_asked(self, ask: Ask, prompt: Prompt, suffix: str | None) -> dict[str, bool]:
        """A prompt is continued as it stands, and a [MASK] in it is the caller's own text."""
        texts = [text for text in (prompt, suffix) if isinstance(text, str)]
        has_gaps = any(map(self.engine.codec.has_gaps, texts))
        # With `gaps` on, special tokens count too, which a template applied by the client needs.
        gaps = bool(texts) and not has_gaps
        # An early stop gives the same text sooner, except in a prompt's own gaps.
        fills_gaps = has_gaps and (self.defaults | dict(ask.keywords)).get("gaps", False)
        is_chat = isinstance(prompt, list) and any(isinstance(turn, dict) for turn in prompt[:1])
        return {"chat": is_chat, "gaps": gaps, "early_stop": not fills_gaps}

    def _gap(self, options: Options, prompt: Prompt, suffix: str) -> Request:
        codec, sampling = options.codec, options.sampling
        if not codec.spec.fills_gaps:
            raise InputError("This model does not read ahead, so it cannot lead up to a suffix.")
        if sampling.chat:
            raise InputError("suffix is filled in plain text, so chat must be off.")
        before = codec.encode(prompt, False, sampling.gaps).ids
        after = codec.ids(suffix) if sampling.gaps else codec.plain_ids(suffix)
        length = sampling.length
        if "length" not in options.named:
            left = self.context - len(before) - len(after) - len(codec.closing)
            length = max(min(length, left), 1)
        return Request(before + [codec.spec.mask_id] * length + after, length=0)

    def _task(self, options: Options, request: Request, index: int) -> Task:
        task = make_task(options, request, index)
        left = self.context - task.given - len(options.codec.closing)
        if len(task.ids) > self.context and left > 0 and "length" not in options.named:
            task = make_task(
                options, Request(request.prompt, length=left), index
            )  # the default shrinks
        return task


class Ticket:
    """One request's way to the worker, from an event loop."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.rows: Sequence[Row] = ()

    async def follow(self, decoders: Sequence[IncrementalDecoder]) -> AsyncIterator[None]:
        """Run their rows, and yield at each change of `progress`, the last included."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        by_row = {decoder.row: decoder for decoder in decoders}

        def watch(row: Row) -> None:
            if row.error is not None or by_row[row].look():
                with suppress(RuntimeError):  # the loop has closed, after a forced exit
                    loop.call_soon_threadsafe(changed.set)

        self.rows, is_done = list(by_row), False
        self.worker.add(self.rows, watch)
        while not is_done:
            await changed.wait()
            changed.clear()
            for row in self.rows:
                row.check()
            is_done = all(decoder.progress.sample for decoder in decoders)
            yield

    async def finish(self, decoders: Sequence[IncrementalDecoder]) -> None:
        async for _ in self.follow(decoders):
            pass
