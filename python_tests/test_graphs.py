"""Passes from static buffers, with a stand-in for CUDA's capture and replay."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SETTINGS, mixed_requests, random_pack
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dlmengine import Engine, Request
from dlmengine import doctor as health
from dlmengine.errors import BuildError, NumericError
from dlmengine.runtime import graphs
from dlmengine.runtime.assembly import Shape
from dlmengine.runtime.runner import GRAPH_SETS_KEPT

PACK = random_pack()


class NoHostReads(TorchFunctionMode):
    """For the methods that read a CPU tensor without dispatching an op."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu", "__array__"), function
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Records ops as a CUDA graph records kernels, and refuses those that a capture would.

    A replay runs none of the step's Python, so a value baked in at capture stays baked in.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, tags = function.overloadpacket.__name__, function.tags
        assert torch.Tag.data_dependent_output not in tags, f"{name} reads a value back"
        assert name not in ("item", "is_nonzero"), f"{name} reads a value back"
        assert name != "lift_fresh", "a tensor was made on the host"
        assert torch.Tag.nondeterministic_seeded not in tags or "attention" in name, name
        if name in ("index", "index_put", "index_put_"):
            assert all(i is None or i.dtype == torch.int64 for i in args[1]), "a mask syncs"
        else:
            assert torch.Tag.dynamic_output_shape not in tags, f"{name} reads a shape back"
            assert name != "where" or len(args) == 3, "where reads a shape back"
        result = function(*args, **kwargs or {})
        self.calls.append((function, (args, kwargs or {}), tree_leaves(result)))
        return result

    @torch.inference_mode()
    def replay(self):
        fresh = {}
        for function, inputs, outputs in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), inputs)
            results = tree_leaves(function(*args, **kwargs))
            fresh.update(zip(map(id, outputs), results, strict=True))


def capture_on_tape(step):
    step()
    with NoHostReads(), Tape() as tape:
        step()
    return tape.replay


def with_graphs(engine, capture=lambda step: step):
    class Capturer:
        def __init__(self, device):
            self.bytes = 0

        def __call__(self, step):
            static.captures += 1
            self.bytes += 100
            return capture(step)

    static = Engine(engine.model, engine.identity, engine.tokenizer, capturer=Capturer)
    static.pack, static.captures = engine.pack, 0
    return static


@pytest.mark.parametrize(
    "illegal",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0]),
        lambda x: x.__setitem__(torch.arange(2), 1.0),
        lambda x: x[[0, 1]],
        lambda x: torch.rand_like(x),
    ],
)
def test_the_tape_refuses_what_a_capture_would(illegal):
    x = torch.ones(3)
    with pytest.raises(AssertionError):
        capture_on_tape(torch.inference_mode()(lambda: illegal(x)))


@pytest.mark.parametrize(("family", "settings"), SETTINGS, ids=str)
def test_replay_gives_the_eager_tokens_and_reads_nothing_back(tiny_engine, family, settings):
    eager = tiny_engine(family)
    static, requests = with_graphs(eager, capture_on_tape), mixed_requests()
    expected = eager.generate(requests, pack=PACK, **settings)
    assert static.generate(requests, pack=PACK, **settings) == expected
    captures = static.captures
    assert static.generate(requests, pack=PACK, **settings) == expected
    assert static.captures == captures <= 4


def test_the_native_gate_can_be_captured(tiny_engine):
    pack = random_pack(gate="native", k=16, normalization="constant_norm_rescale")
    options = {"steer": "sports", "pack": pack, "length": 6, "steps": 3, "seed": 0}
    static = with_graphs(tiny_engine("llada"), capture_on_tape)
    assert static.generate("a", **options) == tiny_engine("llada").generate("a", **options)


@pytest.mark.parametrize("family", ["roberta", "mdlm", "sedd", "dream"])
def test_new_strengths_schedules_seeds_and_prompts_need_no_new_capture(tiny_engine, family):
    eager = tiny_engine(family)
    static = with_graphs(eager, capture_on_tape)
    calls = [
        {"prompts": ["ab", "c", "d", "e"], "steer": {"sports": 5}, "seed": 0},
        {"prompts": ["ab", "c", "d"], "steer": {"sports": 0}, "seed": 0},
        {"prompts": ["x", "yz", Request("", {})], "steer": ["negative", "formal"], "seed": 1},
        {"prompts": ["ab", "c", "d"], "steer": "sports", "schedule": "adaptive", "seed": 2},
        {"prompts": ["a", "b", "c"], "steer": "formal", "schedule": [0, 3], "steps": 5, "seed": 3},
    ]
    for call in calls:
        options = {"pack": PACK, "length": 8, "steps": 7} | call
        assert static.generate(**options) == eager.generate(**options)
    assert static.captures <= 2  # the unsteered row may be the last to finish
    options["steer"] = None
    assert static.generate(**options) == eager.generate(**options)


