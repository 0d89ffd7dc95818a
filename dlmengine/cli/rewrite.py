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
    share: Annotated[
        float | None, Option(help="The most that may change, of a text's words. Default: 0.5.")
    ] = None,
    temperature: Annotated[
        float | None, Option(help="0 takes the best-scored words. Default: 0.3.")
    ] = None,
    seed: Annotated[int | None, Option(help="Default: a fresh one.")] = None,
    verify: Annotated[
        float | None,
        Option(metavar="X", help="Retry a text until its poles' judges give X. 0 only scores."),
    ] = None,
    tries: Annotated[int | None, Option(help="The most for a text. Default: 4.")] = None,
    judge: options.Judges = None,
    source: jobs.Source = None,
    encoding: options.Encoding = "utf-8",
    output: jobs.Output = None,
    overwrite: jobs.Overwrite = False,
    batch_size: jobs.BatchSize = None,
    as_json: jobs.AsJson = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Edit a few phrases of each text, so that it leans toward a pole.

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
    from dlmengine.judges.poles import parse_judges
    from dlmengine.rewriting.rewrite import (
        SHARE,
        TEMPERATURE,
        Rewriter,
        checked_share,
        rewrite_options,
    )
    from dlmengine.steering.schedule import resolve
    from dlmengine.steering.spelling import parse_steer
    from dlmengine.verify import VerifyOptions

    if share is not None:
        checked_share(share)
    checks = VerifyOptions(verify, tries, parse_judges(judge or []))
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
            checks=checks,
            rewriter=Rewriter(engine, share or (stored and stored.rewrite) or SHARE),
            stored=stored,
        )

    jobs.run_job(files, loading, make_job, _print_changes, as_json)


def _print_changes(row: dict[str, Any], total: int) -> None:
    """A terminal gets the changes in colour. A pipe gets the new text, and stderr the changes."""
    from dlmengine.rewriting.words import pieces

    label = f"[{row['index']}] " if total > 1 else ""
    if "error" in row:
        if label:
            logger.warning("%s%s", label, row["error"])
        return
    notes = [f"{pole} {score:.2f}" for pole, score in (row["scores"] or {}).items()]
    notes += ["not verified"] * (row["verified"] is False) + ["not turned"] * (not row["turned"])
    if sys.stdout.isatty() and row["edits"]:
        line = Text(label)
        for kept, old, new in pieces(row["prompt"], row["edits"]):
            line.append(printable(kept)).append(old and f"[{printable(old)} → ", "red")
            line.append(old and f"{new}]", "bold green")
        Console().print(line, soft_wrap=True)
    else:
        say(label + row["text"])
        changes = [f"{e['old'].strip()} → {e['new'] or '(nothing)'}" for e in row["edits"]]
        notes = [*(changes or ["no word was changed"]), *notes]
    if notes:
        logger.info("%s%s", label, ", ".join(notes))
