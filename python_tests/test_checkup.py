"""`doctor --model`: it passes on real weights, and each check fails on the fault that it is for."""

from dataclasses import replace

import pytest
from block_support import RECIPES, whole_checkpoint
from support import MODELS, add_tokenizer, copy_checkpoint
from test_cli import run

from dlmengine import Engine, Error
from dlmengine.checkup import Checkup
from dlmengine.layers.attention import Attention
from dlmengine.steering.resident import SteeredLayer

UNTRAINED = ["prediction", "shift of the logits"]


def failures(engine):
    found = {}
    for name, check in Checkup(engine).checks():
        try:
            check()
        except Error as failure:
            found[name] = str(failure)
    return found


@pytest.mark.parametrize("recipe", [*MODELS, *RECIPES])
def test_random_weights_fail_only_to_predict(tiny_engine, tmp_path, recipe):
    if recipe in MODELS:
        engine = tiny_engine(recipe)
    else:
        folder = whole_checkpoint(recipe, tmp_path / recipe)
        # It names end tokens that the tests' tokenizer spells as letters.
        (folder / "generation_config.json").unlink(missing_ok=True)
        engine = Engine.load(folder, device="cpu")
    assert list(failures(engine)) == UNTRAINED


def test_the_command_names_what_failed(tiny, tiny_with_tokenizer, monkeypatch):
    monkeypatch.setattr("dlmengine.doctor.checks", list)
    result = run("doctor", "--model", tiny_with_tokenizer["llada"], "--device", "cpu")
    assert result.status == "Error: 2 of 6 checks failed."
    assert "FAILED  prediction: It gets " in result.out and "ok      cache: " in result.out
    assert "has no tokenizer" in run("doctor", "--model", tiny["llada"]).status


@pytest.mark.parametrize(
    ("change", "check"),
    [({"mask_token_id": 20}, "mask token"), ({"eos_token_id": 20}, "end tokens")],
)
def test_a_special_token_that_is_text(tiny_with_tokenizer, tmp_path, change, check):
    folder = copy_checkpoint(tiny_with_tokenizer["llada"], tmp_path / "m", **change)
    assert "20 (n) is ordinary text" in failures(Engine.load(folder, device="cpu"))[check]


@pytest.mark.parametrize("has_end", [True, False])
def test_a_template_must_end_a_reply(tiny, tiny_engine, tmp_path, has_end):
    end = f"<|{tiny_engine('llada').model.spec.end_ids[0]}|>" if has_end else ")"
    template = "{% for m in messages %}({{ m.content }}" + end + "{% endfor %}"
    folder = add_tokenizer(copy_checkpoint(tiny["llada"], tmp_path / "m"), template, "chat")
    assert ("chat template" in failures(Engine.load(folder, device="cpu"))) != has_end


@pytest.mark.parametrize("recipe", ["qwen3-mdlm", "causal"])
def test_a_cache_that_loses_a_key(tmp_path, recipe, monkeypatch):
    engine = Engine.load(whole_checkpoint(recipe, tmp_path / recipe), device="cpu")
    right = Attention.forward

    def forgetful(self, x, context):
        mixed, cached = right(self, x, context), context.run.cached
        if cached is not None:
            cached.cache.layers[self.layer][1][cached.read[0, 1]] = 0
        return mixed

    monkeypatch.setattr(Attention, "forward", forgetful)
    assert "cache" in failures(engine)


def test_an_op_that_is_a_little_off(tiny_engine, monkeypatch):
    right = SteeredLayer.edit
    monkeypatch.setattr(
        SteeredLayer, "edit", lambda self, x, alpha, *a: right(self, x, alpha * 1.001, *a)
    )
    assert "op on the model's states" in failures(tiny_engine("roberta"))


@pytest.mark.network
def test_real_weights_pass(default_engine):
    assert failures(default_engine) == {}
    assert failures(Engine.load("causal", device="cpu")) == {}


@pytest.mark.network
def test_a_wrong_shift_and_a_wrong_mask(default_engine, monkeypatch):
    spec = default_engine.model.spec
    monkeypatch.setattr(default_engine.model, "spec", replace(spec, shift=1))
    with pytest.raises(Error, match=r"a shift of 1, which gets \d%, but 0 gets \d\d%"):
        Checkup(default_engine).shift()
    monkeypatch.setattr(default_engine.model, "spec", replace(spec, mask_id=3))
    with pytest.raises(Error, match=r"3 \(<unk>\), but the tokenizer's is 50264 \(<mask>\)"):
        Checkup(default_engine).mask_token()
