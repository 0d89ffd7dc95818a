"""The run behind `dlmengine bench`: the paper's Table 28, and the decoding modes."""

import logging
import platform
import statistics
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch

import dlmengine
from dlmengine.bench.memory import peak_bytes
from dlmengine.bench.modes import MODES, compare_modes, mode_workloads, unsteered_and_fused
from dlmengine.bench.setup import load_setup
from dlmengine.bench.timing import ratio, turn_order
from dlmengine.bench.workload import (
    METHODS,
    PUBLISHED,
    SEED,
    TRANSFORMERS,
    Method,
    Result,
    Workload,
)
from dlmengine.errors import unknown
from dlmengine.io.progress import progress
from dlmengine.limits import MAX_BATCH_SIZE, MAX_LENGTH, MAX_STEPS, whole_number
from dlmengine.steering import op

logger = logging.getLogger(__name__)

FORMAT = 1
MAX_ROUNDS = 1_000
# Unless told, take the paper's 20 rounds, or as many as fit in these seconds, but at least 3.
PAPER_ROUNDS, MIN_ROUNDS, SECONDS = 20, 3, 90
LONG_SECONDS = 900
LEAST_CONFIDENCE = 0.9  # of an interval that is to show a difference: five rounds


def bench(
    methods: Sequence[str] = (),
    length: int | None = None,
    steps: int | None = None,
    batch_size: int = 1,
    rounds: int | None = None,
    modes: Sequence[str] = (),
    **loading: Any,
) -> dict[str, Any]:
    """Return the report that `--json` prints. `loading` is for `load_setup`.

    If any methods or modes are named, only those are timed.
    """
    for kind, names, known in (("mode", modes, MODES), ("method", methods, METHODS)):
        if wrong := [name for name in names if name not in known]:
            raise unknown(kind, wrong[0], known)
    whole_number("batch size", batch_size, 1, MAX_BATCH_SIZE)
    sampling: dict[str, Any] = {
        name: whole_number(name, value, 1, most)
        for name, value, most in (("length", length, MAX_LENGTH), ("steps", steps, MAX_STEPS))
        if value is not None
    }
    if rounds is not None:
        whole_number("rounds", rounds, 1, MAX_ROUNDS)

    setup = load_setup(**loading)
    workload = Workload(setup, batch_size, **sampling)
    wanted = methods if methods or modes else workload.methods
    by_mode = {} if methods and not modes else mode_workloads(workload, modes)
    logger.info("Checking the baselines, and timing a few steps of each method")
    chosen = {name: workload.method(name) for name in METHODS if name in wanted}
    timed = [
        *chosen.values(),
        *(m for mode in by_mode.values() for m in unsteered_and_fused(mode).values()),
    ]
    rounds = _choose_rounds(timed, rounds)
    seeds = [SEED + number for number in range(rounds)]
    total = sum(method.expected_passes for method in timed) * (rounds + 1)
    with progress("Timing", total, "forward passes") as advance:
        peaks, results = _time_methods(chosen, seeds, advance)
        compared = compare_modes(by_mode, seeds, advance)

    report = {
        "format": FORMAT,
        "machine": describe_machine(workload.device),
        "arguments": {
            **loading,
            "methods": list(chosen),
            "modes": list(by_mode),
            "length": workload.sampling.length,
            "steps": workload.steps,
            "batch_size": batch_size,
            "rounds": rounds,
        },
        "seeds": seeds,
        **describe_workload(workload),
        "methods": {
            name: _summary(name, results)
            | {"peak_bytes": peaks[name], "steering_bytes": method.steering_bytes}
            for name, method in chosen.items()
        },
        "op": workload.op_time()._asdict() if "fused" in chosen else None,
        "modes": compared,
    }
    return report | {"verdict": verdict(report)}


