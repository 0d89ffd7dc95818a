"""The command line: argument parsing and printing only.

Commands import torch inside their functions, so that `--help` answers at once.
"""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from dlmengine import __version__
from dlmengine.cli import bench, doctor, fit, generate, info, learn, report, rewrite, serve, sweep
from dlmengine.cli.command import Command
from dlmengine.cli.output import printable
from dlmengine.errors import Error

EXTRAS = {
    "gguf": "gguf",
    **dict.fromkeys(("scipy", "sklearn", "pyarrow", "matplotlib"), "fit"),
    **dict.fromkeys(("fastapi", "starlette", "uvicorn", "prometheus_client"), "serve"),
}
SPINS = 3000

app = typer.Typer(
    help="Steer diffusion language models with sparse-autoencoder features.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    generate.generate,
    learn.learn,
    rewrite.rewrite,
    serve.serve,
    info.info,
    doctor.doctor,
    bench.bench,
    fit.fit,
    sweep.sweep,
    report.report,
):
    app.command(cls=Command)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"dlmengine {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    # Idle OpenMP threads spin, which stalls a machine that has other work. They read this
    # setting once, when torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + printable(record.getMessage())


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, in a narrow locale
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    logger = logging.getLogger("dlmengine")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="dlmengine")
    except Error as error:
        sys.exit(f"Error: {printable(str(error))}")
    except ModuleNotFoundError as missing:
        if (extra := EXTRAS.get((missing.name or "").partition(".")[0])) is None:
            raise
        sys.exit(f'Error: this needs {missing.name}. In the clone, run: pip install ".[{extra}]"')
    except OSError as failure:
        sys.exit(f"Error: {printable(str(failure))}")
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
