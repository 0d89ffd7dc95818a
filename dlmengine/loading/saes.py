"""The `sae=` of `learn` and `trace`, in any of its spellings."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dlmengine.backbones import Spec
from dlmengine.errors import InputError
from dlmengine.io.files import PathLike
from dlmengine.limits import whole_number
from dlmengine.sae import SAE, load_sae

logger = logging.getLogger(__name__)

Source = SAE | PathLike
Saes = Source | Sequence[Source] | Mapping[int, Source]


def saes_by_layer(given: Saes, spec: Spec) -> dict[int, SAE]:
    several = given if isinstance(given, list | tuple) else [given]
    pairs = given.items() if isinstance(given, Mapping) else [(None, each) for each in several]
    found: dict[int, SAE] = {}
    for named, source in pairs:
        sae = load_sae(source) if isinstance(source, str | os.PathLike) else source
        if not isinstance(sae, SAE):
            raise InputError(f"sae takes SAEs from load_sae, or where they are, not {sae!r:.80}.")
        if named is None and sae.layer is None:
            raise InputError(f"{sae} does not say which layer it reads: give {{layer: sae}}.")
        layer = whole_number(
            "An SAE's layer", sae.layer if named is None else named, 0, spec.depth - 1
        )
        if sae.width != spec.width:
            raise InputError(f"{sae} was made for another model: this one's width is {spec.width}.")
        if layer in found:
            raise InputError(f"Two of the SAEs read layer {layer}.")
        if sae.layer not in (None, layer):
            logger.warning("%s reads another layer, and is put on layer %d as asked.", sae, layer)
        found[layer] = replace(sae, layer=layer)
    if not found:
        raise InputError("sae is empty: give one or more, or leave it out.")
    return dict(sorted(found.items()))
