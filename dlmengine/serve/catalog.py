"""The model's names: one for itself, and `NAME:POLES` for each way to steer it."""

import time
from typing import Any

from dlmengine.serve.errors import ApiError
from dlmengine.serve.service import Service
from dlmengine.steering.records import Pole
from dlmengine.steering.schedule import recommended
from dlmengine.steering.spelling import parse_steer


class Catalog:
    def __init__(self, service: Service, name: str | None) -> None:
        engine = service.engine
        self.service, self.name = service, name or engine.identity.id
        self._created = int(time.time())
        self._poles = engine.pack.poles if engine.pack else []
        short = engine.identity.id.rpartition("/")[2]
        self._names = [name] if name else [engine.identity.id, short, engine.recipe.name]

    def steering(self, model: str | None) -> dict[str, float | None]:
        """What a request's `model` asks for."""
        if model is None:
            return {}
        for name in self._names:
            if f"{model}:".startswith(f"{name}:"):
                return parse_steer([model[len(name) + 1 :]])
        message = f"There is no model {model!r:.80} here. This server has {self.name}."
        raise ApiError(404, message, "model", "model_not_found")

    def card(self, model: str) -> dict[str, Any]:
        if missing := self.steering(model).keys() - self._poles:
            message = f"There is no pole {min(missing)!r:.80} here."
            raise ApiError(404, message, "model", "model_not_found")
        return self._card(model)

    def _card(self, model: str) -> dict[str, Any]:
        card = {"id": model, "object": "model", "created": self._created, "owned_by": "dlmengine"}
        return card | {"max_model_len": self.service.context}

    def cards(self) -> list[dict[str, Any]]:
        """The first also has all that the playground needs."""
        engine, sampling = self.service.engine, self.service.sampling
        attributes = [
            {"name": name, "poles": [_pole(pole) for pole in attribute.poles]}
            for name, attribute in (engine.pack.attributes if engine.pack else {}).items()
        ]
        more = {"attributes": attributes, "fills_gaps": engine.model.spec.fills_gaps}
        first = self._card(self.name) | more | {"defaults": sampling.model_dump()}
        spelled = [pole for pole in self._poles if not set(pole) & set("=,;")]
        return [first, *(self._card(f"{self.name}:{pole}") for pole in spelled)]


def _pole(pole: Pole) -> dict[str, Any]:
    return {"name": pole.name, "recommended": recommended(pole, "uniform")}
