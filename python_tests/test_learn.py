"""`learn`, in Python and as a command."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from block_support import RECIPES, whole_checkpoint
from support import (
    CHAT_TEMPLATE,
    MODELS,
    ROOT,
    add_tokenizer,
    random_pack,
    random_saes,
)
from test_cli import run
from torch.testing import assert_close

from dlmengine import Engine, Pack, Sample, Steering
from dlmengine.errors import Error, InputError, LoadError
from dlmengine.learning import check, difference, training
from dlmengine.learning.files import read_examples
from dlmengine.learning.lessons import lesson_of
from dlmengine.learning.neutral import NEUTRAL
from dlmengine.learning.objective import Objective
from dlmengine.learning.vocabulary import Vocabulary

EXAMPLES, AGAINST = ["zz zzz z", "zzzz zz.", "z z zz", "zzz, z"], ["ab abba", "a baa b.", "bb a"]


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    for name, value in {"STEPS_A_ROUND": 1, "DRAFTS_A_ROUND": 2, "EXAMPLE_TOKENS": 10}.items():
        monkeypatch.setattr(training, name, value)
    monkeypatch.setattr("dlmengine.learning.lessons.DRAFT_TOKENS", 4)
    monkeypatch.setattr(check, "SAMPLES", 1)


def token_states(engine, texts, layer):
    end = -1 if engine.codec.closing else None
    return torch.cat([engine.states(text, [layer])[layer][0, 1:end] for text in texts]).cpu()


@pytest.mark.parametrize("family", [*MODELS, *RECIPES])
def test_makes_a_pack_that_steers_traces_and_is_stored_whole(tiny_engine, family, tmp_path):
    if family in MODELS:
        engine = tiny_engine(family)
    else:
        engine = Engine.load(whole_checkpoint(family, tmp_path / family), device="cpu")
    engine.learn("zed", EXAMPLES, AGAINST).save(tmp_path / "pack.safetensors")
    pack, options = Pack.load(tmp_path), {"seed": 0, "length": 12}
    [steered] = engine.generate("a", steer="zed", pack=pack, **options)
    assert steered.steer == {"zed": 1}
    assert steered.tokens != engine.generate("a", **options)[0].tokens
    trace = engine.trace("a", steer="zed", pack=pack, **options)
    assert trace.sample == steered and trace.activations("zed").any(1).all()
    if not engine.model.spec.fills_gaps:
        with pytest.raises(InputError, match=rf"rewrite fills gaps.*\({family}\)"):
            engine.rewrite("a b", "zed", pack=pack)
    with pytest.raises(LoadError, match="another model"):
        tiny_engine("llada" if family != "llada" else "dream").generate(pack=pack)


def test_a_file_with_blank_and_repeated_lines_gives_the_same_pack(tiny_engine):
    engine = tiny_engine("roberta")
    untidy = "\r\n \n".join(["", *EXAMPLES, f" {EXAMPLES[0]} "])
    assert engine.learn("zed", untidy).digest() == engine.learn("zed", iter(EXAMPLES)).digest()


def test_the_direction_is_the_damped_difference_of_the_means(tiny_engine, monkeypatch):
    monkeypatch.setattr(difference, "RATES", (0.0,))
    engine = tiny_engine("roberta")
    x = token_states(engine, NEUTRAL, 1)
    damping = difference.DAMPING * x.var(0).mean() * torch.eye(32)
    for against in (None, AGAINST):
        first, second = (token_states(engine, t, 1).mean(0) for t in (EXAMPLES, against or NEUTRAL))
        wanted = torch.linalg.solve(x.T @ x / len(x) + damping, first - second)
        found = engine.learn("zed", EXAMPLES, against, method="difference").layers[1].w_dec[0]
        assert_close(F.normalize(found, dim=0), F.normalize(wanted, dim=0), atol=1e-4, rtol=0)


def test_damping_is_the_same_with_fewer_tokens_than_coordinates():
    vector, *rows = torch.randn(6, 32, generator=torch.Generator().manual_seed(0)).double()
    x = torch.stack(rows)
    ridge = 5 * difference.DAMPING * x.var(0).mean()
    wanted = ridge * torch.linalg.solve(x.T @ x + ridge * torch.eye(32), vector)
    assert_close(difference.damped(vector, x), wanted)


def test_features_shift_by_the_difference_in_their_activations(tiny_engine, monkeypatch):
    monkeypatch.setattr(difference, "RATES", (0.0,))
    monkeypatch.setattr(difference, "FEATURES_PER_LAYER", 5)
    engine, sae = tiny_engine("roberta"), random_saes()[1]
    pack = engine.learn("zed", EXAMPLES, AGAINST, sae=sae)
    ids = [j for key, j in pack.layers[1].features if key == sae.hash]
    first, second = (sae.encode(token_states(engine, t, 1)).mean(0) for t in (EXAMPLES, AGAINST))
    assert len(ids) == 5 and int((first - second).abs().argmax()) in ids
    delta = pack.attributes["zed"].delta[1]
    assert_close(F.normalize(delta, dim=0), F.normalize((first - second)[ids], dim=0))


def test_a_difference_causes_the_recipes_kl(tiny_engine):
    engine = tiny_engine("llada")
    pack = engine.learn("zed", EXAMPLES, AGAINST, method="difference")
    assert difference.kl_meter(engine, pack)(1) == pytest.approx(engine.recipe.learned_kl, rel=0.06)


@pytest.mark.parametrize("method", ["train", "difference"])
def test_a_pole_that_loops_is_weakened_or_refused(tiny_engine, monkeypatch, method):
    monkeypatch.setattr(check, "SAMPLES", 2)

    def learned(loops):
        monkeypatch.setattr(Sample, "repetitive", property(lambda s: loops(s.steer["zed"])))
        pack = tiny_engine("llada").learn("zed", EXAMPLES, AGAINST, method=method)
        return float(pack.attributes["zed"].delta[1]), [t["loops"] for t in pack.made[0]["trials"]]

    full, loops = learned(lambda strength: False)
    assert loops == [0, 0, 0]
    assert learned(lambda strength: True)[0] == full  # no worse than unsteered
    assert learned(lambda strength: strength > 0.7) == (pytest.approx(full * 0.6), [0, 0, 0, 2, 2])
    with pytest.raises(Error, match=r"'zed' breaks the model's text at every strength.*2 of 2"):
        learned(lambda strength: strength > 0)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = whole_checkpoint("causal", tmp_path_factory.mktemp("chat") / "causal")
    return add_tokenizer(folder, CHAT_TEMPLATE)


def test_pairs_and_messages_give_one_pole_which_steers_only_the_reply(chat_model):
    engine, pairs = (
        Engine.load(chat_model, device="cpu", prompt_format="chat"),
        list(zip(AGAINST, EXAMPLES, strict=False)),
    )
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    pack = engine.learn("zed", pairs)
    assert pack.digest() == engine.learn("zed", chats).digest()
    asked = {"steer": {"zed": 1}, "pack": pack, "seed": 0, "length": 8}
    usual, reply, everywhere = (
        engine.generate(["a much longer question"] * 6, **asked, **more)
        for more in ({}, {"positions": "reply"}, {"positions": "all"})
    )
    assert usual == reply != everywhere


def test_on_a_chat_model_a_word_of_only_one_sentence_is_a_detail(chat_model):
    engine = Engine.load(chat_model, device="cpu", prompt_format="chat")
    vocabulary = Vocabulary(engine)
    lesson = lesson_of(engine, vocabulary, ["z q", "z x", "z j"], [])
    assert lesson.teacher.prompt("one request") == lesson.teacher.prompt("another")
    is_detail = Objective(engine, vocabulary, lesson, None).is_detail
    assert [bool(is_detail[engine.codec.plain_ids(c)]) for c in "zqx"] == [False, True, True]


def test_an_instruction_needs_a_chat_model_and_no_examples(chat_model, tiny_engine):
    engine = Engine.load(chat_model, device="cpu", prompt_format="chat")
    first, second = (engine.learn("zed", instruction=text) for text in ("say z.", "be brief."))
    assert first.poles == ["zed"] and first.digest() != second.digest()
    with pytest.raises(InputError, match="not both"):
        engine.learn("zed", EXAMPLES, instruction="say z.")
    with pytest.raises(InputError, match="not a chat model"):
        tiny_engine("roberta").learn("zed", instruction="say z.")


def test_each_label_gets_a_pole_that_is_set_against_the_others(tiny_engine):
    engine, labelled = tiny_engine("roberta"), {"zed": EXAMPLES, "ab": AGAINST}
    both, one = engine.learn(examples=labelled), engine.learn("zed", EXAMPLES, AGAINST)
    assert both.poles == ["zed", "ab"] and engine.learn("zed", labelled).digest() == one.digest()
    found, wanted = (Steering(pack, "zed")(torch.zeros(1, 1, 32), 1) for pack in (both, one))
    assert_close(found, wanted)


def test_refining_adds_to_one_pole_and_keeps_the_rest(tiny_with_tokenizer, tmp_path):
    old = random_pack()
    engine = Engine.load(tiny_with_tokenizer["roberta"], old, "cpu")
    engine.learn("negative", EXAMPLES, AGAINST, method="refine").save(tmp_path / "pack.safetensors")
    new, x = Pack.load(tmp_path), torch.randn(1, 5, 32, generator=torch.Generator().manual_seed(0))

    def added(steer, schedule="uniform"):
        after, before = (Steering(p, steer, 4, schedule)(x.clone(), 1) for p in (new, old))
        return after - before

    assert new.poles == old.poles and added("negative").abs().max() > 1e-3
    assert_close(added({"positive": -2}), 2 * added({"negative": 1}))
    assert added("negative", "adaptive").abs().max() > 1e-4
    for pole in ("positive", "sports"):
        assert_close(added(pole), torch.zeros_like(x))
    with pytest.raises(InputError, match="a pack from `dlmengine fit`"):
        Engine.load(tiny_with_tokenizer["roberta"], device="cpu").learn(
            "a", EXAMPLES, method="refine"
        )


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.json", '[\n"a",\n"b"\n]', {None: ["a", "b"]}),
        ("a.json", '[["a", "b"]]', {None: [["a", "b"]]}),
        ("a.jsonl", json.dumps({"Messages": CHAT}), {None: [CHAT]}),
        ("a.csv", "Prompt;Response\na;b", {None: [("a", "b")]}),
        ("a.csv", "Tickets\n\nLabel,Text\nX,a\n x ,b\n2,c", {"X": ["a", "b"], "2": ["c"]}),
        ("a.csv", "label,text\nx,a\n,b", "line 3: some rows have a label"),
        ("a.csv", "messages\nhello", "line 2: messages is not a JSON list"),
    ],
)
def test_reads_the_files_that_people_have(tmp_path, name, content, wanted):
    (tmp_path / name).write_text(content)
    if isinstance(wanted, str):
        with pytest.raises(InputError, match=wanted):
            read_examples(tmp_path / name)
    else:
        assert read_examples(tmp_path / name) == wanted


@pytest.mark.parametrize("suffix", [".PT", ".npy"])
def test_a_pack_is_not_saved_under_another_formats_name(tmp_path, suffix):
    with pytest.raises(InputError, match=f"cannot be saved as {suffix.lower()}"):
        random_pack().save(tmp_path / f"pack{suffix}")
    assert not list(tmp_path.iterdir())


def test_one_example_works_with_a_warning(tiny_engine, caplog):
    pack = tiny_engine("llada").learn("zed", ["z"])
    assert pack.poles == ["zed"] and "so few sentences" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zed", []), "examples has no sentence"),
        (("zed", ["", " \n"]), "examples has no sentence"),
        (("zed", EXAMPLES, []), "against has no sentence"),
        (("zed", EXAMPLES, EXAMPLES[::-1]), "the same sentences"),
        (("zed", __file__), "not their file"),
        (("zed", None), "must be a list of sentences"),
        (("zed", ["a", ("b", "c")]), "mixes sentences and chats"),
        (("zed", [[{"role": "user", "content": "a"}]]), "must end with the assistant's reply"),
        (("zed", [("a", "b")]), "chat template"),
        (("zed", {"a": EXAMPLES, "b": AGAINST}), "labelled a, b"),
        ((None, EXAMPLES), "A pole's name is text"),
        (("zed", ["a", 3]), "and has 3"),
        (("zed", map(str, range(10**9))), "10,000 lines at most.*dlmengine fit"),
        (("zed", ["a", "z" * 200]), "202 tokens, past the model's limit of 128"),
        (("", EXAMPLES), "A pole's name is text"),
        ((EXAMPLES, "zed"), "A pole's name is text"),
        (("a=b", EXAMPLES), "--steer could not name"),
    ],
)
def test_names_a_mistake(tiny_engine, arguments, message):
    with pytest.raises(InputError, match=message):
        tiny_engine("roberta").learn(*arguments)


def test_needs_a_tokenizer(tiny):
    with pytest.raises(InputError, match="no tokenizer"):
        Engine.load(tiny["llada"], device="cpu").learn("zed", EXAMPLES)


def test_the_command_saves_shows_two_samples_and_loses_no_pack(tiny_with_tokenizer, tmp_path):
    lines, table, out = (tmp_path / name for name in ("z.txt", "a.csv", "pack.safetensors"))
    lines.write_text("\ufeff" + "\r\n\r\n".join(EXAMPLES))
    table.write_text("id;Text\n" + "".join(f"{i};{text}\n" for i, text in enumerate(AGAINST)))
    model = tiny_with_tokenizer["roberta"]

    def command(pole, *more):
        files = ["--examples", lines, "--against", table, "--out", out]
        return run("learn", pole, "--model", model, "--device", "cpu", *files, *more)

    header, *_, without, steered, saved = command("zed").out.splitlines()
    assert "loops" in header and saved.startswith("Saved.")
    assert without.startswith("Without: i think") and steered.startswith("With:    i think")
    assert without[9:] != steered[9:]
    first = Engine.load(model, device="cpu").learn("zed", EXAMPLES, AGAINST).digest()
    assert "exists. Replace it with --overwrite" in command("other").status
    assert "already uses the name 'zed'" in command("zed", "--pack", out).status
    assert "no pack of its own" in command("other", "--merge", "--overwrite").status
    assert Pack.load(out).digest() == first
    assert not command("other", "--pack", out).status
    assert Pack.load(out).poles == ["zed", "other"]
    lines.write_text("\n \n")
    assert "z.txt has no sentence" in command("zed", "--overwrite").status


def test_a_learned_pole_joins_a_fitted_pack_unless_its_name_clashes(tiny_engine):
    engine, fitted = tiny_engine("roberta"), random_pack()
    pack, options = engine.learn("zed", EXAMPLES), {"steer": "zed", "seed": 0, "length": 8}
    assert engine.generate(pack=fitted.merge(pack), **options) == engine.generate(
        pack=pack, **options
    )
    with pytest.raises(InputError, match="two poles named 'sports'"):
        fitted.merge(engine.learn("sports", EXAMPLES))


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("learn", "cooking: 'I think this is"),
        ("erase", "erased: 'She went"),
        ("learn_on_gpt2", "layers [1, 2, 3, 4, 5]"),
        ("rewrite", "('clunky', "),
        ("trace", "pass 11:"),
    ],
)
def test_the_examples_run(default_engine, name, shown, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Engine, "load", lambda: default_engine)
    monkeypatch.setattr(default_engine, "pack", default_engine.pack)  # one example replaces it
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert shown in capsys.readouterr().out


def test_recommended_strengths_share_one_budget(tiny_engine):
    engine, mine = tiny_engine("roberta"), Pack.from_vectors({"mine": {1: torch.ones(32)}})
    pack = random_pack().merge(engine.learn("zed", EXAMPLES, method="difference")).merge(mine)
    steer = {"zed": None, "sports": None, "formal": 5, "mine": None}
    [sample] = engine.generate("a", steer=steer, pack=pack, length=1)
    assert sample.steer == {"zed": 0.707, "sports": 2.12, "formal": 5, "mine": 1}
