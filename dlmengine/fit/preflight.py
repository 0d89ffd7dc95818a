"""What can refuse a fit before the model's weights are fetched or read."""

from collections.abc import Mapping
from typing import Any

from dlmengine.fit.corpus import check_corpus
from dlmengine.fit.memory import Budget
from dlmengine.fit.settings import FitSettings, fit_settings, likely_layers
from dlmengine.loading.backbone import choose_format, dry_run
from dlmengine.loading.device import choose_device, choose_dtype
from dlmengine.loading.opening import open_checkpoint


def checked_settings(
    loading: Mapping[str, Any], changes: dict[str, Any], quick: bool
) -> FitSettings:
    """`loading` has the keywords that `Engine.load` is about to be given."""
    device = choose_device(loading.get("device"))
    dtype = choose_dtype(loading.get("dtype"), device)
    names = ("model", "revision", "recipe", "mask_id", "block_size", "base")
    checkpoint, recipe = open_checkpoint(*(loading.get(name) for name in names))
    outline, manifest = dry_run(checkpoint.config)
    spec = outline.spec
    settings = fit_settings(recipe, spec, changes, quick)
    budget = Budget(settings, spec, likely_layers(recipe, spec, settings), device, dtype)
    budget.check(manifest.bytes(dtype, choose_format(loading.get("weights"))))
    check_corpus(settings)
    return settings
