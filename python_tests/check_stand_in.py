"""Every family, sampler and command on the stand-in GPU. test_devices.py runs this file."""

import json
import random
from functools import cache

import pytest
import stand_in
import torch
from block_support import RECIPES, SMALL, whole_checkpoint
from fit_support import LETTERS, corpus_rows, small_settings, write_rows
from serve_support import in_thread
from stand_in import DEVICE, KINDS, counting
from support import MODELS, SETTINGS, mixed_requests, random_pack, write_random_checkpoint
from test_cli import run
from test_graphs import with_graphs
from test_modernbert import TINY as TINY_MODERNBERT
from test_training import EXAMPLES
from torch.testing import assert_close

from dlmengine import Engine, Request, Steering, doctor
from dlmengine.analysis.measures import measure
from dlmengine.errors import BuildError
from dlmengine.fit.pipeline import fit
from dlmengine.judges.models import Judge, Scorer
from dlmengine.layers import attention
from dlmengine.learning import training
from dlmengine.learning.canvases import Predictor, canvases_of, labels_of
from dlmengine.runtime import Scheduler
from dlmengine.samplers import batch
from dlmengine.tasks.task import make_task

PACK = random_pack()
FAMILIES = (*MODELS, *RECIPES, "modernbert")
ROWS = [
    Request(list(range(5, 19)), {"sports": 2}, seed=1, length=6),
    Request([5, 9], {"negative": 3, "formal": 1}, "adaptive", seed=2, length=7),
    Request([7], {}, seed=3, length=3),
]
FEW_PASSES = {family: SMALL.get(family, {"steps": 3}) for family in FAMILIES}


@pytest.fixture(params=KINDS)
def kind(request):
    with stand_in.acting_as(request.param):
        yield request.param


@pytest.fixture
def without_float64():
    """The stricter kind, for what is too slow to run on both."""
    with stand_in.acting_as("mps"):
        yield


@pytest.fixture(scope="module")
def folder_of(tiny_with_tokenizer, tmp_path_factory):
    def write(family):
        if family == "modernbert":
            return write_random_checkpoint(tmp_path_factory.mktemp(family), TINY_MODERNBERT)
        own = tiny_with_tokenizer.get(family)
        return own or whole_checkpoint(family, tmp_path_factory.mktemp("own") / family)

    return cache(write)


@pytest.fixture(scope="module")
def engines(folder_of):
    """Call for a family's engines on the CPU and on the stand-in."""

    @cache
    def load(family, device, weights, kind):
        return Engine.load(folder_of(family), PACK, device, "float32", weights=weights)

    return lambda family, weights=None: (
        load(family, "cpu", weights, None),
        load(family, DEVICE, weights, stand_in.state.kind),
    )


def passes_of(engine, requests, **keywords):
    """The samples, and the counts of each pass but the first, in which the rows join."""
    counts = []
    for _, size in engine.model.key_shapes:  # which would be tried in the first uneven pass
        attention.has_varlen(DEVICE, engine.dtype, size)
    frames = engine.stream(requests, **keywords)
    samples = next(frames)
    while True:
        with counting() as own:
            frame = next(frames, None)
        if frame is None:
            return samples, counts
        samples = frame
        counts.append(own)


def count_letters(judge, texts):
    shares = [sum(map(text.count, LETTERS["early"])) / (len(text) + 1) for text in texts]
    return {"early": shares, "late": [1 - share for share in shares]}


def traffic(counts):
    return {(own["uploads"], own["reads"]) for own in counts}


