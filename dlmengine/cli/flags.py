"""Giving a command a group of flags, which reach it as one dict."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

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
