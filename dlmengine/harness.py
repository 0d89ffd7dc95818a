"""A steered engine as a model of EleutherAI's lm-evaluation-harness (`pip install lm-eval`)."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

from lm_eval.api.model import LM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from dlmengine.engine import Engine
from dlmengine.errors import unknown
from dlmengine.io.progress import progress
from dlmengine.samplers.random import row_seed
from dlmengine.sampling import Keywords
from dlmengine.scoring import DRAWS, Score, scores
from dlmengine.steering.schedule import Steer
from dlmengine.tasks.requests import Request

LENGTH = 256  # the harness's default
CHUNK = 64  # requests between two reports of progress
GENERATION = ("until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p")


class HarnessModel(LM):
    """`keywords` are `generate`'s, for the generation tasks. A task's own settings come first."""

    def __init__(
        self,
        engine: Engine,
        steer: Steer = None,
        *,
        seed: int = 0,
        draws: int = DRAWS,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__()
        self.engine, self.draws, self.steer, self.seed = engine, draws, steer, seed
        # The harness's prompts are plain text, and a benchmark's answer may have any word.
        self.keywords: Any = {"chat": False, "gaps": False, "ban": None, "no_repeat": 0} | keywords

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return list(self._scores([request.args for request in requests]))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        codec, windows, owners = self.engine.codec, [], []
        size = codec.spec.max_length - len(codec.opening + codec.closing) - 1
        first = (codec.opening or codec.start or codec.spec.end_ids)[0]
        for index, request in enumerate(requests):
            for window in get_rolling_token_windows(
                codec.plain_ids(request.args[0]), first, size, 1
            ):
                windows.append(make_disjoint_window(window))
                owners.append(index)
        totals = [0.0] * len(requests)
        for index, score in zip(owners, self._scores(windows), strict=True):
            totals[index] += score.log_likelihood
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        rows = [self._request(index, *request.args) for index, request in enumerate(requests)]
        texts = []
        for chunk in _chunks(rows, "Generating"):
            samples = self.engine.generate(chunk, steer=self.steer, **self.keywords)
            texts += [sample.completion or "" for sample in samples]
        return texts

    def _request(self, index: int, context: str, settings: dict[str, Any]) -> Request:
        if strange := settings.keys() - GENERATION:
            raise unknown("generation setting", min(strange), GENERATION)
        is_greedy = not settings.get("do_sample", bool(settings.get("temperature")))
        return Request(
            context,
            seed=row_seed(self.seed, index),
            length=settings.get("max_gen_toks", self.keywords.get("length", LENGTH)),
            temperature=0 if is_greedy else settings.get("temperature", 1),
            top_k=settings.get("top_k") or None,
            top_p=settings.get("top_p"),
            stop=settings.get("until"),
            early_stop=True,
        )

    def _scores(self, pairs: list[Any]) -> list[Score]:
        options = self.engine.options(self.steer, seed=self.seed)
        chunks = _chunks(pairs, "Scoring")
        return [
            score for chunk in chunks for score in scores(self.engine, options, chunk, self.draws)
        ]


def _chunks(items: list[Any], title: str) -> Iterator[list[Any]]:
    with progress(title, len(items), "requests") as advance:
        for start in range(0, len(items), CHUNK):
            yield (chunk := items[start : start + CHUNK])
            advance(len(chunk))
