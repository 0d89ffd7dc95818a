"""The samplers, one policy a file, and the drawing of tokens that they share."""

from dlmengine.samplers.analytic import Analytic
from dlmengine.samplers.ancestral import Ancestral
from dlmengine.samplers.block import Block
from dlmengine.samplers.canvas import Canvas
from dlmengine.samplers.causal import Causal
from dlmengine.samplers.confidence import Confidence
from dlmengine.samplers.policy import Move, Policy, Rules, SampledTokens

POLICIES: dict[str, type[Policy]] = {
    "ancestral": Ancestral,
    "analytic": Analytic,
    "confidence": Confidence,
    "block": Block,
    "canvas": Canvas,
    "causal": Causal,
}

__all__ = ["POLICIES", "Move", "Policy", "Rules", "SampledTokens"]
