"""A flag for each sampling keyword, made from the keywords' one definition."""

import json
import re
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

from typer import Option

from dlmengine.cli.options import Command, with_flags
from dlmengine.errors import InputError
from dlmengine.io.files import read_json
from dlmengine.sampling import FAST_HELP, READERS, SCHEMA_HELP, Sampling

FIELDS = Sampling.model_fields
METAVARS = {int: "N|off", float: "X|off"}
MAPPINGS = ("logit_bias", "chat_template_kwargs")
ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def with_sampling_flags(command: Command) -> Command:
    """Put the flags in the place of the command's `sampling`, which gets those that are given."""
    flags: dict[str, Any] = {"fast": Annotated[bool | None, Option("--fast", help=FAST_HELP)]}
    for name, field in FIELDS.items():
        kind: Any = field.annotation if field.annotation in (bool, int, float) else str
        metavar = METAVARS.get(get_args(field.annotation)[0]) if _may_be_off(name) else None
        metavar = "JSON" if name in MAPPINGS else metavar
        kind = list[str] if name in ("stop", "ban") else kind
        flags[name] = Annotated[kind | None, Option(help=field.description, metavar=metavar)]
    flags["schema"] = Annotated[str | None, Option(help=SCHEMA_HELP, metavar="JSON|FILE")]
    return with_flags(command, "sampling", flags, _keywords)


def _keywords(typed: dict[str, Any]) -> dict[str, Any]:
    given = {name: _parsed(name, value) for name, value in typed.items()}
    # A model can take minutes to load, so all that can be refused without it comes first.
    samplers = [
        READERS[name][0] for name in ("edit_threshold", "repetition_penalty") if name in given
    ]
    plain = Sampling(sampler="confidence", length=0, block=1)
    plain.model_copy(update={"sampler": samplers[0]} if samplers else {}).updated(given)
    return given


def _may_be_off(name: str) -> bool:
    return name in FIELDS and NoneType in get_args(FIELDS[name].annotation)


def _parsed(name: str, value: Any) -> Any:
    if name == "stop":  # a shell hands over "\n" as two characters
        return [re.sub(r"\\([nt\\])", lambda found: ESCAPES[found[1]], stop) for stop in value]
    if name == "schema":
        return value if value.lstrip().startswith("{") else read_json(Path(value).expanduser())
    if name == "ban":
        if "off" in value and len(value) > 1:
            raise InputError("--ban off clears the banned words, so it takes no other --ban.")
        return None if value == ["off"] else value
    if not _may_be_off(name):
        return value
    if value.lower() in ("off", "none"):
        return None
    if name in MAPPINGS:
        try:
            return json.loads(value)
        except ValueError as failure:
            raise InputError(
                f"--{name.replace('_', '-')} takes a JSON object: {failure}."
            ) from None
    number = get_args(FIELDS[name].annotation)[0]
    try:
        return number(value) if number in METAVARS else value
    except ValueError:
        kind, flag = "a whole number" if number is int else "a number", name.replace("_", "-")
        raise InputError(f"--{flag} takes {kind} or off, not {value!r:.80}.") from None
