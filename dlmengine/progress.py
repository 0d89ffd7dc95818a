"""Progress of long work, on stderr: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount finished. `done` is an earlier run's share."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    bar = Progress(
        BarColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    task = bar.add_task(title, total=total, completed=done)
    started = printed = time.monotonic()
    fresh = 0

    def advance(amount: int) -> None:
        nonlocal fresh, printed
        fresh += amount
        now = time.monotonic()
        rate = max(fresh, 1) / max(now - started, 1e-9)
        left = timedelta(seconds=round(max(total - done - fresh, 0) / rate))
        line = f"{title}: {done + fresh:,}/{total:,} {unit}, {rate:,.1f}/s, {left} left"
        bar.update(task, completed=done + fresh, description=line)
        if not console.is_terminal and now - printed > SECONDS_BETWEEN_LINES:
            console.print(line)
            printed = now

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
