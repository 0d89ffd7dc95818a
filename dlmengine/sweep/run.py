"""The paper's Table 3: methods × attribute combinations × strengths."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from dlmengine.engine import Engine
from dlmengine.errors import InputError, unknown, validate
from dlmengine.io.files import write_json
from dlmengine.io.log import locked
from dlmengine.io.migrations import newest_format, read_stored
from dlmengine.judges.models import PERPLEXITY_MODEL, Scorer
from dlmengine.judges.poles import named_judge
from dlmengine.limits import MAX_STRENGTH
from dlmengine.steering.pack import BASELINES, Pack
from dlmengine.steering.records import Pole
from dlmengine.steering.schedule import SCHEDULES, recommended, resolve
from dlmengine.sweep.metrics import Gates, Summary, interference, summarize
from dlmengine.sweep.trials import Condition, Evaluator, rounded, shift_length

METHODS = (*SCHEDULES, *BASELINES, "prompt")
MOST_TARGETS = 6
TEXTS_KEPT = 5
# Without given strengths, each method gets these multiples of its recommended one.
MULTIPLES = (0.4, 0.65, 1, 1.6, 2.5)

# Table 23's wording, in its order.
PHRASES = {
    "positive": "in positive sentiment",
    "negative": "in negative sentiment",
    "sports": "about sports",
    "business": "about business",
    "formal": "formally",
    "informal": "informally",
}

logger = logging.getLogger(__name__)


class SweepSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    samples: Annotated[int, Field(ge=2, le=100_000)]
    prompts: Annotated[list[str], Field(min_length=1)]
    targets: list[str]  # one pole for each attribute
    combinations: list[list[str]] | None = None  # None: every set of the targets
    methods: list[str] | None = None  # None: all that the pack can do
    strengths: list[Annotated[float, Field(gt=0, le=MAX_STRENGTH)]] | None = None
    sampling: dict[str, Any] = {}
    seed: NonNegativeInt = 0
    # The paper's gates. The second is a share of the unsteered figure.
    most_perplexity: float = 100
    least_distinct: float = 0.5


class Point(BaseModel):
    method: str
    targets: list[str]
    strength: float | None  # None for `unsteered` and `prompt`
    summary: Summary
    interference: float | None  # None when every attribute is steered
    passes: bool
    is_chosen: bool = False  # the operating point: the most control within the gates
    texts: list[str]  # the first few; they have the same prompts and seeds at every point


class Table(BaseModel):
    format: int = newest_format("sweep")
    model: str
    dtype: str
    edits: list[str]  # which name the pack's features
    settings: SweepSettings
    judges: dict[str, str]
    points: list[Point]


class _Planned(NamedTuple):
    method: str
    targets: list[str]
    strength: float | None
    condition: Condition


def sweep_settings(engine: Engine, pack: Pack, changes: dict[str, Any]) -> SweepSettings:
    """The recipe's [sweep] table with `changes`. Other attributes go toward their first pole."""
    preferred = engine.recipe.sweep["targets"]
    targets = [
        next((pole.name for pole in a.poles if pole.name in preferred), a.poles[0].name)
        for a in pack.attributes.values()
    ]
    values = engine.recipe.sweep | {"targets": targets}
    if any(layer.dense_rows for layer in pack.layers.values()):
        values["strengths"] = None  # the recipe's are on the scale of its SAEs' features
    return validate(SweepSettings, values | changes, "Sweep", InputError)


def sweep(
    engine: Engine,
    pack: Pack,
    settings: SweepSettings,
    out: Path,
    judges: str | Mapping[str, str] | None = None,
) -> Table:
    """Write out/table.json. Every sample is kept in out/samples.jsonl, and none is made twice.

    `judges` names one judge for all swept poles, or one for each of some, in place of the pack's.
    """
    plan = list(_plan(pack, settings))
    swept = dict.fromkeys(pole for entry in plan for pole in entry.targets)
    named = dict.fromkeys(swept, judges) if isinstance(judges, str) else judges or {}
    given = {pole: named_judge(pole, judge, engine.device) for pole, judge in named.items()}
    for pole, judge in given.items():
        pack.find(pole)
        judge.load()
    scorer = Scorer(pack.attributes, engine.device, given)
    if unjudged := [pole for pole in swept if pole not in scorer.poles]:
        raise InputError(
            f"{pack.name} has no judge for {unjudged[0]!r}. Name one with --judge "
            f"{unjudged[0]}=MODEL:LABEL or --judge zero-shot, or choose other --combinations."
        )
    # Interference is measured on each attribute's first pole that has a judge.
    judged = {pack.find(pole)[0]: pole for pole in reversed(pack.poles) if pole in scorer.poles}
    with locked(out):
        log = out / "samples.jsonl"
        evaluator = Evaluator(
            engine, scorer, log, settings.prompts, settings.sampling, settings.seed
        )
        results = evaluator.run([entry.condition for entry in plan], settings.samples, "Sweeping")

        plain = summarize(results[0], plan[0].targets)
        gates = Gates(settings.most_perplexity, settings.least_distinct * plain.distinct)
        points = []
        best: dict[tuple[str, ...], list[Point]] = {}
        for (method, targets, strength, _), scored in zip(plan, results, strict=True):
            summary = summarize(scored, targets)
            steered = {pack.find(pole)[0] for pole in targets}
            others = [judged[name] for name in pack.attributes if name in judged.keys() - steered]
            point = Point(
                method=method,
                targets=targets,
                strength=strength,
                summary=summary,
                interference=interference(summary, plain, others),
                passes=gates.passed_by(summary),
                texts=[sample.text for sample in scored[:TEXTS_KEPT]],
            )
            points.append(point)
            best.setdefault((method, *targets), []).append(point)
        for candidates in best.values():
            max(candidates, key=_merit).is_chosen = True

        names = {name: str(judge.spec) for name, judge in scorer.judges.items()}
        table = Table(
            model=engine.identity.id,
            dtype=str(engine.dtype).removeprefix("torch."),
            edits=pack.edit_digests(),
            settings=settings,
            judges=names | {"perplexity": PERPLEXITY_MODEL},
            points=points,
        )
        write_json(out / "table.json", table.model_dump(mode="json"))
    return table


