"""From the rows' moves to a `Pass`: first as arrays on the host, which a graph can copy in."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlmengine.backbones import Spec
from dlmengine.backbones.base import noise_level
from dlmengine.layers.devices import Arrays, Upload, send
from dlmengine.layers.passes import Cached, Packing, Pass, Tokens
from dlmengine.layers.varlen import Varlen
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.rows import Row
from dlmengine.runtime.slots import SPARE_SLOT, UNSTEERED, Slot, Slots

SCORES_A_CALL = 1 << 15  # about what one more call of attention costs


class Shape(NamedTuple):
    """The sizes of a pass. The three after `lanes` are each the longest lane's."""

    lanes: int
    keys: int
    queries: int
    reads: int
    tokens: int
    wanted: int
    is_ragged: bool
    is_cached: bool
    is_steered: bool
    has_reach: bool = False


def lanes_of(row: Row, slot: Slot, is_steered: bool) -> list[Lane]:
    policy, move = row.policy, row.move
    ids, window = policy.shown(move), np.arange(*move.window or (0, move.visible))
    number = slot.number if is_steered and slot.ticks else UNSTEERED
    rest = number, min(move.clock, slot.ticks - 1), move.time, policy.reach(move), move.feedback
    lanes = [Lane(ids, window, move.read, policy.steered(ids), slot.cache_slots[0], *rest)]
    if row.lanes == 2:
        lanes.append(lanes[0]._replace(ids=policy.unprompted(ids), cache_slots=slot.cache_slots[1]))
    return lanes


def shape_of(lanes: Sequence[Lane], is_cached: bool) -> Shape:
    sizes = [(len(lane.ids), len(lane.window), len(lane.read)) for lane in lanes]
    keys, queries, reads = zip(*sizes, strict=True)
    return Shape(
        *(len(lanes), max(keys), max(queries), max(reads), sum(queries), sum(reads)),
        is_ragged=len(set(keys)) > 1 or len(set(queries)) > 1,
        is_cached=is_cached,
        is_steered=any(lane.row != UNSTEERED for lane in lanes),
        has_reach=any(lane.reach is not None for lane in lanes),
    )


def assemble(
    lanes: Sequence[Lane], is_cached: bool, slots: Slots, beside: Sequence[Upload] = ()
) -> Pass:
    """The pass on the model's device, after one copy that also takes `beside` there."""
    shape, device = shape_of(lanes, is_cached), slots.model.device
    upload = Upload(lay_out(lanes, shape, slots.model.spec))
    is_varlen = device.type != "cpu" and shape.is_ragged and not shape.has_reach
    ends = Upload(_end_to_end(lanes, is_cached) if is_varlen else {})
    if device.type != "cpu":
        send([upload, ends, *beside], device)
    run = make_pass(upload.on(device), slots)
    if is_varlen:
        keys, read = ends.sent["keys"], ends.sent.get("read")
        shown = Varlen(ends.sent["shown"], keys, shape.queries, shape.keys, read)
        wanted = Varlen(ends.sent["wanted"], keys, shape.reads, shape.keys, read)
        assert run.wanted is not None
        return run._replace(
            shown=run.shown._replace(varlen=shown), wanted=run.wanted._replace(varlen=wanted)
        )
    sizes = [(len(lane.window), len(lane.ids)) for lane in lanes]
    padding = shape.lanes * shape.queries * shape.keys - sum(map(math.prod, sizes))
    if shape.has_reach and padding > shape.lanes * SCORES_A_CALL:
        # As when a long prompt joins rows that are being written.
        return run._replace(shown=run.shown._replace(lanes=sizes))
    return run


def lay_out(lanes: Sequence[Lane], shape: Shape, spec: Spec, is_static: bool = False) -> Arrays:
    """A static shape may be larger than the lanes need, and always gives the same arrays."""
    grid = shape.lanes, shape.keys
    canvas, cache_slots = np.full(grid, spec.pad_id), np.full(grid, SPARE_SLOT)
    is_key, steered = np.zeros((2, *grid), bool)
    is_key[:, 0] = True  # in spare lanes too, or their attention would be NaN
    row, step = np.full((2, shape.lanes), UNSTEERED)
    time = np.zeros(shape.lanes)
    for b, lane in enumerate(lanes):
        end = len(lane.ids)
        canvas[b, :end], is_key[b, :end], steered[b, :end] = lane.ids, True, lane.steered
        cache_slots[b, :end], cache_slots[b, end:] = lane.cache_slots[:end], lane.cache_slots[0]
        row[b], step[b], time[b] = lane.row, lane.step, lane.time

    shown = _Selection([lane.window for lane in lanes], shape.lanes, shape.queries, shape.tokens)
    wanted = _Selection([lane.read for lane in lanes], shape.lanes, shape.reads, shape.wanted)
    shown.is_packed = shape.is_ragged
    wanted.is_packed = is_static or shape.wanted < shape.lanes * shape.reads

    arrays = {"ids": shown.of(canvas)}
    positions = spec.positions(canvas, is_key)
    is_all_steered = not is_static and all(lane.steered is True for lane in lanes)
    for name, some in (("shown", shown), ("wanted", wanted)):
        arrays[f"{name}.positions"] = some.of(positions)
        if some.is_packed:
            arrays[f"{name}.places"], arrays[f"{name}.sources"] = some.places, some.sources
        if shape.is_steered and (some.is_packed or not is_all_steered):
            arrays[f"{name}.steered"] = steered[some.lane, some.at] & some.is_real
    arrays["wanted.among"] = wanted.laid(shown.sources[wanted.lane, wanted.at - shown.at[:, :1]])
    if shape.has_reach:
        arrays |= _attention_by_blocks(lanes, shape, spec, shown, wanted)
    elif shape.is_ragged:
        arrays["sees"] = is_key[:, None, None, :]
    if spec.is_timed:
        arrays["sigma"] = noise_level(torch.from_numpy(time)).float().numpy()
    if shape.is_steered:
        arrays["row"], arrays["step"] = row, step
    if shape.is_cached:
        arrays["read"], arrays["written"] = cache_slots, shown.of(cache_slots)
        arrays["written"].ravel()[shown.count :] = SPARE_SLOT
    return arrays


