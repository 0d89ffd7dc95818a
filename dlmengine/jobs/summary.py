"""How a job's rows fared, for each steering that was asked for."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from dlmengine.steering.schedule import Steer, named_strengths

MOST_STEERINGS = 50  # every row may have its own
MARKS = ("repetitive", "duplicate")


class Summary:
    def __init__(self) -> None:
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, steer: Steer, row: dict[str, Any]) -> None:
        terms = (p if s is None else f"{p}={s:g}" for p, s in named_strengths(steer).items())
        name = ", ".join(sorted(terms)) or "unsteered"
        if name not in self._counts and len(self._counts) >= MOST_STEERINGS:
            name = "all others"
        self._counts[name].update(
            {mark: int(row.get(mark, False)) for mark in MARKS},
            rows=1,
            tries=row["tries"],
            scored=int(row["verified"] is not None),
            verified=int(row["verified"] is True),
        )

    def lines(self) -> Iterator[str]:
        for name, counts in self._counts.items():
            rows, verified = counts["rows"], counts["verified"]
            parts = [f"{rows:,} row{'s' * (rows != 1)}"]
            if counts["scored"]:
                parts.append(f"{verified:,} verified ({verified * 100 // rows}%)")
            parts.append(f"{counts['tries'] / rows:.2f} tries on average")
            parts += [f"{counts[mark]:,} {mark}" for mark in MARKS if counts[mark]]
            yield f"{name}: {', '.join(parts)}."
