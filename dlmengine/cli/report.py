"""`dlmengine report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dlmengine.cli import options
from dlmengine.cli.output import say
from dlmengine.errors import InputError


def report(
    run: Annotated[Path, Argument(help="The folder of a fit, finished or not.")],
    measure: Annotated[
        str | None,
        Option(help="First run the model for some of words,lens,probes,ablations, or for all."),
    ] = None,
    samples: Annotated[
        int | None, Option("-n", help="Samples for each condition of a measure. Default: 20.")
    ] = None,
    model: Annotated[
        str | None, Option(help="Where the run's model is now, if it has moved.")
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
) -> None:
    """Draw a run's figures as one page that opens offline, RUN/report.html."""
    if measure is None and (samples, model, device, dtype) != (None,) * 4:
        raise InputError("-n, --model, --device and --dtype go with --measure.")

    from dlmengine.analysis import measures, write_report

    if measure is not None:
        names = [name.strip() for name in measure.split(",")]
        count = measures.SAMPLES if samples is None else samples
        measures.measure(run, names, count, model, device, dtype)
    say(f"Wrote {write_report(run)}")
