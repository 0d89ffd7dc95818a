"""The models that score text: attribute judges, and GPT-2 for perplexity."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dlmengine.errors import InputError
from dlmengine.judges.hub import HubModel
from dlmengine.steering.records import JudgeSpec

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PERPLEXITY_MODEL = "openai-community/gpt2"
ZERO_SHOT_MODEL = "facebook/bart-large-mnli"


class Embedder(HubModel):
    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__(name, "AutoModel", device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Each text's mean state, at unit length."""
        found = torch.empty(len(texts), self.model.config.hidden_size)
        for chosen, inputs in self.batches(texts, 256):
            states, mask = self.model(**inputs).last_hidden_state, inputs["attention_mask"]
            found[chosen] = F.normalize((states * mask[..., None]).sum(1)).cpu()
        return found


class Classifier(HubModel):
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(name, "AutoModelForSequenceClassification", device, dtype)
        self.names: dict[int, str] = self.model.config.id2label
        self.classes = {str(i): i for i in self.names}
        self.classes |= {name.casefold(): i for i, name in self.names.items()}

    @property
    def is_zero_shot(self) -> bool:
        """A model that says whether one text follows from another can judge any label."""
        return "entailment" in self.classes

    def column(self, label: str) -> int:
        if label.casefold() not in self.classes:
            listed = ", ".join(self.names.values())
            raise InputError(f"The judge {self.name} has no {label!r}, only {listed}.")
        return self.classes[label.casefold()]

    @torch.no_grad()
    def logits(self, texts: Sequence[str], hypothesis: str | None = None) -> Tensor:
        found = torch.empty(len(texts), len(self.names), dtype=torch.float64)
        for chosen, inputs in self.batches(texts, 512, hypothesis):
            found[chosen] = self.model(**inputs).logits.cpu().double()
        return found

    def entails(self, texts: Sequence[str], label: str) -> Tensor:
        """The confidence that a label fits each text, rather than contradicts it.

        A label that ends in a full stop is the whole hypothesis.
        """
        logits = self.logits(texts, label if label.endswith(".") else f"This example is {label}.")
        yes = self.classes["entailment"]
        no = self.classes.get("contradiction", int(yes == 0))
        return (logits[:, yes] - logits[:, no]).sigmoid()


@lru_cache(maxsize=3)
def _load(kind: Any, name: str, device: torch.device, modified: tuple[int, ...]) -> Any:
    return kind(name, device)


def _shared(kind: Any, name: str, device: torch.device) -> Any:
    """Poles share a model, and a loop that verifies loads it once, unless its folder changes."""
    files = sorted(path for path in Path(name).glob("*") if path.is_file())
    return _load(kind, name, device, tuple(path.stat().st_mtime_ns for path in files))


class Judge:
    """Gives each pole's confidence for each text."""

    def __init__(self, spec: JudgeSpec, head: Tensor | None, device: torch.device) -> None:
        self.spec, self.head, self.device = spec, head, device

    @cached_property
    def _embedder(self) -> Embedder:
        return _shared(Embedder, self.spec.model, self.device)

    @cached_property
    def _classifier(self) -> Classifier:
        return _shared(Classifier, self.spec.model, self.device)

    @cached_property
    def columns(self) -> dict[str, int]:
        """Each pole's class. A label may be the class's name, in any case, or its number."""
        if self.spec.classes is not None:
            return {
                pole: self.spec.classes.index(label) for pole, label in self.spec.labels.items()
            }
        return {
            pole: self._classifier.column(label)
            for pole, label in self.spec.labels.items()
            if not self._classifier.is_zero_shot or label.casefold() in self._classifier.classes
        }

    @property
    def digests(self) -> dict[str, str]:
        """Its model's name, with a hash of that model's content."""
        return {self.spec.model: (self._classifier if self.head is None else self._embedder).digest}

    def load(self) -> None:
        """Fail now, not at the first text, if the model or a label is missing."""
        if self.columns and self.head is not None:
            _ = self._embedder

    def __call__(self, texts: Sequence[str]) -> dict[str, list[float]]:
        found = {}
        if self.columns:
            if self.head is not None:
                head = self.head.double()  # or its rounding would depend on the batch
                logits = F.linear(self._embedder(texts).double(), head[:, :-1], head[:, -1])
            else:
                logits = self._classifier.logits(texts)
            found = {pole: logits.softmax(1)[:, i] for pole, i in self.columns.items()}
        return {
            pole: (
                found[pole] if pole in found else self._classifier.entails(texts, label)
            ).tolist()
            for pole, label in self.spec.labels.items()
        }


def train_head(embeddings: Tensor, labels: Sequence[int]) -> tuple[Tensor, float]:
    """A logistic head [classes, width + 1], and its cross-validated accuracy."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_score

    # Unit-length embeddings have small entries, so the default penalty would blur every verdict.
    model = LogisticRegression(C=30, class_weight="balanced", max_iter=2000)
    accuracy = cross_val_score(model, embeddings.numpy(), labels, cv=5).mean()
    model.fit(embeddings.numpy(), labels)
    head = np.column_stack([model.coef_, model.intercept_])
    if len(head) == 1:
        head = np.concatenate([np.zeros_like(head), head])
    return torch.from_numpy(head).float(), float(accuracy)


class Perplexity(HubModel):
    unpadded = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(PERPLEXITY_MODEL, "AutoModelForCausalLM", device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> list[float]:
        """Over all tokens but the first, which has no context. Shorter texts give NaN."""
        found = torch.empty(len(texts))
        for chosen, inputs in self.batches([text or " " for text in texts], 1024):
            ids, mask = inputs["input_ids"], inputs["attention_mask"]
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
            loss = F.cross_entropy(
                logits.flatten(0, 1), ids.roll(-1, 1).flatten(), reduction="none"
            )
            loss = loss.view_as(ids)[:, :-1] * mask[:, 1:]
            found[chosen] = (loss.sum(1) / mask[:, 1:].sum(1)).exp().cpu()
        return found.tolist()


class Scorer:
    """All of a pack's judges, and GPT-2. Each model loads when it is first needed.

    `given` has judges by pole, which take the place of their attribute's own.
    """

    def __init__(
        self, attributes: Mapping[str, Any], device: torch.device, given: Mapping[str, Judge] = {}
    ) -> None:
        self.device = device
        self.judges = {
            name: Judge(attribute.judge, attribute.judge_head, device)
            for name, attribute in attributes.items()
            if attribute.judge is not None and given.keys().isdisjoint(attribute.judge.labels)
        } | dict(given)

    @property
    def poles(self) -> list[str]:
        return [pole for judge in self.judges.values() for pole in judge.spec.labels]

    def digests(self) -> dict[str, str]:
        return {name: d for judge in self.judges.values() for name, d in judge.digests.items()}

    @cached_property
    def perplexity(self) -> Perplexity:
        return Perplexity(self.device)

    def confidence(self, texts: Sequence[str]) -> dict[str, list[float]]:
        return {pole: v for judge in self.judges.values() for pole, v in judge(texts).items()}
