"""`dlmengine learn`."""

import os
import shlex
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dlmengine.cli import options
from dlmengine.cli.output import say
from dlmengine.errors import InputError
from dlmengine.io import tables
from dlmengine.limits import MAX_EXAMPLES

PROMPT, CHAT_PROMPT = "I think this is", "Tell me about your day."


@options.with_loading_flags
def learn(
    pole: Annotated[str, Argument(help="The name to steer by.")],
    examples: Annotated[
        Path, Option(metavar="FILE", help="Five to ten sentences that show it, a line each.")
    ],
    out: Annotated[Path, Option(metavar="PACK", help="The file to write.")],
    against: Annotated[
        Path | None, Option(metavar="FILE", help="Sentences that lack it. Default: neutral ones.")
    ] = None,
    sae: Annotated[
        list[str] | None,
        Option(help="Select this SAE's features, not a direction. Repeat for several layers."),
    ] = None,
    merge: Annotated[
        bool, Option("--merge", help="Keep the poles of the model's own pack beside the new one.")
    ] = False,
    pack: Annotated[str | None, Option(help="Keep this pack's poles instead.")] = None,
    prompt: Annotated[str | None, Option(help="For the two samples at the end.")] = None,
    encoding: options.Encoding = "utf-8",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Make a pack from a few sentences, in seconds, and show what it does."""
    wanted = _read(examples, encoding)
    others = None if against is None else _read(against, encoding)
    out = out.expanduser()
    _check_writable(out, overwrite or (pack is not None and out.resolve() == Path(pack).resolve()))

    from dlmengine.engine import Engine
    from dlmengine.learning.learn import check_name, contrasted
    from dlmengine.sae import load_sae
    from dlmengine.steering import Pack
    from dlmengine.tasks.requests import Request

    # A model can take minutes to load, so all that can be refused without it comes first.
    check_name(pole)
    contrasted(wanted, others)
    saes = [load_sae(source) for source in sae] if sae else None
    chosen = None if pack is None else Pack.load(pack)
    _check_new(pole, chosen)
    engine = Engine.load(pack=chosen, **loading)
    kept = engine.pack if merge or chosen else None
    if merge and kept is None:
        raise InputError("This model has no pack of its own to --merge with: name one with --pack.")
    _check_new(pole, kept)

    learned = engine.learn(pole, wanted, others, sae=saes)
    (learned if kept is None else kept.merge(learned)).save(out)
    if prompt is None:
        prompt = CHAT_PROMPT if engine.sampling.chat else PROMPT
    model = f"--model {shlex.quote(loading['model'])} " if "model" in loading else ""
    say(f"Saved. Use it with: {model}--pack {shlex.quote(str(out))} --steer {shlex.quote(pole)}")
    requests = [Request(prompt, {}, seed=0), Request(prompt, pole, seed=0)]
    for title, sample in zip(
        ("Without", "With"), engine.generate(requests, pack=learned), strict=True
    ):
        say(f"{title + ':':<9}{' '.join((sample.text or '').split())}")


def _read(path: Path, encoding: str) -> list[str]:
    """A table's column `text`, or each line of any other file."""
    if path.suffix.lower() in (*tables.JSON_SUFFIXES, *tables.CSV_SUFFIXES, tables.PARQUET_SUFFIX):
        texts = (row["text"] for _, row in tables.read_rows(path, ["text"], encoding))
    else:
        texts = (line for _, line in tables.read_lines(path, encoding) if line.strip())
    if not (found := list(islice(texts, MAX_EXAMPLES + 1))):
        raise InputError(f"{path} has no sentence. Give five to ten, a line each.")
    return found


def _check_writable(out: Path, may_replace: bool) -> None:
    if out.is_dir():
        raise InputError(f"--out names the pack's file, such as {out / 'pack.safetensors'}.")
    if out.exists() and not may_replace:
        raise InputError(
            f"{out} exists. Replace it with --overwrite, or add to it with --pack {out}."
        )
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {out}: {folder} is not a folder open to you.")


def _check_new(pole: str, pack: Any) -> None:
    if pack is not None and pole in {*pack.poles, *pack.attributes}:
        raise InputError(f"{pack.name} already uses the name {pole!r}. Choose another.")
