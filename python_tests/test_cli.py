"""`generate`, `info` and `doctor`, as a user runs them. Jobs have files of their own."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from support import DATA, random_pack

from dlmengine import Engine, __version__
from dlmengine.cli import main
from dlmengine.io import progress
from dlmengine.sampling import Sampling
from dlmengine.steering import op
from dlmengine.steering.records import JudgeSpec, Sensitivity


class Result(NamedTuple):
    status: object  # 0, or the message of an error
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.status
        return [json.loads(line) for line in self.out.splitlines()]


def run(*arguments):
    """The command line, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["dlmengine", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Result(ended.value.code, out.getvalue(), err.getvalue())


@pytest.fixture(scope="module")
def pack_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "pack.safetensors"
    random_pack().save(path)
    return path


@pytest.fixture
def generate(tiny_with_tokenizer, pack_file):
    given = ["--model", tiny_with_tokenizer["roberta"], "--pack", pack_file, "--device", "cpu"]
    return lambda *arguments: run("generate", *given, "--length", 6, *arguments)


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)


def test_help_answers_without_torch_and_has_a_flag_for_each_sampling_keyword():
    command = [sys.executable, "-X", "importtime", "-m", "dlmengine", "generate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    for keyword in Sampling.model_fields:
        assert f"--{keyword.replace('_', '-')} " in done.stdout


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        ("--steer sports --steer negative=2.5", {"steer": {"sports": None, "negative": 2.5}}),
        ("--steer sports --schedule adaptive", {"steer": "sports", "schedule": "adaptive"}),
        ("--steer sports --schedule 1,0,0.5", {"steer": "sports", "schedule": [1, 0, 0.5]}),
        (
            "--steer sports,formal --schedule sports=0,1 --schedule formal=adaptive",
            {"steer": ["sports", "formal"], "schedule": {"sports": [0, 1], "formal": "adaptive"}},
        ),
        (
            "--top-k off --top-p 0.9 --block off --lookahead off --steps 3",
            {"top_k": None, "top_p": 0.9, "block": None, "lookahead": None, "steps": 3},
        ),
        ("--sampler ancestral --temperature 2", {"sampler": "ancestral", "temperature": 2}),
        (
            "--order margin --order-temperature 1 --ban-eos --guidance 1 --top-k 3",
            {"order": "margin", "order_temperature": 1, "ban_eos": True, "guidance": 1, "top_k": 3},
        ),
    ],
)
def test_rows_are_the_engines_samples(generate, tiny_engine, pack_file, flags, keywords):
    rows = generate("a long one", "", "-n", 2, "--seed", 5, "--json", *flags.split()).rows
    prompts = ["a long one", "a long one", "", ""]
    samples = tiny_engine("roberta").generate(prompts, seed=5, length=6, pack=pack_file, **keywords)
    assert rows == [
        {"index": i, **vars(s), "repetitive": s.repetitive} for i, s in enumerate(samples)
    ]


def test_plain_output_is_the_text_alone(generate):
    first, second = generate("hello", "-n", 2, "--seed", 1, "--json").rows
    assert generate("hello", "--seed", 1).out == first["text"] + "\n"
    numbered = f"[0] {first['text']}\n[1] {second['text']}\n"
    assert generate("hello", "-n", 2, "--seed", 1).out == numbered


def test_no_prompt_is_unconditional_and_needs_no_tokenizer():
    arguments = ("generate", "--model", DATA / "mdlm", "--length", 4, "--steps", 4, "--seed", 0)
    (row,) = run(*arguments, "--json").rows
    assert (row["prompt"], row["text"], len(row["tokens"])) == ("", None, 4)
    assert run(*arguments).out == f"{row['tokens']}\n"


@pytest.mark.parametrize("flags", [[], ["--watch"], ["--json"]])
def test_text_is_neither_markup_nor_terminal_escapes(generate, monkeypatch, flags):
    text = "[bold]a[/x] :smile: \x1b]0;title\x07\x9b2J"
    monkeypatch.setattr("dlmengine.tasks.text.Codec.text", lambda *_: text)
    result = generate("a", *flags)
    assert "[bold]a[/x] :smile:" in (result.err if "--watch" in flags else result.out)
    assert not set("\x1b\x07\x9b") & set(result.out + result.err)


def test_watch_shows_each_step_and_changes_no_sample(generate):
    watched = generate("hello", "--seed", 1, "--watch")
    frames = [line for line in watched.err.splitlines() if line.startswith("hello")]
    assert [frame.count("░░░") for frame in frames] == [5, 4, 3, 2, 1, 0]
    assert watched.out == generate("hello", "--seed", 1).out


def test_watch_redraws_in_place_on_a_terminal(generate, terminal):
    watched = generate("hello", "--watch")
    assert "░░░" in watched.err and watched.err.count("\x1b[2K") >= 6
    assert "\x1b" not in watched.out


