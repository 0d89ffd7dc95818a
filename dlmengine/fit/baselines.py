"""The paper's dense directions (Table 22), from each text's mean state."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression


def directions(first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
    """Unit vectors that point toward the first pole, given [texts, d] for each."""
    states = np.concatenate([first, second]).astype(np.float64)
    states -= states.mean(0)
    states /= max(states.std(), 1e-12)  # one factor for all columns, so that directions are kept
    is_first = np.arange(len(states)) < len(first)
    contrast = states[is_first].mean(0) - states[~is_first].mean(0)
    component = PCA(1, random_state=0).fit(states).components_[0]
    found = {
        "contrastive": contrast,
        "probe": LogisticRegression(max_iter=2000).fit(states, is_first).coef_[0],
        "pca": component if component @ contrast >= 0 else -component,
    }
    return {kind: v / max(np.linalg.norm(v), 1e-12) for kind, v in found.items()}
