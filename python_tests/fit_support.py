"""A corpus and settings that take a tiny checkpoint through the whole pipeline in seconds."""

import json
import random

from dlmengine.fit.settings import fit_settings

LETTERS = {"early": "abcdef ", "late": "uvwxyz ", "other": "klmnop "}
SMALL = {
    "features": 64,
    "sae_steps": 24,
    "sae_batch": 128,
    "text_tokens": 24,
    "texts_per_pole": 45,
    "features_per_pole": 5,
    "prompts": ["a b", "so"],
    "sampling": {"length": 8, "steps": 4},
    "dynamics_samples": 6,
    "blocks": 2,
    "calibration_samples": 3,
    "sensitivity_samples": 4,
}


def corpus_rows(count=60, labels=tuple(LETTERS)):
    """Each label's texts have letters of their own."""
    rng = random.Random(0)
    return [
        {"text": "".join(rng.choices(LETTERS[label], k=20)).strip(), "label": label}
        for _ in range(count)
        for label in labels
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def small_settings(engine, corpus, attribute=(), **changes):
    attributes = {"letters": {"poles": ["early", "late"], "corpus": str(corpus), **dict(attribute)}}
    changes = SMALL | {"attributes": attributes} | changes
    return fit_settings(engine.recipe, engine.model.spec, changes, quick=True)
