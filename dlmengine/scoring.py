"""Log-likelihoods: exact for a causal model, and a Monte Carlo lower bound for a masked one."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import comb
from numbers import Integral
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.limits import MAX_BATCH_SIZE, MAX_STEPS, whole_number
from dlmengine.runtime import Row
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.samplers.blockwise import origin
from dlmengine.samplers.policy import Move, Moves, Policy
from dlmengine.samplers.random import row_seed
from dlmengine.samplers.tokens import Draws
from dlmengine.sampling import Sampling
from dlmengine.tasks.requests import Prompt, Request
from dlmengine.tasks.task import Options, Task, make_task
from dlmengine.tasks.text import Codec

DRAWS = 32

Text = str | Sequence[int]
Scored = Text | tuple[Prompt, Text]


class Score(NamedTuple):
    log_likelihood: float
    is_greedy: bool  # whether each hidden token was the likeliest, in every pass


@dataclass(frozen=True)
class Term(Task):
    """One pass's part of a score. `ids` has masks for the whole continuation."""

    target: Sequence[int] = field(kw_only=True)
    hidden: np.ndarray = field(kw_only=True)  # positions
    visible: int = field(kw_only=True)

    def policy(self) -> Policy:
        return Scoring(self)


class Scoring(Policy):
    """One pass, which draws nothing: its tokens are given, and it reads their probabilities."""

    def __init__(self, term: Term) -> None:
        spec = term.codec.spec
        super().__init__(term.ids, term.seed, term.sampling, spec, term.rules)
        self.term, self.canvas[self.masks] = term, term.target
        self.score = Score(0.0, True)

    def moves(self) -> Moves:
        at, term = self.term.hidden, self.term
        time = len(at) / len(self.masks)
        sampled = yield Move(at, self.predictors(at), 0, 0, term.visible, time)
        is_greedy = np.array_equal(sampled.tokens, self.canvas[at])
        self.score = Score(float(sampled.scores.sum()), is_greedy)

    def decided(self, move: Move) -> np.ndarray:
        return self.canvas[move.at]

    def draw(self, logits: Tensor, draws: Draws) -> tuple[Tensor, ...]:
        scores = logits.log_softmax(1).gather(1, draws.column("token"))[:, 0]
        return logits.argmax(1), scores.to(torch.float64)

    def shown(self, move: Move) -> np.ndarray:
        ids = super().shown(move)
        if self.spec.has_mask:
            ids[move.at] = self.spec.mask_id
        return ids

    def reach(self, move: Move) -> np.ndarray | None:
        if self.spec.block is None:
            return None
        return np.minimum(_block_ends(self.term, np.arange(move.visible)), move.visible)

    @property
    def barred(self) -> tuple[int, ...]:
        return (self.spec.mask_id,) * self.spec.has_mask


def scores(
    engine: EngineProtocol,
    options: Options,
    texts: str | Sequence[Scored],
    draws: int = DRAWS,
    batch_size: int | None = None,
) -> list[Score]:
    """A text's score depends on the seed, and not on its place in the list."""
    draws = whole_number("draws", draws, 1, MAX_STEPS)
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    if options.codec.spec.noise == "random":
        raise InputError("score needs a causal or a masked model, and this one's noise is tokens.")
    # The recipe's guidance, penalty and cache are for sampling.
    own = options.sampling
    plain = Sampling(sampler=own.sampler, length=0, block=own.block, positions=own.positions)
    options = options._replace(sampling=plain)
    tasks = [_task(options, *_encoded(options.codec, item)) for item in _items(texts)]

    def rows() -> Iterator[Row]:
        for index, (task, target) in enumerate(tasks):
            for (hidden, visible), weight in _maskings(task, draws).items() if target else ():
                term = Term(**vars(task), target=target, hidden=np.array(hidden), visible=visible)
                yield Row(term, (index, weight))

    longest = max((task.size for task, _ in tasks), default=0)
    limits = engine.runner.limits(len(tasks) * draws, longest, batch_size, False)
    results = [Score(0.0, True)] * len(tasks)
    for ran in engine.runner.run(options.pack, rows(), limits):
        for row in ran:
            row.check()
            assert isinstance(row.policy, Scoring)
            (index, weight), (part, is_greedy) = row.key, row.policy.score
            total, was_greedy = results[index]
            results[index] = Score(total + weight * part, was_greedy and is_greedy)
    return results