def load_table(folder: Path) -> Table:
    path = folder / "table.json"
    return validate(Table, read_stored(path, "sweep"), path)


def _merit(point: Point) -> tuple[bool, float]:
    """Where no strength passes the gates, the most fluent stands in, marked as failing."""
    return point.passes, point.summary.control if point.passes else -point.summary.perplexity


def _plan(pack: Pack, settings: SweepSettings) -> Iterator[_Planned]:
    sets = settings.combinations
    if sets is None:
        targets = settings.targets
        if len(targets) > MOST_TARGETS:
            raise InputError(f"{len(targets)} attributes have too many combinations: name some.")
        sets = [list(c) for n in range(len(targets)) for c in combinations(targets, n + 1)]
    for poles in sets:
        attributes = [pack.find(pole)[0] for pole in poles]
        if len(set(attributes)) < len(poles):
            raise InputError(f"{'+'.join(poles)} steers one attribute twice.")
    if strange := [method for method in settings.methods or () if method not in METHODS]:
        raise unknown("method", strange[0], METHODS)

    dense: dict[str, Pack] = {}
    left_out: dict[str, str] = {}
    for poles in sets:
        yield _Planned("unsteered", poles, None, Condition(pack, {}, label="unsteered"))
        for method in settings.methods or METHODS:
            if method.endswith("+e") and len(poles) == 1 and not settings.methods:
                continue  # one attribute has no ratio to balance
            try:
                if method in BASELINES and method not in dense:
                    dense[method] = pack.baseline(method)
                yield from _conditions(pack, dense.get(method), method, poles, settings)
            except InputError as lacking:
                if settings.methods:
                    raise
                left_out.setdefault(method, str(lacking))
    for method, reason in left_out.items():
        logger.info("Leaving out %s. %s", method, reason)


def _conditions(
    pack: Pack, dense: Pack | None, method: str, poles: list[str], settings: SweepSettings
) -> list[_Planned]:
    if method == "prompt":
        if not all(settings.prompts):
            raise InputError("Unconditional samples have no prompt to put an instruction in.")
        condition = Condition(pack, {}, prefix=instruction(poles), label=method)
        return [_Planned(method, poles, None, condition)]
    steering, schedule = (dense, "uniform") if dense else (pack, method)
    resolve(steering, dict.fromkeys(poles, 1.0), schedule)  # raises if the pack cannot
    return [
        _Planned(
            method, poles, s, Condition(steering, dict.fromkeys(poles, s), schedule, "", method)
        )
        for s in settings.strengths or _default_strengths(pack, dense, schedule, poles)
    ]


def _default_strengths(
    pack: Pack, dense: Pack | None, schedule: str, poles: Sequence[str]
) -> list[float]:
    """Strengths around the recommended. For a dense vector, those that move states as far."""
    mode = schedule.removesuffix("+e")
    measured: dict[str, Pole] = {}
    for name in poles:
        attribute, side = pack.find(name)
        measured[attribute] = pack.attributes[attribute].poles[side]
    advised = np.array([recommended(pole, mode) for pole in measured.values()])
    if dense:
        advised *= [shift_length(pack, name) / shift_length(dense, name) for name in measured]
    if schedule.endswith("+e"):
        stars = np.array([pole.calibration[mode].alpha_star for pole in measured.values()])
        advised *= stars.max() / stars
    # With one strength for all, the most sensitive pole decides when the text breaks.
    return [rounded(advised.min() * factor) for factor in MULTIPLES]


def instruction(poles: Sequence[str]) -> str:
    known = [phrase for pole, phrase in PHRASES.items() if pole in poles]
    others = [f"about {pole}" for pole in poles if pole not in PHRASES]
    return f"Write {' '.join(known + others)}: "
