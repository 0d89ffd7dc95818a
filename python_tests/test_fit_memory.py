"""A fit's memory. The paper's models are cut to a sixteenth in every size but depth."""

import pytest
import torch
from fit_support import corpus_rows, small_settings, write_rows

from dlmengine import Engine, Error
from dlmengine.bench.memory import peak_bytes
from dlmengine.fit import dictionaries, memory
from dlmengine.fit.features import contrast
from dlmengine.fit.memory import Budget
from dlmengine.fit.pipeline import fit
from dlmengine.fit.settings import fit_settings
from dlmengine.loading.backbone import dry_run, random_backbone
from dlmengine.loading.recipe import load_recipe
from dlmengine.sae import load_sae
from dlmengine.sae.train import Trainer
from dlmengine.steering.records import ModelIdentity

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
# The least that a card sold as 24 GB has (an A10G or L4), less the CUDA context.
CARD = 21.5 * 2**30
SIXTEENTH = {
    "llada": {"d_model": 256, "mlp_hidden_size": 768, "n_heads": 2, "n_kv_heads": 2, "n_layers": 4}
    | {"embedding_size": 64, "mask_token_id": 63, "eos_token_id": 62},
    "dream": {"hidden_size": 224, "intermediate_size": 1184, "num_hidden_layers": 4}
    | {"num_attention_heads": 7, "num_key_value_heads": 1}
    | {"vocab_size": 64, "mask_token_id": 63, "eos_token_id": 62},
}


def peak(work, *arguments):
    return peak_bytes(lambda: work(*arguments), CPU)


@pytest.mark.parametrize("family", SIXTEENTH)
def test_the_recipes_fit_24_gb_and_16_only_in_int8(family, monkeypatch):
    recipe = load_recipe(family)
    outline, manifest = dry_run(recipe.config)
    settings, weights = fit_settings(recipe, outline.spec, {}, False), 2 * manifest.parameters
    budget = Budget(settings, outline.spec, settings.layers, CUDA, torch.bfloat16)
    monkeypatch.setattr(memory, "free_memory", lambda device: CARD)
    budget.check(weights)
    monkeypatch.setattr(memory, "free_memory", lambda device: 16 * 2**30)
    with pytest.raises(Error, match=r"needs about 2\d\.\d GB.*has 17.2 GB free"):
        budget.check(weights)
    budget.check(manifest.bytes(torch.bfloat16, "int8"))
    monkeypatch.setattr(memory, "free_memory", lambda device: 40 * 2**30 - weights)
    assert budget.together() == 4


@pytest.mark.parametrize("family", SIXTEENTH)
def test_the_budget_covers_what_the_stages_hold(family, monkeypatch, tmp_path):
    recipe = load_recipe(family)
    model = random_backbone(recipe.config | SIXTEENTH[family], CPU, torch.bfloat16, tuned=False)
    engine = Engine(model, ModelIdentity(id=family, revision=None, fingerprint=""), None)
    engine.codec.framed = lambda text, most: [ord(letter) % 60 for letter in text]
    monkeypatch.setattr(memory, "STATES_AT_ONCE", memory.STATES_AT_ONCE // 16**2)
    monkeypatch.setattr(memory, "BUFFER_BYTES", memory.BUFFER_BYTES // 16**2)
    layers, texts = [0, 1, 2, 3], [f"{n:032b}" for n in range(32)]
    changes = {"layers": layers, "sae_batch": 256, "k": 2, "sae_steps": 6}
    settings = fit_settings(recipe, model.spec, changes, quick=False)
    budget = Budget(settings, model.spec, layers, CPU, torch.bfloat16)
    monkeypatch.setattr(memory, "free_memory", lambda device: memory.SLACK * budget.training(2))

    step = Trainer.step  # the worst case, in which every feature is dead
    monkeypatch.setattr(Trainer, "step", lambda t, x: [t.idle.fill_(10**6), step(t, x)])
    training = peak(dictionaries.train_saes, engine, texts, layers, settings, tmp_path)
    assert 0.8 * budget.training(2) < training <= budget.training(2)

    saes = {n: load_sae(tmp_path / f"layer_{n}") for n in layers}
    held = sum(t.nbytes for sae in saes.values() for t in sae.tensors().values())
    measuring = peak(dictionaries.measure_saes, engine, saes, texts, settings)
    comparing = peak(contrast, engine, saes, {"a": texts[:16], "b": texts[16:]}, settings, tmp_path)
    assert held + max(measuring, comparing) <= budget.selecting()


def test_an_sae_is_the_same_however_many_train_beside_it(tiny_engine, tmp_path, monkeypatch):
    engine, layers = tiny_engine("llada"), [0, 1, 2]
    settings = small_settings(engine, "", layers=layers, sae_steps=12, reuse=1)
    texts = [row["text"] for row in corpus_rows()]
    monkeypatch.setattr(memory, "BUFFER_BATCHES", 2)
    monkeypatch.setattr(dictionaries, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    step, steps = Trainer.step, []

    def train(name, together, stop_after=None):
        def counted(trainer, states):
            if len(steps) == stop_after:
                raise KeyboardInterrupt
            steps.append(step(trainer, states))

        steps.clear()
        monkeypatch.setattr(Trainer, "step", counted)
        monkeypatch.setattr(Budget, "together", lambda _: together)
        dictionaries.train_saes(engine, texts, layers, settings, tmp_path / name)
        return [load_sae(tmp_path / name / f"layer_{n}").hash for n in layers]

    whole = train("whole", 3)
    assert train("alone", 1) == whole
    with pytest.raises(KeyboardInterrupt):
        train("broken", 1, stop_after=12 + 5)  # layer 2 is done, and layer 1 saved at step 4
    assert train("broken", 3) == whole
    assert len(steps) == 8 + 12


def test_too_little_memory_is_refused_before_any_work(tiny_engine, tmp_path, monkeypatch):
    engine = tiny_engine("llada")
    settings = small_settings(engine, write_rows(tmp_path / "c.jsonl", corpus_rows()))
    monkeypatch.setattr(memory, "free_memory", lambda device: 10**8)
    with pytest.raises(Error, match=r"beside the model, but cpu has 0.1 GB free"):
        fit(engine, settings, tmp_path / "run")
    assert not (tmp_path / "run").exists()
