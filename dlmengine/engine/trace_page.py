"""A trace as an HTML heat map, with no script and nothing to fetch."""

from collections.abc import Sequence
from html import escape

import numpy as np

# A notebook keeps its outputs, so a long run shows only some of its passes, evenly spread.
MOST_CELLS = 20_000
RISING, FALLING = "230,110,30", "50,120,220"


def heat_map(title: str, words: Sequence[Sequence[str]], values: np.ndarray) -> str:
    """`words` has a line for each of `values` [passes, positions], and one for the result."""
    passes, peak = len(values), float(abs(values).max())
    shown = np.linspace(0, passes - 1, min(max(MOST_CELLS // values.shape[1], 2), passes))
    lines = [_line(str(n), words[n], values[n], peak) for n in shown.round().astype(int)]
    lines.append(_line("end", words[-1], np.zeros(values.shape[1]), peak))
    some = f" {len(shown)} of {passes} passes are shown." if len(shown) < passes else ""
    return (
        f"<p>Activation of {escape(title)}, by pass. Full colour is {peak:.3g}.{some}</p>"
        '<div style="overflow-x:auto">'
        '<table style="border-collapse:collapse;font:12px monospace;white-space:pre">'
        f"{''.join(lines)}</table></div>"
    )


def _line(name: str, words: Sequence[str], values: np.ndarray, peak: float) -> str:
    cells = (
        f'<td title="{value:.3g}" style="padding:1px 2px;background:'
        f'rgba({RISING if value > 0 else FALLING},{abs(value) / (peak or 1):.2f})">'
        f"{escape(word).replace(chr(10), '↵')}</td>"
        for word, value in zip(words, values.tolist(), strict=True)
    )
    return f"<tr><th>{name}</th>{''.join(cells)}</tr>"
