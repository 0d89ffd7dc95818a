"""Each family's defaults, from models/NAME/recipe.toml."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from dlmengine.backbones import Backbone, Spec
from dlmengine.backbones.families import RECIPE_KEY, parsed
from dlmengine.errors import InputError, validate
from dlmengine.io.files import PathLike
from dlmengine.samplers import POLICIES, Rules
from dlmengine.samplers.blockwise import Blockwise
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
    names: list[str] = []  # parts of checkpoints' names that tell it from its siblings
    # Patterns for the whole names of published checkpoints, without their owners.
    chat_models: list[str] = []
    base_models: list[str] = []
    tokenizer: str | None = None  # a hub id, where checkpoints ship none
    tokenizer_class: str  # used where there is no tokenizer.json
    text_start: int | None = None  # a token put before a text prompt
    end_of_turn: str | None = None  # if given, it and the mask are looked up in the tokenizer
    chat_template: str | None = None  # for checkpoints that have none
    template: dict[str, Any] = {}  # variables for the chat template
    sampling: Sampling
    chat_sampling: dict[str, Any] = {}  # what differs for a checkpoint that is tuned for chat
    fast: dict[str, Any]  # the keywords that `fast=True` stands for
    rules: Rules = Rules()
    learned_depths: tuple[float, float] = (0.1, 0.8)  # `learn` steers each block between these
    learned_kl: float = 0.6  # nats that a learned pole causes at a hidden token of plain text
    config: dict[str, Any]  # the checkpoint's real shape, for random weights
    fit: dict[str, Any]  # read by `dlmengine.fit`
    sweep: dict[str, Any]  # read by `dlmengine.sweep`

    @property
    def spec(self) -> Spec:
        """That of `config`."""
        return parsed(self.config).spec()

    def is_named(self, name: str) -> bool:
        is_published = name == self.name or self.is_chat_model(name) is not None
        return is_published or any(part.casefold() in name for part in self.names)

    def is_chat_model(self, name: str) -> bool | None:
        """None for a name that is not a published one."""
        for is_chat, patterns in ((True, self.chat_models), (False, self.base_models)):
            if any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in patterns):
                return is_chat
        return None

    def for_model(self, model: Backbone) -> "Recipe":
        """With the block size and the sampling settings that the checkpoint itself gives."""
        keywords = {name: v for name, v in model.defaults.items() if name in Sampling.model_fields}
        rules = {name: v for name, v in model.defaults.items() if name not in keywords}
        if self.sampling.block is not None and model.spec.block is not None:
            keywords["block"] = model.spec.block
        sampling = self.sampling.updated(keywords)
        checked = validate(Rules, self.rules.model_dump() | rules, "generation_config.json")
        return self.model_copy(update={"sampling": sampling, "rules": checked})

    def check(self, sampling: Sampling, spec: Spec) -> None:
        """Refuse the settings that this model cannot follow."""
        own, asked = self.sampling.sampler, sampling.sampler
        if asked == "analytic" and not self.rules.has_scores:
            raise InputError("The analytic sampler needs SEDD's scores, which this model lacks.")
        if asked != own and any(issubclass(POLICIES[name], Blockwise) for name in (asked, own)):
            raise InputError(f"The {asked} sampler does not fit this model's attention: use {own}.")
        if sampling.block is None and own in ("block", "canvas"):
            raise InputError("This model attends by blocks, so block cannot be off.")
        if not spec.has_mask and (sampling.guidance or sampling.positions == "masked"):
            name = "guidance" if sampling.guidance else "positions='masked'"
            raise InputError(f"{name} needs a mask token, and this model has none.")

    @property
    def shipped_pack(self) -> Path | None:
        path = MODELS / self.name / FILE_NAME
        return path if path.is_file() else None


def recipe_names() -> list[str]:
    return sorted(path.parent.name for path in MODELS.glob("*/recipe.toml"))


@cache
def load_recipe(name: str) -> Recipe:
    path = MODELS / name / "recipe.toml"
    own = tomllib.loads(path.read_text("utf-8"))
    if "like" in own:  # it takes what its last three tables lack from that recipe
        like = load_recipe(own.pop("like"))
        own |= {table: getattr(like, table) | own.get(table, {}) for table in ("fit", "sweep")}
        own.setdefault("config", like.config)
    own["config"] = own["config"] | {RECIPE_KEY: name}
    return validate(Recipe, {"name": name, **own}, path)


def locate(model: PathLike | None) -> PathLike:
    """A recipe's name stands for its hub id, unless a folder has that name."""
    if model is None:
        return load_recipe(DEFAULT_MODEL).model
    if isinstance(model, str) and model in recipe_names() and not Path(model).is_dir():
        return load_recipe(model).model
    return model
