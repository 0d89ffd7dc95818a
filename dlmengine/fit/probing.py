"""Linear probes on every layer (the paper's C.3), and the choice of layers that they support."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dlmengine.engine import Engine
from dlmengine.fit.settings import FitSettings
from dlmengine.fit.states import noised_states, text_means, tokenized, without_sinks
from dlmengine.io.progress import progress

TEXTS_PER_POLE = 250
MASK_RATE = 0.5


def probe_accuracy(states: np.ndarray, labels: np.ndarray) -> float:
    """Five-fold accuracy of a logistic probe on [texts, d]."""
    probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    return float(cross_val_score(probe, states, labels, cv=5).mean())


def accuracy_by_layer(
    engine: Engine, texts: Mapping[str, Sequence[str]], settings: FitSettings
) -> list[float]:
    """Each text is noised once, so that no text lies on both sides of a fold."""
    spec = engine.model.spec
    parts = [part[:TEXTS_PER_POLE] for part in texts.values()]
    labels = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    rows = tokenized(engine, [text for part in parts for text in part], settings.text_tokens)
    pooled = torch.zeros(spec.depth, len(rows), spec.width)
    generator = torch.Generator().manual_seed(settings.seed)
    with progress(f"Probing {' and '.join(texts)}", len(rows), "texts") as advance:
        batches = noised_states(engine, rows, MASK_RATE, range(spec.depth), generator)
        for states in map(without_sinks, batches):
            for layer, x in states.by_layer.items():
                which, mean = text_means(states.text, x)
                pooled[layer, which.cpu()] = mean.cpu()
            advance(len(which))
    return [probe_accuracy(layer, labels) for layer in pooled.numpy()]


def best_layers(accuracy: Sequence[Sequence[float]], count: int) -> list[int]:
    """The adjacent layers that probe best on average, within the first two thirds of the model.

    Later layers probe as well or better, but leave an edit too few blocks to act through (C.3.3).
    """
    mean = np.mean(accuracy, axis=0)
    early = mean[: max(-(-2 * len(mean) // 3), count)]
    start = int(np.convolve(early, np.ones(count), "valid").argmax())
    return list(range(start, start + count))
