"""Each forward pass against its authors' code, and the op's place inside it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    DATA,
    LAYERS,
    MODELS,
    PAPER_MODELS,
    copy_checkpoint,
    dense_shift,
    random_pack,
    random_saes,
    whole_dictionary_edit,
)
from torch.testing import assert_close

from dlmengine import Engine, Steering
from dlmengine.layers.passes import Tokens
from dlmengine.loading.backbone import load_backbone
from dlmengine.loading.checkpoint import Checkpoint

DIT, LLAMA = {"atol": 5e-5, "rtol": 5e-5}, {"atol": 5e-4, "rtol": 0}
STEER = {"positive": 1.5, "business": 2.0, "formal": -1.0}


def oracle(family):
    return load_file(DATA / family / "expected.safetensors")


def some_ids(engine, *shape):
    ids = torch.randint(4, 60, shape, generator=torch.Generator().manual_seed(0))
    return ids.masked_fill(ids % 3 == 0, engine.model.spec.mask_id)


def forward(engine, ids, steer=None, pack=None, at=None):
    model = engine.model
    run = model.whole(ids, sigma=torch.full((len(ids),), 0.7))
    if steer is not None:
        steering = Steering(pack, steer).to(engine.device)
        run = run._replace(taps=[lambda x, layer, tokens: steering(x, layer)])
    if at is not None:
        among = at + ids.shape[1] * torch.arange(len(ids))[:, None]
        run = run._replace(wanted=Tokens(at, among=among))
    return model.head(model(run))


@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("family", PAPER_MODELS)
def test_logits_and_residuals_match_the_oracle(family, tuned):
    expected = oracle(family)
    engine = Engine.load(DATA / family, device="cpu")
    engine.model = load_backbone(Checkpoint(DATA / family), engine.device, engine.dtype, tuned)[0]
    key, tolerance = ("residual", DIT) if "sigma" in expected else ("resid", LLAMA)
    ids, sigma = expected["input_ids"], expected.get("sigma")
    assert_close(engine.logits(ids, sigma=sigma), expected["logits"], **tolerance)
    states = engine.states(ids, LAYERS, sigma=sigma)
    assert_close(states, {n: expected[f"{key}.{n}"] for n in LAYERS}, **tolerance)


def test_time_conditioned_mdlm(tmp_path):
    expected = oracle("mdlm")
    folder = copy_checkpoint(DATA / "mdlm", tmp_path / "timed", time_conditioning=True)
    logits = Engine.load(folder, device="cpu").logits(
        expected["input_ids"], None, expected["sigma"]
    )
    assert_close(logits, expected["logits_time_conditioned"], **DIT)


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_left_padding_matches_the_oracle(tiny_engine, family):
    expected = oracle(family)
    mask = expected["padded.attention_mask"]
    logits = tiny_engine(family).logits(expected["padded.input_ids"], mask)
    assert_close(logits[mask.bool()], expected["padded.logits"][mask.bool()], **LLAMA)


@pytest.mark.parametrize("family", MODELS)
def test_padding_on_either_side_changes_nothing(tiny_engine, family):
    engine = tiny_engine(family)
    ids, mask = some_ids(engine, 1, 14), torch.tensor([[0] * 3 + [1] * 9 + [0] * 2])
    assert_close(engine.logits(ids, mask)[:, 3:12], engine.logits(ids[:, 3:12]), **LLAMA)


def test_real_roberta_matches_transformers(default_engine, transformers_roberta):
    texts = ["The capital of France is<mask>.", "A<mask><mask> game, and a longer <mask> as well!"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers_roberta(**batch, output_hidden_states=True)
    ids, real = batch.input_ids, batch.attention_mask.bool()
    assert not real.all()
    assert_close(default_engine.logits(ids, real)[real], expected.logits[real], atol=1e-3, rtol=0)
    state = default_engine.states(ids, [5], real)[5]
    assert_close(state[real], expected.hidden_states[6][real], atol=1e-3, rtol=0)


@pytest.mark.parametrize("layer", LAYERS, ids=["first", "middle", "last"])
@pytest.mark.parametrize("family", MODELS)
def test_steering_a_block_equals_the_whole_dictionary_hook(tiny_engine, family, layer):
    engine = tiny_engine(family)
    pack, sae, ids = random_pack(layers=[layer]), random_saes()[layer], some_ids(engine, 2, 11)
    shift = dense_shift(pack, sae, layer, STEER)
    block = engine.model.blocks[layer]
    with block.register_forward_hook(lambda _, __, x: whole_dictionary_edit(x, sae, shift)):
        expected = forward(engine, ids)
    assert_close(forward(engine, ids, STEER, pack), expected, **DIT)
    assert (expected - forward(engine, ids)).abs().max() > 0.1

    # The last block computes only the positions asked for.
    at = torch.tensor([[9, 2], [0, 10]])
    picked = expected[torch.arange(2)[:, None], at]
    assert_close(forward(engine, ids, STEER, pack, at=at), picked, **DIT)


@pytest.mark.parametrize("family", MODELS)
def test_zero_strength_is_no_steering_bit_for_bit(tiny_engine, family):
    engine = tiny_engine(family)
    ids = some_ids(engine, 2, 11)
    assert torch.equal(forward(engine, ids, {"sports": 0}, random_pack()), forward(engine, ids))


def test_states_runs_no_further_than_it_must(tiny_engine):
    engine, calls = tiny_engine("llada"), []
    with engine.model.blocks[2].register_forward_pre_hook(lambda *_: calls.append(1)):
        assert list(engine.states([[1, 2, 3]], layers=[1])) == [1]
    assert not calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", MODELS)
def test_half_precision_follows_float32(tiny, tiny_engine, family, dtype):
    exact, half = tiny_engine(family), Engine.load(tiny[family], device="cpu", dtype=dtype)
    ids, pack = some_ids(exact, 2, 11), random_pack()
    expected, found = forward(exact, ids, STEER, pack), forward(half, ids, STEER, pack)
    assert found.dtype == dtype
    assert (found - expected).norm() < 16 * torch.finfo(dtype).eps * expected.norm()
    assert len(half.generate([5, 6], length=6, steps=3, steer=STEER, pack=pack)[0].tokens) == 6


@pytest.mark.parametrize("family", MODELS)
def test_torchs_default_dtype_changes_nothing(tiny, family):
    def run():
        engine = Engine.load(tiny[family], pack, device="cpu")
        ids = some_ids(engine, 2, 40)
        return engine.logits(ids), engine.generate([5], length=9, steps=9, steer=STEER, seed=0)

    pack = random_pack()
    logits, samples = run()
    torch.set_default_dtype(torch.bfloat16)
    try:
        again = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(again[0], logits) and again[1] == samples
