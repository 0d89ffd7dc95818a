"""`score` against transformers and against the enumerated bound, and steered `logits`."""

from itertools import combinations
from math import comb

import pytest
import torch
import transformers
from block_support import TINY_CAUSAL, oracle_engine
from support import MODELS, add_tokenizer, plain_hooks, random_pack, write_random_checkpoint

from dlmengine import Engine, Error, Steering

PACK, STEER = random_pack(), {"sports": 2}
CONTEXT, TARGET = [7, 12, 30], [21, 9, 40, 33]


def log_probabilities(model, ids):
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, :-1]
    return logits.log_softmax(1)[range(len(ids) - 1), ids[1:]]


def test_a_causal_score_is_that_of_transformers_steered_or_not(tmp_path):
    engine = Engine.load(add_tokenizer(write_random_checkpoint(tmp_path, TINY_CAUSAL)), PACK, "cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    ids, steering = [91, *engine.codec.ids("a cat sat")], Steering(PACK, STEER)
    texts = ["a cat sat", ("a cat ", "sat"), ("a cat", " sat"), ids[1:], ("a", "")]
    edits = {n: lambda x, n=n: steering(x, n) for n in PACK.layers}
    for steer in (None, STEER):
        with plain_hooks(theirs.model.layers, edits if steer else {}):
            whole = log_probabilities(theirs, ids).sum().item()
            end = log_probabilities(theirs, ids[1:])[-4:].sum().item()
        assert engine.score(texts, steer) == pytest.approx([whole, end, end, whole, 0], abs=1e-3)
    assert abs(engine.score("a cat sat")[0] - whole) > 0.1


@pytest.mark.network
def test_smollm2s_score_is_that_of_transformers():
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Say hi."}]
    engine = Engine.load(name, device="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    encode, prompt = engine.codec.ids, engine.codec.encode(chat, True).ids
    expected = [
        log_probabilities(theirs, [2, *encode("The sky is blue.")]).sum().item(),
        log_probabilities(theirs, encode("The capital of France is Paris"))[-1].item(),
        log_probabilities(theirs, prompt + encode("Hi there"))[-2:].sum().item(),
    ]
    texts = ["The sky is blue.", ("The capital of France is ", "Paris"), (chat, "Hi there")]
    assert engine.score(texts) == pytest.approx(expected, abs=1e-3)


def enumerated_bound(engine, context, target, steer, after=(), **options):
    """The mean over k of (n / k) times the mean over every way to hide k of the n tokens."""
    spec, n, total = engine.model.spec, len(target), 0.0
    for k in range(1, n + 1):
        for hidden in combinations(range(n), k):
            noised = [spec.mask_id if i in hidden else token for i, token in enumerate(target)]
            sigma = -torch.log1p(torch.tensor(-0.999 * k / n))
            ids = [[*context, *noised, *after]]
            logits = engine.logits(ids, sigma=sigma, steer=steer, pack=PACK, **options)[0]
            logits[:, spec.mask_id] = -torch.inf
            own = logits.log_softmax(1)[len(context) - spec.shift :]
            total += sum(own[i, target[i]].item() for i in hidden) / k / comb(n, k)
    return total


@pytest.mark.parametrize("family", MODELS)
def test_a_masked_score_is_the_enumerated_bound(tiny_engine, family):
    engine = tiny_engine(family)
    context, after = engine.codec.opening + CONTEXT, engine.codec.closing
    exact = [enumerated_bound(engine, context, TARGET, steer, after) for steer in (None, STEER)]
    found = [engine.score([(CONTEXT, TARGET)], steer, pack=PACK)[0] for steer in (None, STEER)]
    assert found == pytest.approx(exact, abs=1e-3) and abs(exact[0] - exact[1]) > 0.01


def test_fewer_draws_than_maskings_converge_on_the_bound(tiny_engine):
    def errors(draws):
        return torch.tensor([engine.score(pair, seed=n, draws=draws)[0] - exact for n in range(20)])

    engine, pair = tiny_engine("llada"), [(CONTEXT, TARGET * 2)]
    exact = engine.score(pair, draws=255)[0]
    few, many = errors(4), errors(64)
    assert 0 < many.square().mean() < few.square().mean() / 4
    assert many.mean().abs() < 3 * many.std() / 20**0.5


def test_a_block_model_sums_its_blocks_bounds():
    engine = oracle_engine("sdar")
    assert engine.sampling.block == 4
    first = enumerated_bound(engine, CONTEXT, TARGET[:1], None)
    rest = enumerated_bound(engine, CONTEXT + TARGET[:1], TARGET[1:], None)
    assert engine.score([(CONTEXT, TARGET)]) == pytest.approx([first + rest], abs=1e-3)


def test_a_score_depends_on_its_seed_and_not_on_its_batch(tiny_engine):
    engine, texts = tiny_engine("llada"), ["a longer text", ("is it", " so"), "no"]
    together = engine.score(texts)
    assert together == pytest.approx(engine.score(texts[::-1], batch_size=1)[::-1], abs=1e-3)
    assert engine.score(texts, seed=1)[0] != pytest.approx(together[0], abs=1e-3)
    assert engine.score([]) == []


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (("a", "b"), {}, "a list of texts or of"),
        ([None], {}, "text or token ids"),
        ([("a", [{"role": "user", "content": "b"}])], {}, "chat cannot be off"),
        ("a" * 200, {}, "limit of 128"),
        ("a", {"draws": 0}, "draws must be"),
        ("a", {"steer": "sports"}, "no pack"),
    ],
)
def test_what_cannot_be_scored_is_refused(tiny_engine, texts, options, message):
    with pytest.raises(Error, match=message):
        tiny_engine("roberta").score(texts, **options)


def test_steered_logits_give_the_token_that_generate_writes(tiny_engine):
    engine, steer = tiny_engine("llada"), {"sports": 20}
    ids = [[*CONTEXT, engine.model.spec.mask_id]]
    [sample] = engine.generate(CONTEXT, steer=steer, pack=PACK, length=1, temperature=0)
    plain, steered = (engine.logits(ids, steer=s, pack=PACK)[0, -1].argmax() for s in (None, steer))
    assert sample.tokens == [steered] != [plain]
