"""`dlmengine fit`."""

import logging
import shlex
import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dlmengine.cli import options
from dlmengine.cli.output import print_table, say
from dlmengine.errors import InputError
from dlmengine.io.files import reading

Text = str | None

logger = logging.getLogger(__name__)


@options.with_loading_flags
def fit(
    loading: dict[str, Any],
    out: Annotated[Path, Option(help="The run folder. Running again resumes.")],
    corpus: Annotated[
        Text, Option(help="Labelled JSON Lines, CSV or Parquet, or hf://datasets/OWNER/NAME/PATH.")
    ] = None,
    poles: Annotated[
        Text, Option(help="The two labels, as A,B. NAME=LABEL gives a label another name.")
    ] = None,
    text_column: Annotated[str, Option(help="The corpus's column of texts.")] = "text",
    label_column: Annotated[str, Option(help="The corpus's column of labels.")] = "label",
    judge: Annotated[
        Text,
        Option(help="A hub classifier, as ID or ID:LABEL_A,LABEL_B. Default: a head trained here."),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Small sizes, for minutes on a CPU.")] = False,
    layers: Annotated[Text, Option(help="Such as 5,6,7, or auto to choose by probing.")] = None,
    sae: Annotated[
        list[str] | None, Option(help="An SAE to use in place of training: SOURCE or LAYER=SOURCE.")
    ] = None,
    gate: Annotated[Text, Option(help="relu (the default), linear or native.")] = None,
    sensitivity: Annotated[
        bool, Option("--sensitivity", help="Also measure the best schedule for each pole.")
    ] = False,
    config: Annotated[
        Path | None, Option(help="A TOML file of settings that replace the recipe's.")
    ] = None,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Make a pack from labelled text. Without --corpus, it uses the recipe's data sets."""
    changes: dict[str, Any] = {}
    if config is not None:
        with reading(config):
            changes = tomllib.loads(config.read_text("utf-8-sig"))
    if corpus or poles or judge:
        if not (corpus and poles):
            raise InputError("--corpus and --poles go together, and --judge needs both.")
        attribute = _attribute(poles, judge)
        attribute |= {"corpus": corpus, "text_column": text_column, "label_column": label_column}
        changes["attributes"] = {"/".join(attribute["poles"]): attribute}
    elif (text_column, label_column) != ("text", "label"):
        raise InputError("--text-column and --label-column need a --corpus.")
    if layers and sae:
        raise InputError("The SAEs decide the layers: leave out --layers, or write LAYER=SOURCE.")
    flags = {
        "layers": layers if layers in (None, "auto") else _listed(layers or ""),
        "saes": sae,
        "gate": gate,
        "sensitivity": sensitivity,
        "encoding": None if encoding == "utf-8" else encoding,
    }
    changes |= {name: value for name, value in flags.items() if value}

    from dlmengine.engine import Engine
    from dlmengine.fit import pipeline
    from dlmengine.fit.preflight import checked_settings

    settings = checked_settings(loading, changes, quick)
    engine = Engine.load(**loading)
    try:
        pack = pipeline.fit(engine, settings, out)
    except KeyboardInterrupt:
        logger.info("Stopped. The work so far is in %s: run the same command to resume.", out)
        raise

    print_table(
        ["pole", "schedule", "recommended strength", "confidence", "judge"],
        [
            [pole.name, schedule, f"{found.recommended:g}", f"{found.confidence:.2f}", a.judge]
            for a in pack.attributes.values()
            for pole in a.poles
            for schedule, found in pole.calibration.items()
        ],
    )
    given = loading | {"pack": pack.name, "steer": pack.poles[0]}
    typed = [word for name, value in given.items() for word in (_flag(name), str(value))]
    say(f'\nTry it: dlmengine generate "I think this is" {shlex.join(typed)}')


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _attribute(poles: str, judge: Text) -> dict[str, Any]:
    parts = [[word.strip() for word in part.partition("=")] for part in _listed(poles)]
    if len(parts) != 2:
        raise InputError(f"--poles takes two labels, as A,B, not {poles!r}.")
    names = [name for name, _, _ in parts]
    attribute: dict[str, Any] = {
        "poles": names,
        "names": {label: name for name, _, label in parts if label},
    }
    if judge:
        model, _, labels = judge.partition(":")
        classes = _listed(labels) if labels else names
        if len(classes) != 2:
            raise InputError(f"--judge takes two labels, as ID:A,B, not {labels!r}.")
        attribute["judge"] = {"model": model, "labels": dict(zip(names, classes, strict=True))}
    return attribute
