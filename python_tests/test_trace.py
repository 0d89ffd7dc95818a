"""`Engine.trace`, against what forward hooks record, and `states` and `logits` on text."""

import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from support import SETTINGS, dense_shift, random_pack, random_saes, whole_dictionary_edit
from torch.testing import assert_close

from dlmengine import Pack
from dlmengine.errors import InputError

PACK, SAES, STEER = random_pack(), random_saes(k=6), {"sports": 2, "negative": 1}


def hooked_states(engine, layers, **options):
    """Each pass's block outputs before their edit, by layer, and the sample."""
    seen = {n: [] for n in layers}
    with ExitStack() as hooks:
        for n in layers:
            block = engine.model.blocks[n]
            hook = block.register_forward_hook(lambda _, __, x, n=n: seen[n].append(x[0].clone()))
            hooks.enter_context(hook)
        [sample] = engine.generate("a cat", **options)
    return seen, sample


def dense(trace, layer, features=64):
    table = trace.table()
    found, own = np.zeros((*trace.canvas[1:].shape, features), np.float32), table["layer"] == layer
    where = tuple(table[name][own] for name in ("pass", "position", "feature"))
    found[where] = table["activation"][own]
    return torch.from_numpy(found)


@pytest.mark.parametrize("family", ["roberta", "mdlm", "llada", "dream"])
def test_equals_what_hooks_record(tiny_engine, family):
    engine = tiny_engine(family)
    options = {"steer": STEER, "pack": PACK, "seed": 3, "length": 4, "steps": 4}
    # The last block computes only the masks, unless it is traced.
    seen, sample = hooked_states(engine, [0, 1], **options)
    of_pack, of_sae = (
        engine.trace("a cat", **options),
        engine.trace("a cat", sae=SAES, top=3, **options),
    )
    assert of_pack.sample == of_sae.sample == sample
    for n, passes in seen.items():
        shift = dense_shift(PACK, SAES[n], n, STEER)
        x = torch.stack([whole_dictionary_edit(x, SAES[n], shift) for x in passes])
        selected = torch.zeros(64).index_fill(
            0, torch.tensor([j for _, j in PACK.layers[n].features]), 1
        )
        h = (x @ SAES[n].w_enc.T + SAES[n].b_enc).relu()
        assert_close(dense(of_pack, n), h * selected, atol=1e-4, rtol=1e-4)
        assert_close(dense(of_sae, n), h * (h >= h.topk(3).values[..., -1:]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("family", "keywords"), SETTINGS)
def test_changes_no_sample_and_shows_each_canvas(tiny_engine, family, keywords):
    engine = tiny_engine(family)
    options = {"steer": STEER, "pack": PACK, "seed": 1, "length": 9} | keywords
    trace = engine.trace("ab", **options)
    assert [trace.sample] == engine.generate("ab", **options)
    assert len(trace.canvas) == trace.sample.passes + 1
    is_new = trace.canvas[0] == engine.model.spec.mask_id
    assert trace.canvas[-1][is_new].tolist() == trace.sample.tokens
    table = trace.table()
    assert set(table["pass"]) == set(range(trace.sample.passes))
    # Each activation lies where its token does, with a cache's window or a lookahead too.
    ids = trace.canvas[table["pass"], table["position"]].tolist()
    words = {i: engine.tokenizer.decode([i]) for i in set(ids)} | {engine.model.spec.mask_id: "░"}
    assert table["token"].tolist() == [words[i] for i in ids]


def test_a_vector_reads_as_the_states_length_along_it(tiny_engine):
    engine, vector = tiny_engine("llada"), torch.arange(32.0) - 12
    pack = Pack.from_vectors({"mine": {1: vector}})
    plain, steered = (
        engine.trace("a cat", steer={"mine": strength}, pack=each, seed=0, length=2)
        for strength, each in ((0, pack), (0.1, PACK.merge(pack)))
    )
    x = engine.states(plain.canvas[:1], [1])[1][0]
    along = (x @ vector / vector.norm()).numpy()
    np.testing.assert_allclose(plain.activations()[0], along, atol=1e-4)
    np.testing.assert_allclose(
        steered.activations("mine")[0], along + 0.1 * float(vector.norm()), atol=1e-4
    )


def test_a_feature_belongs_to_the_pole_that_raises_it(tiny_engine):
    pack = random_pack(layers=[0], poles={"topic": ("sports", "business")})
    table = tiny_engine("llada").trace("a cat", pack=pack, seed=0, length=3).table()
    delta = dense_shift(pack, SAES[0], 0, {"sports": 1})
    assert table["pole"].tolist() == [
        "sports" if delta[j] > 0 else "business" for j in table["feature"]
    ]


def test_the_heat_map_has_a_line_a_pass_and_keeps_text_as_text(tiny_engine):
    pack = Pack.from_vectors({"<script>": {1: torch.ones(32)}})
    trace = tiny_engine("roberta").trace("ab", steer="<script>", pack=pack, seed=0, length=3)
    page = trace._repr_html_()
    assert "&lt;script&gt;" in page and "&lt;|0|&gt;" in page
    assert set(re.findall(r"<([^\s/>]+)", page)) == {"p", "div", "table", "tr", "th", "td"}
    shown = [float(value) for value in re.findall(r'title="(.*?)"', page)]
    np.testing.assert_allclose(shown[:-7], trace.activations().ravel(), rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no pack.*dlmengine learn"),
        ({"prompt": ["a", "b"], "pack": PACK}, "one prompt, not 2"),
        ({"sae": random_saes(width=16)}, "another model: this one's width is 32"),
        ({"sae": {3: SAES[0]}}, "layer must be from 0 to 2"),
        ({"sae": [SAES[0], SAES[0]]}, "Two of the SAEs read layer 0"),
        ({"sae": SAES[0], "top": 0}, "top must be from 1 to 64"),
        ({"sae": 7}, "sae takes SAEs"),
    ],
)
def test_names_a_mistake(tiny_engine, options, message):
    with pytest.raises(InputError, match=message):
        tiny_engine("llada").trace(**options)


@pytest.mark.parametrize("family", ["roberta", "mdlm", "dream"])
def test_states_and_logits_take_text(tiny_engine, family):
    engine = tiny_engine(family)
    codec, mask = engine.codec, engine.model.spec.mask_id
    ids = [*(codec.opening or codec.start), *codec.ids("ab"), mask, *codec.closing]
    assert torch.equal(engine.logits("ab [MASK]"), engine.logits([ids]))
    both = engine.states(["a longer text", "ab [MASK]"], [1])[1]
    assert_close(both[1:, : len(ids)], engine.states([ids], [1])[1], atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="limit"):
        engine.logits("a" * 5000)
