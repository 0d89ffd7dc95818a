"""The report's figures in order, each with its title and how to read it."""

from collections.abc import Callable
from typing import NamedTuple

from dlmengine.analysis.report import denoising, depth, features, methods, strength
from dlmengine.analysis.report.drawing import Section
from dlmengine.analysis.report.results import Results


class Entry(NamedTuple):
    draw: Callable[[Results], Section]  # its name is the figure's
    title: str
    reading: str


SECTIONS = {
    "How hard to steer": [
        Entry(
            strength.advice,
            "Recommended strengths",
            "A pole given without a number takes these. In brackets is the judge's confidence "
            "there, on the samples that chose the strength.",
        ),
        Entry(
            strength.response,
            "Response to strength",
            "Confidence should climb past the dotted line before perplexity rises or distinct "
            "bigrams fall. Rings mark the recommended strengths, and bands are 95% intervals.",
        ),
        Entry(
            strength.alpha,
            "The α table",
            "The strength that each schedule applies in each block of steps, at its recommended "
            "setting. Only adaptive differs between layers.",
        ),
        Entry(
            strength.sensitivity,
            "Would a schedule help?",
            "The best schedule follows s / c, each block's gain over its cost in KL (dots, with "
            "95% intervals). Adaptive is the paper's stand-in for it, averaged over layers. If "
            "the dots are level within their errors, stay with uniform.",
        ),
    ],
    "Methods compared": [
        Entry(
            methods.tradeoff,
            "Control against quality",
            "Up and to the left is better. Each line is a method, its dots growing with strength, "
            "and a ring marks its most control within the quality gates.",
        ),
        Entry(
            methods.interference,
            "Interference",
            "How far the judges of the attributes not steered move, on average, at each ringed "
            "point. Shorter is better, if the confidence in the target, beside each bar, is high. "
            "Chance lengthens every bar, the more so the fewer the samples.",
        ),
        Entry(
            methods.texts,
            "Sample texts",
            "The first samples at each ringed point, not picked. A column has one prompt and one "
            "seed, so its texts differ only by the method.",
        ),
    ],
    "When attributes form": [
        Entry(
            denoising.emergence,
            "Emergence",
            "How far each pole's features have moved from their first activation, in unsteered "
            "samples that show the pole. A curve that rises early is settled early. Under a "
            "sampler that writes in blocks, later also means further right in the text.",
        ),
        Entry(
            denoising.commitment,
            "Commitment times",
            "The share of the steps by which each emergence curve reaches a level. Pale is early.",
        ),
        Entry(
            denoising.fractions,
            "Block fractions",
            "Each block's share of the features' growth. The adaptive schedule steers in "
            "proportion to these, and uniformly in a grey row, where nothing grew.",
        ),
        Entry(
            denoising.anticipation,
            "Anticipating or reacting",
            "Above the dotted line, features fire more on masks than on revealed tokens: they "
            "anticipate the text. Below it they react to what is written.",
        ),
    ],
    "Which features carry them": [
        Entry(
            features.dictionaries,
            "The SAEs",
            "Features of an SAE that explains little of the variance say little about the model.",
        ),
        Entry(
            features.effect,
            "Effect sizes",
            "Cohen's d between the two poles, summed over the strongest features. A higher curve "
            "is an attribute that shows more plainly; one that bends early rests on few features.",
        ),
        Entry(
            features.noise,
            "Effect size by noise level",
            "The selected features' effect as more of the text is masked. A level line means that "
            "they tell the poles apart throughout denoising.",
        ),
        Entry(
            features.words,
            "Promoted words",
            "The tokens that each pole's strongest features raise most in the output head. "
            "This skips the later blocks, so shallow features read less clearly.",
        ),
        Entry(
            depth.counts,
            "How many features are needed",
            "Steering at one strength with fewer or more features. Enough is where confidence "
            "levels off; more then adds only perplexity and interference.",
        ),
    ],
    "How attributes overlap": [
        Entry(
            features.coupling,
            "Coupling and its bound",
            "Near zero, two attributes push the states in unrelated directions and can be steered "
            "together. Proposition 1 bounds the grey bar at any strength; a bound past 1 says "
            "nothing, and is drawn at the edge with its value.",
        ),
        Entry(
            features.cosines,
            "Decoder cosines",
            "Each cell compares two selected features' directions. Colour outside the diagonal "
            "squares is where attributes meet, through shared or similar features.",
        ),
    ],
    "Which layers matter": [
        Entry(
            depth.probes,
            "Probing accuracy",
            "How well a linear probe tells the poles apart from each layer's mean state, on "
            "half-masked texts. A layer that reads well need not steer well.",
        ),
        Entry(
            depth.lens,
            "Logit lens",
            "How often the output head, applied to a layer, already names the token that a masked "
            "position ends up with. Predictions form where the map darkens.",
        ),
        Entry(
            depth.windows,
            "Layer windows",
            "Steering at one strength through some of the pack's layers. Compare windows of one "
            "size: a wider one also moves the states further.",
        ),
    ],
}
