"""A rough forecast of a fit's time and disk, from a moment's timing on this device."""

import shutil
import time
from pathlib import Path
from typing import NamedTuple

import torch

from dlmengine.engine import Engine
from dlmengine.errors import InputError
from dlmengine.fit.corpus import Corpus
from dlmengine.fit.features import MASK_RATES
from dlmengine.fit.settings import FitSettings
from dlmengine.fit.states import states_of, tokenized
from dlmengine.runtime import Row
from dlmengine.tasks.requests import Request
from dlmengine.tasks.task import make_task

TYPICAL_RUNGS = 4
TIMED_TOKENS = 512


class Forecast(NamedTuple):
    seconds: float
    disk_bytes: int


def forecast(engine: Engine, settings: FitSettings, corpus: Corpus, layers: list[int]) -> Forecast:
    """Count every stage's work in passes of one token through one block, and time some of those."""
    spec = engine.model.spec
    deepest, attributes = max(layers) + 1, len(corpus.attributes)
    encoder = len(layers) * settings.features / (12 * spec.width)  # a block has about 12 d² weights

    work = 0.0
    if not settings.saes:
        # A training step costs about five times its encoder's product.
        work += settings.sae_steps * settings.sae_batch * (deepest / settings.reuse + 5 * encoder)
    for texts in corpus.attributes.values():
        for part in texts.fitting.values():
            mean = sum(map(len, tokenized(engine, part[:50], settings.text_tokens))) / len(
                part[:50]
            )
            work += len(part) * mean * len(MASK_RATES) * (deepest + 2 * encoder)

    options = engine.options(seed=0, keywords=settings.sampling)
    policy = Row(make_task(options, Request(settings.prompts[0]), 0)).policy
    poles = len(settings.measured_poles or ()) or 2 * attributes
    samples = 1.5 * settings.dynamics_samples
    samples += settings.calibration_samples * (1 + poles * 2 * TYPICAL_RUNGS)
    if settings.sensitivity:
        samples += settings.sensitivity_samples * (1 + poles * 1.5 * (settings.blocks + 1))
    work += (
        1.5 * samples * policy.expected_passes * len(policy.canvas) * spec.depth
    )  # with head and judges

    dictionaries = 0 if settings.saes else len(layers) * 2 * settings.features * spec.width * 4
    means = 2 * min(settings.texts_per_pole, len(corpus.training)) * settings.features * 4
    # The SAEs, and two checkpoints with Adam's moments while one replaces the other.
    disk = 7 * dictionaries + len(layers) * means
    return Forecast(work * _seconds_per_pass(engine), disk)


def _seconds_per_pass(engine: Engine) -> float:
    spec = engine.model.spec
    length, blocks = min(64, spec.max_length), min(4, spec.depth)
    rows = [torch.zeros(length, dtype=torch.int64)] * (TIMED_TOKENS // length)
    best = float("inf")
    for _ in range(3):
        started = time.perf_counter()
        list(states_of(engine, rows, [1.0] * len(rows), [blocks - 1]))  # which waits for the device
        best = min(best, time.perf_counter() - started)
    return best / (len(rows) * length * blocks)


def check_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"This fit needs about {needed / 1e9:.1f} GB, but {folder} has {free / 1e9:.1f} GB."
        )
