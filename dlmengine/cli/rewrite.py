"""`dlmengine rewrite`."""

import logging
import sys
from typing import Annotated, Any

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from dlmengine.cli import jobs, options
from dlmengine.cli.output import printable, say
from dlmengine.errors import InputError
from dlmengine.limits import MAX_BATCH_SIZE, MAX_SEED, whole_number

logger = logging.getLogger(__name__)


@options.with_loading_flags
def rewrite(
    texts: Annotated[list[str] | None, Argument(help="The texts to change.")] = None,
    steer: Annotated[
        list[str] | None,
        Option(metavar="POLE[=STRENGTH]", help="Repeat for several. A row's own steer wins."),
    ] = None,
    packs: options.Packs = None,
    share: Annotated[float, Option(help="The most that may change, of a text's words.")] = 0.3,
    temperature: Annotated[
        float | None, Option(help="0 takes the best-scored words. Default: 0.3.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: a fresh one.")] = None,
    source: jobs.Source = None,
    encoding: options.Encoding = "utf-8",
    output: jobs.Output = None,
    overwrite: jobs.Overwrite = False,
    batch_size: jobs.BatchSize = None,
    as_json: jobs.AsJson = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Change a few words of each text, so that it leans toward a pole.

    A table given as --input needs a column named text.
    """
    if not texts and source is None:
        raise InputError("Give the texts to rewrite, or --input.")
    if texts and not steer:
        raise InputError("Give --steer: the pole to move the texts toward.")
    if seed is not None:
        whole_number("--seed", seed, 0, MAX_SEED)
    if batch_size is not None:
        whole_number("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    files = jobs.Files(texts, source, encoding, output, overwrite, "text", bool(steer))

    from dlmengine.engine import Engine
    from dlmengine.jobs import Inputs, Job
    from dlmengine.jobs.settings import Settings
    from dlmengine.rewriting.rewrite import TEMPERATURE, Rewriter, checked_share, rewrite_options
    from dlmengine.steering.schedule import resolve
    from dlmengine.steering.spelling import parse_steer

    checked_share(share)
    strengths, chosen = parse_steer(steer or []), options.load_packs(packs)
    if chosen is not None:
        resolve(chosen, strengths, "uniform")

    def make_job(inputs: Inputs, placed: dict[str, Any], stored: Settings | None) -> Job:
        engine = Engine.load(pack=chosen, **placed)
        default = TEMPERATURE if stored is None else stored.sampling["temperature"]
        keywords = {"temperature": default if temperature is None else temperature}
        shared = rewrite_options(engine, strengths, seed, None, keywords)
        return Job(
            engine,
            shared,
            inputs,
            batch_size=batch_size,
            rewriter=Rewriter(engine, share),
            stored=stored,
        )

    jobs.run_job(files, loading, make_job, _print_changes, as_json)


def _print_changes(row: dict[str, Any], total: int) -> None:
    """A terminal gets the changes in colour. A pipe gets the new text, and stderr the changes."""
    from dlmengine.rewriting.rewrite import pieces

    label = f"[{row['index']}] " if total > 1 else ""
    if "error" in row:
        if label:
            logger.warning("%s%s", label, row["error"])
    elif sys.stdout.isatty() and row["edits"]:
        line = Text(label)
        for kept, old, new in pieces(row["prompt"], row["edits"]):
            line.append(printable(kept)).append(old and f"[{old} → ", "red")
            line.append(new and f"{new}]", "bold green")
        Console().print(line, soft_wrap=True)
    else:
        say(label + row["text"])
        changes = ", ".join(f"{edit['old']} → {edit['new']}" for edit in row["edits"])
        logger.info("%s%s", label, changes or "No word was changed.")
