"""`dlmengine generate`."""

import json
import logging
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dlmengine.cli import options
from dlmengine.cli.output import say
from dlmengine.cli.sampling import with_sampling_flags
from dlmengine.errors import InputError
from dlmengine.limits import MAX_BATCH_SIZE, MAX_SAMPLES_PER_PROMPT, MAX_SEED, whole_number

logger = logging.getLogger(__name__)

# torch keeps a oneDNN kernel for each shape that it has met, 1,024 by default, so memory crept up
# by 140 MB over a job's first thousands of rows. This is room for a few steps' shapes.
CACHED_CPU_KERNELS = 32


@with_sampling_flags
def generate(
    prompts: Annotated[
        list[str] | None,
        Argument(help="[MASK] marks a gap to fill. With no prompt, the text is unconditional."),
    ] = None,
    model: options.Model = None,
    revision: options.Revision = None,
    pack: options.PackSource = None,
    steer: Annotated[
        list[str] | None,
        Option(metavar="POLE[=STRENGTH]", help="Repeat for several. Default strength: the pack's."),
    ] = None,
    schedule: options.Schedule = None,
    n: Annotated[int, Option("-n", help="Samples for each prompt.")] = 1,
    seed: Annotated[int | None, Option(help="Default: a fresh one.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    graphs: options.Graphs = False,
    source: Annotated[
        str | None,
        Option("--input", metavar="FILE", help="Text, JSON Lines or CSV; - is standard input."),
    ] = None,
    encoding: options.Encoding = "utf-8",
    output: Annotated[
        Path | None,
        Option(metavar="FILE.jsonl", help="Append rows here. The same command resumes the job."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start --output afresh.")] = False,
    batch_size: Annotated[int | None, Option(help="Default: by the rows' length.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON row a line.")] = False,
    watch: Annotated[bool, Option("--watch", help="Draw each pass, on stderr.")] = False,
    *,
    sampling: dict[str, Any],
) -> None:
    """Generate text, steered or not.

    The options from --fast on take their defaults from the model's recipe.
    """
    whole_number("-n", n, 1, MAX_SAMPLES_PER_PROMPT)
    if seed is not None:
        whole_number("--seed", seed, 0, MAX_SEED)
    if batch_size is not None:
        whole_number("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    _check_files(prompts, source, output, overwrite)

    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, str(CACHED_CPU_KERNELS))

    from dlmengine.cli.watch import watching
    from dlmengine.engine import Engine
    from dlmengine.jobs import Inputs, Job, Ledger, Rank
    from dlmengine.jobs.job import count_rows
    from dlmengine.steering import Pack
    from dlmengine.steering.schedule import resolve
    from dlmengine.steering.spelling import parse_schedule, parse_steer

    # A model can take minutes to load, so all that can be refused without it comes first.
    strengths, weights = parse_steer(steer or []), parse_schedule(schedule or [])
    chosen = None if pack is None else Pack.load(pack)
    if chosen is not None:
        resolve(chosen, strengths, weights)
    rank = Rank.from_environment()
    if rank.is_launched:
        _check_restartable(source, output, overwrite, watch)

    with ExitStack() as stack:
        inputs = Inputs.of(prompts or [""]) if source is None else Inputs.read(source, encoding)
        stack.enter_context(closing(inputs))
        total = count_rows(inputs, n)
        ledger = output and stack.enter_context(closing(Ledger(output, rank, overwrite)))
        place = rank.device(device)
        engine = Engine.load(model, chosen, place, dtype, revision=revision, graphs=graphs)
        call = engine.core.call(strengths, weights, seed, None, sampling)
        show = stack.enter_context(watching()) if watch else None
        job = Job(engine, call, inputs, n, batch_size, show)
        if not ledger:
            job.emit(_print_json if as_json else lambda row: _print_text(row, total))
            return
        try:
            job.write(ledger, _print_json if as_json else None)
        except KeyboardInterrupt:
            logger.info("Stopped. %s", ledger.how_to_resume)
            raise


def _check_files(
    prompts: list[str] | None,
    source: str | None,
    output: Path | None,
    overwrite: bool,
) -> None:
    if prompts and source is not None:
        raise InputError("Give prompts or --input, not both.")
    if output is None:
        if overwrite:
            raise InputError("--overwrite needs an --output.")
        return
    if str(output) == "-":
        raise InputError("--output takes a file. To print rows, use --json.")
    read = "/dev/stdin" if source == "-" else source
    if read and os.path.exists(read) and os.path.exists(output) and output.samefile(read):
        raise InputError(f"{output} is the input too. Choose another --output.")


def _check_restartable(
    source: str | None, output: Path | None, overwrite: bool, watch: bool
) -> None:
    if output is None:
        raise InputError("Under torchrun the ranks need an --output to share.")
    if overwrite:
        raise InputError(
            f"Under torchrun a restart would repeat --overwrite. Delete {output} instead."
        )
    if source == "-" or (source and os.path.exists(source) and not os.path.isfile(source)):
        raise InputError(
            "Under torchrun every rank and restart reads --input, so it must be a file, "
            "not standard input or a pipe."
        )
    if watch:
        raise InputError("Under torchrun the ranks share a terminal, so none can --watch.")


def _print_json(row: dict[str, Any]) -> None:
    say(json.dumps(row))


def _print_text(row: dict[str, Any], total: int) -> None:
    label = f"[{row['index']}] " if total > 1 else ""
    if "error" not in row:
        say(label + str(row["tokens"] if row["text"] is None else row["text"]))
    elif label:
        logger.warning("%s%s", label, row["error"])
