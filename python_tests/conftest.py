"""Fixtures. Those of session scope are shared: copy a folder before changing it."""

from functools import cache

import pytest
import torch
from hypothesis import settings
from support import (
    DATA,
    PAPER_MODELS,
    TINY_ROBERTA,
    add_tokenizer,
    copy_checkpoint,
    write_random_checkpoint,
)

from dlmengine import Engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in",
        choices=["cuda", "mps"],
        help="load every model on stand_in.py's device, acting as this kind of GPU",
    )


def pytest_configure(config):
    if kind := config.getoption("--stand-in"):
        import stand_in

        stand_in.state.kind = kind
        stand_in.take_the_cpus_place(pytest.MonkeyPatch())


def pytest_runtest_setup(item):
    if item.config.getoption("--stand-in"):
        from stand_in import OF_THE_CPU

        if any(name in item.nodeid for name in OF_THE_CPU):
            pytest.skip("is about the CPU itself")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and torch sees none")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """{family: the folder of its tiny random checkpoint}. These have no tokenizer."""
    roberta = write_random_checkpoint(tmp_path_factory.mktemp("tiny") / "roberta", TINY_ROBERTA)
    return {"roberta": roberta} | {family: DATA / family for family in PAPER_MODELS}


@pytest.fixture(scope="session")
def tiny_with_tokenizer(tiny, tmp_path_factory):
    """The same checkpoints, each with a tokenizer of single characters."""
    home = tmp_path_factory.mktemp("tokenized")
    return {name: add_tokenizer(copy_checkpoint(at, home / name)) for name, at in tiny.items()}


@pytest.fixture(scope="session")
def tiny_engine(tiny_with_tokenizer):
    """Call with a family for its engine: on the CPU, with a tokenizer and no pack."""
    return cache(lambda family: Engine.load(tiny_with_tokenizer[family], device="cpu"))


@pytest.fixture(scope="session")
def default_engine():
    """The real RoBERTa with its shipped pack. It is downloaded on first use."""
    return Engine.load(device="cpu")


@pytest.fixture(scope="module")
def transformers_roberta():
    from transformers import RobertaForMaskedLM

    return RobertaForMaskedLM.from_pretrained("FacebookAI/roberta-base").eval()