@pytest.mark.parametrize(
    ("illegal", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.ones(3).add_(x), "same device"),
        (lambda x: torch.ones(3)[x.long()], "same device"),
        (lambda x: x.numpy(), "to numpy"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.take(x.long()), "no mps kernel"),
        (lambda x: torch.ops.dlmengine.norm(x, None, None, 0.1, False), "Could not run"),
    ],
)
def test_it_refuses_what_a_gpu_would(without_float64, illegal, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        illegal(torch.ones(3, device=DEVICE))


@pytest.mark.parametrize(
    ("work", "uploads", "reads"),
    [
        (lambda x: (x[1:] * torch.tensor(2.0)).bfloat16(), 0, 0),
        (lambda x: x.new_tensor([1]), 1, 0),
        (lambda x: x[[0, 1]], 1, 0),
        (lambda x: x[torch.tensor([0])], 1, 0),
        (lambda x: x.tolist(), 0, 1),
        (lambda x: bool(x.any()), 0, 1),
        (lambda x: x[x > 0], 0, 1),
        (lambda x: x.long().bincount(), 0, 1),
    ],
)
def test_it_counts_copies_and_waits(work, uploads, reads):
    x = torch.ones(3, device=DEVICE)
    with counting() as counts:
        work(x)
    assert traffic([counts]) == {(uploads, reads)}


@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [("cuda", *each) for each in SETTINGS] + [("mps", *each) for each in SETTINGS[1::5]],
    indirect=["kind"],
    ids=str,
)
def test_each_sampler_gives_the_cpus_tokens_with_one_upload_and_one_read_a_pass(
    kind, engines, family, settings
):
    on_cpu, on_gpu = engines(family)
    settings = settings | {"no_repeat": None}  # a token that is refused costs another read
    samples, counts = passes_of(on_gpu, mixed_requests(), **settings)
    assert samples == on_cpu.generate(mixed_requests(), **settings)
    assert traffic(counts) == {(1, 1)}


@pytest.mark.parametrize(
    ("kind", "family"),
    [("cuda", each) for each in (*RECIPES, "modernbert")]
    + [("mps", each) for each in ("sdar", "diffusiongemma", "causal", "modernbert")],
    indirect=["kind"],
)
def test_so_does_each_later_family(kind, engines, family):
    on_cpu, on_gpu = engines(family)
    samples, counts = passes_of(on_gpu, ROWS, **FEW_PASSES[family])
    assert samples == on_cpu.generate(ROWS, **FEW_PASSES[family])
    assert on_gpu.model.spec.has_experts or traffic(counts) == {(1, 1)}


@pytest.mark.parametrize(("family", "mixtures"), [("llada2", 2), ("diffusiongemma", 3)])
def test_experts_wait_only_where_torch_has_no_grouped_kernel(
    kind, folder_of, family, mixtures, tmp_path
):
    config = (folder_of(family) / "config.json").read_text()
    aligned = config.replace('"moe_intermediate_size": 12', '"moe_intermediate_size": 16')
    write_random_checkpoint(tmp_path, json.loads(aligned))
    counts = passes_of(Engine.load(tmp_path, PACK, DEVICE), ROWS, **FEW_PASSES[family])[1]
    # Without float64 the draw is the CPU's, from which Gemma's logits go back to be fed forward.
    back = family == "diffusiongemma"
    assert traffic(counts) == {(1, 1) if kind == "cuda" else (1 + back, 1 + back + 2 * mixtures)}
    ids, both = [list(range(5, 25))], ("cpu", DEVICE)
    found = [Engine.load(tmp_path, None, at, "float32").logits(ids).cpu() for at in both]
    assert_close(*found, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "weights"), [("roberta", "int8"), ("llada", "int4"), ("diffusiongemma", "int8")]
)
def test_rounded_weights(kind, engines, family, weights):
    on_cpu, on_gpu = engines(family, weights)
    counts = passes_of(on_gpu, ROWS[2:], **FEW_PASSES[family], no_repeat=None)[1]
    assert all(bool(own["_int_mm"]) == (kind == "cuda") for own in counts)
    assert on_gpu.model.spec.has_experts or traffic(counts) == {(1, 1)}
    ids = [list(range(5, 25))]
    floats = engines(family)[0].logits(ids)
    # By the median, as rounding may send a token to other experts.
    ours, cpus = ((e.logits(ids).cpu() - floats).norm(dim=2).median() for e in (on_gpu, on_cpu))
    assert 0 < ours < 1.5 * cpus


def test_penalties_biases_and_graphs_add_no_copy(kind, engines):
    on_cpu, on_gpu = engines("causal")
    keywords = {"repetition_penalty": 3.0, "logit_bias": {8: 2.0, 30: -1.0}, "top_k": 5}
    samples, counts = passes_of(on_gpu, ROWS, **keywords)
    assert samples == on_cpu.generate(ROWS, **keywords) != on_cpu.generate(ROWS, top_k=5)
    assert traffic(counts) == {(1, 1)}
    replayed = with_graphs(on_gpu)
    assert replayed.generate(ROWS, **keywords) == samples  # which records them
    assert traffic(passes_of(replayed, ROWS, **keywords)[1]) == {(1, 1)}


