"""`generate --watch`: each step's partly masked text, on stderr."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dlmengine.cli.output import printable

if TYPE_CHECKING:
    from dlmengine.engine import Engine, Sample
    from dlmengine.engine.tasks import Call, Task
    from dlmengine.jobs.job import Run


def watching(engine: "Engine") -> "Run":
    """A terminal redraws one frame in place. A log gets every frame."""
    console = Console(stderr=True)

    def run(call: "Call", tasks: Sequence["Task"]) -> list["Sample"]:
        samples: list[Sample] = []
        if not console.is_interactive:
            for samples in engine.core.frames(call, tasks):
                console.print(_frame(samples), soft_wrap=True)
            return samples
        with Live(console=console, transient=True, auto_refresh=False) as live:
            for samples in engine.core.frames(call, tasks):
                live.update(_frame(samples), refresh=True)
        return samples

    return run


def _frame(samples: Sequence["Sample"]) -> Text:
    lines = (str(sample.tokens) if sample.text is None else sample.text for sample in samples)
    frame = Text(printable("\n".join(lines)))
    frame.highlight_regex("░+", "dim")
    return frame
