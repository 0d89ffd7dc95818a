"""`dlmengine report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dlmengine.cli import options
from dlmengine.cli.output import say
from dlmengine.errors import InputError


@options.with_loading_flags
def report(
    loading: dict[str, Any],
    run: Annotated[Path, Argument(help="The folder of a fit, finished or not.")],
    measure: Annotated[
        str | None,
        Option(help="First run the model for some of words,lens,probes,ablations, or for all."),
    ] = None,
    samples: Annotated[
        int | None, Option("-n", help="Samples for each condition of a measure. Default: 20.")
    ] = None,
) -> None:
    """Draw a run's figures as one page that opens offline, RUN/report.html.

    The measures use the run's own model. --model says where it is, if it has moved.
    """
    if measure is None and (samples is not None or loading):
        raise InputError("-n and the model's options go with --measure.")

    from dlmengine.analysis import measures, write_report

    if measure is not None:
        names = [name.strip() for name in measure.split(",")]
        count = measures.SAMPLES if samples is None else samples
        measures.measure(run, names, count, **loading)
    say(f"Wrote {write_report(run)}")
