"""Which backbone a config asks for."""

from collections.abc import Callable
from typing import Any

from dlmengine.backbones import dit, llama, roberta
from dlmengine.backbones.base import Backbone
from dlmengine.backbones.weights import Weights
from dlmengine.errors import LoadError

Builder = Callable[[dict[str, Any], Weights], Backbone]

BUILDERS: dict[str, Builder] = {
    "roberta": roberta.build,
    "mdlm": dit.build_mdlm,
    "sedd": dit.build_sedd,
    "llada": llama.build_llada,
    "dream": llama.build_dream,
}


def builder_for(config: dict[str, Any]) -> Builder:
    # SEDD ships its training config, which names no model type.
    is_sedd = "model_type" not in config and "graph" in config
    family = "sedd" if is_sedd else str(config.get("model_type")).lower()
    if family not in BUILDERS:
        raise LoadError(
            f"config.json: model_type is {config.get('model_type')!r}. "
            f"dlmengine runs these: {', '.join(BUILDERS)}."
        )
    return BUILDERS[family]