def _maskings(task: Task, draws: int) -> dict[tuple[tuple[int, ...], int], float]:
    """The weight of each pass, by its hidden positions and how many it shows.

    Of a block's n tokens, a draw hides k, and counts n / k times their log-probabilities. The
    draws spread k evenly over 1 to n, from one random offset. A block that has no more
    maskings than there are draws gets each of them once, which gives the bound exactly.
    """
    spec, rng = task.codec.spec, random.Random(row_seed(task.seed, 0))
    at = np.arange(task.given, len(task.ids) - len(task.codec.closing))
    if not spec.has_mask:
        return {(tuple(at.tolist()), len(task.ids)): 1.0}
    ends = np.full(len(at), len(task.ids)) if spec.block is None else _block_ends(task, at)
    weights: Any = Counter()
    for end in np.unique(ends).tolist():
        block, offset, visible = at[ends == end].tolist(), rng.random(), min(end, len(task.ids))
        if 2 ** (n := len(block)) - 1 <= draws:
            every = (hidden for k in range(1, n + 1) for hidden in combinations(block, k))
            weights.update({(h, visible): 1 / len(h) / comb(n, len(h)) for h in every})
            continue
        for draw in range(draws):
            k = int((draw + offset) / draws * n) + 1
            weights[tuple(sorted(rng.sample(block, k))), visible] += n / k / draws
    return dict(weights)


def _block_ends(task: Task, positions: np.ndarray) -> np.ndarray:
    size, first = task.sampling.block or 1, origin(task.ids, task.codec.spec, task.rules)
    return positions - (positions - first) % size + size


def _task(options: Options, context: list[int], target: list[int]) -> tuple[Task, list[int]]:
    spec = options.codec.spec
    if spec.mask_id in context + target:
        raise InputError("A text to score cannot hold the mask token.")
    if not context and spec.shift:  # the first token needs a position to be predicted from
        context = [spec.end_ids[0]]
    return make_task(options, Request(context, length=max(len(target), 1))), target


def _items(texts: Any) -> Sequence[Any]:
    texts = texts.tolist() if hasattr(texts, "tolist") else texts
    if isinstance(texts, str):
        return [texts]
    if not isinstance(texts, Sequence) or (isinstance(texts, tuple) and len(texts) == 2):
        raise InputError(
            "Give a text, or a list of texts or of (context, continuation) pairs, not "
            f"{texts!r:.80}."
        )
    return [texts] if texts and isinstance(texts[0], Integral) else texts


def _encoded(codec: Codec, item: Any) -> tuple[list[int], list[int]]:
    """The context's ids and the continuation's. As text, the two are tokenized together."""
    is_pair = isinstance(item, list | tuple) and len(item) == 2
    context, text = item if is_pair and not isinstance(item[0], Integral) else ("", item)
    is_chat = isinstance(context, list) and any(isinstance(turn, Mapping) for turn in context[:1])
    if isinstance(context, str) and isinstance(text, str) and text:
        whole = codec.encode(context + text, False, False).ids
        head = codec.encode(context.rstrip(), False, False).ids if context.strip() else None
        shared = codec.opening or codec.start if head is None else commonprefix([head, whole])  # noqa: RUF071
        return whole[: len(shared)], whole[len(shared) :]
    head, checked = codec.encode(context, is_chat, False).ids, codec.encode(text, False, False)
    if isinstance(text, str):
        return head, codec.plain_ids(text)
    if checked.is_chat or not isinstance(checked.prompt, list):
        raise InputError(f"A continuation is text or token ids, not {text!r:.80}.")
    if context == "":  # ids from a tokenizer may have their own first and last tokens
        start = len(codec.opening) or int(bool(head) and checked.ids[:1] == head)
        return head, checked.ids[start:]
    return head, checked.prompt
