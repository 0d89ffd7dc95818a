"""Each family's defaults, from models/NAME/recipe.toml."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from dlmengine.errors import validate
from dlmengine.files import PathLike
from dlmengine.samplers import Rules
from dlmengine.sampling import Sampling
from dlmengine.steering.pack import FILE_NAME

DEFAULT_MODEL = "roberta"

_PACKAGE = Path(__file__).parent.parent
# Inside the package once installed, and beside it in a clone.
MODELS = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    model: str  # the hub id that `name` stands for
    chat_names: list[str] = []  # checkpoints that are tuned for chat, and do not say so by name
    tokenizer: str | None = None  # a hub id, where checkpoints ship none
    tokenizer_class: str  # used where there is no tokenizer.json
    text_start: int | None = None  # a token put before a text prompt
    sampling: Sampling
    fast: dict[str, Any]  # the keywords that `fast=True` stands for
    rules: Rules = Rules()
    config: dict[str, Any]  # the checkpoint's real shape, for random weights
    fit: dict[str, Any]  # read by `dlmengine.fit`
    sweep: dict[str, Any]  # read by `dlmengine.evaluate`

    @property
    def shipped_pack(self) -> Path | None:
        path = MODELS / self.name / FILE_NAME
        return path if path.is_file() else None


def recipe_names() -> list[str]:
    return sorted(path.parent.name for path in MODELS.glob("*/recipe.toml"))


@cache
def load_recipe(name: str) -> Recipe:
    path = MODELS / name / "recipe.toml"
    return validate(Recipe, {"name": name, **tomllib.loads(path.read_text("utf-8"))}, path)


def locate(model: PathLike | None) -> PathLike:
    """A recipe's name stands for its hub id, unless a folder has that name."""
    if model is None:
        return load_recipe(DEFAULT_MODEL).model
    if isinstance(model, str) and model in recipe_names() and not Path(model).is_dir():
        return load_recipe(model).model
    return model
