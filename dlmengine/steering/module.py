"""`Steering`: a pack and an α table on a device, called from inside a forward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.limits import MAX_STEPS, whole_number
from dlmengine.steering import op
from dlmengine.steering.pack import Pack
from dlmengine.steering.resident import Constants, SteeredLayer
from dlmengine.steering.schedule import Schedule, Steer, alpha_table, resolve

_UNCHANGED: Any = object()


class Steering(Constants):
    """Steers hidden states in place, in any model whose width is the pack's.

    `steer` applies to every row of the batch, or is a list with one entry for each row.
    `schedule` is stretched over `steps`; a list of schedules gives each row its own.
    """

    alpha: Tensor  # [rows, steps, layers, attributes]
    row: Tensor
    step: Tensor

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
        alpha = self._table(steer, schedule)
        row = torch.arange(len(alpha), device="cpu")
        self.hold(alpha=alpha, row=row, step=torch.zeros_like(row))
        layers = {number: SteeredLayer(pack, number) for number in pack.layers}
        self._modules.update({f"layer_{number}": layer for number, layer in layers.items()})
        self._layers = layers
        op.check_once(self.alpha.device)

    @classmethod
    def _with_table(cls, pack: Pack, alpha: Tensor) -> "Steering":
        """For the engine, which compiles its own table and gives `_edit` each step's indices."""
        steering = cls(pack)
        steering.alpha = alpha
        return steering

    def forward(self, hidden: Tensor, layer: int, mask: Tensor | None = None) -> Tensor:
        """Edit the output [B, L, d] of block `layer` where `mask` [B, L] is true, and return it."""
        if layer not in self._layers:
            return hidden
        if hidden.dim() != 3 or hidden.shape[2] != self._width:
            raise InputError(f"States must be [B, L, {self._width}], not {list(hidden.shape)}.")
        if hidden.dtype not in op.DTYPES.values():
            raise InputError(f"States must be {', '.join(op.DTYPES)}, not {hidden.dtype}.")
        if hidden.device != self.alpha.device:
            raise InputError(f"The states are on {hidden.device}: move Steering there with .to().")
        batch = hidden.shape[0]
        for rows in (len(self.row), len(self.step)):
            if rows != 1 and rows != batch:
                raise InputError(f"Steering has {rows} rows, but the batch has {batch}.")
        if mask is not None and mask.shape != hidden.shape[:2]:
            raise InputError(f"mask must be {list(hidden.shape[:2])}, not {list(mask.shape)}.")
        # Even under no_grad, since a later backward pass would take the edit for the identity.
        if hidden.requires_grad:
            raise InputError("Steering has no gradient: run the model under torch.no_grad().")

        mask = None if mask is None else mask.bool()
        self._edit(hidden, layer, self.row.expand(batch), self.step.expand(batch), mask)
        if not torch.compiler.is_compiling():
            # Lets autograd notice that states it saved for a backward pass have changed.
            torch.autograd.graph.increment_version(hidden)
        return hidden

    def set_step(self, step: int | Sequence[int] | Tensor) -> None:
        """Choose the step of all rows, or of each.

        A tensor is not read back to be checked: a row whose step is out of range is left alone.
        """
        if not isinstance(step, Tensor):
            given = step if isinstance(step, Sequence) else [step]
            step = torch.tensor([whole_number("step", s, 0, self._steps - 1) for s in given])
        if step.is_floating_point() or step.dim() > 1:
            raise InputError("Steps must be whole numbers: one, or one for each row.")
        if step.numel() == len(self.step) or step.numel() == 1 < len(self.row):
            self.step.copy_(step)
        elif len(self.row) == 1:  # one steering for any batch, whose rows are at different steps
            self.step = step.to(self.step, copy=True).reshape(-1)
        else:
            raise InputError(f"Steering has {len(self.row)} rows, but got {step.numel()} steps.")

    def update(
        self,
        steer: Steer | Sequence[Steer] = _UNCHANGED,
        schedule: Schedule | Sequence[Schedule] = _UNCHANGED,
    ) -> None:
        """Copy new strengths or schedules into the same buffer: compiled code stays valid."""
        steer = self._steer if steer is _UNCHANGED else steer
        schedule = self._schedule if schedule is _UNCHANGED else schedule
        table = self._table(steer, schedule)
        if len(table) not in (1, len(self.alpha)):
            raise InputError(f"Steering was made with {len(self.alpha)} rows, not {len(table)}.")
        self.alpha.copy_(table)
        self._steer, self._schedule = steer, schedule

    def _edit(self, x: Tensor, layer: int, row: Tensor, step: Tensor, mask: Tensor | None) -> None:
        at = self._layers.get(layer)
        if at is not None:
            at.edit(x, self.alpha, row, step, mask)

    def _table(self, steer: Any, schedule: Any) -> Tensor:
        steers = list(steer) if isinstance(steer, list | tuple) and steer else [steer]
        per_row = isinstance(schedule, list | tuple) and any(
            isinstance(entry, Sequence | Mapping) or np.ndim(entry) for entry in schedule
        )
        schedules = list(schedule) if per_row else [schedule]
        rows = max(len(steers), len(schedules))
        if {len(steers), len(schedules)} - {1, rows}:
            raise InputError(f"steer has {len(steers)} rows, but schedule has {len(schedules)}.")
        doses = [
            resolve(self._pack, steers[i % len(steers)], schedules[i % len(schedules)])
            for i in range(rows)
        ]
        return torch.from_numpy(alpha_table(self._pack, doses, [self._steps] * rows))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Steering":
        """Follow a model to its device, but not to its dtype: the op reads float32."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(move, recurse)
        if not self.alpha.is_meta:
            op.check_once(self.alpha.device)
        return self
