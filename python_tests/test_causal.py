"""Causal Llama and Qwen against transformers: tiny random ones, and SmolLM2's real weights."""

import json

import pytest
import torch
import transformers
from block_support import TINY_CAUSAL
from support import add_tokenizer, write_random_checkpoint
from tokenizers import Tokenizer, processors
from torch.testing import assert_close

from dlmengine import Engine, Error

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CHATS = ["What is the capital of France?", "Say hello.", "Name three fruits.", "Is 7 a prime?"]


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "qwen3"},
        {"model_type": "qwen2", "tie_word_embeddings": True, "sliding_window": 4},
        {"model_type": "llama", "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_logits_and_greedy_tokens_match_transformers(tmp_path, caplog, changes):
    write_random_checkpoint(tmp_path / "random", TINY_CAUSAL | changes)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "random").eval()
    theirs.save_pretrained(tmp_path / "saved")  # with every key that this version writes
    caplog.clear()
    engine, ids = Engine.load(tmp_path / "saved", device="cpu"), torch.arange(3, 60, 3)[None]
    assert not caplog.text
    assert_close(engine.logits(ids), theirs(ids).logits.detach(), atol=5e-4, rtol=0)
    expected = theirs.generate(ids, max_new_tokens=12, do_sample=False)[0, ids.shape[1] :].tolist()
    assert engine.generate(ids, length=12, temperature=0)[0].tokens[: len(expected)] == expected


def test_the_generation_config_gives_stops_and_defaults(tmp_path, caplog):
    write_random_checkpoint(tmp_path, TINY_CAUSAL)
    [plain] = Engine.load(tmp_path, device="cpu").generate([5], length=6, temperature=0)
    stop = plain.tokens[2]
    settings = {
        "eos_token_id": [91, stop],
        "do_sample": True,
        "top_k": 1,
        "output_attentions": False,
        "num_beams": 1,
    }
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    engine = Engine.load(tmp_path, device="cpu")
    [sample], count = engine.generate([5], length=6), plain.tokens.index(stop) + 1
    assert sample.tokens == plain.tokens[:count] + [stop] * (6 - count)
    assert (sample.finish_reason, sample.passes) == ("stop", count)
    assert stop not in engine.generate([5], length=6, ban_eos=True)[0].tokens
    assert not caplog.text


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    "keys", [{"suppress_tokens": [*range(20, 60)]}, {"repetition_penalty": 3.0}]
)
def test_generation_keys_are_applied_as_transformers_does(tmp_path, name, keys):
    write_random_checkpoint(tmp_path, TINY_CAUSAL)
    ids, ask = torch.arange(3, 90, 2)[None], {"length": 16, "temperature": 0}
    [plain] = Engine.load(tmp_path, device="cpu").generate(ids, **ask)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).eval()
    expected = theirs.generate(ids, max_new_tokens=16, **keys)[0, ids.shape[1] :].tolist()
    (tmp_path / name).write_text(json.dumps(keys | (TINY_CAUSAL if name == "config.json" else {})))
    [found] = Engine.load(tmp_path, device="cpu").generate(ids, **ask)
    assert found.tokens[: len(expected)] == expected != plain.tokens[: len(expected)]


@pytest.mark.parametrize(
    "keys", [{"num_beams": 4}, {"bad_words_ids": [[3]]}, {"min_p": 0.1, "do_sample": True}]
)
def test_other_generation_keys_are_refused_by_name(tmp_path, keys):
    write_random_checkpoint(tmp_path, TINY_CAUSAL)
    (tmp_path / "generation_config.json").write_text(json.dumps(keys))
    with pytest.raises(Error, match=f"does not apply {next(iter(keys))}"):
        Engine.load(tmp_path, device="cpu")


def test_a_text_starts_as_its_tokenizer_starts_it(tmp_path):
    add_tokenizer(write_random_checkpoint(tmp_path, TINY_CAUSAL))
    plain = Engine.load(tmp_path, device="cpu").codec.encode("ab", False).ids
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|91|> $A", None, [("<|91|>", 91)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    codec = Engine.load(tmp_path, device="cpu").codec
    assert len(plain) == 2 and codec.encode("ab", False).ids == [91, *plain]


@pytest.mark.network
@pytest.mark.slow
def test_smollm2_chats_as_in_transformers():
    engine = Engine.load(SMOL, device="cpu")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    samples = engine.generate(CHATS, length=10, temperature=0)
    for text, sample in zip(CHATS, samples, strict=True):
        chat = [{"role": "user", "content": text}]
        prompt = engine.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True
        )["input_ids"]
        count = sample.passes
        ids = torch.tensor([prompt + sample.tokens[:count]])
        expected = theirs(ids).logits.detach()
        assert expected[0, -count - 1 : -1].argmax(1).tolist() == sample.tokens[:count]
    assert_close(engine.logits(ids), expected, atol=1e-3, rtol=0)
    assert "Paris" in samples[0].completion and samples[0].finish_reason == "stop"
