"""The memory that a fit needs beside the model, and how many SAEs can train at once."""

from collections.abc import Sized
from typing import NamedTuple

import torch

from dlmengine.backbones import Spec
from dlmengine.errors import InputError
from dlmengine.fit.settings import FitSettings
from dlmengine.loading.device import free_memory
from dlmengine.runtime.runner import tokens_a_pass

# States are shuffled within a buffer, since one text's tokens are much alike.
BUFFER_BATCHES = 64
BUFFER_BYTES = 1 << 30
STATES_AT_ONCE = 1 << 26  # values that one batch keeps, over all of its layers
BLOCK_WIDTHS = 24  # values that a block holds for a token, in widths: most are its MLP's
JUDGE_BYTES = 500_000_000  # of a base-sized classifier, or of GPT-2
SLACK = 1.1  # for what the allocator cannot reuse


def batch_tokens(spec: Spec, layers: int, device: torch.device) -> int:
    """How many tokens' states to take at once. It is the same for one layer as for four."""
    return min(tokens_a_pass(device), STATES_AT_ONCE // (spec.width * max(layers, 4)))


def buffer_batches(settings: FitSettings, width: int, layers: Sized) -> int:
    fitting = BUFFER_BYTES // (4 * width * len(layers) * settings.sae_batch)
    return max(min(BUFFER_BATCHES, fitting, settings.sae_steps // settings.reuse), 1)


class Budget(NamedTuple):
    """Bytes on the device, at each stage's worst moment."""

    settings: FitSettings
    spec: Spec
    layers: Sized
    device: torch.device
    dtype: torch.dtype

    def training(self, together: int) -> int:
        batch, width = self.settings.sae_batch, self.spec.width
        states, scores = 4 * batch * width, 4 * batch * self.settings.features
        buffer = buffer_batches(self.settings, width, self.layers) * states
        held = together * (6 * self._matrix + buffer)  # two matrices, with Adam's moments
        step = 4 * self._matrix + 3 * scores + 8 * states  # with every feature dead
        return held + max(step, self._reading(together))

    def selecting(self) -> int:
        count = len(self.layers)
        scores = 4 * batch_tokens(self.spec, count, self.device) * self.settings.features
        return 2 * count * self._matrix + self._reading(count) + 3 * scores

    def generating(self) -> int:
        block = BLOCK_WIDTHS * self.spec.width * self.dtype.itemsize
        judges = (1 + len(self.settings.attributes)) * JUDGE_BYTES
        return tokens_a_pass(self.device) * block + judges

    def least(self) -> int:
        training = 0 if self.settings.saes else self.training(1)
        return int(SLACK * max(training, self.selecting(), self.generating()))

    def check(self, weights: int = 0) -> None:
        """`weights` is the size of a model that is yet to be loaded."""
        needed, free = weights + self.least(), free_memory(self.device)
        if needed <= free:
            return
        model = f"with the model's {weights / 1e9:.1f} GB" if weights else "beside the model"
        advice = "--weights int8 or int4 makes the model smaller"
        if weights + SLACK * self.generating() <= free:
            advice += ", and --quick or fewer --layers the SAEs"
        raise InputError(
            f"This fit needs about {needed / 1e9:.1f} GB {model}, but {self.device} has "
            f"{free / 1e9:.1f} GB free. {advice}."
        )

    def together(self) -> int:
        """How many layers' SAEs the free memory can train at once."""
        free, counts = free_memory(self.device), range(1, len(self.layers) + 1)
        return max((n for n in counts if SLACK * self.training(n) <= free), default=1)

    @property
    def _matrix(self) -> int:
        return 4 * self.settings.features * self.spec.width

    def _reading(self, layers: int) -> int:
        """A forward pass, while the last batch's states are held as they came and in float32."""
        widths = (BLOCK_WIDTHS + 2 * layers) * self.dtype.itemsize + 2 * 4 * layers
        return batch_tokens(self.spec, layers, self.device) * self.spec.width * widths
