"""Many callers' requests on one worker: their limits, their rows, and waiting for them."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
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
from dlmengine.tasks.patterns import CONFLICTS
from dlmengine.tasks.requests import Prompt, Request
from dlmengine.tasks.task import Options, Task, ends_in_space, make_task

FORMS = ("regex", "schema")
MOST_CHOICES = 128
MOST_REWRITTEN = 20_000  # characters of a text, which holds a slot until it is done
DEFAULT_CONTEXT = 4_096
RESERVED_TOKENS = 512  # of each pass, for short texts, so that long ones cannot hold them up


class BusyError(Error):
    """The queue is full."""


class Params(NamedTuple):
    """What the rows of one request share."""

    steer: Steer
    schedule: Schedule
    seed: int
    keywords: Mapping[str, Any]
    cache_salt: str = ""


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
        usual = engine.runner.limits(batch_size, self.context, None, True).tokens
        tokens = batch_tokens or max(usual, self.context + RESERVED_TOKENS)
        if tokens < self.context:
            raise InputError(f"A batch of {tokens} tokens cannot hold a context of {self.context}.")
        self.capacity, self.in_flight = batch_size + queue, 0
        self.most_choices = min(MOST_CHOICES, self.capacity)
        limits = BatchLimits(batch_size, tokens, min(RESERVED_TOKENS, tokens - self.context))
        self.worker = Worker(engine, engine.pack, limits)

    def __enter__(self) -> "Service":
        self.engine.runner.check_model()  # so that a model that cannot run never looks ready
        self.worker.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self.worker.close()

    @contextmanager
    def reserve(self, choices: int) -> Iterator["Submission"]:
        """Take room in the queue before any work is spent on a request. Leaving aborts its rows.

        For the event loop's thread only.
        """
        if choices > self.most_choices:
            raise InputError(
                f"A request may ask for {self.most_choices} texts at most (its prompts times n), "
                f"not {choices}."
            )
        if self.in_flight + choices > self.capacity:
            raise BusyError(
                f"The queue is full, with {self.in_flight} texts in flight. Try again soon."
            )
        submission = Submission(self.worker)
        self.in_flight += choices
        try:
            yield submission
        finally:
            self.in_flight -= choices
            self.worker.abort(submission.rows)

    def rows(
        self, prompts: Sequence[Prompt], n: int, params: Params, suffix: str | None = None
    ) -> list[Row]:
        """`n` for each prompt, seeded as `generate` seeds that list. Bad input fails here."""
        rows: list[Row] = []
        for prompt in prompts:
            prompt, fallbacks = self._with_fallbacks(prompt, params, suffix)
            options = self._options(params, fallbacks)
            for _ in range(n):
                task = self._task(options, prompt, suffix, len(rows))
                rows.append(self._row(replace(task, cache_salt=params.cache_salt)))
        return rows

    def rewrites(self, texts: Sequence[str], params: Params, share: float) -> list[Row]:
        options = rewrite_options(self.engine, params.steer, params.seed, None, params.keywords)
        if (longest := max(map(len, texts))) > MOST_REWRITTEN:
            raise InputError(
                f"This server rewrites {MOST_REWRITTEN:,} characters at most, not {longest:,}. "
                "Send the text in parts."
            )
        rewriter = Rewriter(self.engine, share, self.worker.limits.tokens)
        return [RewriteRow(rewriter.task(options, Request(t), i)) for i, t in enumerate(texts)]

    def as_text(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.engine.codec.text(prompt)

    def _options(self, params: Params, fallbacks: Mapping[str, Any]) -> Options:
        defaults, given = dict(self.defaults), params.keywords
        if any(rule in given for rule in REVEAL_RULES):
            defaults = {name: v for name, v in defaults.items() if name not in REVEAL_RULES}
        if any(form in given for form in FORMS):  # the launch's form and stops give way
            defaults = {k: v for k, v in defaults.items() if k not in (*FORMS, *CONFLICTS)}
        variables = defaults.pop("chat_template_kwargs", None)
        keywords = {**fallbacks, **defaults, **given}
        if variables and keywords["chat"]:
            keywords["chat_template_kwargs"] = variables | (given.get("chat_template_kwargs") or {})
        options = self.engine.options(params.steer, params.schedule, params.seed, None, keywords)
        self._check_steps(options.sampling.steps or 0)
        if "ban" in given:  # it adds to the launch's words, which may lack the recipe's
            ban = self.sampling.updated({"ban": given["ban"]}).ban
            options = options._replace(sampling=options.sampling.model_copy(update={"ban": ban}))
        return options

    def _check_steps(self, steps: int) -> None:
        if steps > (most := max(self.context, self.sampling.steps or 0)):
            raise InputError(f"A text may take {most} steps at most on this server, not {steps}.")

    def _row(self, task: Task) -> Row:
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
        row = Row(task)
        self._check_steps(row.policy.ticks)  # some samplers take `steps` for each block
        return row

    def _with_fallbacks(
        self, prompt: Any, params: Params, suffix: str | None
    ) -> tuple[Prompt, dict[str, bool]]:
        """A prompt is continued as it stands, and a [MASK] in it is the caller's own text."""
        codec, given = self.engine.codec, self.defaults | dict(params.keywords)
        texts = [text for text in (prompt, suffix) if isinstance(text, str)]
        has_gaps = any(map(codec.has_gaps, texts))
        # With `gaps` on, special tokens count too, which a template applied by the client needs.
        gaps = bool(texts) and not has_gaps
        is_chat = isinstance(prompt, list) and any(isinstance(turn, dict) for turn in prompt[:1])
        if is_chat and not given.get("chat", codec.has_template):
            prompt, is_chat = "\n".join(turn["content"] for turn in prompt), False
            has_gaps = codec.has_gaps(prompt)
        # An early stop gives the same text sooner, except in a prompt's own gaps.
        fills_gaps = has_gaps and given.get("gaps", False)
        return prompt, {"chat": is_chat, "gaps": gaps, "early_stop": not fills_gaps}

    def _task(self, options: Options, prompt: Any, suffix: str | None, index: int) -> Task:
        if suffix:
            return self._infill(options, prompt, suffix, index)
        task = make_task(options, Request(prompt), index)
        if len(task.ids) <= self.context or "length" in options.named:
            return task
        left = self._room_after(task.given + len(options.codec.closing))
        return make_task(options, Request(prompt, length=left), index)  # the default shrinks

    def _infill(self, options: Options, prompt: Any, suffix: str, index: int) -> Task:
        codec, sampling = options.codec, options.sampling
        if not codec.spec.fills_gaps:
            raise InputError("This model does not read ahead, so it cannot lead up to a suffix.")
        if sampling.chat:
            raise InputError("suffix is filled in plain text, so chat must be off.")
        is_spaced = ends_in_space(prompt, codec)
        before = codec.encode(prompt[:-1] if is_spaced else prompt, False, sampling.gaps).ids
        after = codec.ids(suffix) if sampling.gaps else codec.plain_ids(suffix)
        length = sampling.length
        if "length" not in options.named:
            length = min(length, self._room_after(len(before + after + codec.closing)))
        ids = before + [codec.spec.mask_id] * length + after
        task = make_task(options, Request(ids, length=0), index)
        return replace(task, space_at=len(before)) if is_spaced else task

    def _room_after(self, prompt_tokens: int) -> int:
        if prompt_tokens >= self.context:
            raise InputError(
                f"The prompt has {prompt_tokens} tokens, and this server's context is "
                f"{self.context}, new text included."
            )
        return self.context - prompt_tokens


class Submission:
    """One request's rows on the worker, as an event loop waits for them."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.rows: Sequence[Row] = ()

    async def follow(self, decoders: Sequence[IncrementalDecoder]) -> AsyncIterator[None]:
        """Run their rows, and yield at each change of `progress`, the last included."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        by_row = {decoder.row: decoder for decoder in decoders}

        def callback(row: Row) -> None:
            if row.error is not None or by_row[row].update():
                with suppress(RuntimeError):  # the loop has closed, after a forced exit
                    loop.call_soon_threadsafe(changed.set)

        self.rows, is_done = list(by_row), False
        self.worker.add(self.rows, callback)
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
