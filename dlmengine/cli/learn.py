"""`dlmengine learn`."""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dlmengine.cli import options
from dlmengine.cli.output import print_table, say
from dlmengine.errors import InputError
from dlmengine.io.tables import folded
from dlmengine.learning.files import read_examples

PROMPT, CHAT_PROMPT = "I think this is", "Tell me about your day."
EXAMPLES = (
    "Five or more sentences, chats or (prompt, reply) pairs: text, a table or a JSON list. A "
    "column named label gives a pole for each class."
)
METHOD = (
    "train (the default), difference (quicker), erase (take it away), or refine a pole of --pack."
)


@options.with_loading_flags
def learn(
    out: Annotated[Path, Option(metavar="PACK", help="The file to write.")],
    pole: Annotated[
        str | None, Argument(help="The name to steer by. Default: each label of --examples.")
    ] = None,
    examples: Annotated[Path | None, Option(metavar="FILE", help=EXAMPLES)] = None,
    instruction: Annotated[
        str | None, Option(help="In place of examples, for a chat model that follows it.")
    ] = None,
    against: Annotated[Path | None, Option(metavar="FILE", help="Examples that lack it.")] = None,
    method: Annotated[str | None, Option(help=METHOD)] = None,
    sae: Annotated[
        list[str] | None,
        Option(help="Select this SAE's features, not a direction. Repeat for several layers."),
    ] = None,
    merge: Annotated[
        bool, Option("--merge", help="Keep the poles of the model's own pack beside the new one.")
    ] = False,
    packs: Annotated[
        list[str] | None,
        Option("--pack", help="Keep this pack's poles instead. Repeat for several."),
    ] = None,
    prompt: Annotated[str | None, Option(help="For the samples at the end.")] = None,
    encoding: options.Encoding = "utf-8",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out if it exists.")] = False,
    *,
    loading: dict[str, Any],
) -> None:
    """Train a pack on a few examples or an instruction, and show what it does."""
    if (examples is None) == (instruction is None):
        raise InputError("Give either --examples or --instruction.")
    wanted: Any = None
    if examples is not None:
        pole, wanted = _labelled(pole, read_examples(examples, encoding))
    others = None
    if against is not None:
        others = [each for own in read_examples(against, encoding).values() for each in own]
    out = out.expanduser()
    _check_writable(out, overwrite or out.resolve() in [Path(p).resolve() for p in packs or ()])

    from dlmengine.engine import Engine
    from dlmengine.learning.examples import check_name, contrasted
    from dlmengine.learning.learn import checked_method
    from dlmengine.sae import load_sae
    from dlmengine.steering.pack import check_suffix

    # A model can take minutes to load, so all that can be refused without it comes first.
    check_suffix(out)
    method = checked_method(method, bool(sae))
    if wanted is None:
        check_name(pole)
    poles = [str(pole)] if wanted is None else list(contrasted(pole, wanted, others))
    if out.suffix.lower() == ".gguf" and (poles[1:] or merge or packs or sae or method == "erase"):
        raise InputError("A .gguf holds one plain vector for each layer. Name --out .safetensors.")
    new_poles = [] if method == "refine" else poles
    saes = [load_sae(source) for source in sae] if sae else None
    chosen = options.load_packs(packs)
    _check_new(new_poles, chosen)
    engine = Engine.load(pack=chosen, **loading)
    kept = engine.pack if new_poles and (merge or chosen) else None
    if merge and engine.pack is None:
        raise InputError("This model has no pack of its own to --merge with: name one with --pack.")
    _check_new(new_poles, kept)

    learned = engine.learn(pole, wanted, others, instruction=instruction, method=method, sae=saes)
    (learned if kept is None else kept.merge(learned)).save(out)
    if method != "erase":
        _print_trials(learned.made[-len(poles) :])
    _print_samples(engine, learned, poles, prompt)
    model = f"--model {shlex.quote(loading['model'])} " if "model" in loading else ""
    say(
        f"Saved. Use it with: {model}--pack {shlex.quote(str(out))} --steer {shlex.quote(poles[0])}"
    )


def _labelled(pole: str | None, classes: dict[Any, list[Any]]) -> tuple[str | None, Any]:
    if None in classes and pole is None:
        raise InputError("Name the pole, or give --examples a column named label.")
    if pole is None:
        return None, classes
    if len(classes) == 1:
        return pole, next(iter(classes.values()))
    return pole, {
        pole if folded(label) == folded(pole) else label: own for label, own in classes.items()
    }


def _print_trials(made: list[dict[str, Any]]) -> None:
    """Strengths are given as the saved pack counts them."""
    rows = [
        [
            entry["pole"],
            f"{trial['strength'] / entry['strength']:.2g}",
            "" if trial["held_out"] is None else f"{trial['held_out']:.1f}",
            f"{trial['perplexity']:.1f}",
            f"{trial['loops']} of {trial['samples']}",
        ]
        for entry in made
        for trial in entry["trials"]
    ]
    print_table(
        ["pole", "× recommended", "held-out words, × as likely", "× perplexity", "loops"], rows
    )
    say()


def _print_samples(engine: Any, pack: Any, poles: list[str], prompt: str | None) -> None:
    from dlmengine.tasks.requests import Request

    if prompt is None:
        prompt = CHAT_PROMPT if engine.sampling.chat else PROMPT
    requests = [Request(prompt, steer, seed=0) for steer in [[], *([p] for p in poles)]]
    titles = ["Without:", *(["With:"] if len(poles) == 1 else (f"{pole}:" for pole in poles))]
    for title, sample in zip(titles, engine.generate(requests, pack=pack), strict=True):
        shown = sample.completion if engine.sampling.chat else sample.text
        say(f"{title:<{max(map(len, titles))}} {' '.join(shown.split())}")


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


def _check_new(poles: list[str], pack: Any) -> None:
    if pack is not None and (taken := {*pack.poles, *pack.attributes}.intersection(poles)):
        raise InputError(f"{pack.name} already uses the name {min(taken)!r}. Choose another.")
