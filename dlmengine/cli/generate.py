"""`dlmengine generate`."""

import logging
from contextlib import ExitStack
from typing import Annotated, Any

from typer import Argument, Option

from dlmengine.cli import jobs, options
from dlmengine.cli.output import say
from dlmengine.cli.sampling import with_sampling_flags
from dlmengine.errors import InputError
from dlmengine.limits import MAX_BATCH_SIZE, MAX_SAMPLES_PER_PROMPT, MAX_SEED, whole_number

logger = logging.getLogger(__name__)


@with_sampling_flags
@options.with_loading_flags
def generate(
    prompts: Annotated[
        list[str] | None,
        Argument(help="[MASK] marks a gap to fill. With no prompt, the text is unconditional."),
    ] = None,
    packs: options.Packs = None,
    steer: Annotated[
        list[str] | None,
        Option(metavar="POLE[=STRENGTH]", help="Repeat for several. Default strength: the pack's."),
    ] = None,
    schedule: options.Schedule = None,
    n: Annotated[int, Option("-n", help="Samples for each prompt. More tops up a job.")] = 1,
    seed: Annotated[int | None, Option(help="Default: a fresh one.")] = None,
    verify: Annotated[
        float | None,
        Option(metavar="X", help="Retry a row until its poles' judges give X. 0 only scores."),
    ] = None,
    tries: Annotated[int | None, Option(help="The most for a row. Default: 4.")] = None,
    judge: options.Judges = None,
    unique: Annotated[bool, Option("--unique", help="Retry a row whose text exists.")] = False,
    source: jobs.Source = None,
    encoding: options.Encoding = "utf-8",
    output: jobs.Output = None,
    overwrite: jobs.Overwrite = False,
    batch_size: jobs.BatchSize = None,
    as_json: jobs.AsJson = False,
    watch: Annotated[bool, Option("--watch", help="Draw each pass, on stderr.")] = False,
    graphs: options.Graphs = False,
    *,
    loading: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Generate text, steered or not."""
    whole_number("-n", n, 1, MAX_SAMPLES_PER_PROMPT)
    if seed is not None:
        whole_number("--seed", seed, 0, MAX_SEED)
    if batch_size is not None:
        whole_number("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    files = jobs.Files(prompts, source, encoding, output, overwrite, is_steered=bool(steer))

    from dlmengine.cli.watch import watching
    from dlmengine.engine import Engine
    from dlmengine.jobs import Inputs, Job, Rank
    from dlmengine.jobs.settings import Settings
    from dlmengine.judges.poles import parse_judges
    from dlmengine.steering.schedule import resolve
    from dlmengine.steering.spelling import parse_schedule, parse_steer
    from dlmengine.verify import VerifyOptions

    # A model can take minutes to load, so all that can be refused without it comes first.
    strengths, weights = parse_steer(steer or []), parse_schedule(schedule or [])
    checks = VerifyOptions(verify, tries, parse_judges(judge or []), unique)
    chosen = options.load_packs(packs)
    if chosen is not None:
        resolve(chosen, strengths, weights)

    def make_job(inputs: Inputs, placed: dict[str, Any], stored: Settings | None) -> Job:
        if watch and Rank.from_environment().is_launched:
            raise InputError("Under torchrun the ranks share a terminal, so none can --watch.")
        engine = Engine.load(pack=chosen, graphs=graphs, **placed)
        shared = engine.options(strengths, weights, seed, None, sampling)
        show = stack.enter_context(watching()) if watch else None
        return Job(engine, shared, inputs, n, batch_size, show, checks, stored=stored)

    with ExitStack() as stack:
        jobs.run_job(files, loading, make_job, _print_text, as_json, n)


def _print_text(row: dict[str, Any], total: int) -> None:
    label = f"[{row['index']}] " if total > 1 else ""
    if "error" in row:
        if label:
            logger.warning("%s%s", label, row["error"])
        return
    say(label + str(row["tokens"] if row["text"] is None else row["text"]))
    notes = [f"{pole} {score:.2f}" for pole, score in (row["scores"] or {}).items()]
    notes += ["not verified"] if row["verified"] is False else []
    notes += [mark for mark in ("repetitive", "duplicate") if row.get(mark)]
    if notes:
        logger.info("%s%s", label, ", ".join(notes))
