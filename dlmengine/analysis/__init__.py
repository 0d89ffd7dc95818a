"""When and where attributes form: the paper's measures, and the report. See docs/fitting.md."""

from dlmengine.analysis.ablation import Ablation, ablate, layer_windows
from dlmengine.analysis.effects import (
    cumulative_effect,
    effect_by_noise,
    effective_dimension,
    noise_variation,
)
from dlmengine.analysis.geometry import (
    Alignment,
    Coupling,
    couplings,
    decoder_cosines,
    feature_alignment,
    feature_overlap,
    interference_bound,
)
from dlmengine.analysis.lens import logit_lens
from dlmengine.analysis.measures import measure
from dlmengine.analysis.report.page import save_figure, write_report
from dlmengine.analysis.timing import commitment_time, emergence, masked_share
from dlmengine.fit.dynamics import block_fractions
from dlmengine.fit.probing import accuracy_by_layer
from dlmengine.fit.words import promoted_words

__all__ = [
    "Ablation",
    "Alignment",
    "Coupling",
    "ablate",
    "accuracy_by_layer",
    "block_fractions",
    "commitment_time",
    "couplings",
    "cumulative_effect",
    "decoder_cosines",
    "effect_by_noise",
    "effective_dimension",
    "emergence",
    "feature_alignment",
    "feature_overlap",
    "interference_bound",
    "layer_windows",
    "logit_lens",
    "masked_share",
    "measure",
    "noise_variation",
    "promoted_words",
    "save_figure",
    "write_report",
]
