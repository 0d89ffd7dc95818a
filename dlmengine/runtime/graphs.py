"""The backbone's passes replayed as CUDA graphs, one for each bucket of shapes.

The head and the draw stay outside, so that no sampling keyword needs a new capture.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dlmengine.layers.devices import Upload, send
from dlmengine.loading.device import free_memory
from dlmengine.runtime.assembly import Shape, lay_out, make_pass
from dlmengine.runtime.capture import Capturer
from dlmengine.runtime.lanes import Lane
from dlmengine.runtime.slots import Slots

# A GPU takes about as long over this many tokens as over one.
FREE_TOKENS = 128
MOST_WASTE = 1.5
# Preallocate the α table: resizing it invalidates captured graphs.
LEAST_ALPHA = 64, 1024


class Recording(NamedTuple):
    inputs: Tensor  # the bytes of all the arrays of a pass
    output: Tensor
    replay: Callable[[], object]


class Graphs:
    """The graphs over one set of slots. They share their memory, and are dropped together."""

    def __init__(self, slots: Slots, capturer: Callable[[torch.device], Capturer]) -> None:
        self.slots, self._new_capturer = slots, capturer
        if slots.resident is not None:
            slots.reserve_alpha(*LEAST_ALPHA)
        self._forget()

    @property
    def bytes(self) -> int:
        return self._capturer.bytes

    def features(self, lanes: Sequence[Lane], needed: Shape, beside: Sequence[Upload]) -> Tensor:
        """[wanted, d], valid until the next call. `beside` goes up with the lanes."""
        model = self.slots.model
        if self._version != self.slots.version:
            self._forget()
        fitting = [shape for shape in self.recordings if serves(shape, needed)]
        shape = min(fitting, key=lambda shape: shape.tokens, default=None)
        shape = shape or bucket(needed, model.spec.max_length)
        arrays = lay_out(lanes, shape, model.spec, True)
        if not fitting:
            self._record(shape, Upload(arrays))
        recording = self.recordings[shape]
        sent = send([Upload(arrays), *beside], model.device)
        recording.inputs.copy_(sent[: len(recording.inputs)])
        recording.replay()
        return recording.output[0, : needed.wanted]

    def _record(self, shape: Shape, first: Upload) -> None:
        model = self.slots.model
        if self.bytes > free_memory(model.device):
            self._forget()  # they hold more than half of what the model has left
        inputs, size = send([first], model.device), (1, shape.wanted, model.spec.width)
        output = torch.empty(size, device=model.device, dtype=model.dtype)
        replay = self._capturer(lambda: output.copy_(model(make_pass(first.sent, self.slots))))
        self.recordings[shape] = Recording(inputs, output, replay)

    def _forget(self) -> None:
        self.recordings: dict[Shape, Recording] = {}
        self._capturer = self._new_capturer(self.slots.model.device)
        self._version = self.slots.version


def serves(shape: Shape, needed: Shape) -> bool:
    if shape[7:] != needed[7:]:  # the switches after `is_ragged`
        return False
    if not shape.is_ragged and (needed.is_ragged or shape[:3] != needed[:3]):
        return False
    fits = all(has >= needs for has, needs in zip(shape[:6], needed[:6], strict=True))
    return fits and shape.tokens <= max(MOST_WASTE * needed.tokens, FREE_TOKENS)


def bucket(needed: Shape, max_length: int) -> Shape:
    lanes, keys = _rounded(needed.lanes, 1), min(_rounded(needed.keys, 32), max_length)
    queries = min(_rounded(needed.queries, 32), keys)
    reads = min(_rounded(needed.reads, 32), queries)
    # Attention without a mask is faster, and a full bucket needs none.
    is_ragged = needed.is_ragged or (lanes, keys, queries) != needed[:3]
    tokens = min(_rounded(needed.tokens, FREE_TOKENS), lanes * queries)
    wanted = min(_rounded(needed.wanted, FREE_TOKENS), lanes * reads)
    tokens = tokens if is_ragged else needed.tokens
    return Shape(lanes, keys, queries, reads, tokens, wanted, is_ragged, *needed[7:])


def _rounded(n: int, least: int) -> int:
    """Up to one of four sizes in each doubling, so by a quarter at most."""
    unit = 1 << max((n - 1).bit_length() - 3, 0)
    return max(-(-n // unit) * unit, least)
