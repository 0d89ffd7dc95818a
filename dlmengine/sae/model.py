"""One form that every supported SAE is converted to."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.io.files import PathLike, write_tensors

FORMAT = 1
FILE_NAME = "dlmengine_sae.safetensors"

Normalization = Literal["none", "constant_norm_rescale", "layer_norm"]


def normalize(x: Tensor, kind: Normalization) -> tuple[Tensor, Tensor | None]:
    """Return what the encoder sees, and the factor [...] by which each token's decoding grows."""
    if kind == "constant_norm_rescale":
        norm = x.norm(dim=-1)
        scale = torch.where(norm > 0, norm / x.shape[-1] ** 0.5, 1.0)
        return x / scale[..., None], scale
    if kind == "layer_norm":
        scale = x.std(dim=-1)
        return (x - x.mean(-1, keepdim=True)) / (scale[..., None] + 1e-5), scale
    return x, None


def keep_top(scores: Tensor, k: int) -> Tensor:
    values, features = scores.topk(k, sorted=False)
    return torch.zeros_like(scores).scatter_(-1, features, values.relu())


@dataclass(frozen=True, eq=False, repr=False)
class SAE:
    """A residual-stream SAE in float32. `layer` is the block whose output it reads, if known."""

    w_enc: Tensor  # [features, width]
    b_enc: Tensor  # with the subtraction of b_dec folded in
    w_dec: Tensor  # [features, width]
    b_dec: Tensor
    layer: int | None = None
    k: int | None = None  # TopK
    threshold: Tensor | None = None  # JumpReLU
    normalization: Normalization = "none"
    location: str | None = None  # what `load_sae` opens it by

    @property
    def features(self) -> int:
        return self.w_dec.shape[0]

    @property
    def width(self) -> int:
        return self.w_dec.shape[1]

    @cached_property
    def hash(self) -> str:
        digest = hashlib.sha256(f"{self.k} {self.normalization}".encode())
        for tensor in self.tensors().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def scores(self, x: Tensor) -> Tensor:
        """The pre-activations [..., features]."""
        return F.linear(normalize(x.float(), self.normalization)[0], self.w_enc, self.b_enc)

    def encode(self, x: Tensor) -> Tensor:
        """The SAE's own activations, dense: [..., features]."""
        scores = self.scores(x)
        if self.k is not None:
            return keep_top(scores, self.k)
        if self.threshold is not None:
            return scores.relu() * (scores > self.threshold)
        return scores.relu()

    def decode(self, h: Tensor, x: Tensor | None = None) -> Tensor:
        """An SAE that normalises its input needs the `x` that `h` came from, to undo that."""
        decoded = h.float() @ self.w_dec + self.b_dec
        if self.normalization == "none":
            return decoded
        if x is None:
            raise InputError(f"This SAE uses {self.normalization}, so call decode(h, x).")
        scale = normalize(x.float(), self.normalization)[1]
        assert scale is not None
        centre = x.float().mean(-1, keepdim=True) if self.normalization == "layer_norm" else 0
        return decoded * scale[..., None] + centre

    def to(self, device: torch.device | str) -> "SAE":
        moved = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def save(self, folder: PathLike) -> None:
        settings = {"layer": self.layer, "k": self.k, "normalization": self.normalization}
        write_tensors(Path(folder, FILE_NAME), self.tensors(), {"format": FORMAT, **settings})

    def tensors(self) -> dict[str, Tensor]:
        names = ("w_enc", "b_enc", "w_dec", "b_dec", "threshold")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def __repr__(self) -> str:
        return f"SAE(layer={self.layer}, width={self.width}, features={self.features}, k={self.k})"
