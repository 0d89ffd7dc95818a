"""A real peer on real weights: a SAELens SAE in a forward hook on transformers' RoBERTa.

SAELens may need an older transformers, so install ".[dev,peer]" in an environment of its own.
"""

from importlib.metadata import version

import pytest
import torch
from turns import whole_runs

from dlmengine.bench.hooks import check_edit, hooked
from dlmengine.bench.setup import load_setup
from dlmengine.bench.workload import Method, Workload

sae_lens = pytest.importorskip("sae_lens", reason='needs the peer extra: pip install ".[peer]"')

UNGUARDED = {"ban": None, "no_repeat": None}  # as the peer's sampler is


def sae_lens_edit(dictionary):
    """The same dictionary as a SAELens SAE. Decoding the change alone saves a second decode."""
    features, width = dictionary.w_enc.shape
    config = sae_lens.StandardSAEConfig(d_in=width, d_sae=features, apply_b_dec_to_input=False)
    sae = sae_lens.StandardSAE(config).eval()
    weights = {"W_enc": dictionary.w_enc.T, "b_enc": dictionary.b_enc, "W_dec": dictionary.w_dec}
    sae.load_state_dict(weights | {"b_dec": torch.zeros(width)})
    return lambda x: x.add_(sae.decode(sae.encode(x).neg_().clamp_(min=dictionary.shift)))


def peer_method(work, model, edits):
    """The recipe's sampler as a careful user would write it around transformers.

    It shows the model the same short canvas as ours, and draws only where a token can be revealed.
    """
    spec, sampling, task = work.engine.model.spec, work.sampling, work.tasks[0]
    assert work.steps == sampling.length and sampling.order == "low_confidence"
    stop = task.given + sampling.length

    def draw(logits, generator):
        logits[..., list(spec.barred_ids)] = -torch.inf
        if not sampling.temperature:
            return logits.argmax(-1, keepdim=True)
        top, ids = logits.topk(sampling.top_k)
        p = (top / sampling.temperature).softmax(-1).flatten(0, 1)
        return ids.gather(-1, p.multinomial(1, generator=generator).view(len(ids), -1, 1))

    @torch.inference_mode()
    def start(seed):
        generator = torch.Generator().manual_seed(seed)
        canvas = torch.tensor([each.ids for each in work.tasks])
        with hooked(model.roberta.encoder.layer, edits):
            for first in range(task.given, stop, sampling.block):
                end = min(first + sampling.block, stop)
                block, visible = canvas[:, first:end], min(end + sampling.lookahead, stop)
                for _ in range(first, end):
                    shown = torch.cat([canvas[:, :visible], canvas[:, stop:]], 1)
                    logits = model(shown).logits[:, first:end]
                    drawn = draw(logits, generator)
                    confidence = logits.softmax(-1).gather(-1, drawn)[..., 0]
                    best = confidence.masked_fill(block != spec.mask_id, -1).argmax(1, keepdim=True)
                    block.scatter_(1, best, drawn[..., 0].gather(1, best))
                    yield
        return canvas[:, task.given : stop].tolist()

    return Method(start, work.device, work.steps)


@pytest.fixture(scope="module")
def peer():
    """Its edit equals the op's, and without noise it writes the engine's very tokens."""
    from transformers import RobertaForMaskedLM

    setup = load_setup(None, "roberta-sae", "cpu")
    identity = setup.engine.identity
    model = RobertaForMaskedLM.from_pretrained(identity.id, revision=identity.revision).eval()
    greedy = Workload(setup, length=12, temperature=0.0, **UNGUARDED)
    edits = {layer: sae_lens_edit(hook) for layer, hook in greedy.hooks("dictionary").items()}
    with torch.no_grad():
        for layer, edit in edits.items():
            x = greedy.states[layer]
            check_edit("SAELens", edit, setup.pack, setup.steer, layer, x, torch.float32)
    ours = greedy.method("fused").run().tokens
    assert peer_method(greedy, model, edits).run().tokens == ours
    assert greedy.method("unsteered").run().tokens != ours
    return setup, model, edits


@pytest.mark.parametrize(("batch_size", "rounds"), [(1, 6), (16, 2)])
def test_against_saelens(case, peer, batch_size, rounds):
    setup, model, edits = peer
    work = Workload(setup, batch_size, **UNGUARDED, **case.size({}, {"length": 2}))
    methods = {"fused": work.method("fused"), "SAELens": peer_method(work, model, edits)}
    if batch_size == 1:
        methods["transformers unsteered"] = peer_method(work, model, {})
    features = "random features" if setup.has_random_pack else "its pack"
    label = f"{setup.label} with {features}: {batch_size} × {work.sampling.length}"
    # Ours prepares kernels for each new canvas length. The peer is warm after a few steps.
    methods["fused"].run()
    methods["SAELens"].estimate()
    case.time(label, whole_runs(methods), rounds, warm_up=False)
    case.record["versions"] = {name: version(name) for name in ("sae-lens", "transformers")}
    case.ratio("SAELens", "fused", at_least=2)
    if batch_size == 1:
        case.ratio("transformers unsteered", "fused")
