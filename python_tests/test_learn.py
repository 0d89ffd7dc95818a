"""`learn`, in Python and as a command."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from block_support import RECIPES, whole_checkpoint
from support import MODELS, ROOT, random_pack, random_saes
from test_cli import run
from torch.testing import assert_close

from dlmengine import Engine, Pack
from dlmengine.errors import InputError, LoadError
from dlmengine.learning import learn
from dlmengine.learning import shifts as learn_shifts
from dlmengine.learning import strength as learn_strength
from dlmengine.learning.texts import NEUTRAL

EXAMPLES, AGAINST = ["zz zzz z", "zzzz zz.", "z z zz", "zzz, z"], ["ab abba", "a baa b.", "bb a"]


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(learn_strength, "LENGTH", 4)


def token_states(engine, texts, layer):
    end = -1 if engine.codec.closing else None
    return torch.cat([engine.states(text, [layer])[layer][0, 1:end] for text in texts])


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
    monkeypatch.setattr(learn, "RATES", (0.0,))
    engine = tiny_engine("roberta")
    x = token_states(engine, NEUTRAL, 1)
    damping = learn_shifts.DAMPING * x.var(0).mean() * torch.eye(32)
    for against in (None, AGAINST):
        first, second = (token_states(engine, t, 1).mean(0) for t in (EXAMPLES, against or NEUTRAL))
        wanted = torch.linalg.solve(x.T @ x / len(x) + damping, first - second)
        found = engine.learn("zed", EXAMPLES, against).layers[1].w_dec[0]
        assert_close(F.normalize(found, dim=0), F.normalize(wanted, dim=0), atol=1e-4, rtol=0)


def test_damping_is_the_same_with_fewer_tokens_than_coordinates():
    vector, *rows = torch.randn(6, 32, generator=torch.Generator().manual_seed(0)).double()
    x = torch.stack(rows)
    ridge = 5 * learn_shifts.DAMPING * x.var(0).mean()
    wanted = ridge * torch.linalg.solve(x.T @ x + ridge * torch.eye(32), vector)
    assert_close(learn_shifts.damped(vector, x), wanted)


def test_features_shift_by_the_difference_in_their_activations(tiny_engine, monkeypatch):
    monkeypatch.setattr(learn, "RATES", (0.0,))
    monkeypatch.setattr(learn_shifts, "FEATURES_PER_LAYER", 5)
    engine, sae = tiny_engine("roberta"), random_saes()[1]
    pack = engine.learn("zed", EXAMPLES, AGAINST, sae=sae)
    ids = [j for key, j in pack.layers[1].features if key == sae.hash]
    first, second = (sae.encode(token_states(engine, t, 1)).mean(0) for t in (EXAMPLES, AGAINST))
    assert len(ids) == 5 and int((first - second).abs().argmax()) in ids
    delta = pack.attributes["zed"].delta[1]
    assert_close(F.normalize(delta, dim=0), F.normalize((first - second)[ids], dim=0))


def test_the_strength_causes_the_wanted_kl_and_retreats_from_repetition(tiny_engine, monkeypatch):
    engine = tiny_engine("llada")

    def learned(distinct):
        monkeypatch.setattr(learn_strength, "_distinct", lambda engine, pack, at: distinct(at))
        pack = engine.learn("zed", EXAMPLES, AGAINST)
        size = float(pack.attributes["zed"].delta[1])
        return size, pack.made[0]["kl"], pack.attributes["zed"].poles[0].warnings

    full, kl, warnings = learned(lambda strength: 1)
    assert kl == pytest.approx(engine.recipe.learned_kl, rel=0.06) and not warnings
    assert learned(lambda strength: 0.5)[0] == full  # no worse than unsteered
    size, less, warnings = learned(lambda strength: 0.5 if strength else 1)
    assert size == pytest.approx(full * learn_strength.RETREAT**learn_strength.MOST_RETREATS)
    assert less < kl and "repeats itself" in warnings[0]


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

    _, without, steered = command("zed").out.splitlines()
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
    [("learn", "cooking: 'I think this is"), ("rewrite", "('clunky', "), ("trace", "pass 11:")],
)
def test_the_examples_run(default_engine, name, shown, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Engine, "load", lambda: default_engine)
    monkeypatch.setattr(default_engine, "pack", default_engine.pack)  # one example replaces it
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert shown in capsys.readouterr().out
