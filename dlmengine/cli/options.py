"""Options that several commands share."""

import inspect
from collections.abc import Callable, Mapping
from functools import reduce, wraps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from dlmengine.steering import Pack

Command = Callable[..., None]


def with_flags(
    command: Command,
    group: str,
    flags: Mapping[str, Any],
    parse: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Command:
    """`flags` has each one's annotation. The argument `group` gets those that were given."""

    @wraps(command)
    def flagged(**options: Any) -> None:
        typed = {name: value for name in flags if (value := options.pop(name)) is not None}
        command(**options, **{group: parse(typed)})

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != group]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]
    flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flagged.__annotations__ = {p.name: p.annotation for p in parameters}
    return flagged


Model = Annotated[
    str | None,
    Option(help="A folder, a hub id, or a recipe's name, such as llada or sdar. Default: roberta."),
]
RecipeName = Annotated[
    str | None,
    Option(help="Such as llada2.1 or modernbert-chat, if the model's name does not say."),
]
MaskId = Annotated[int | None, Option(help="The mask token's id, if the model's files do not say.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
PackSource = Annotated[
    str | None,
    Option("--pack", help="A pack's file, run folder or hub id. Default: the model's own."),
]
Packs = Annotated[
    list[str] | None,
    Option(
        "--pack",
        help="A pack's file, run folder or hub id. Repeat for several. Default: the model's own.",
    ),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:N or mps. Default: a GPU if there is one to use.")
]
Dtype = Annotated[
    str | None,
    Option(help="float32, bfloat16 or float16. Default: bfloat16 on a GPU, otherwise float32."),
]
Weights = Annotated[
    str | None,
    Option(help="int8 or int4: smaller, faster on a CPU, and less exact. Default: the dtype."),
]
Judges = Annotated[
    list[str] | None,
    Option(
        metavar="[POLE=]MODEL[:LABEL]",
        help="A classifier, or zero-shot. Repeat for several. Default: the pack's.",
    ),
]
Graphs = Annotated[bool, Option("--graphs", help="Replay each pass as a CUDA graph.")]
Encoding = Annotated[str, Option(help="The text encoding of the input files.")]
Schedule = Annotated[
    list[str] | None,
    Option(
        metavar="[POLE=]SCHEDULE",
        help="uniform (the default), adaptive, uniform+e, adaptive+e, optimal, or weights such as "
        "1,0.5,0. With POLE=, repeat it for each pole.",
    ),
]

LOADING = {
    "model": Model,
    "revision": Revision,
    "device": Device,
    "dtype": Dtype,
    "weights": Weights,
    "recipe": RecipeName,
    "mask_id": MaskId,
    "prompt_format": Annotated[
        str | None, Option(help="chat or plain, if the model's files do not say which it is for.")
    ],
    "block_size": Annotated[
        int | None, Option(help="The block size that SDAR was trained at, if its files do not say.")
    ],
    "base": Annotated[
        str | None, Option(help="An adapter's base model, if it is not where the adapter says.")
    ],
}


def with_loading_flags(command: Command) -> Command:
    """Put these flags in the place of the command's `loading`, which is for `Engine.load`."""
    return with_flags(command, "loading", LOADING)


def load_packs(sources: list[str] | None) -> "Pack | None":
    """Every `--pack`, as one."""
    from dlmengine.steering import Pack

    return reduce(Pack.merge, map(Pack.load, dict.fromkeys(sources))) if sources else None
