"""The package as a guest in another program, and the examples."""

import ast
import runpy
import subprocess
import sys

import pytest
from support import DATA, ROOT

import dlmengine
from dlmengine import Engine

# Each may import only those before it.
PACKAGES = (
    "sae",
    "steering",
    "backbones",
    "samplers",
    "engine",
    "evaluate",
    "fit",
    "analysis",
    "cli",
)

GUEST = """
import logging, os, random, sys, warnings
import numpy, torch

def settings():
    root = logging.getLogger()
    return (
        dict(os.environ), list(sys.path), list(root.handlers), root.level, sys.excepthook,
        list(warnings.filters), random.getstate(), numpy.geterr(), torch.get_rng_state().tolist(),
        torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
    )

def loaded(*names):
    return [name for name in names if name in sys.modules]

before = settings()
from dlmengine import Pack
from dlmengine import Steering
from dlmengine import load_sae
Steering(Pack.load(sys.argv[1] + "/format_1"), "sports")(torch.zeros(1, 2, 32), 1)
assert not loaded("dlmengine.backbones", "dlmengine.engine", "transformers")
from dlmengine import Engine
assert settings() == before
engine = Engine.load(sys.argv[1] + "/mdlm", sys.argv[1] + "/format_1", "cpu")
engine.generate(steer="sports", steps=2)
assert not loaded("dlmengine.fit", "dlmengine.sweep", "dlmengine.analysis", "dlmengine.cli")
assert not loaded("dlmengine.sae.train", "scipy", "sklearn", "pyarrow", "matplotlib")
Engine.load(sys.argv[1] + "/llada", device="cpu", weights="int8").generate(steps=2, length=2)
assert not loaded("torch._dynamo")
"""


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_importing_and_generating_print_nothing_and_change_nothing():
    result = subprocess.run([sys.executable, "-c", GUEST, DATA], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("package", PACKAGES[:-1])
def test_imports_run_one_way(package):
    above = tuple(f"dlmengine.{name}." for name in PACKAGES[PACKAGES.index(package) + 1 :])
    paths = (ROOT / "dlmengine" / package).rglob("*.py")
    assert [
        (p, name) for p in paths for name in imports_of(p) if f"{name}.".startswith(above)
    ] == []


def test_the_public_names_resolve_and_are_typed():
    assert all(isinstance(getattr(dlmengine, name).__name__, str) for name in dlmengine.__all__)
    assert (ROOT / "dlmengine" / "py.typed").is_file()


def test_loading_is_logged(caplog):
    with caplog.at_level("INFO", "dlmengine"):
        Engine.load(DATA / "mdlm", device="cpu")
    assert "Loaded mdlm on cpu" in caplog.text


@pytest.mark.parametrize(
    ("name", "prompt", "rows"), [("batch", "I think", 5), ("schedule", "Today", 4)]
)
def test_the_engines_examples(name, prompt, rows, default_engine, monkeypatch, capsys):
    monkeypatch.setattr(Engine, "load", lambda: default_engine)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    texts = [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()[1::2]]
    assert len(texts) == rows and len(set(texts)) > 2
    assert all(text.startswith(prompt) for text in texts)


def test_the_example_with_its_own_model(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_model.py"))
    lines = capsys.readouterr().out.splitlines()
    plain, steered, late = (ast.literal_eval(line[12:]) for line in lines)
    assert plain[:5] == late[:5] != steered[:5] and plain != late
