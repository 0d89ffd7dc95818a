"""`Steering`: a pack and an α table on a device, called from inside a forward pass."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dlmengine.errors import InputError
from dlmengine.limits import MAX_BATCH_SIZE, MAX_LENGTH, MAX_STEPS, whole_number
from dlmengine.steering import op
from dlmengine.steering.attaching import Blocks, Prompt, blocks_of, check_model, wrap
from dlmengine.steering.pack import Pack
from dlmengine.steering.resident import Constants, SteeredLayer
from dlmengine.steering.schedule import Schedule, Steer, alpha_table, resolve, steers_reply

Output = TypeVar("Output", bound=Tensor | Sequence[Any])

_UNCHANGED: Any = object()
_DTYPES = (*op.DTYPES.values(), torch.float64)


class Steering(Constants):
    """Steers hidden states in place, in any model whose width is the pack's.

    `steer` applies to every row of the batch, or is a list with one entry for each row.
    `schedule` is stretched over `steps`; a list of schedules gives each row its own.
    """

    alpha: Tensor  # [rows, steps, layers, attributes]
    is_reply: Tensor  # [rows]: whether `attach` leaves the row's prompt alone
    row: Tensor
    step: Tensor  # long enough for any batch, since a captured graph keeps reading this one

    def __init__(
        self,
        pack: Pack,
        steer: Steer | Sequence[Steer] = None,
        steps: int = 1,
        schedule: Schedule | Sequence[Schedule] = "uniform",
    ) -> None:
        super().__init__()
        if not isinstance(pack, Pack):
            raise InputError(f"Steering takes a Pack, not {pack!r:.80}: use Pack.load first.")
        self._pack, self._width = pack, pack.width
        self._steps = whole_number("steps", steps, 1, MAX_STEPS)
        self._steer, self._schedule = steer, schedule
        alpha, is_reply = self._table(steer, schedule)
        row = torch.arange(len(alpha), device="cpu")
        step = row.new_zeros(len(row) if len(row) > 1 else MAX_BATCH_SIZE)
        self.hold(alpha=alpha, row=row, step=step, is_reply=is_reply)
        self._has_replies = any(
            p.positions == "reply" for a in pack.attributes.values() for p in a.poles
        )
        self._rows = len(row)  # that differ in steering or in step; 1 serves any batch
        layers = {number: SteeredLayer(pack, number) for number in pack.layers}
        self._modules.update({f"layer_{number}": layer for number, layer in layers.items()})
        self._layers = layers
        op.check_once(self.alpha.device)

    def forward(self, hidden: Output, layer: int, mask: Tensor | None = None) -> Output:
        """Edit the output [B, L, d] of block `layer` where `mask` [B, L] is true, and return it.

        The edit is in place, unless the states need a gradient. Of a tuple, the first is edited.
        """
        if layer in self._layers:
            return self._steered(hidden, layer, mask)
        if not isinstance(layer, Integral):
            raise InputError(f"layer must be a block's number, not {layer!r:.80}.")
        return hidden

    def attach(self, model: nn.Module | Blocks, prompt_length: int | None = None) -> ExitStack:
        """Steer a transformers model, or a list of blocks, until `with` ends or `.close()`.

        A pole that was trained on replies steers from the prompt's last token on. Outside
        `generate`, that is the last token of each pass, unless `prompt_length` says.
        """
        if prompt_length is not None:
            whole_number("prompt_length", prompt_length, 1, MAX_LENGTH)
        check_model(model, self._pack)
        blocks = blocks_of(model, self._width, max(self._layers))
        steered = {layer: blocks[layer] for layer in self._layers}
        devices = {
            layer: device
            for layer, block in steered.items()
            if (device := next((p.device for p in block.parameters() if not p.is_meta), None))
        }
        if devices:
            self.to(next(iter(devices.values())))
        for layer, device in devices.items():
            self._layers[layer].to(device)
            op.check_once(self._layers[layer].w_dec.device)
        prompt = Prompt(prompt_length) if self._has_replies else None
        undoing = wrap(steered, partial(self._steered, mask=None, has_beams=True, prompt=prompt))
        if prompt is not None and hasattr(model, "generate"):
            undoing.enter_context(prompt.following(model))
        return undoing

    def set_step(self, step: int | Sequence[int] | Tensor) -> None:
        """Choose the step of all rows, or of each.

        A tensor is not read back to be checked: a row whose step is out of range is left alone.
        """
        if not isinstance(step, Tensor):
            given = step if isinstance(step, Sequence) else [step]
            step = torch.tensor([whole_number("step", s, 0, self._steps - 1) for s in given])
        if step.is_floating_point() or step.dtype == torch.bool or step.dim() > 1:
            raise InputError("Steps must be whole numbers: one, or one for each row.")
        rows, count = len(self.row), step.numel()
        if rows > 1 and count not in (1, rows):
            raise InputError(f"Steering has {rows} rows, but got {count} steps.")
        whole_number("The number of steps given", count, 1, len(self.step))
        (self.step if count == 1 else self.step[:count]).copy_(step)
        self._rows = max(rows, count)

    def update(
        self,
        steer: Steer | Sequence[Steer] = _UNCHANGED,
        schedule: Schedule | Sequence[Schedule] = _UNCHANGED,
    ) -> None:
        """Copy new strengths or schedules into the same buffer: compiled code stays valid."""
        steer = self._steer if steer is _UNCHANGED else steer
        schedule = self._schedule if schedule is _UNCHANGED else schedule
        table, is_reply = self._table(steer, schedule)
        if len(table) not in (1, len(self.alpha)):
            raise InputError(f"Steering was made with {len(self.alpha)} rows, not {len(table)}.")
        self.alpha.copy_(table)
        self.is_reply.copy_(is_reply)
        self._steer, self._schedule = steer, schedule

    def _steered(
        self,
        x: Any,
        layer: int,
        mask: Tensor | None,
        has_beams: bool = False,
        prompt: Prompt | None = None,
    ) -> Any:
        if type(x) in (tuple, list) and len(x) > 0:
            return type(x)([self._steered(x[0], layer, mask, has_beams, prompt), *x[1:]])
        at = self._layers[layer]
        self._check(x, mask, at.w_dec.device)
        alpha, (row, step) = self.alpha, self._row_and_step(len(x), has_beams)
        if alpha.device != x.device:  # the model's blocks are on several devices
            alpha, row, step = (tensor.to(x.device) for tensor in (alpha, row, step))
        mask = None if mask is None else mask.bool()
        if prompt is not None:
            is_after = torch.arange(x.shape[1], device=x.device) >= prompt.last_token(x.shape[1])
            mask = is_after | ~self.is_reply.to(x.device)[row, None]
        # Even under no_grad, since a later backward pass would take an edit in place for none.
        if x.requires_grad:
            return at.edited(x, alpha, row, step, mask)
        if x.dtype == torch.float64:
            return x.copy_(at.edited(x, alpha, row, step, mask))
        at.edit(x, alpha, row, step, mask)
        if not torch.compiler.is_compiling():
            # Lets autograd notice that states it saved for a backward pass have changed.
            torch.autograd.graph.increment_version(x)
        return x

    def _check(self, x: object, mask: object, device: torch.device) -> None:
        if not isinstance(x, Tensor):
            raise InputError(
                f"States must be a tensor, or a tuple that starts with one, not {type(x).__name__}."
            )
        if x.dim() != 3 or x.shape[2] != self._width:
            raise InputError(f"States must be [B, L, {self._width}], not {list(x.shape)}.")
        if x.dtype not in _DTYPES:
            raise InputError(f"States must be {', '.join(op.DTYPES)} or float64, not {x.dtype}.")
        if x.device != device:
            raise InputError(f"The states are on {x.device}: move Steering there with .to().")
        if mask is None:
            return
        if not isinstance(mask, Tensor) or mask.device != x.device:
            raise InputError(f"mask must be a tensor on {x.device}, as the states are.")
        if mask.shape != x.shape[:2]:
            raise InputError(f"mask must be {list(x.shape[:2])}, not {list(mask.shape)}.")

    def _row_and_step(self, batch: int, has_beams: bool) -> tuple[Tensor, Tensor]:
        rows = self._rows
        if rows in (1, batch):
            # An entry for each row, so that a graph captured now sees any later `set_step`.
            step = self.step[:batch] if batch <= len(self.step) else self.step[:1].expand(batch)
            return self.row.expand(batch), step
        if not has_beams or batch % rows:
            raise InputError(f"Steering has {rows} rows, but the batch has {batch}.")
        # transformers puts the beams or samples of one prompt next to each other.
        row, step = self.row.expand(rows), self.step[:rows]
        return row.repeat_interleave(batch // rows), step.repeat_interleave(batch // rows)

    def _table(self, steer: Any, schedule: Any) -> tuple[Tensor, Tensor]:
        steers = list(steer) if isinstance(steer, list | tuple) and steer else [steer]
        per_row = isinstance(schedule, list | tuple) and any(
            isinstance(entry, Sequence | Mapping) or np.ndim(entry) for entry in schedule
        )
        schedules = list(schedule) if per_row else [schedule]
        rows = max(len(steers), len(schedules))
        if {len(steers), len(schedules)} - {1, rows}:
            raise InputError(f"steer has {len(steers)} rows, but schedule has {len(schedules)}.")
        specs = [
            resolve(self._pack, steers[i % len(steers)], schedules[i % len(schedules)])
            for i in range(rows)
        ]
        is_reply = torch.tensor([steers_reply(self._pack, own) for own in specs], device="cpu")
        return torch.from_numpy(alpha_table(self._pack, specs, [self._steps] * rows)), is_reply

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Steering":
        """Follow a model to its device, but not to its dtype: the op reads float32."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(move, recurse)
        if not self.alpha.is_meta:
            op.check_once(self.alpha.device)
        return self
