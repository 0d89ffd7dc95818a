"""`ban`, `no_repeat` and `Sample.repetitive`."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise, permutations

import numpy as np
import pytest
from block_support import RECIPES, SMALL, whole_checkpoint
from scipy.stats import chisquare
from support import MODELS

from dlmengine import Engine, Request
from dlmengine.errors import InputError
from dlmengine.tasks.guards import Guards, is_repetitive

OFF = {"ban": None, "no_repeat": None}
# Each reveals several tokens a pass, where its sampler can.
CASES = {family: {"steps": 3} for family in MODELS} | {r: SMALL[r] for r in RECIPES}


@pytest.fixture(scope="module")
def engine_of(tiny_engine, tmp_path_factory):
    home = tmp_path_factory.mktemp("guards")
    load = cache(lambda recipe: Engine.load(whole_checkpoint(recipe, home / recipe), device="cpu"))
    return lambda name: (tiny_engine if name in MODELS else load)(name)


def pairs(tokens):
    return Counter(pairwise(tokens))


def is_writable(engine, before, pieces, after, order=None, **keywords):
    """Whether the guards let `pieces`, of one token each, fill a gap in this order."""
    codec, tokens = engine.codec, [token for p in pieces for token in engine.codec.ids(p)]
    head = codec.opening + codec.ids(before)
    ids = head + [codec.spec.mask_id] * len(tokens) + codec.ids(after) + codec.closing
    guards, canvas = Guards(ids, engine.sampling.updated(keywords), codec), np.array(ids)
    for index in order or range(len(tokens)):
        if not guards.allow(canvas, len(head) + index, tokens[index]):
            return False
        canvas[len(head) + index] = tokens[index]
    return True


@pytest.mark.parametrize("name", CASES)
def test_every_sampler_obeys_both_guards(engine_of, name):
    engine = engine_of(name)
    options = CASES[name] | {"length": 16, "seed": 0, "top_k": 3, "ban_eos": True} | OFF
    free = engine.generate(["ab "] * 4, **options)
    text = " ".join(sample.completion for sample in free)
    [(word, _)] = Counter(re.findall(r"(?=(\w\w))", text)).most_common(1)
    for sample in engine.generate(["ab "] * 4, **options | {"ban": f"*{word.upper()}*"}):
        assert word not in sample.completion and len(sample.tokens) == 16
    assert any(len(set(sample.tokens)) < 16 for sample in free)
    for sample in engine.generate(["ab "] * 4, **options | {"no_repeat": 1}):
        assert len(set(sample.tokens)) == 16
    for sample in engine.generate(["ab "] * 4, **options | {"no_repeat": 2}):
        assert max(pairs(sample.tokens).values()) == 1


@pytest.mark.parametrize("word", [" Zelenskyy", " ZELENSKYY", " zelenskyy", " 雪", " New York"])
def test_a_word_of_several_tokens_is_banned_in_every_order(default_engine, word):
    ban, count = ["Zelenskyy", "雪", "new  york"], len(default_engine.codec.ids(word))
    assert count > 1
    for order in permutations(range(count)):
        assert is_writable(default_engine, "I saw", [word], " today", order)
        assert not is_writable(default_engine, "I saw", [word], " today", order, ban=ban)


@pytest.mark.parametrize(
    ("before", "pieces", "after", "is_allowed"),
    [
        ("a", [" cat"], "", False),
        ("a", [" Cat", "'s"], "", False),
        ("a", [" c", "a", "t", "."], "", False),
        ("a", [" c", "a", "t", "</s>"], "", False),
        ("a", [" c", "</s>", "at"], " b", False),
        ("a c", ["at"], " b", False),
        ("a", [" dogs"], "", False),
        ("a", [" category", " education"], "", True),
        ("a", [" c", "a", "t", "s"], "", True),
        ("a", [" cat"], "apult", True),
        ("a bob", ["cat"], "", True),
        ("my cat", [" is"], " a cat", True),
        ("a", [" bulldog"], "", True),
        ("a", [" b", "o", "w"], "", True),
    ],
)
def test_only_whole_generated_words_are_banned(default_engine, before, pieces, after, is_allowed):
    assert (
        is_writable(default_engine, before, pieces, after, ban=["cat", "dog*", "box"]) == is_allowed
    )


def test_the_default_model_does_not_swear_unless_asked_to(default_engine):
    prompt, ask = "Shut the [MASK] up, asshole.", {"temperature": 0}
    [free] = default_engine.generate(prompt, ban=None, **ask)
    assert free.completion == " fuck"
    rows = [prompt, Request(prompt, ban="hell"), Request(prompt, ban=[])]
    usual, stricter, lifted = (s.completion for s in default_engine.generate(rows, **ask))
    assert (usual, lifted) == (" hell", " fuck") and stricter.lower() not in (usual, lifted)


def test_a_banned_word_does_not_come_back_glued_to_another(default_engine):
    bias = {default_engine.codec.ids(w)[0]: b for w, b in ((" Paris", 100), ("Paris", 70))}
    options = {"logit_bias": bias, "temperature": 0, "length": 1}
    assert "Paris" not in default_engine.generate("The city of", ban="paris", **options)[0].text


def test_an_answer_may_quote_its_prompt(default_engine):
    prompt = "Paris is the capital of France. Berlin is the [MASK] of Germany."
    assert default_engine.generate(prompt, temperature=0)[0].completion == " capital"


def test_a_redrawn_token_follows_the_law_of_the_others(tiny_engine):
    engine, options = tiny_engine("llada"), {"length": 1, "temperature": 1, "seed": 0}
    spec, ids = engine.model.spec, engine.codec.ids("ab")
    law = engine.logits([[*ids, spec.mask_id]])[0, -1].double().softmax(0).numpy()
    law[list(spec.barred_ids)] = 0
    banned = [token for token in law.argsort()[-8:] if engine.codec.text([token]).strip()]
    words = [f"*{engine.codec.text([token])}*" for token in banned]
    law[[t for t in range(len(law)) if f"*{engine.codec.text([t]).casefold()}*" in words]] = 0
    samples = engine.generate([ids] * 1000, ban=words, batch_size=500, **options)
    counts = np.bincount([sample.tokens[0] for sample in samples], minlength=len(law))
    assert not counts[law == 0].any()
    assert chisquare(counts[law > 0], 1000 * law[law > 0] / law.sum()).pvalue > 0.001


def test_guards_belong_to_their_row(tiny_engine):
    engine, options = tiny_engine("llada"), {"length": 12, "top_k": 2}
    rows = [Request("a", seed=1, no_repeat=n) for n in (1, 0, None)]
    together = engine.generate(rows, no_repeat=2, **options)
    assert together == [engine.generate(row, no_repeat=2, **options)[0] for row in rows]
    assert together[1] == engine.generate(Request("a", seed=1), **options)[0] != together[0]


def test_guards_that_cannot_be_met_are_refused(tiny, tiny_engine):
    with pytest.raises(InputError, match="no likely token"):
        tiny_engine("roberta").generate("a", length=100, no_repeat=1, ban_eos=True, steps=1)
    with pytest.raises(InputError, match="cannot be empty"):
        tiny_engine("roberta").generate("a", ban=["a", " * "])
    with pytest.raises(InputError, match="no tokenizer"):
        Engine.load(tiny["roberta"], device="cpu").generate([5], ban="a")


def test_a_sample_says_whether_it_loops(tiny, tiny_engine):
    assert is_repetitive("El cielo, el cielo, el cielo")
    filler = " ".join(f"w{i}" for i in range(40))
    assert is_repetitive(f"{filler} El cielo, el cielo, el cielo") and is_repetitive("我爱你" * 6)
    assert not is_repetitive(f"{filler} very, very good: 1,000,000,000 or 0 0 0 ------")
    engine = Engine.load(tiny["mdlm"], device="cpu")
    cold, hot = engine.generate([Request([5], temperature=t) for t in (0, 99)], length=40, seed=0)
    assert cold.repetitive and not hot.repetitive
