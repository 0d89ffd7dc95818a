"""Progress of long work, on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

SECONDS_BETWEEN_LINES = 20


@contextmanager
def progress(
    title: str, total: int, unit: str, done: int = 0, bar: bool = True, cycle: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount finished. `done` is an earlier run's share.

    Processes that share a terminal pass `bar=False`, or they would draw over one another. Work
    that starts each `cycle` units with a long pause has no rate until the first cycle has ended.
    """
    # Importing rich draws from Python's global generator, which importing us must not.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    bar = bar and console.is_interactive
    display = Progress(
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),  # so that results scroll above the bar
    )
    task = display.add_task(f"{title}: {done:,}/{total:,} {unit}", total=total, completed=done)
    started = printed = time.monotonic()
    fresh = 0

    def advance(amount: int) -> None:
        nonlocal fresh, printed
        fresh += amount
        now = time.monotonic()
        rate = max(fresh, 1) / max(now - started, 1e-9)
        left = timedelta(seconds=round(max(total - done - fresh, 0) / rate))
        pace = f"{rate:,.1f}/s" if rate >= 1 else f"{1 / rate:,.1f} s each"
        line = f"{title}: {done + fresh:,}/{total:,} {unit}"
        if fresh >= cycle:
            line += f", {pace}, {left} left"
        if bar:
            display.update(task, completed=done + fresh, description=line)
        elif now - printed > SECONDS_BETWEEN_LINES:
            console.print(line)
            printed = now

    with display if bar else nullcontext():
        yield advance
