"""Caches, thresholds and stops, against their authors' code and against a plain loop."""

import json
from typing import get_type_hints

import pytest
import torch
from support import (
    DATA,
    LAYERS,
    MODELS,
    dense_shift,
    random_pack,
    random_saes,
    whole_dictionary_edit,
)
from test_cli import run

from dlmengine import Engine, Request
from dlmengine.errors import InputError
from dlmengine.runtime.rows import Row, cut_at_stop
from dlmengine.sampling import Keywords, Sampling
from dlmengine.tasks.task import make_task

PACK, SAES = random_pack(), random_saes()
STEER = {"positive": 1.5, "business": 2.0, "formal": -1.0}
# Under a threshold `steps` has no effect here, so Dream's quota is left out.
CASES = [
    pytest.param(family, case, id=f"{family}-{case['name']}")
    for family in ("llada", "dream")
    for case in json.loads((DATA / family / "fast_cases.json").read_text())["cases"]
    if case["name"] != "threshold_quota"
]


@pytest.mark.parametrize(("family", "case"), CASES)
def test_tokens_and_passes_match_fast_dllm(tiny_engine, family, case):
    frames = tiny_engine(family).stream(case["prompt"], temperature=0, **case["settings"])
    samples = [sample for [sample] in frames]
    assert (samples[-1].tokens, samples[-1].passes) == (case["tokens"], case["passes"])
    masks = torch.tensor([len(case["tokens"]), *(sample.tokens.count(92) for sample in samples)])
    assert (-masks.diff()).tolist() == case["revealed_per_pass"]


class StaleModel:
    """A cache with no cache: every pass runs the whole canvas under whole-dictionary hooks, and
    outside the window each block's input is put back to what it was at the last full pass."""

    def __init__(self, engine):
        self.engine, self.inputs = engine, {}

    def logits(self, ids, weight, window):
        def restore(block, arguments):
            x, context = arguments
            if window is not None:
                fresh, x = x, self.inputs[block].clone()
                x[:, window] = fresh[:, window]
            else:
                self.inputs[block] = x.clone()
            return x, context

        handles = []
        for layer, block in zip(LAYERS, self.engine.model.blocks, strict=True):
            shift = dense_shift(PACK, SAES[layer], layer, STEER) * weight

            def steer(_, __, x, sae=SAES[layer], shift=shift):
                return whole_dictionary_edit(x, sae, shift)

            handles += [
                block.register_forward_pre_hook(restore),
                block.register_forward_hook(steer),
            ]
        try:
            return self.engine.logits(ids)
        finally:
            for handle in handles:
                handle.remove()


