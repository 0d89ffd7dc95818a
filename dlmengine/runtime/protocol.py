"""What learning, rewriting, tracing and verifying use of an `Engine`, which imports them."""

from collections.abc import Mapping
from typing import Any, Protocol

from dlmengine.backbones import Backbone
from dlmengine.io.files import PathLike
from dlmengine.loading.recipe import Recipe
from dlmengine.runtime.runner import Runner
from dlmengine.sampling import Sampling
from dlmengine.steering import Pack
from dlmengine.steering.records import ModelIdentity
from dlmengine.steering.schedule import Schedule, Steer
from dlmengine.tasks.task import Options
from dlmengine.tasks.text import Codec


class EngineProtocol(Protocol):
    model: Backbone
    identity: ModelIdentity
    recipe: Recipe
    codec: Codec
    sampling: Sampling
    runner: Runner
    pack: Pack | Any

    def options(
        self,
        steer: Steer = None,
        schedule: Schedule = "uniform",
        seed: int | None = None,
        pack: PathLike | Pack | None = None,
        keywords: Mapping[str, Any] | None = None,
    ) -> Options: ...
