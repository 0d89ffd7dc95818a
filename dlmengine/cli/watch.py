"""`generate --watch`: each pass's partly masked text, on stderr."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dlmengine.cli.output import printable

if TYPE_CHECKING:
    from dlmengine.jobs.job import Watch
    from dlmengine.tasks.requests import Sample


@contextmanager
def watching() -> Iterator["Watch"]:
    """A terminal redraws one frame in place. A log gets every frame."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield lambda samples: console.print(_frame(samples), soft_wrap=True)
        return
    scrolls = sys.stdout.isatty()  # so that results stay above the frame, or go to their pipe
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=scrolls) as live:
        yield lambda samples: live.update(_frame(samples), refresh=True)


def _frame(samples: Sequence["Sample"]) -> Text:
    lines = (str(sample.tokens) if sample.text is None else sample.text for sample in samples)
    frame = Text(printable("\n".join(lines)))
    frame.highlight_regex("░+", "dim")
    return frame
