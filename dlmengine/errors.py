"""The errors that a user can cause and cure, and the wording that they share."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Schema = TypeVar("Schema", bound=BaseModel)


class Error(Exception):
    """The base of every error that dlmengine raises on purpose."""


class InputError(Error, ValueError):
    """An argument or a row of input that cannot be used."""


class LoadError(Error):
    """A model, pack, SAE or run that cannot be read, or that does not fit the rest."""


class BuildError(Error):
    """The compiled extension is missing, broken, or lacks the device asked for."""


class FaultError(Error):
    """A row failed through no fault of its input. The log has the cause."""


class NumericError(Error, ArithmeticError):
    """The model's states or logits are no longer finite."""

    samples: Sequence[Any] = ()  # from `generate`: every row's, and None where one failed


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    choices = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def validate(
    schema: type[Schema], data: Any, where: object, error: type[Error] = LoadError
) -> Schema:
    """Read `data` as `schema`, naming the first field that does not fit."""
    try:
        return schema.model_validate(data)
    except ValidationError as failure:
        first = failure.errors()[0]
        field = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            raise error(f"{where}: {field} is missing.") from None
        if first["type"] == "value_error" and isinstance(first["input"], dict):
            reason = first["ctx"]["error"]  # about several fields
            raise error(f"{where}: {field + ': ' if field else ''}{reason}.") from None
        if not field:
            raise error(f"{where}: {first['msg']}.") from None
        raise error(f"{where}: {field} is {first['input']!r:.80}. {first['msg']}.") from None


def check_format(found: object, newest: int, where: object) -> None:
    if not isinstance(found, int) or found < 1:
        raise LoadError(f"{where} has no format version, so dlmengine did not write it.")
    if found > newest:
        raise LoadError(
            f"{where} has format version {found}, and this dlmengine reads up to {newest}. "
            "Upgrade dlmengine to open it."
        )