def make_pass(tensors: Mapping[str, Tensor], slots: Slots) -> Pass:
    def tokens(name: str) -> Tokens:
        places = tensors.get(f"{name}.places")
        return Tokens(
            tensors[f"{name}.positions"],
            tensors.get("sees"),
            None if places is None else Packing(places, tensors[f"{name}.sources"]),
            tensors.get(f"{name}.among"),
            tensors.get(f"{name}.steered"),
            tensors.get(f"{name}.reach"),
            tensors.get(f"{name}.anchor"),
            tensors.get(f"{name}.is_canvas"),
        )

    cached = None
    if "read" in tensors:
        assert slots.cache is not None
        cached = Cached(slots.cache, tensors["written"], tensors["read"])
    taps = [partial(slots.edit, tensors["row"], tensors["step"])] if "row" in tensors else []
    shown, wanted, sigma = tokens("shown"), tokens("wanted"), tensors.get("sigma")
    return Pass(tensors["ids"], shown, sigma, wanted, cached, taps, tensors.get("feedback"))


def _end_to_end(lanes: Sequence[Lane], is_cached: bool) -> Arrays:
    """Where each lane's queries and keys start, and the slots of those keys."""
    sizes = [(0, 0, 0), *((len(lane.window), len(lane.read), len(lane.ids)) for lane in lanes)]
    arrays = dict(zip(("shown", "wanted", "keys"), np.cumsum(sizes, 0, np.int32).T, strict=True))
    if is_cached:
        arrays["read"] = np.concatenate([lane.cache_slots[: len(lane.ids)] for lane in lanes])
    return arrays


def _attention_by_blocks(
    lanes: Sequence[Lane], shape: Shape, spec: Spec, shown: "_Selection", wanted: "_Selection"
) -> Arrays:
    reach, first_read = np.ones((shape.lanes, shape.keys), int), np.zeros((shape.lanes, 1), int)
    for b, lane in enumerate(lanes):
        reach[b, : len(lane.ids)] = len(lane.ids) if lane.reach is None else lane.reach
        first_read[b] = lane.read[0]
    arrays = {}
    for name, some in (("shown", shown), ("wanted", wanted)):
        arrays[f"{name}.reach"] = reach[some.lane, some.at]
        if spec.noise == "random":  # what is read is the canvas
            arrays[f"{name}.anchor"] = np.minimum(some.at, first_read)
            arrays[f"{name}.is_canvas"] = some.laid(some.at >= first_read)
    if any(lane.feedback is not None for lane in lanes):
        feedback = np.zeros((shape.tokens, spec.width), np.float32)
        for lane, end in zip(lanes, np.cumsum([len(lane.window) for lane in lanes]), strict=True):
            if lane.feedback is not None:
                feedback[end - len(lane.feedback) : end] = lane.feedback
        arrays["feedback"] = feedback.reshape(*arrays["shown.is_canvas"].shape, -1)
    return arrays


class _Selection:
    """Some positions of each lane, both as a padded grid and end to end."""

    is_packed: bool

    def __init__(self, chosen: Sequence[np.ndarray], lanes: int, width: int, total: int) -> None:
        counts = np.zeros(lanes, np.int64)
        counts[: len(chosen)] = [len(positions) for positions in chosen]
        self.count, self.lane = int(counts.sum()), np.arange(lanes)[:, None]
        self.is_real = np.arange(width) < counts[:, None]
        first = (counts.cumsum() - counts) * (counts > 0)
        self.sources = first[:, None] + np.arange(width) * self.is_real
        self.at = np.concatenate(chosen)[self.sources] * (counts > 0)[:, None]
        self.places = np.zeros((1, total), np.int64)
        self.places[0, : self.count] = np.flatnonzero(self.is_real)

    def laid(self, grid: np.ndarray) -> np.ndarray:
        return grid.ravel()[self.places] if self.is_packed else grid

    def of(self, by_position: np.ndarray) -> np.ndarray:
        return self.laid(by_position[self.lane, self.at])
