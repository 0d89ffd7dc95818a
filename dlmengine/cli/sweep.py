"""`dlmengine sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dlmengine.cli import options
from dlmengine.cli.output import print_table, say

if TYPE_CHECKING:
    from dlmengine.sweep.run import Point, Table

Text = str | None


@options.with_loading_flags
def sweep(
    loading: dict[str, Any],
    source: Annotated[
        Text, Argument(help="A run folder or a pack. Default: the model's own pack.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Where the samples are kept. Default: RUN/sweep, or ./sweep.")
    ] = None,
    methods: Annotated[
        Text, Option(help="Such as uniform,adaptive+e,contrastive. Default: all that the pack has.")
    ] = None,
    combinations: Annotated[
        Text, Option(help="Such as sports,positive+sports. Default: all sets of attributes.")
    ] = None,
    strengths: Annotated[
        Text, Option(help="Such as 1,2,4. Default: the recipe's, or five around the recommended.")
    ] = None,
    judge: options.Judges = None,
    samples: Annotated[int | None, Option("-n", help="Samples for each condition.")] = None,
    seed: int = 0,
    most_perplexity: Annotated[float, Option(help="The gate on median GPT-2 perplexity.")] = 100,
    least_distinct: Annotated[
        float, Option(help="The gate on distinct bigrams, as a share of the unsteered figure.")
    ] = 0.5,
) -> None:
    """Compare steering methods across strengths, and print the paper's Table 3."""
    from dlmengine.engine import Engine
    from dlmengine.errors import InputError
    from dlmengine.fit.run import MANIFEST, Run
    from dlmengine.judges.poles import parse_judges
    from dlmengine.sweep.run import sweep, sweep_settings

    judges = parse_judges(judge or [])
    given = {
        "methods": _listed(methods),
        "combinations": [_listed(poles, "+") for poles in _listed(combinations) or ()] or None,
        "strengths": _listed(strengths),
        "samples": samples,
        "seed": seed,
        "most_perplexity": most_perplexity,
        "least_distinct": least_distinct,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if source is not None and Path(source, MANIFEST).is_file():
        run = Run.open(source)
        engine = run.load_engine(**loading)
        changes |= run.settings.subset("prompts", "sampling")
        out = out or run.folder / "sweep"
    else:
        engine = Engine.load(pack=source, **loading)
    if engine.pack is None:
        raise InputError(engine.options().no_pack)
    settings = sweep_settings(engine, engine.pack, changes)
    _print(sweep(engine, engine.pack, settings, out or Path("sweep"), judges))


def _listed(text: Text, separator: str = ",") -> list[str] | None:
    return [part.strip() for part in text.split(separator)] if text else None


def _print(table: "Table") -> None:
    header = ["poles", "method", "α", "confidence (95%)", "mean", "perplexity (95%)"]
    header += ["distinct", "repeats", "interference"]
    print_table(header, [_row(point) for point in table.points if point.is_chosen])
    settings = table.settings
    say(
        f"\n{table.model} in {table.dtype}, {settings.samples} samples for each condition. "
        "Each row is the strength with the most confidence, given median perplexity under "
        f"{settings.most_perplexity:g} and distinct bigrams at {settings.least_distinct:g} of the "
        "unsteered figure or more; ! marks a row that fails those gates. Confidence is the "
        "geometric mean over the poles, beside their arithmetic mean. Tokens are drawn exactly, in "
        "float64, which raises perplexity over the paper's figures."
    )
    for name, judge in table.judges.items():
        say(f"Judge of {name}: {judge}")


def _row(point: "Point") -> list[str]:
    found = point.summary
    return [
        "+".join(point.targets),
        point.method + ("" if point.passes else " !"),
        "" if point.strength is None else f"{point.strength:g}",
        "{:.2f} ({:.2f}–{:.2f})".format(found.control, *found.control_interval),
        f"{found.arithmetic:.2f}",
        "{:.0f} ({:.0f}–{:.0f})".format(found.perplexity, *found.perplexity_interval),
        f"{found.distinct:.2f}",
        f"{found.repetition:.2f}",
        "" if point.interference is None else f"{point.interference:.2f}",
    ]
