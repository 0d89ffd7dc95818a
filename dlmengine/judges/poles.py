"""Which judge scores which pole: the pack's own, or one that the caller names."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dlmengine.errors import InputError
from dlmengine.io.hashing import digest
from dlmengine.judges.models import ZERO_SHOT_MODEL, Judge
from dlmengine.steering.pack import Pack
from dlmengine.steering.records import JudgeSpec
from dlmengine.steering.schedule import Steer, named_strengths

# A callable takes texts, and gives a confidence for each, or {pole: those}.
OneJudge = str | Callable[[list[str]], Any]
Judges = OneJudge | Mapping[str, OneJudge] | None

ZERO_SHOT = "zero-shot"


class PoleJudges:
    """A judge loads when a row first needs it. `steer` is the whole call's."""

    def __init__(
        self, pack: Pack | None, judges: Judges, device: torch.device, steer: Steer = None
    ) -> None:
        for judge in judges.values() if isinstance(judges, Mapping) else [judges]:
            if not (judge is None or isinstance(judge, str) or callable(judge)):
                raise InputError(f"A judge is a model's name or a callable, not {judge!r:.80}.")
        self._pack, self._given, self._device, self._steer = pack, judges, device, steer
        self._loaded: dict[str, Callable[[list[str]], Any]] = {}
        self.names: dict[str, str] = {}  # of the loaded judges, by pole

    def poles_for(self, steer: Collection[str]) -> list[str]:
        """What a row is scored on: its steered poles or, with none, what the given judge names."""
        given = self._given
        if isinstance(given, Mapping):
            if steer and self._pack is not None:
                for pole in given:
                    self._pack.find(pole)  # or a misspelt pole would get the pack's judge
            return list(steer) or [pole for pole, judge in given.items() if judge is not None]
        if steer or given is None:
            return list(steer)
        if poles := list(named_strengths(self._steer)):
            return poles
        if callable(given):
            return ["judge"]
        if label := given.partition(":")[2].strip():
            return [label]
        raise InputError(f"An unsteered row has no pole to judge. Name a label: {given}:LABEL.")

    def digests(self) -> dict[str, str]:
        """Hashes of the loaded judges' content, by name."""
        found: dict[str, str] = {}
        for pole, judge in self._loaded.items():
            if isinstance(judge, Judge):
                found |= judge.digests
                if judge.head is not None:
                    found[f"of {pole}"] = digest([judge.spec.classes, judge.head])
        return found

    def load(self, poles: Iterable[str]) -> None:
        """Refuse a pole that has no judge, or whose judge lacks its label."""
        for pole in poles:
            if pole in self._loaded:
                continue
            judge: Any = self._given.get(pole) if isinstance(self._given, Mapping) else self._given
            if callable(judge):
                self.names[pole] = getattr(judge, "__qualname__", type(judge).__name__)
            else:
                judge = self._own(pole) if judge is None else named_judge(pole, judge, self._device)
                try:
                    judge.load()
                except InputError as error:
                    raise InputError(f"{error} {_advice(pole)}") from None
                self.names[pole] = f"{judge.spec}: {judge.spec.labels[pole]}"
            self._loaded[pole] = judge

    def __call__(
        self, texts: Sequence[str], poles: Sequence[Sequence[str]]
    ) -> list[dict[str, float]]:
        """Each text's confidence for its own poles. A judge sees only the texts that need it."""
        found: list[dict[str, float]] = [dict.fromkeys(own, 0.0) for own in poles]
        for judge in {id(judge): judge for judge in self._loaded.values()}.values():
            judged = {pole for pole, its in self._loaded.items() if its is judge}
            rows = [i for i, own in enumerate(poles) if judged.intersection(own)]
            if not rows:
                continue
            verdict = judge([texts[i] for i in rows])
            for pole in judged.intersection(pole for i in rows for pole in poles[i]):
                for i, value in zip(rows, self._checked(verdict, pole, len(rows)), strict=True):
                    if pole in found[i]:
                        found[i][pole] = value
        return found

    def _checked(self, verdict: Any, pole: str, count: int) -> list[float]:
        given: Any = verdict.get(pole) if isinstance(verdict, Mapping) else verdict
        try:
            values = np.asarray(given.tolist() if hasattr(given, "tolist") else given, dtype=float)
        except (TypeError, ValueError):
            values = np.empty(0)
        if values.shape != (count,) or not ((values >= 0) & (values <= 1)).all():
            raise InputError(
                f"The judge {self.names[pole]} must give {pole!r} a number from 0 to 1 for each of "
                f"its {count} texts, not {verdict!r:.80}."
            )
        return values.tolist()

    def _own(self, pole: str) -> Judge:
        assert self._pack is not None  # or no pole could be steered
        attribute = self._pack.attributes[self._pack.find(pole)[0]]
        if attribute.judge is None or pole not in attribute.judge.labels:
            raise InputError(f"{self._pack.name} has no judge for {pole!r}. {_advice(pole)}")
        spec = attribute.judge
        if spec.model == ZERO_SHOT_MODEL:  # each label costs a pass, so ask only for this one
            spec = JudgeSpec(model=spec.model, labels={pole: spec.labels[pole]})
        for judge in self._loaded.values():
            if isinstance(judge, Judge) and judge.spec is spec:
                return judge
        return Judge(spec, attribute.judge_head, self._device)


def named_judge(pole: str, text: str, device: torch.device) -> Judge:
    """From MODEL or MODEL:LABEL."""
    model, _, label = map(str.strip, text.partition(":"))
    if not model:
        raise InputError(f"The judge {text!r:.80} names no model. {_advice(pole)}")
    model = ZERO_SHOT_MODEL if model.casefold() == ZERO_SHOT else model
    return Judge(JudgeSpec(model=model, labels={pole: label or pole}), None, device)


def parse_judges(parts: Sequence[str]) -> str | dict[str, str] | None:
    """As typed: one judge for all poles, or POLE=JUDGE for each of some."""
    if len(parts) <= 1 and "=" not in "".join(parts):
        return parts[0] if parts else None
    by_pole: dict[str, str] = {}
    for part in parts:
        pole, equals, judge = map(str.strip, part.partition("="))
        if not equals or pole in by_pole:
            raise InputError("Give one judge for all poles, or POLE=JUDGE once for each.")
        by_pole[pole] = judge
    return by_pole


def _advice(pole: str) -> str:
    return (
        f"Name a judge with --judge {pole}=MODEL:LABEL or --judge {pole}={ZERO_SHOT}:LABEL, "
        f"or in Python with judge={{{pole!r}: ...}}."
    )
