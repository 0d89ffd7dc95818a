"""The decoding modes compared: their speed, their passes, and what steering costs in each."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlmengine.bench.timing import ratio, turn_order
from dlmengine.bench.workload import Method, Result, Workload, run_interleaved
from dlmengine.errors import InputError

MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "prefix": {"cache": "prefix"},
    "dual": {"cache": "dual"},
    "threshold": {"threshold": 0.9},  # Fast-dLLM's
    "fast": {"fast": True},
}


def mode_workloads(base: Workload, named: Sequence[str]) -> dict[str, Workload]:
    """The default and those named or, with none named, all that change how this model decodes."""
    found = {"default": base}
    fast = base.engine.recipe.fast
    blocks: dict[str, Any] = {"block": fast["block"]} if "block" in fast else {}
    for name in [name for name in named or MODES if name != "default"]:
        # With no early stop, every mode writes as many tokens.
        keywords = blocks | MODES[name] | base.keywords
        keywords["early_stop"] = base.sampling.early_stop
        try:
            workload = Workload(base.setup, base.batch_size, **keywords)
        except InputError:
            if named:
                raise
            continue
        is_exact = base.engine.model.spec.block is not None  # then the two caches are one
        if named or (workload.sampling != base.sampling and not (is_exact and name == "dual")):
            found[name] = workload
    return found if named or len(found) > 1 else {}


def unsteered_and_fused(workload: Workload) -> dict[str, Method]:
    return {name: workload.method(name) for name in ("unsteered", "fused")}


def compare_modes(
    workloads: Mapping[str, Workload], seeds: Sequence[int], advance: Callable[[int], None]
) -> dict[str, dict[str, Any]]:
    pairs = {name: unsteered_and_fused(workload) for name, workload in workloads.items()}
    results: dict[str, list[dict[str, Result]]] = {name: [] for name in pairs}
    for pair in pairs.values():
        run_interleaved(pair, seeds[0], advance)  # a warm-up, in which any graphs are captured
    for number, seed in enumerate(seeds):
        for name in turn_order(pairs, number):
            results[name].append(run_interleaved(pairs[name], seed, advance))
    return {
        name: _summary(own, results["default"])
        | {"sampling": workloads[name].sampling.model_dump(mode="json")}
        for name, own in results.items()
    }


def _summary(
    own: Sequence[Mapping[str, Result]], default: Sequence[Mapping[str, Result]]
) -> dict[str, Any]:
    steered = [each["fused"] for each in own]
    seconds = [result.seconds for result in steered]

    def per_pass(name: str) -> list[float]:
        # Under a threshold, steering changes the number of passes too.
        return [each[name].seconds / each[name].passes for each in own]

    return {
        "tokens_per_second": sum(map(len, steered[0].tokens)) / statistics.median(seconds),
        "speed_up": ratio([each["fused"].seconds for each in default], seconds)._asdict(),
        "forward_passes": statistics.median(result.passes for result in steered),
        "steered_pass": ratio(per_pass("fused"), per_pass("unsteered"))._asdict(),
        "seconds": seconds,
    }
