"""What can refuse a fit before the model's weights are fetched or read."""

from collections.abc import Mapping
from typing import Any

from dlmengine.backbones.checkpoint import Checkpoint
from dlmengine.backbones.loading import choose_format, dry_run
from dlmengine.engine.devices import choose_device, choose_dtype
from dlmengine.engine.recipe import load_recipe, locate
from dlmengine.fit.corpus import check_corpus
from dlmengine.fit.memory import Budget
from dlmengine.fit.settings import FitSettings, fit_settings, likely_layers


def checked_settings(
    loading: Mapping[str, Any], changes: dict[str, Any], quick: bool
) -> FitSettings:
    """`loading` has the keywords that `Engine.load` is about to be given."""
    device = choose_device(loading.get("device"))
    dtype = choose_dtype(loading.get("dtype"), device)
    checkpoint = Checkpoint(locate(loading.get("model")), loading.get("revision"))
    outline, manifest = dry_run(checkpoint.config)
    spec, recipe = outline.spec, load_recipe(outline.spec.family)
    settings = fit_settings(recipe, spec, changes, quick)
    budget = Budget(settings, spec, likely_layers(recipe, spec, settings), device, dtype)
    budget.check(manifest.bytes(dtype, choose_format(loading.get("weights"))))
    check_corpus(settings)
    return settings
