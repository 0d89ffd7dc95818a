"""Corpora: one pass over each file, keeping a bounded random sample of its texts."""

import logging
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from pydantic import BaseModel

from dlmengine.errors import InputError
from dlmengine.fit.settings import AttributeSettings, FitSettings
from dlmengine.io.files import reading
from dlmengine.io.hashing import file_digest
from dlmengine.io.hub import download
from dlmengine.io.progress import progress
from dlmengine.io.tables import folded, location, read_rows
from dlmengine.judges.models import Judge

HUB = "hf://datasets/"
LEAST_PER_POLE = 50
WITH_FEW = "From a few examples, run: dlmengine learn POLE --examples FILE --out PACK"
JUDGE_SHARE = 0.25
JUDGE_TEXTS_PER_LABEL = 500
# Labels past this many, besides the poles, only train the SAEs: the column may hold free text.
MOST_OTHER_LABELS = 20

Item = TypeVar("Item")

logger = logging.getLogger(__name__)


class AttributeTexts(BaseModel):
    fitting: dict[str, list[str]]  # by pole
    judging: dict[str, list[str]]  # by label; used for nothing else


class Corpus(BaseModel):
    attributes: dict[str, AttributeTexts]
    training: list[str]  # for the SAEs
    held_out: list[str]  # for the SAEs' figures


class Reservoir(Generic[Item]):
    """A uniform sample of a stream of unknown length."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self.size, self.rng, self.seen = size, rng, 0
        self.items: list[Item] = []

    def add(self, item: Item) -> None:
        self.seen += 1
        if len(self.items) < self.size:
            self.items.append(item)
        elif (slot := self.rng.randrange(self.seen)) < self.size:
            self.items[slot] = item

    def shuffled(self) -> list[Item]:
        distinct = list(dict.fromkeys(self.items))
        return self.rng.sample(distinct, len(distinct))


def locate(source: str) -> Path:
    if source.startswith(HUB):
        parts = source.removeprefix(HUB).split("/", 2)
        if len(parts) < 3:
            raise InputError(f"{source} names no file: write {HUB}OWNER/NAME/PATH.")
        return download("/".join(parts[:2]), parts[2], repo_type="dataset")
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {source}. One on the hub is {HUB}OWNER/NAME/PATH.")
    return path


def content_hash(source: str) -> str:
    with reading(source):
        return file_digest(locate(source))


def texts_of(
    source: str, columns: list[str], settings: FitSettings
) -> Iterator[tuple[str, str, Any]]:
    """Where each row is, its text (the first column) and the value of its last column."""
    empty = kept = 0
    for number, row in read_rows(locate(source), columns, settings.encoding):
        where, text = location(source, number), row[columns[0]]
        if isinstance(text, list | dict):
            raise InputError(f"{where}: {columns[0]} must be text, not {text!r:.60}.")
        text = "" if text is None else str(text).strip()
        if text:
            kept += 1
            # No more than this is ever tokenized.
            yield where, text[: 16 * settings.text_tokens], row[columns[-1]]
        else:
            empty += 1
    if not kept:
        raise InputError(f"{source} has no text: its {columns[0]!r} column is empty.")
    if empty:
        logger.warning("%s: left out %d rows whose text is empty.", source, empty)


def at_most(count: int, items: Iterable[Item], seed: int) -> Iterator[Item]:
    """A sample of the whole stream, in its order: a file's head may hold one label alone."""
    sample: Reservoir[tuple[int, Item]] = Reservoir(count, random.Random(seed))
    for numbered in enumerate(items):
        sample.add(numbered)
    return (item for _, item in sorted(sample.items))


def labelled(
    attribute: AttributeSettings, settings: FitSettings, device: torch.device
) -> Iterator[tuple[str, str | None]]:
    """Each text with its label. Poles match in any letter case."""
    column = attribute.score_column or attribute.label_column
    columns = [attribute.text_column, column][: 2 - attribute.label_by_judge]
    found = texts_of(attribute.corpus, columns, settings)
    if attribute.most_rows:
        found = at_most(attribute.most_rows, found, settings.seed)
    if attribute.thresholds is None:
        poles = {folded(pole): pole for pole in attribute.poles}
        names = {folded(code): name for code, name in attribute.names.items()}
        for _, text, value in found:
            # Spreadsheets and pandas turn the code 1 into 1.0.
            code = "" if value is None else folded(str(value)).removesuffix(".0")
            label = names.get(code, code)
            yield text, poles.get(folded(label), label) or None
        return

    if attribute.label_by_judge:
        found = _judged(found, attribute, device)
    high, low = attribute.thresholds
    for where, text, value in found:
        try:
            score = math.nan if value in (None, "") else float(value)
        except (TypeError, ValueError):
            raise InputError(
                f"{where}: {column} is {value!r:.40}, not a number like 0.5."
            ) from None
        yield text, attribute.poles[score <= low] if score >= high or score <= low else None