@pytest.mark.parametrize("guidance", [0, 1.5])
@pytest.mark.parametrize("cache", ["prefix", "dual"])
@pytest.mark.parametrize("family", ["roberta", "mdlm", "llada", "dream"])
def test_a_steered_cached_run_equals_a_plain_loop_with_hooks(tiny_engine, family, cache, guidance):
    engine, weights, threshold = tiny_engine(family), [1, 0, 2, 0.5], 0.25
    spec, model = engine.model.spec, StaleModel(engine)
    mask = spec.mask_id
    prompt = [0, 9, mask, mask, 30, 11]  # the first block is a gap and two more
    ids = torch.tensor([*prompt, *[mask] * 10, *engine.codec.closing])
    generated, passes = ids == mask, 0
    is_prompt = ~generated & ~torch.isin(ids, torch.tensor(spec.frame or [-1]))

    for block in generated.nonzero()[:, 0].split(4):
        window = None
        while len(left := block[ids[block] == mask]):
            weight = weights[int((ids[generated] != mask).sum()) * 4 // 12]
            both = torch.stack([ids, ids.masked_fill(is_prompt, mask)])
            given, free = model.logits(both, weight, window).roll(spec.shift, 1)
            logits = free + (1 + guidance) * (given - free)
            logits[:, list(spec.barred_ids)] = -torch.inf
            left = left[:1] if spec.shift and window is None else left
            confidence, best = logits[left].double().softmax(1).max(1)
            chosen = (confidence >= threshold) | (confidence == confidence.max())
            ids[left[chosen]], passes = best[chosen], passes + 1
            window = slice(block[0], block[-1] + 1 if cache == "dual" else None)

    settings = {"sampler": "confidence", "block": 4, "lookahead": None, "top_k": None}
    settings |= {"temperature": 0, "guidance": guidance, "length": 10, "threshold": threshold}
    settings |= {"ban": None, "no_repeat": None}
    options = {"steer": STEER, "schedule": weights, "pack": PACK} | settings
    # Beside a longer row, so that it is padded too.
    sample, _ = engine.generate([prompt, list(range(4, 30))], cache=cache, **options)
    assert (sample.tokens, sample.passes) == (ids[generated].tolist(), passes)


@pytest.mark.parametrize("family", ["roberta", "llada"])
def test_a_threshold_that_nothing_reaches_is_one_token_a_pass(tiny_engine, family):
    options = {"length": 9, "steps": None, "seed": 0, "pack": PACK, "steer": STEER}
    options |= {"schedule": [0, 3, 1]}
    engine = tiny_engine(family)
    assert engine.generate("a", threshold=2, **options) == engine.generate("a", **options)
    assert engine.generate("a", threshold=0, **options | {"block": 3})[0].passes == 3


@pytest.mark.parametrize("family", MODELS)
def test_fast_is_the_recipes_choice_and_a_keyword_beside_it_wins(tiny_engine, family):
    engine, options = tiny_engine(family), {"length": 40, "steps": 20, "seed": 0}
    chosen = engine.recipe.fast
    assert engine.generate("a", fast=True, **options) == engine.generate("a", **chosen | options)
    if "cache" in chosen:
        own = engine.options(keywords={"fast": True, "cache": None, "factor": 1}).sampling
        assert (own.cache, own.threshold, own.factor) == (None, None, 1)
        assert (
            engine.options(keywords={"fast": True, "sampler": "ancestral"}).sampling.cache is None
        )


def test_editors_see_every_keyword():
    hints, fields = get_type_hints(Keywords), Sampling.model_fields
    loose = {"stop", "ban", "logit_bias", "chat_template_kwargs"}  # these take any container
    assert hints.keys() == {*fields, "schema", "fast"}
    assert all(hints[name] == fields[name].annotation for name in fields.keys() - loose)


@pytest.mark.parametrize("family", MODELS)
def test_a_stop_cuts_the_text_that_the_whole_run_writes(tiny_engine, family):
    engine, options = tiny_engine(family), {"length": 24, "steps": 24, "ban_eos": True}
    options |= {"sampler": "confidence", "block": 3, "temperature": 3}
    for seed in range(4):
        [whole] = engine.generate(Request("ab", seed=seed), **options)
        stop = whole.completion[5:7]
        [cut] = engine.generate(Request("ab", seed=seed, stop=["never", stop]), **options)
        assert cut.completion == whole.completion.partition(stop)[0]
        assert (cut.text, cut.finish_reason) == (f"ab{cut.completion}", "stop")
        assert cut.passes <= 12 < whole.passes and whole.finish_reason == "length"
        assert len(cut.tokens) == 24 and cut.tokens[-1] == engine.model.spec.end_ids[0]


def test_a_stop_in_the_prompt_is_no_stop_and_one_in_a_gap_keeps_what_follows(tiny_engine):
    engine, options = tiny_engine("roberta"), {"seed": 0, "temperature": 3}
    [whole] = engine.generate("one[MASK*8]two", **options)
    assert engine.generate("one[MASK*8]two", stop=["one", "two"], **options) == [whole]
    [cut] = engine.generate("one[MASK*8]two", stop=whole.completion[2], **options)
    assert cut.text == f"one{whole.completion.partition(whole.completion[2])[0]}two"


def test_the_stop_that_is_complete_first_wins():
    assert cut_at_stop("xabcd", ["abcd", "bc"]) == "xa"
    assert cut_at_stop("xabcd", ["c", "abc"]) == "x"
    assert cut_at_stop("xabcd", ["e"]) is None


@pytest.mark.parametrize(("family", "prompt"), [("llada", "ab"), ("mdlm", ""), ("sedd", "a")])
def test_an_early_stop_keeps_the_text_and_pads_the_tokens(tiny_engine, family, prompt):
    engine = tiny_engine(family)
    options = {"length": 40, "steps": 20, "temperature": 50, "seed": 0}
    options |= {"sampler": "confidence", "block": 4}
    whole, early = (
        engine.generate([prompt] * 20, early_stop=on, **options) for on in (False, True)
    )
    [end] = engine.model.spec.end_ids
    assert {sample.finish_reason for sample in whole} == {"stop", "length"}
    assert sum(s.passes for s in early) < sum(s.passes for s in whole)
    for one, other in zip(whole, early, strict=True):
        assert (one.text, one.finish_reason) == (other.text, other.finish_reason)
        kept = len(one.completion) + (not prompt and one.tokens[0] == end)
        assert other.tokens == one.tokens[:kept] + [end] * (40 - kept)


def test_a_stop_needs_a_tokenizer(tiny):
    with pytest.raises(InputError, match="stop reads text"):
        Engine.load(tiny["llada"], device="cpu").generate([5], stop="a")


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--fast --cache off", {"fast": True, "cache": None}),
        ("--cache prefix --factor 3 --block 4", {"cache": "prefix", "factor": 3, "block": 4}),
        ("--threshold 0.1 --early-stop", {"threshold": 0.1, "early_stop": True}),
        (r"--stop e --stop \n", {"stop": ["e", "\n"]}),
    ],
)
def test_each_keyword_has_its_flag(tiny_with_tokenizer, tiny_engine, flags, keywords):
    model = ["--model", tiny_with_tokenizer["llada"], "--device", "cpu"]
    rows = run("generate", "a", *model, "--json", "--seed", 1, *flags.split()).rows
    [sample] = tiny_engine("llada").generate("a", seed=1, **keywords)
    assert rows == [{"index": 0, **vars(sample), "repetitive": sample.repetitive}]


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_a_cache_with_no_block_is_refreshed_too(tiny_engine, family):
    keywords = {"cache": "dual", "block": None, "length": 70, "steps": None, "ban_eos": True}
    engine = tiny_engine(family)
    row = Row(make_task(engine.options(keywords=keywords), Request([5])))
    ran = engine.runner.run(None, [row], engine.runner.limits_for([row.task]))
    whole = [row.passes for _ in ran if row.move.window is None and not row.is_done]
    assert whole == [32, 64] and row.passes == 70 and row.error is None


def test_a_lookahead_needs_a_block(tiny_engine):
    with pytest.raises(InputError, match="needs block"):
        tiny_engine("llada").generate("a", block=None, lookahead=2)
