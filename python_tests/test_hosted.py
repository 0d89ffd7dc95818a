"""`dlmengine.learn` on a transformers model, and `attach` with the poles that it makes."""

import pytest
import torch
import torch.nn.functional as F
from block_support import whole_checkpoint
from support import CHAT_TEMPLATE, add_tokenizer, mixed_requests, random_pack
from test_learn import AGAINST, EXAMPLES, short_training  # noqa: F401
from torch.testing import assert_close

import dlmengine
from dlmengine import Engine, Steering
from dlmengine.errors import InputError
from dlmengine.hosted import Hosted, spec_of


@pytest.fixture(scope="module")
def both(tiny_with_tokenizer, tmp_path_factory):
    """{family: its engine, and the same checkpoint in transformers}."""
    from transformers import AutoModelForCausalLM, RobertaForMaskedLM

    folder = whole_checkpoint("causal", tmp_path_factory.mktemp("hosted") / "causal")
    chat, masked = add_tokenizer(folder, CHAT_TEMPLATE), tiny_with_tokenizer["roberta"]
    return {
        "causal": (
            Engine.load(chat, device="cpu", prompt_format="chat"),
            AutoModelForCausalLM.from_pretrained(chat).float(),
        ),
        "roberta": (Engine.load(masked, device="cpu"), RobertaForMaskedLM.from_pretrained(masked)),
    }


@pytest.fixture(scope="module")
def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.random.fork_rng():
        torch.manual_seed(0)
        shape = {
            "n_layer": 3,
            "n_embd": 32,
            "n_head": 4,
            "vocab_size": 96,
            "initializer_range": 0.2,
        }
        return GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=1, eos_token_id=2)).eval()


@pytest.mark.parametrize("family", ["causal", "roberta"])
def test_the_hosted_model_writes_what_the_engine_does(both, family):
    engine, model = both[family]
    hosted = Engine(Hosted(model, engine.model.spec), engine.identity, engine.tokenizer)
    requests = [r for r in mixed_requests() if "MASK" not in str(r.prompt)]
    requests += [dlmengine.Request("a long prompt that they share", seed=n) for n in range(2)]
    options = {"pack": random_pack(), "chat": False, "temperature": 0}
    assert hosted.generate(requests, **options) == engine.generate(requests, **options)


def test_both_ways_to_learn_give_the_same_vectors(both):
    engine, model = both["causal"]
    pairs = list(zip(AGAINST, EXAMPLES, strict=False))
    ours = engine.learn("zed", pairs).vectors("zed")
    theirs = dlmengine.learn(model, engine.tokenizer, "zed", pairs).vectors("zed")
    assert ours.keys() == theirs.keys()
    assert min(F.cosine_similarity(ours[n], theirs[n], 0) for n in ours) > 0.999


def test_a_masked_model_learns_too(both):
    from tokenizers import processors

    engine, model = both["roberta"]
    with pytest.raises(InputError, match="an opening and a closing token"):
        spec_of(model, engine.tokenizer)
    tokenizer = Engine.load(engine.source, device="cpu").tokenizer
    ends = [("<|0|>", 0), ("<|2|>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|0|> $A <|2|>", special_tokens=ends
    )
    assert dlmengine.learn(model, tokenizer, "zed", EXAMPLES).vectors("zed")[1].any()
    with pytest.raises(InputError, match="with its head"):
        dlmengine.learn(model.roberta, tokenizer, "zed", EXAMPLES)


def test_a_pole_for_gpt2_steers_its_generate_and_leaves_the_model_as_it_was(
    both, gpt2, monkeypatch
):
    monkeypatch.setattr("dlmengine.learning.training.STEPS_A_ROUND", 4)
    tokenizer, before = (
        both["causal"][0].tokenizer,
        {k: v.clone() for k, v in gpt2.state_dict().items()},
    )
    gpt2.transformer.h[1].train()
    modes = [module.training for module in gpt2.modules()]
    pack = dlmengine.learn(gpt2, tokenizer, "zed", EXAMPLES, chat=False)
    assert [module.training for module in gpt2.modules()] == modes
    assert all(p.grad is None and p.requires_grad for p in gpt2.parameters())
    assert_close(gpt2.eval().state_dict(), before, atol=0, rtol=0)

    def count():
        ids = gpt2.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12, do_sample=False)
        return tokenizer.decode(ids[0, 3:]).count("z")

    with Steering(pack, "zed").attach(gpt2):
        steered = count()
    assert steered > count() + 3 and "generate" not in vars(gpt2)


@pytest.mark.parametrize("use_cache", [True, False])
def test_attach_steers_only_the_reply_as_the_engine_does(both, use_cache):
    engine, model = both["causal"]
    pack, prompts = engine.learn("zed", EXAMPLES), ([5, 6, 7, 8, 9], [9, 8, 7])
    asked = {"steer": {"zed": 0.5}, "pack": pack, "length": 8, "temperature": 0, "chat": False}
    steering = Steering(pack, {"zed": 0.5})
    with steering.attach(model):
        for prompt in prompts:
            wanted = engine.generate(prompt, **asked)[0].tokens
            options = {"max_new_tokens": 8, "do_sample": False, "use_cache": use_cache}
            found = model.generate(
                torch.tensor([prompt]), **options, output_logits=True, return_dict_in_generate=True
            )
            assert found.sequences[0, len(prompt) :].tolist() == wanted[: len(found.logits)]
    with torch.no_grad():
        plain = model(found.sequences).logits[0]
        with steering.attach(model, prompt_length=3):
            whole = model(found.sequences).logits[0]
    assert_close(whole[:2], plain[:2])
    assert_close(whole[2:-1], torch.cat(found.logits), atol=1e-4, rtol=0)
    assert not torch.allclose(whole[2], plain[2], atol=1e-3)