def test_progress_gives_the_rate_and_the_time_left(generate, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", -1)
    result = generate("a", "-n", 4, "--batch-size", 2, "--json")
    assert len(result.rows) == 4
    assert "Generating: 2/4 rows, " in result.err and " left\n" in result.err


def test_progress_guesses_no_time_before_a_whole_cycle(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", -1)
    with progress.progress("Training", 4, "steps", cycle=2) as advance:
        advance(1)
        advance(1)
    first, second = capsys.readouterr().err.splitlines()
    assert first == "Training: 1/4 steps" and second.endswith(" left")


def test_progress_is_a_bar_on_a_terminal(generate, terminal):
    result = generate("a", "-n", 4, "--json")
    assert len(result.rows) == 4 and "━" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steer sprots", "Did you mean 'sports'"),
        ("--steer sports=nan", "is nan"),
        ("--steer sports=lots", "'lots', which is not a number"),
        ("--steer sports --steer sports=2", "steered twice"),
        ("--schedule adaptiv", "Did you mean 'adaptive'"),
        ("--schedule 1,inf", "finite weights"),
        ("--schedule uniform --schedule sports=1,0", "POLE=SCHEDULE once for each"),
        ("-n 0", "-n must be from 1 to 100000"),
        ("-n 100001", "-n must be from 1 to 100000"),
        ("--seed -1", "--seed must be from 0"),
        ("--batch-size 0", "--batch-size must be from 1"),
        ("--steps 99999999", "65536"),
        ("--length 99999999", "131072"),
        ("--top-k 1.5", "--top-k takes a whole number or off"),
        ("--sampler ancestral --block 2", "block belongs to the confidence sampler"),
        ("hello --input a.txt", "not both"),
        ("--input gone.txt", "gone.txt: No such file"),
        ("--overwrite", "needs an --output"),
        ("--output .", "is not a file"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(generate, monkeypatch, flags, message):
    monkeypatch.setattr(Engine, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    result = generate(*flags.split())
    assert result.status.startswith("Error: ") and message in result.status
    assert result.out == ""


def test_a_mistake_that_takes_the_model_to_see_is_one_message(generate):
    assert "the model's limit of 128" in generate("a", "--length", 500).status
    assert "CUDA graphs need a CUDA device" in generate("a", "--graphs").status
    assert "has no revision" in generate("a", "--revision", "main").status


@pytest.fixture
def measured_pack(tmp_path):
    """`business` gains only in the first of two blocks, and its fractions lie in the second."""
    pack, exact = random_pack(), {"gain_error": [0, 0], "cost_error": [0, 0]}
    sports, business = pack.attributes["topic"].poles
    measured = {
        "sensitivity": Sensitivity(
            gain=[1, 0], cost=[1, 1], strength=1, samples=9, sampler="ancestral", **exact
        ),
        "fractions": {layer: [0, 0, 1, 1] for layer in pack.layers},
        "warnings": ["It repeats itself.\x1b[2J"],
    }
    topic = replace(
        pack.attributes["topic"],
        poles=[sports, business.model_copy(update=measured)],
        judge=JudgeSpec(model="someone/judge", labels={}),
    )
    replace(pack, attributes=pack.attributes | {"topic": topic}).save(tmp_path / "p.safetensors")
    return tmp_path / "p.safetensors"


def test_info_describes_a_pack_and_rates_schedules(measured_pack):
    result = run("info", "--pack", measured_pack, "--schedule", "4,4,3,3")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.status == 0
    assert {"topic sports 3 4 -", "topic business 4 5 5.66", "topic: someone/judge"} <= set(lines)
    assert r"Warning: It repeats itself.\x1b[2J" in lines
    assert "gains about 41% more than a uniform one" in result.out
    rated = [line.split(",")[0] for line in lines if "cos θ" in line]
    assert rated == ["uniform: cos θ = 0.71", "adaptive: cos θ = 0.00", "yours: cos θ = 0.80"]


def test_info_needs_no_weights_and_no_download(tmp_path, pack_file, monkeypatch):
    for name in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(f"huggingface_hub.{name}", lambda *_, **__: pytest.fail("hub"))
    (tmp_path / "config.json").write_bytes((DATA / "llada/config.json").read_bytes())
    folder = run("info", "--model", tmp_path)
    assert "3 layers of width 32" in folder.out and "Pack: none" in folder.out
    default = run("info").out
    assert "FacebookAI/roberta-base" in default and "Kernel: c" in default
    assert "another width" in run("info", "--model", "llada", "--pack", pack_file).status
    assert "--sensitivity" in run("info", "--pack", pack_file, "--schedule", "1,0").status


def test_doctor_passes_every_kernel_and_leaves_the_active_one():
    active, result = op.extension.cpu_kernel(), run("doctor")
    assert result.status == 0 and f"torch {torch.__version__.split('+')[0]}" in result.out
    for kernel in op.extension.cpu_kernels():
        for dtype in op.DTYPES:
            assert f"ok      op on cpu ({kernel}) in {dtype}" in result.out
    assert op.extension.cpu_kernel() == active


def test_doctor_fails_on_a_wrong_kernel(monkeypatch):
    right = op.steer_

    def wrong_in_one(x, *rest):
        right(x, *rest)
        x += x.is_cpu and op.extension.cpu_kernel() == "portable" and x.dtype == torch.float16

    monkeypatch.setattr(op, "steer_", wrong_in_one)
    result = run("doctor")
    assert result.status.startswith("Error: 1 of ")
    assert "FAILED  op on cpu (portable) in float16" in result.out


def test_the_version_is_printed():
    assert run("--version") == (0, f"dlmengine {__version__}\n", "")


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "3000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)],
)
def test_idle_threads_spin_little_unless_the_user_has_chosen(chosen, spins):
    with patch.dict(os.environ, chosen, clear=True):
        run("info", "--help")
        assert os.environ.get("GOMP_SPINCOUNT") == spins


def test_help_groups_its_options_and_shows_an_example():
    text = run("generate", "--help").out
    steering, model = text.index("Steering:"), text.index("Model:")
    assert steering < text.index("--steer POLE") < model < text.index("--dtype")
    assert "Examples:\n  dlmengine generate" in text and "list[" not in text and "<str>" not in text
