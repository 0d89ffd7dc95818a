"""On one CPU, nothing that runs beside a row changes a bit of its logits."""

import json
import random
from collections import defaultdict
from functools import cache

import pytest
import torch
from block_support import MASK, SMALL, TINY_CAUSAL
from support import DATA, TINY_ROBERTA, random_pack, write_random_checkpoint

from dlmengine import Engine, Request
from dlmengine.layers.product import SERVES_FLOATS
from dlmengine.runtime import BatchLimits, Row, scheduler
from dlmengine.samplers import batch
from dlmengine.tasks.task import make_task

# No multiple of a vector's length, and wide enough that torch divides a batch among its threads.
WIDTH = 136
SIZES = {"hidden_size": WIDTH, "hidden_dim": WIDTH, "d_model": WIDTH, "cond_dim": 21}
SIZES |= dict.fromkeys(
    ["max_position_embeddings", "model_length", "length", "max_sequence_length"], 200
)
PACKS = [
    random_pack(WIDTH),
    random_pack(WIDTH, gate="native", k=16, normalization="constant_norm_rescale"),
    random_pack(WIDTH, normalization="layer_norm"),
]
DIFFUSING = [{"steps": 2}, {"steps": 2, "guidance": 0.7, "positions": "generated"}]
CACHED = [{"sampler": "confidence", "steps": 4, "block": 2, "cache": c} for c in ("dual", "prefix")]
KEYWORDS = dict.fromkeys(["roberta", "mdlm", "sedd", "llada", "dream"], DIFFUSING + CACHED) | {
    recipe: [SMALL[recipe], SMALL[recipe], SMALL[recipe] | {"cache": None}]
    for recipe in ("llada2", "sdar", "diffusiongemma", "causal")
}


def resized(config):
    return {k: resized(v) if isinstance(v, dict) else SIZES.get(k, v) for k, v in config.items()}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def write(family):
        config = {"roberta": TINY_ROBERTA, "causal": TINY_CAUSAL}.get(family)
        config = config or json.loads((DATA / family / "config.json").read_text())
        if family in ("llada2", "sdar"):
            config |= {"dlmengine_recipe": family, "mask_token_id": MASK, "block_size": 4}
        return write_random_checkpoint(tmp_path_factory.mktemp(family), resized(config))

    return cache(write)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def logits_of(engine, pack, tasks, arrivals):
    """Each task's logits over all its passes, and the most rows in a pass. A task is added before
    the pass that `arrivals` gives."""
    rows, found, chunks, most = list(map(Row, tasks)), defaultdict(list), [], 0
    keep = lambda _, inputs, logits: chunks.append(logits.clone())  # noqa: E731

    def sample_tokens(model, moves, *rest):
        chunks.clear()
        with model.head.register_forward_hook(keep):
            sampled = batch.sample_tokens(model, moves, *rest)
        parts = torch.cat(chunks).split([len(move.at) for _, move in moves])
        for (policy, _), part in zip(moves, parts, strict=True):
            found[policy].append(part)
        return sampled

    limits = BatchLimits(len(rows), sum(row.size for row in rows))
    with pytest.MonkeyPatch.context() as patch, engine.runner.scheduler(pack, limits) as running:
        patch.setattr(scheduler, "sample_tokens", sample_tokens)
        clock = 0
        while running or clock <= max(arrivals):
            for row, arrival in zip(rows, arrivals, strict=True):
                if arrival == clock:
                    running.add(row)
            most, clock = max(most, len(running.step())), clock + 1
    assert all(row.is_done and row.error is None for row in rows)
    return [torch.cat(found[row.policy]) for row in rows], most


@pytest.mark.parametrize("weights", [None, "int8", "int4"])
@pytest.mark.parametrize("family", KEYWORDS)
def test_batchmates_arrivals_and_threads_change_no_bit(
    folder_of, family, weights, set_threads, monkeypatch
):
    if weights is None and not SERVES_FLOATS:
        pytest.skip("on this CPU, float32 weights go through torch's products")
    engine = Engine.load(folder_of(family), device="cpu", weights=weights)
    rng, pack = random.Random(f"{family} {weights}"), PACKS[[None, "int8", "int4"].index(weights)]
    start, tasks = rng.choices(range(5, 60), k=140), []
    for seed, size in enumerate([139, 131, 70, 33, 20, 1, 1]):
        prompt = [*start[: size - 1], rng.randrange(5, 60)]  # with prefixes to share
        steer = rng.choice([{"sports": 2, "negative": 1}, {"sports": 2, "negative": 1}, {}])
        options = engine.options(steer, pack=pack, seed=seed, keywords=rng.choice(KEYWORDS[family]))
        tasks.append(make_task(options, Request(prompt, length=rng.choice([1, 3, 4]))))

    set_threads(1)
    alone = [logits_of(engine, pack, [task], [0])[0][0] for task in tasks]
    assert all(logits.isfinite().all() and logits.std() > 0.1 for logits in alone)
    for threads, latest in ((3, 0), (2, 2)):
        set_threads(threads)
        monkeypatch.setattr(
            batch, "LOGITS_AT_ONCE", rng.randint(1, 9) * engine.model.spec.vocabulary
        )
        order = rng.sample(range(len(tasks)), len(tasks))
        arrivals = [rng.randint(0, latest) for _ in tasks]
        together, most = logits_of(engine, pack, [tasks[i] for i in order], arrivals)
        assert most >= 3
        assert [i for i, own in zip(order, together, strict=True) if not own.equal(alone[i])] == []


@pytest.mark.parametrize("family", KEYWORDS)
def test_padding_changes_no_bit_of_a_plain_pass(folder_of, family):
    engine = Engine.load(folder_of(family), device="cpu", weights="int8")
    ids = torch.randint(5, 60, (3, 150), generator=torch.Generator().manual_seed(0))
    spans = torch.tensor([[0, 150], [7, 140], [0, 19]])
    real = (torch.arange(150) >= spans[:, :1]) & (torch.arange(150) < spans[:, 1:])
    together = engine.logits(ids, real)
    for own, row, is_real in zip(together, ids, real, strict=True):
        assert own[is_real].equal(engine.logits(row[None, is_real])[0])