def _judged(
    found: Iterator[tuple[str, str, Any]], attribute: AttributeSettings, device: torch.device
) -> Iterator[tuple[str, str, Any]]:
    assert attribute.judge is not None
    judge = Judge(attribute.judge, None, device)
    with progress("Labelling", attribute.most_rows or 0, "texts") as advance:
        while part := list(islice(found, 256)):
            scores = judge([text for _, text, _ in part])[attribute.poles[0]]
            yield from ((where, text, s) for (where, text, _), s in zip(part, scores, strict=True))
            advance(len(part))


def check_corpus(settings: FitSettings) -> None:
    """Refuse a missing file or too few texts, with no model, and reading only as far as needed."""
    for source in settings.general:
        locate(source)
    for attribute in settings.attributes.values():
        if attribute.label_by_judge:
            texts = texts_of(attribute.corpus, [attribute.text_column], settings)
            if (count := len(list(islice(texts, 2 * LEAST_PER_POLE)))) < 2 * LEAST_PER_POLE:
                raise InputError(
                    f"{attribute.corpus} has {count} texts, and each pole needs {LEAST_PER_POLE} "
                    f"or more. {WITH_FEW}"
                )
            continue
        distinct: dict[str, set[str]] = {pole: set() for pole in attribute.poles}
        counts: Counter[str] = Counter()
        for text, label in labelled(attribute, settings, torch.device("cpu")):
            if label and (label in distinct or label in counts or len(counts) < MOST_OTHER_LABELS):
                counts[label] += 1
            if label in distinct and len(distinct[label]) < LEAST_PER_POLE:
                distinct[label].add(text)
            if all(len(part) == LEAST_PER_POLE for part in distinct.values()):
                break
        _check_poles(attribute, distinct, counts)


def _check_poles(
    attribute: AttributeSettings, distinct: Mapping[str, Sized], counts: Counter[str]
) -> None:
    listed = ", ".join(f"{label!r:.40} ({n})" for label, n in counts.most_common()) or "none"
    within = f" in a sample of {attribute.most_rows} (most_rows)" if attribute.most_rows else ""
    for pole in attribute.poles:
        if not len(distinct[pole]):
            raise InputError(
                f"{attribute.corpus} has no row labelled {pole!r}{within}. Found: {listed}."
            )
    for pole in attribute.poles:
        if (count := len(distinct[pole])) < LEAST_PER_POLE:
            raise InputError(
                f"{attribute.corpus} has {count} different texts labelled {pole!r}{within}, and "
                f"each pole needs {LEAST_PER_POLE} or more. {WITH_FEW}"
            )


def read_corpus(settings: FitSettings, device: torch.device) -> Corpus:
    rng = random.Random(settings.seed)
    pool: Reservoir[str] = Reservoir(settings.general_texts, rng)
    attributes = {
        name: _split(attribute, settings, pool, device)
        for name, attribute in settings.attributes.items()
    }
    for source in settings.general:
        for _, text, _ in texts_of(source, ["text"], settings):
            pool.add(text)

    judged = {text for a in attributes.values() for part in a.judging.values() for text in part}
    for texts in attributes.values():  # attributes may share a file
        texts.fitting = {
            p: [t for t in part if t not in judged] for p, part in texts.fitting.items()
        }
    free = [text for text in pool.shuffled() if text not in judged]
    if len(free) < 2:
        raise InputError("No text is left to train the SAEs: raise general_texts.")
    held = min(max(len(free) // 20, 1), 500)
    return Corpus(attributes=attributes, training=free[held:], held_out=free[:held])


def _split(
    attribute: AttributeSettings, settings: FitSettings, pool: Reservoir[str], device: torch.device
) -> AttributeTexts:
    size = settings.texts_per_pole + JUDGE_TEXTS_PER_LABEL
    by_label = {pole: Reservoir[str](size, pool.rng) for pole in attribute.poles}
    for text, label in labelled(attribute, settings, device):
        pool.add(text)
        if label and label not in by_label and len(by_label) < 2 + MOST_OTHER_LABELS:
            by_label[label] = Reservoir(size, pool.rng)
        if label in by_label:
            by_label[label].add(text)

    kept = {label: sample.shuffled() for label, sample in by_label.items()}
    counts = Counter({label: sample.seen for label, sample in by_label.items() if sample.seen})
    _check_poles(attribute, kept, counts)

    judging = {
        label: texts[: min(int(len(texts) * JUDGE_SHARE), JUDGE_TEXTS_PER_LABEL)]
        for label, texts in kept.items()
        if attribute.judge is None and len(texts) >= LEAST_PER_POLE
    }
    rest = {pole: kept[pole][len(judging.get(pole, ())) :] for pole in attribute.poles}
    balanced = min(settings.texts_per_pole, *map(len, rest.values()))
    return AttributeTexts(
        fitting={p: texts[:balanced] for p, texts in rest.items()}, judging=judging
    )
