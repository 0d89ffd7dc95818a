"""ModernBERT against transformers, tiny and real, and the recipe of dllm's chat models."""

import pytest
import torch
import transformers
from support import copy_checkpoint, random_pack, write_random_checkpoint
from torch.testing import assert_close

from dlmengine import Engine, Error, Request
from dlmengine.checkup import Checkup
from dlmengine.engine import random_engine
from dlmengine.hosted import Hosted
from dlmengine.layers import attention
from dlmengine.runtime.rows import Row
from dlmengine.samplers import SampledTokens
from dlmengine.tasks.task import make_task

REAL, PAD, MASK = "answerdotai/ModernBERT-base", 93, 94
TINY = {
    "model_type": "modernbert",
    "dlmengine_recipe": "modernbert",
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,  # so that the last block, with its few queries, has a window
    "num_attention_heads": 4,
    "vocab_size": 96,
    "local_attention": 6,
    **dict.fromkeys(("cls_token_id", "bos_token_id"), 91),
    **dict.fromkeys(("sep_token_id", "eos_token_id"), 92),
    "pad_token_id": PAD,
    "mask_token_id": MASK,
}
PACK = random_pack()
ROWS = [
    Request(list(range(5, 25)), "sports", seed=0, length=9),
    Request([7], {}, seed=1, length=14),
    Request([5, MASK, MASK, 8, PAD, 9, 10, 11, MASK], "formal", seed=2),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("modernbert"), TINY)


def theirs(source):
    return transformers.AutoModelForMaskedLM.from_pretrained(source).eval().requires_grad_(False)


def either_path(monkeypatch, is_plain):
    if is_plain:
        monkeypatch.setattr(attention, "is_fusable", lambda x: False)


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize(
    "changes",
    [{}, {"global_attn_every_n_layers": 2, "local_rope_theta": 30.0, "global_rope_theta": 500.0}],
)
def test_logits_match_transformers(folder, tmp_path, changes, is_plain, monkeypatch):
    either_path(monkeypatch, is_plain)
    model = theirs(copy_checkpoint(folder, tmp_path / "old", **changes))
    model.save_pretrained(tmp_path / "new")  # under this version's own keys
    ids = torch.randint(96, (3, 21), generator=torch.Generator().manual_seed(0))
    ids[0, 4], real = PAD, torch.ones_like(ids, dtype=torch.bool)
    real[1, :8] = real[2, 11:] = False
    expected = model(ids, attention_mask=real.long()).logits
    for name in ("old", "new"):
        engine = Engine.load(tmp_path / name, device="cpu")
        assert_close(engine.logits(ids, real)[real], expected[real], atol=5e-4, rtol=0)
        assert_close(engine.logits(ids[:1]), expected[:1], atol=5e-4, rtol=0)


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("recipe", ["modernbert", "modernbert-chat"])
def test_ragged_rows_get_transformers_tokens(folder, recipe, is_plain, monkeypatch):
    either_path(monkeypatch, is_plain)
    engine = Engine.load(folder, PACK, "cpu", recipe=recipe)
    hosted = Engine(Hosted(theirs(folder), engine.model.spec), engine.identity, pack=PACK)
    settings = {"block": 4, "temperature": 1, "ban": None}
    assert engine.generate(ROWS, **settings) == hosted.generate(ROWS, **settings)


@pytest.mark.parametrize("cache", ["prefix", "dual"])
def test_a_cached_pass_keeps_the_window(tmp_path, cache):
    """In one block, the keys of tokens that have not changed are never stale."""
    config = TINY | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    engine = Engine.load(write_random_checkpoint(tmp_path, config), device="cpu")
    rows = [Request(row.prompt, seed=row.seed, length=row.length) for row in ROWS[:2]]
    assert engine.generate(rows, cache=cache, ban=None) == engine.generate(rows, ban=None)


