"""The features' activations during one generation, by pass, layer and position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.errors import InputError, unknown
from dlmengine.layers.passes import Tokens
from dlmengine.limits import whole_number
from dlmengine.loading.saes import Saes, saes_by_layer
from dlmengine.runtime import Row
from dlmengine.runtime.protocol import EngineProtocol
from dlmengine.runtime.scheduler import Taps
from dlmengine.sae import SAE
from dlmengine.sae.model import keep_top
from dlmengine.steering import Pack
from dlmengine.steering.resident import SteeredLayer
from dlmengine.tasks.requests import Sample
from dlmengine.tasks.task import Options, as_requests, make_task

RECORD = np.dtype(
    [(name, np.int32) for name in ("pass", "layer", "position", "token", "feature", "pole")]
    + [("activation", np.float32)]
)


class Reader(NamedTuple):
    """One layer's features."""

    read: Callable[[Tensor], Tensor]  # from states [N, d] to activations [N, K]
    ids: np.ndarray  # [K]
    poles: np.ndarray  # [K]: each one's place among the pack's poles, or -1


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What `Engine.trace` returns. A notebook shows it as a heat map."""

    sample: Sample
    canvas: np.ndarray  # [passes + 1, positions]: the ids before each pass, and after the last
    _records: np.ndarray  # of RECORD, without the activations that are zero
    _poles: Sequence[str]
    _words: Mapping[int, str]  # by token id

    def table(self) -> dict[str, np.ndarray]:
        """Columns for `pandas.DataFrame`, with a row for each activation that is not zero."""
        columns = {name: self._records[name] for name in RECORD.names or ()}
        tokens, places = np.unique(columns["token"], return_inverse=True)
        return columns | {
            "token": np.array([self._words[token] for token in tokens], object)[places],
            "pole": np.array([*self._poles, ""], object)[columns["pole"]],
        }

    def activations(
        self, pole: str | None = None, layer: int | None = None, feature: int | None = None
    ) -> np.ndarray:
        """[passes, positions]: the sum over the features that match all that is given."""
        if pole is not None and pole not in self._poles:
            raise unknown("pole", pole, self._poles)
        place = None if pole is None else self._poles.index(pole)
        records = self._records
        for name, value in (("pole", place), ("layer", layer), ("feature", feature)):
            records = records if value is None else records[records[name] == value]
        total = np.zeros_like(self.canvas[1:], np.float32)
        np.add.at(total, (records["pass"], records["position"]), records["activation"])
        return total

    def html(
        self, pole: str | None = None, layer: int | None = None, feature: int | None = None
    ) -> str:
        """`activations` as a heat map of the tokens, with a line for each pass."""
        chosen = {"pole": pole, "layer": layer, "feature": feature}
        title = ", ".join(f"{name} {value}" for name, value in chosen.items() if value is not None)
        words = [[self._words[token] for token in line] for line in self.canvas.tolist()]
        return heat_map(title or "all features", words, self.activations(pole, layer, feature))

    def _repr_html_(self) -> str:
        return self.html(next((pole for pole in self.sample.steer if pole in self._poles), None))

    def __repr__(self) -> str:
        return f"Trace({self.sample.passes} passes, {len(self._records):,} activations)"


def trace(
    engine: EngineProtocol, options: Options, prompt: Any, sae: Saes | None, top: int
) -> Trace:
    requests = as_requests(prompt)
    if len(requests) != 1:
        raise InputError(f"trace follows one prompt, not {len(requests)}.")
    device = engine.model.device
    if sae is not None:
        saes, poles = saes_by_layer(sae, engine.model.spec), []
        top = whole_number("top", top, 1, min(each.features for each in saes.values()))
        readers = {n: _strongest(each.to(device), top) for n, each in saes.items()}
    elif options.pack is not None:
        poles = options.pack.poles
        readers = {n: _of_pack(options.pack, n, device) for n in options.pack.layers}
    else:
        raise InputError(f"trace reads a pack's features, or those of sae=. {options.no_pack}")

    task = make_task(options, requests[0], 0)
    row = Row(task)
    recorder, canvas = _Recorder(row, readers), [row.policy.canvas.copy()]
    taps = Taps(after=[recorder], all_tokens=True)
    for _ in engine.runner.run(options.pack, [row], engine.runner.limits_for([task]), taps):
        canvas.append(row.policy.canvas.copy())
    row.check()
    records, ids = np.concatenate(recorder.found), np.stack(canvas)
    words = {token: _word(engine, token) for token in np.union1d(ids, records["token"]).tolist()}
    return Trace(row.sample(), ids, records, poles, words)


class _Recorder:
    """The tap. It follows the steering, so it sees what the next block sees."""

    def __init__(self, row: Row, readers: Mapping[int, Reader]) -> None:
        self.row, self.readers = row, readers
        self.found: list[np.ndarray] = []

    def __call__(self, x: Tensor, layer: int, tokens: Tokens) -> None:
        if layer not in self.readers:
            return
        reader, policy, move = self.readers[layer], self.row.policy, self.row.move
        positions = np.arange(*move.window or (0, move.visible))
        # The first lane is the row's own. Under guidance the second has lost its prompt.
        h = reader.read(tokens.spread(x)[0, : len(positions)].float()).cpu().numpy()
        at, column = h.nonzero()
        found = np.empty(len(at), RECORD)
        found["token"] = policy.shown(move)[positions[at]]
        if policy.spec.frame is not None:
            # With a lookahead, the closing token is shown early, in another's place.
            positions[positions == move.visible - 1] = len(policy.canvas) - 1
        found["pass"], found["layer"], found["position"] = self.row.passes, layer, positions[at]
        found["feature"], found["pole"] = reader.ids[column], reader.poles[column]
        found["activation"] = h[at, column]
        self.found.append(found)


def _strongest(sae: SAE, top: int) -> Reader:
    ids = np.arange(sae.features)
    return Reader(lambda x: keep_top(sae.encode(x), top), ids, np.full_like(ids, -1))


def _of_pack(pack: Pack, number: int, device: torch.device) -> Reader:
    """A plain vector has no activation, so in its place stands the state's length along it."""
    layer = pack.layers[number]
    # The linear gate reads nothing, but its features still have their encoder.
    gated = replace(pack, gate="relu") if pack.gate == "linear" else pack
    steered = SteeredLayer(gated, number).to(device)
    dense = layer.dense_rows
    directions = F.normalize(layer.w_dec[dense]).to(device)

    ids = np.array([j for _, j in layer.features])
    poles, most = np.full_like(ids, -1), np.zeros(len(ids))
    for attribute in pack.attributes.values():
        delta = attribute.delta.get(number, layer.b_enc * 0).numpy()
        first, last = (pack.poles.index(attribute.poles[side].name) for side in (0, -1))
        poles = np.where(abs(delta) > most, np.where(delta > 0, first, last), poles)
        most = np.maximum(most, abs(delta))
        if attribute.holds:  # its vectors only put back a feature that has a row of its own
            directions[torch.from_numpy(delta[dense] != 0)] = 0

    def read(x: Tensor) -> Tensor:
        h = steered.activations(x)[0]
        assert h is not None
        h[:, dense] = x @ directions.T
        return h

    return Reader(read, ids, poles)


def _word(engine: EngineProtocol, token: int) -> str:
    tokenizer = engine.codec.tokenizer
    if token == engine.model.spec.mask_id:
        return "░"
    if tokenizer is None or token >= len(tokenizer):
        return str(token)
    return str(tokenizer.decode([token], clean_up_tokenization_spaces=False))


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
