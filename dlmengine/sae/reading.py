"""What the readers of other libraries' SAEs share."""

import re
from pathlib import Path

from torch import Tensor

from dlmengine.errors import LoadError


def exactly(tensors: dict[str, Tensor], names: list[str], path: Path) -> list[Tensor]:
    """An extra tensor means extra maths, so it is refused like a missing one."""
    if name := min(set(tensors) ^ set(names), default=None):
        fault = "is missing" if name in names else "belongs to maths that dlmengine lacks"
        raise LoadError(f"{path}: the tensor {name} {fault}.")
    return [tensors[name].float().contiguous() for name in names]


def check_agree(path: Path, **stated_and_found: tuple[float | None, int]) -> None:
    for key, (stated, found) in stated_and_found.items():
        if stated and stated != found:
            raise LoadError(f"{path} has {key} {found}, so a config with {stated} is not its own.")


def batch_threshold(threshold: Tensor, b_enc: Tensor, path: Path) -> Tensor:
    """BatchTopK ranks a whole batch only in training. In use it is JumpReLU at one threshold."""
    if not threshold > 0:
        raise LoadError(f"{path} is a BatchTopK SAE saved before training gave it a threshold.")
    return threshold.expand_as(b_enc).contiguous()


def layer_of(hook: str, path: Path, is_input: bool = False) -> int:
    """The block whose output a hook name or module path means."""
    found = re.fullmatch(r"(?:\w+\.)*(?:blocks|layers?|h)\.(\d+)(?:\.hook_resid_(pre|post))?", hook)
    if not found:
        raise LoadError(f"{path} reads {hook}, which is not the residual stream between blocks.")
    layer = int(found[1]) - (is_input or found[2] == "pre")
    if layer < 0:
        raise LoadError(f"{path} reads the input of {hook}; only a block's output can be steered.")
    return layer