def test_patterns_and_bans_beside_plain_rows(kind, engines):
    on_cpu, on_gpu = engines("llada")
    found = []
    for engine in (on_cpu, on_gpu):
        keywords = [{"regex": "[a-f]{3}[0-9]+"}, {"no_repeat": 1}, {}, {"regex": "x+y"}]
        options = [engine.options("sports", seed=0, keywords={"steps": 3} | k) for k in keywords]
        tasks = [make_task(each, Request("ab", length=8)) for each in options]
        found.append({row.key: row.sample() for row in engine.runner.finished(PACK, tasks)})
    assert found[0] == found[1] and all(sample.finish_reason for sample in found[1].values())


def test_a_large_batch_reads_the_head_once(kind, engines, monkeypatch):
    on_cpu, on_gpu = engines("llada")
    monkeypatch.setattr(batch, "LOGITS_AT_ONCE", 2 * on_gpu.model.spec.vocabulary)
    rows, sizes = [Request([5], seed=n, length=16) for n in range(4)], []
    with on_gpu.model.head.register_forward_hook(lambda *call: sizes.append(len(call[2]))):
        samples, counts = passes_of(on_gpu, rows, steps=2)
    assert samples == on_cpu.generate(rows, steps=2)
    assert sizes == [64, 32] and traffic(counts) == {(1, 1)}


@pytest.mark.parametrize("keywords", [{}, {"cache": "dual", "block": 2}], ids=str)
def test_uneven_lanes_are_not_padded_and_attend_as_if_they_were(engines, keywords, monkeypatch):
    engine, found = engines("dream")[1], []  # whose heads share their keys
    keep = lambda _, inputs, logits: found[-1].append(logits.cpu())  # noqa: E731
    for has_varlen in (True, False):
        found.append([])
        with engine.model.head.register_forward_hook(keep):
            first = passes_of(engine, ROWS, steps=4, **keywords)[1][0]
        assert first["_flash_attention_forward"] == has_varlen * engine.model.spec.depth
        monkeypatch.setattr(attention, "has_varlen", lambda *_: False)
    assert_close(*found, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_learnings_gradient_is_the_cpus(without_float64, engines, family):
    def gradient(engine):
        vectors = torch.full((engine.model.spec.depth, 32), 0.1, device=engine.device)
        canvases, predictor = (
            canvases_of(engine, EXAMPLES, random.Random(0), 1),
            Predictor(engine.model),
        )
        log_p = predictor.log_probabilities(predictor.features(canvases, vectors.requires_grad_()))
        loss = torch.nn.functional.nll_loss(log_p, labels_of(canvases, engine.device))
        return torch.autograd.grad(loss, vectors)[0].cpu()

    expected, found = map(gradient, engines(family))
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_the_engines_other_methods_give_the_cpus_results(kind, engines):
    def results(engine):
        numbers = [
            engine.logits(["ab", "c"], steer="sports").cpu(),
            engine.states("ab", [1])[1].cpu(),
            torch.tensor(engine.score(["abc", ("a", "de")], "formal", draws=2)),
        ]
        return numbers, engine.trace("a", steer="sports", seed=0, length=3).sample

    (expected, sample), (found, traced) = map(results, engines("roberta"))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert traced == sample


def test_a_rewrites_pass_has_one_upload_and_one_read(kind, engines, monkeypatch):
    on_cpu, on_gpu = engines("roberta")
    expected, counts, one_pass = on_cpu.rewrite("a bad cat", "sports", seed=0), [], Scheduler._pass

    def counted(scheduler, rows):
        with counting() as own:
            results = one_pass(scheduler, rows)
        counts.append(own)
        return results

    attention.has_varlen(DEVICE, on_gpu.dtype, 8)
    monkeypatch.setattr(Scheduler, "_pass", counted)
    [found] = on_gpu.rewrite("a bad cat", "sports", seed=0)
    assert (found.text, found.passes) == (expected[0].text, expected[0].passes)
    assert traffic(counts) == {(1, 1)}


@pytest.mark.parametrize("gate", ["relu", "linear", "native"])
def test_steering_follows_its_module_to_the_device(without_float64, gate):
    steering = Steering(random_pack(gate=gate, k=8, normalization="layer_norm"), "sports")
    x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0))
    expected = steering(x.clone(), 1)
    with counting() as counts:
        found = steering.to(DEVICE)(x.to(DEVICE), 1)
    assert_close(found.cpu(), expected)
    assert counts["reads"] == 0