@pytest.mark.parametrize(
    "change",
    [
        {"norm_bias": True},
        {"hidden_activation": "silu"},
        {"rope_scaling": {"rope_type": "yarn"}},
        {"layer_types": ["full_attention"]},
        {"num_attention_heads": 32},
    ],
    ids=str,
)
def test_what_is_not_applied_is_refused(change):
    with pytest.raises(Error, match=f"{next(iter(change))}|heads"):
        random_engine(TINY | change, torch.device("cpu"), torch.float32)


def test_a_fine_tune_is_asked_for_its_recipe(folder, tmp_path):
    unnamed = copy_checkpoint(folder, tmp_path / "mine", dlmengine_recipe=None)
    with pytest.raises(Error, match="'modernbert' or 'modernbert-chat'"):
        Engine.load(unnamed, device="cpu")


@pytest.fixture(scope="module")
def chat_engine():
    """The base model's weights and tokenizer, under the chat models' recipe."""
    return Engine.load(REAL, device="cpu", recipe="modernbert-chat")


@pytest.mark.network
def test_real_logits_match_transformers(chat_engine):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL)
    story = " ".join(f"On day {n}, the ship [MASK] {n * 7} miles." for n in range(14))
    batch = tokenizer(
        [story, "The capital of France is [MASK]."], padding=True, return_tensors="pt"
    )
    real = batch.attention_mask.bool()
    assert real[0].sum() > 128 > real[1].sum()
    found = chat_engine.logits(batch.input_ids, real)
    assert_close(found[real], theirs(REAL)(**batch).logits[real], atol=2e-3, rtol=0)


@pytest.mark.network
def test_doctor_passes_it_under_the_recipes_template_alone(chat_engine, monkeypatch):
    checks = dict(Checkup(chat_engine).checks())
    assert all(check() for check in checks.values())
    other = chat_engine.tokenizer.chat_template.replace("Question", "User")
    monkeypatch.setattr(chat_engine.tokenizer, "chat_template", other)
    with pytest.raises(Error, match="the recipe's writes"):
        checks["chat template"]()


@pytest.mark.network
def test_a_chat_has_dllms_form(chat_engine):
    codec, spec = chat_engine.codec, chat_engine.model.spec
    roles = "system", "user", "assistant", "user", "assistant"
    turns = [{"role": role, "content": f" {n}\n"} for n, role in enumerate(roles)]
    assert chat_engine.tokenizer.decode(codec.encode(turns[:4], True).ids) == (
        "[SYS]\n0\n[/SYS]\n\n[Question]\n1\n[/Question]\n\n[Answer]\n2\n[/Answer]\n\n"
        "[Question]\n3\n[/Question]\n\n[Answer]\n"
    )
    ids, start = codec.chat_with_reply([turns[1], {"role": "assistant", "content": "Hi."}])
    assert chat_engine.tokenizer.decode(ids[start:]) == "Hi.\n[/Answer][PAD]"
    assert chat_engine.sampling.chat and spec.end_ids == (spec.pad_id,)
    with pytest.raises(Error, match="one system message first"):
        codec.encode(turns[1:2] + turns[:1], True)


@pytest.mark.network
@pytest.mark.parametrize(
    ("written", "keywords", "completion"),
    [
        ("Paris.\n[/Answer]\n\n[Question]", {}, "Paris."),
        ("Paris.\n[/Answer]\n\n[Question]", {"stop": "Rome"}, "Paris."),
        ("Paris.[PAD] Rome", {}, "Paris."),
        ("Paris.[/Answer]", {"ban_eos": True}, "Paris.[/Answer]"),
        ("Paris.[/Answer]", {"chat": False}, "Paris.[/Answer]"),
    ],
)
def test_a_reply_ends_at_its_marker_or_at_padding(chat_engine, written, keywords, completion):
    ids = torch.tensor(chat_engine.codec.ids(written)).numpy()
    options = chat_engine.options(keywords=keywords | {"length": len(ids)})
    row = Row(make_task(options, Request("Which city?")))
    while not row.is_done:
        at = row.move.at - row.task.given
        row.advance(SampledTokens(ids[at], -at))
    assert row.sample().completion == completion