def test_a_new_temperature_needs_no_capture_and_a_new_pack_does(tiny_engine):
    eager = tiny_engine("llada")
    static = with_graphs(eager, capture_on_tape)
    changes = [{}, {"temperature": 9, "top_k": 3, "threshold": 0.2}, {"pack": random_pack(seed=1)}]
    for change, captures in zip(changes, (1, 1, 2), strict=True):
        options = {"pack": PACK, "steer": "sports", "length": 8, "steps": 4, "seed": 0} | change
        assert static.generate("a", **options) == eager.generate("a", **options)
        assert static.captures == captures


def test_a_larger_table_or_cache_is_not_replayed_from_the_old(tiny_engine):
    eager = tiny_engine("mdlm")
    static = with_graphs(eager, capture_on_tape)
    cached = {"sampler": "confidence", "cache": "dual", "block": 2}
    for change in ({}, {"steps": 2000}, cached, cached | {"length": 9}):
        options = {"pack": PACK, "steer": "sports", "schedule": [0, 9], "seed": 0} | change
        options = {"length": 4, "steps": 4} | options
        assert static.generate("a", **options) == eager.generate("a", **options)


def test_rows_that_join_and_leave_are_replayed_rightly(tiny_engine):
    eager, requests = tiny_engine("dream"), mixed_requests() * 4
    options = {"pack": PACK, "cache": "dual", "block": 3, "threshold": 0.3, "batch_size": 11}
    assert with_graphs(eager).generate(requests, **options) == eager.generate(requests, **options)


def test_graphs_are_bounded_by_their_memory(tiny_engine, monkeypatch):
    static = with_graphs(tiny_engine("llada"))
    monkeypatch.setattr(graphs, "free_memory", lambda device: 250)
    held = []
    for rows in range(1, 8):
        static.generate(["a"] * rows, length=100, steps=1)
        held.append(static.runner.idle_graphs[-1].bytes)
    assert static.captures == 7 and max(held) == 300
    for seed in range(4):
        static.generate("a", length=2, steps=1, pack=random_pack(seed=seed))
    assert len(static.runner.idle_graphs) == GRAPH_SETS_KEPT


@given(st.lists(st.tuples(*[st.integers(1, 700)] * 3), min_size=1, max_size=40))
def test_a_bucket_serves_the_pass_that_it_was_made_for(lanes):
    reads, queries, keys = zip(*map(sorted, lanes), strict=True)
    sizes = len(lanes), max(keys), max(queries), max(reads), sum(queries), sum(reads)
    needed = Shape(*sizes, len({*zip(keys, queries, strict=True)}) > 1, True, True)
    assert graphs.serves(graphs.bucket(needed, 700), needed)


def test_streams_and_threads_share_no_buffer(tiny_engine):
    eager = tiny_engine("roberta")
    static = with_graphs(eager)

    def stream(engine, n):
        return engine.stream("ab", steer={"sports": n}, pack=PACK, length=8, seed=n)

    expected = [list(stream(eager, n)) for n in range(8)]
    left_early = stream(static, 7)
    next(left_early)
    left_early.close()
    in_turns = list(zip(stream(static, 0), stream(static, 1), strict=True))
    assert in_turns == list(zip(*expected[:2], strict=True))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: list(stream(static, n)), range(8))) == expected


def test_an_overflow_does_not_outlive_its_run(tiny):
    eager = Engine.load(tiny["llada"], PACK, "cpu", "float16")
    static, options = with_graphs(eager), {"length": 4, "steps": 2, "seed": 0}
    with pytest.raises(NumericError):
        static.generate([5], steer={"sports": 1e6}, **options)
    assert len(static.generate([5], steer="sports", **options)[0].tokens) == 4
    assert static.captures == 1


def test_the_replay_check_tells_a_true_replay_from_a_false_one(tiny_engine):
    def check(capture):
        capturer = with_graphs(tiny_engine("mdlm"), capture).runner.capturer
        health.check_replay(torch.device("cpu"), capturer)

    check(capture_on_tape)
    with pytest.raises(BuildError, match="Replay differs"):
        check(lambda step: (step(), lambda: None)[1])

    def with_frozen_strengths(step):
        [graph] = (c.cell_contents for c in step.__closure__ if hasattr(c.cell_contents, "slots"))
        frozen = graph.slots.alpha.clone()
        return lambda: (graph.slots.alpha.copy_(frozen), step())

    with pytest.raises(BuildError, match="-5"):
        check(with_frozen_strengths)
