"""The denoising loop over one batch."""

from collections.abc import Iterator, Sequence

from dlmengine.backbones import Backbone
from dlmengine.errors import NumericError
from dlmengine.samplers.batch import Shape, make_batch, shape_at
from dlmengine.samplers.plan import Row, plan_row
from dlmengine.samplers.settings import Sampling
from dlmengine.samplers.step import Stepper
from dlmengine.steering import Steering


class Denoiser:
    """Row i is steered by row i of the α table. Shapes shrink to fit each step."""

    stepper: Stepper

    def __init__(
        self, model: Backbone, sampling: Sampling, rows: Sequence[Row], steering: Steering | None
    ) -> None:
        self.model, self.sampling, self.rows, self.steering = model, sampling, rows, steering
        self.plans = [plan_row(row, sampling, model.spec) for row in rows]
        # The longest plans first, so that dropping finished rows is a slice.
        self.order = sorted(range(len(rows)), key=lambda i: -len(self.plans[i].moves))
        self.ticks = len(self.plans[self.order[0]].moves)
        self.size = Shape(
            len(rows), max(len(row.ids) for row in rows), max(p.widest for p in self.plans)
        )

    def shapes(self) -> Iterator[Shape]:
        """Yield each step's shape for the caller to step with, as `run` does."""
        spec = self.model.spec
        batch = make_batch(self.rows, self.plans, self.order, spec, self.size, self.ticks)
        batch = batch.to(self.model.device)
        self.stepper = Stepper(self.model, self.sampling, self.steering, batch, may_sync=True)
        for tick in range(self.ticks):
            shape = shape_at(self.plans, tick)
            if self.sampling.sampler == "analytic":
                left = int((batch.canvas == spec.mask_id).sum(1).max())
                if left == 0:
                    return
                shape = shape._replace(candidates=left)
            yield shape

    def run(self) -> Iterator[None]:
        """Take the steps, pausing after each."""
        for shape in self.shapes():
            self.stepper.step(shape)
            yield

    def finish(self) -> list[list[int]]:
        for _ in self.run():
            pass
        return self.canvases()

    def canvases(self) -> list[list[int]]:
        """The rows as they stand, in their given order and without padding."""
        batch = self.stepper.batch
        if batch.is_broken.any():
            dtype = str(self.model.dtype).removeprefix("torch.")
            cause = "Lower the steering strength" if self.steering else "Check the model's weights"
            wider = ", or use bfloat16 or float32" if dtype == "float16" else ""
            raise NumericError(f"The states or logits are not finite in {dtype}. {cause}{wider}.")
        by_row = dict(zip(self.order, batch.canvas.tolist(), strict=False))
        return [by_row[i][: len(row.ids)] for i, row in enumerate(self.rows)]
