"""What can refuse a fit before the model's weights are fetched or read."""

from typing import Any

from dlmengine.backbones.checkpoint import Checkpoint
from dlmengine.backbones.loading import dry_run
from dlmengine.engine.devices import choose_device, choose_dtype
from dlmengine.engine.recipe import load_recipe, locate
from dlmengine.fit.corpus import check_corpus
from dlmengine.fit.memory import Budget
from dlmengine.fit.settings import FitSettings, fit_settings, likely_layers


def checked_settings(
    model: str | None,
    revision: str | None,
    device: str | None,
    dtype: str | None,
    changes: dict[str, Any],
    quick: bool,
) -> FitSettings:
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    outline, manifest = dry_run(Checkpoint(locate(model), revision).config)
    spec, recipe = outline.spec, load_recipe(outline.spec.family)
    settings = fit_settings(recipe, spec, changes, quick)
    budget = Budget(settings, spec, likely_layers(recipe, spec, settings), place, precision)
    budget.check(manifest.parameters * precision.itemsize)
    check_corpus(settings)
    return settings
