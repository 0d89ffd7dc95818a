"""What the commands that run jobs share: their files, their ranks, and resuming."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from dlmengine.cli.output import say
from dlmengine.errors import InputError

if TYPE_CHECKING:
    from dlmengine.jobs import Inputs, Job
    from dlmengine.jobs.settings import Settings

logger = logging.getLogger(__name__)

# torch keeps a oneDNN kernel for each shape that it has met, 1,024 by default, so memory crept up
# by 140 MB over a job's first thousands of rows. This is room for a few steps' shapes.
CACHED_CPU_KERNELS = 32

Source = Annotated[
    str | None,
    Option("--input", metavar="FILE", help="Text, JSON, CSV or Parquet; - is standard input."),
]
Output = Annotated[
    Path | None,
    Option(metavar="FILE", help="A .jsonl, .csv, .tsv or .parquet. The same command resumes it."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Start --output afresh.")]
BatchSize = Annotated[int | None, Option(help="Default: by the rows' length.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON row a line.")]


def cap_kernel_caches() -> None:
    """For a process that runs long. Call it before torch is imported."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, str(CACHED_CPU_KERNELS))


@dataclass(frozen=True)
class Files:
    """Where a job's rows come from and go to. Make it before torch is imported."""

    texts: list[str] | None
    source: str | None
    encoding: str
    output: Path | None
    overwrite: bool
    column: str = "prompt"  # of a table, that holds the text
    is_steered: bool = False  # by the command

    def __post_init__(self) -> None:
        cap_kernel_caches()
        source, output = self.source, self.output
        if self.texts and source is not None:
            raise InputError(f"Give {self.column}s or --input, not both.")
        if output is None:
            if self.overwrite:
                raise InputError("--overwrite needs an --output.")
            return
        if str(output) == "-":
            raise InputError("--output takes a file. To print rows, use --json.")
        read = "/dev/stdin" if source == "-" else source
        if read and os.path.exists(read) and os.path.exists(output) and output.samefile(read):
            raise InputError(f"{output} is the input too. Choose another --output.")

    def check_restartable(self) -> None:
        source = self.source
        if self.output is None:
            raise InputError("Under torchrun the ranks need an --output to share.")
        if self.overwrite:
            raise InputError(
                "Under torchrun a restart would repeat --overwrite. Instead, delete "
                f"{self.output} and the files beside it that bear its name."
            )
        if source == "-" or (source and os.path.exists(source) and not os.path.isfile(source)):
            raise InputError(
                "Under torchrun every rank and restart reads --input, so it must be a file, "
                "not standard input or a pipe."
            )


def run_job(
    files: Files,
    loading: dict[str, Any],
    make_job: Callable[["Inputs", dict[str, Any], "Settings | None"], "Job"],
    print_row: Callable[[dict[str, Any], int], None],
    as_json: bool,
    n: int = 1,
) -> None:
    """`make_job` loads the model, so all that can be refused without it comes first.

    It is given the inputs, `loading` with this rank's device, and the settings to resume.
    `print_row` is given each row and the number of rows, if there is no output and no `--json`.
    """
    from dlmengine.jobs import Inputs, JobLog, Rank
    from dlmengine.jobs.job import count_rows

    rank = Rank.from_environment()
    if rank.is_launched:
        files.check_restartable()
    loading = loading | {"device": rank.device(loading.get("device"))}
    with ExitStack() as stack:
        if files.source is None:
            inputs = Inputs.of(files.texts or [""])
        else:
            inputs = Inputs.read(files.source, files.encoding, files.column, files.is_steered)
        stack.enter_context(closing(inputs))
        total = count_rows(inputs, n)
        if files.output is None:
            job = make_job(inputs, loading, None)
            job.emit(_print_json if as_json else lambda row: print_row(row, total))
            return
        log = stack.enter_context(closing(JobLog(files.output, rank, files.overwrite)))
        job = make_job(inputs, loading, log.stored)
        try:
            job.write(log, _print_json if as_json else None)
        except KeyboardInterrupt:
            logger.info("Stopped. %s", log.how_to_resume)
            raise


def _print_json(row: dict[str, Any]) -> None:
    say(json.dumps(row))