def test_the_commands(without_float64, folder_of, tmp_path, monkeypatch):
    """In the default dtype of a GPU."""
    model = ["--model", folder_of("roberta"), "--device", DEVICE]
    pack = tmp_path / "pack.safetensors"

    def succeeds(*arguments):
        result = run(*arguments)
        assert result.status == 0, result.status
        return result

    lines = tmp_path / "lines.txt"
    lines.write_text("\n".join(row["text"] for row in corpus_rows(6, ["late"])))
    monkeypatch.setattr(training, "STEPS_A_ROUND", 1)
    monkeypatch.setattr(training, "DRAFTS_A_ROUND", 2)
    succeeds("learn", "zed", *model, "--examples", lines, "--out", pack)
    steered = [*model, "--pack", pack, "--steer", "zed"]
    assert (
        "steering op runs in plain torch" in succeeds("generate", "a", *steered, "--length", 4).err
    )
    prompts = write_rows(tmp_path / "in.jsonl", [{"prompt": "a"}, {"prompt": "bc"}])
    succeeds(
        "generate", *steered, "--length", 4, "--input", prompts, "--output", tmp_path / "o.jsonl"
    )
    succeeds("rewrite", "a cat", *steered)
    succeeds("bench", *model, "--length", 4, "--rounds", 1, "--method", "fused", "--mode", "dual")


def test_fit_sweep_and_the_reports_measures(without_float64, folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(Judge, "__call__", count_letters)
    monkeypatch.setattr(Judge, "load", lambda _: None)
    monkeypatch.setattr(Judge, "digests", {})
    monkeypatch.setattr(Scorer, "perplexity", lambda _, texts: [9.0] * len(texts))
    engine, corpus = Engine.load(folder_of("llada"), device=DEVICE), tmp_path / "corpus.jsonl"
    judge = {"judge": {"model": "letters", "labels": {"early": "early", "late": "late"}}}
    small = {"layers": [1], "sae_steps": 4, "sampling": {"length": 4, "steps": 2}}
    settings = small_settings(
        engine, write_rows(corpus, corpus_rows()), judge, sensitivity=True, **small
    )
    fit(engine, settings, tmp_path / "run")
    flags = [tmp_path / "run", "--device", DEVICE]
    assert run("sweep", *flags, "-n", 2, "--methods", "uniform", "--strengths", 1).status == 0
    measure(tmp_path / "run", ["words", "lens"], 2, device=DEVICE)


def test_doctor_says_which_op_is_in_use_and_leaves_out_what_the_device_lacks(without_float64):
    result = run("doctor")
    assert result.status == 0 and f"{DEVICE}: the steering op runs in plain torch" in result.out
    assert f"ok      generation on {DEVICE}" in result.out
    assert "integer" not in result.out and "variable-length" not in result.out


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("plain op", "maximum"),
        ("integer product", "_int_mm"),
        ("grouped product", "_grouped_mm"),
        ("variable-length attention", "_flash_attention_forward"),
        ("generation", "cumsum"),
    ],
)
def test_doctor_notices_a_kernel_that_is_wrong(name, op, monkeypatch):
    check = next(check for own, check in doctor.gpu_checks(DEVICE) if own.startswith(name))
    check()
    monkeypatch.setattr(stand_in.state, "broken", op)
    with pytest.raises(BuildError):
        check()


def test_the_server(without_float64, engines):
    on_cpu, on_gpu = engines("llada")
    with in_thread(on_gpu) as client:
        texts = client.complete("a", seed=0, max_tokens=4, steer="sports").texts
    assert texts == [on_cpu.generate("a", seed=0, length=4, steer="sports")[0].completion]
