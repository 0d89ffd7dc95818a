"""The features' activations during one generation, by pass, layer and position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.engine.core import Core
from dlmengine.engine.generation import Generation
from dlmengine.engine.requests import Sample
from dlmengine.engine.saes import Saes, saes_by_layer
from dlmengine.engine.tasks import Call, as_requests
from dlmengine.engine.trace_page import heat_map
from dlmengine.errors import InputError, unknown
from dlmengine.layers.passes import Tokens
from dlmengine.limits import whole_number
from dlmengine.sae import SAE
from dlmengine.sae.model import keep_top
from dlmengine.steering import Pack
from dlmengine.steering.resident import SteeredLayer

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


def trace(core: Core, call: Call, prompt: Any, sae: Saes | None, top: int) -> Trace:
    requests = as_requests(prompt)
    if len(requests) != 1:
        raise InputError(f"trace follows one prompt, not {len(requests)}.")
    device = core.model.device
    if sae is not None:
        saes, poles = saes_by_layer(sae, core.model.spec), []
        top = whole_number("top", top, 1, min(each.features for each in saes.values()))
        readers = {n: _strongest(each.to(device), top) for n, each in saes.items()}
    elif call.pack is not None:
        poles = call.pack.poles
        readers = {n: _of_pack(call.pack, n, device) for n in call.pack.layers}
    else:
        raise InputError(f"trace reads a pack's features, or those of sae=. {call.no_pack}")

    task = call.task(requests[0], 0)
    row = core.start(task)
    recorder, canvas = _Recorder(row, readers), [row.policy.canvas.copy()]
    with core.scheduler(call.pack, core.room_for([task]), eager=True) as scheduler:
        scheduler.add(row)
        while rows := scheduler.admit():
            scheduler.reveal(rows, scheduler.features(rows, reader=recorder))
            canvas.append(row.policy.canvas.copy())
    row.check()
    records, ids = np.concatenate(recorder.found), np.stack(canvas)
    words = {token: _word(core, token) for token in np.union1d(ids, records["token"]).tolist()}
    return Trace(row.sample(), ids, records, poles, words)


class _Recorder:
    """The tap. It follows the steering, so it sees what the next block sees."""

    def __init__(self, row: Generation, readers: Mapping[int, Reader]) -> None:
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


def _word(core: Core, token: int) -> str:
    tokenizer = core.codec.tokenizer
    if token == core.model.spec.mask_id:
        return "░"
    if tokenizer is None or token >= len(tokenizer):
        return str(token)
    return str(tokenizer.decode([token], clean_up_tokenization_spaces=False))
