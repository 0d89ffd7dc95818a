"""A report in one sentence."""

from collections.abc import Mapping
from typing import Any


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
    return sentence + "."


def _overhead(methods: Mapping[str, Any], name: str) -> Mapping[str, float] | None:
    return methods[name]["against_unsteered"] if name in methods else None


def _adds(ratio: Mapping[str, float]) -> str:
    if ratio["low"] <= 1:
        return "adds no time that this run can tell from noise"
    return f"adds {ratio['median'] - 1:.1%} to the time"