def describe_machine(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu = names[0] if names else platform.processor() or platform.machine()
    return {
        "device": str(device),
        "name": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "cpu": cpu,
        "threads": torch.get_num_threads(),
        "kernel": op.kernel_name(device),
        "system": platform.platform(),
        "versions": {
            "dlmengine": dlmengine.__version__,
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
            "compiler": op.extension.compiler,
        },
    }


def describe_workload(workload: Workload) -> dict[str, Any]:
    setup, engine = workload.setup, workload.engine
    spec = engine.model.spec
    steered = workload.prepare(engine, [setup.steer], SEED)[1][0]
    return {
        "model": {
            "label": setup.label,
            "revision": engine.identity.revision,
            "width": spec.width,
            "depth": spec.depth,
            "dtype": str(engine.dtype).removeprefix("torch."),
        },
        "prompt": workload.prompt,
        "sampling": workload.sampling.model_dump(mode="json") | {"steps": workload.steps},
        "steering": {
            "random_features": setup.has_random_pack,
            "steer": {spec.pole: spec.strength for spec in steered.specs},
            "selected": {str(n): len(own.features) for n, own in setup.pack.layers.items()},
            "dictionary": workload.features,
            "density": workload.density(),
        },
    }


def _choose_rounds(methods: Sequence[Method], rounds: int | None) -> int:
    """Choose the number of rounds, and say how long they will take."""
    each = sum(method.estimate() for method in methods)
    rounds = rounds or min(max(int(SECONDS / each), MIN_ROUNDS), PAPER_ROUNDS)
    total = each * (rounds + 1)
    hint = " To shorten it, use --length, --steps, --rounds, --method or --mode."
    logger.info(
        "This will take about %s (rounds: %d, after a warm-up).%s",
        timedelta(seconds=round(total)),
        rounds,
        hint if total > LONG_SECONDS else "",
    )
    return rounds


def _time_methods(
    methods: Mapping[str, Method], seeds: Sequence[int], advance: Callable[[int], None]
) -> tuple[dict[str, int], dict[str, list[Result]]]:
    """Memory is measured during the warm-up, where counting it slows nothing that is timed."""
    results: dict[str, list[Result]] = {name: [] for name in methods}
    peaks = {
        name: peak_bytes(partial(method.run, SEED, advance), method.device)
        for name, method in methods.items()
    }
    for number, seed in enumerate(seeds):
        for name in turn_order(methods, number):
            results[name].append(methods[name].run(seed, advance))
    return peaks, results


def _summary(name: str, results: Mapping[str, Sequence[Result]]) -> dict[str, Any]:
    own = results[name]
    seconds = [result.seconds for result in own]

    baseline = name.partition("-")[0] if name in PUBLISHED + TRANSFORMERS else "unsteered"

    def against(other: str) -> dict[str, float] | None:
        if other == name or other not in results:
            return None
        return ratio(seconds, [result.seconds for result in results[other]])._asdict()

    return {
        "median_seconds": statistics.median(seconds),
        "against_unsteered": against(baseline),
        "against_fused": against("fused"),
        "tokens_per_second": sum(map(len, own[0].tokens)) / statistics.median(seconds),
        "forward_passes": statistics.median(result.passes for result in own),
        "seconds": seconds,
    }


def verdict(report: Mapping[str, Any]) -> str:
    methods, modes = report["methods"], report["modes"]
    # The modes alternate at every pass, so theirs is the finer measure.
    cost = modes["default"]["steered_pass"] if modes else _overhead(methods, "fused")
    if cost is None:
        best = max(methods, key=lambda name: methods[name]["tokens_per_second"])
        speed = f"{methods[best]['tokens_per_second']:,.1f} tokens a second"
        if len(methods) == 1:
            return f"The method {best} writes {speed}."
        return f"Of these methods {best} is the fastest, at {speed}."
    sentence = f"Steering {_adds(cost)}"
    if hook := _overhead(methods, "dictionary"):
        sentence += f", while the paper's hook {_adds(hook)}"
    if len(modes) > 1:
        best = max(modes, key=lambda name: modes[name]["speed_up"]["median"])
        gain = modes[best]["speed_up"]
        if gain["low"] <= 1:
            sentence += ", and no decoding mode is clearly faster than the default"
        else:
            sentence += (
                f", and the fastest mode, {best}, is {gain['median']:.1f} times as fast as the "
                "default but changes the text"
            )
    return f"{sentence}. {_against_the_cheapest_rival(methods)}".strip()


def _against_the_cheapest_rival(methods: Mapping[str, Any]) -> str:
    # attach runs our op, and the other names are of unsteered runs.
    others = {"unsteered", "fused", "published", "transformers", "transformers-attach"}
    rivals = {name: m["against_fused"] for name, m in methods.items() if name not in others}
    if not rivals or "fused" not in methods:
        return ""
    name = min(rivals, key=lambda name: rivals[name]["median"])
    time = rivals[name]
    if time["low"] <= 1 <= time["high"] or time["confidence"] < LEAST_CONFIDENCE:
        return f"The cheapest rival, {name}, is as fast as the op, within this run's noise."
    return f"The cheapest rival, {name}, takes {time['median']:.3f} times the op's time."


def _overhead(methods: Mapping[str, Any], name: str) -> Mapping[str, float] | None:
    return methods[name]["against_unsteered"] if name in methods else None


def _adds(ratio: Mapping[str, float]) -> str:
    if ratio["low"] <= 1:
        return "adds no time that this run can tell from noise"
    return f"adds {ratio['median'] - 1:.1%} to the time"
