"""`Steering.attach` on other people's models, against a plain forward hook."""

import copy
import inspect
import runpy
from dataclasses import replace

import pytest
import torch
import transformers
from support import ROOT, dense_shift, plain_hooks, random_pack, random_saes, whole_dictionary_edit
from torch import nn
from torch.testing import assert_close

from dlmengine import Engine, Pack, Steering
from dlmengine.errors import InputError

PACK, SAES = random_pack(layers=[0, 1]), random_saes()
STEER = {"sports": 2, "negative": 1}
IDS = torch.tensor([[5, 9, 30, 4], [7, 7, 21, 50]])
X = torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(0))
SHAPE = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}


def tiny_model(name, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return kind(kind.config_class(**SHAPE | ends | config, initializer_range=0.2)).eval()


@pytest.fixture(scope="module")
def llama():
    return tiny_model("LlamaForCausalLM", intermediate_size=48)


def papers_hooks(blocks, steer=STEER):
    def edit_at(n):
        return lambda x: whole_dictionary_edit(x, SAES[n], dense_shift(PACK, SAES[n], n, steer))

    return plain_hooks(blocks, {n: edit_at(n) for n in PACK.layers})


def tokens(model, ids=IDS, **options):
    torch.manual_seed(0)
    length = {"min_new_tokens": 8, "max_new_tokens": 8}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **length | options).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
    ],
)
def test_generate_equals_a_plain_hook(llama, options):
    with Steering(PACK, STEER).attach(llama):
        found = tokens(llama, **options)
    with papers_hooks(llama.model.layers):
        assert found == tokens(llama, **options)
    assert found != tokens(llama, **options)


def test_each_prompts_beams_get_its_own_steering(llama):
    steers = [STEER, {"formal": 3}]
    with Steering(PACK, steers).attach(llama):
        found = tokens(llama, num_beams=3)
        with pytest.raises(InputError, match="2 rows, but the batch has 3"):
            tokens(llama, IDS[:1], num_beams=3)
    for i, steer in enumerate(steers):
        with papers_hooks(llama.model.layers, steer):
            assert [found[i]] == tokens(llama, IDS[i : i + 1], num_beams=3)


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("GPT2LMHeadModel", "transformer.h"),
        ("BertForMaskedLM", "bert.encoder.layer"),
        ("BloomForCausalLM", "transformer.h"),  # whose blocks return tuples
    ],
)
@pytest.mark.parametrize("has_gradient", [False, True])
def test_finds_the_blocks_of_other_families(name, blocks, has_gradient):
    model = tiny_model(name)
    with torch.set_grad_enabled(has_gradient):
        with Steering(PACK, STEER).attach(model):
            found = model(IDS).logits
        with papers_hooks(model.get_submodule(blocks)):
            assert_close(found, model(IDS).logits, atol=1e-4, rtol=1e-4)


def test_changes_no_name_adds_no_hook_and_is_undone_by_an_error(llama):
    def seen():
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in llama.modules()]
        signature = inspect.signature(llama.model.layers[0].forward)
        return list(llama.state_dict()), list(llama.named_modules()), hooks, signature

    plain, before = tokens(llama), seen()
    with pytest.raises(KeyError), Steering(PACK, STEER).attach(llama):
        assert seen() == before
        raise KeyError
    assert not any("forward" in vars(block) for block in llama.model.layers)
    assert tokens(llama) == plain


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_attachments_add_up_and_close_in_any_order(order):
    block, pack = nn.Identity(), Pack.from_vectors({"up": {0: torch.ones(32)}})
    block.forward = theirs = lambda x: x * 2
    attached = [Steering(pack, {"up": strength}).attach([block]) for strength in (1, 10)]
    assert_close(block(X), 2 * X + 11)
    attached[order[0]].close()
    assert_close(block(X), 2 * X + (1, 10)[order[1]])
    attached[order[1]].close()
    assert block.forward is theirs


def test_a_copy_made_while_attached_runs_its_own_weights():
    blocks = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with torch.no_grad(), Steering(PACK, STEER).attach(blocks):
        twin, before = copy.deepcopy(blocks), blocks(X)
        blocks[0].weight.zero_()
        assert torch.equal(twin(X), before)


def test_gradients_flow_through_an_attached_model():
    torch.manual_seed(0)
    blocks = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2)).double()
    with Steering(PACK, STEER).attach(blocks):
        assert torch.autograd.gradcheck(blocks, X[:1, :2].double().requires_grad_())


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_follows_attach_update_and_exit():
    torch._dynamo.reset()
    model = tiny_model("LlamaForCausalLM", intermediate_size=48, num_hidden_layers=2)
    compiled, steering = torch.compile(model, fullgraph=True, backend="aot_eager"), Steering(PACK)
    plain = compiled(IDS).logits
    with papers_hooks(model.model.layers):
        wanted = model(IDS).logits
    with steering.attach(compiled):
        assert_close(compiled(IDS).logits, plain)
        steering.update(STEER)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(compiled(IDS).logits, wanted, atol=1e-4, rtol=1e-4)
    assert_close(compiled(IDS).logits, plain)


@pytest.mark.parametrize(
    ("pack", "model", "message"),
    [
        (random_pack(width=16), lambda m: m, "width 16, but the model's states 32"),
        (random_pack(layers=[3]), lambda m: m, "layer 3, counted from 0, but there are 3 blocks"),
        (PACK, lambda m: m.lm_head, "a list of blocks such as model.layers, not a Linear"),
        (PACK, lambda m: "gpt2", "not a str"),
        (PACK, lambda m: [m.model.layers, m.lm_head], "not a ModuleList"),
        (PACK, lambda m: [m.lm_head] * 2, "One block serves as several layers"),
        (PACK, lambda m: tiny_model("AlbertModel"), "give attach model.encoder.albert_layer"),
    ],
)
def test_names_a_mistake(llama, pack, model, message):
    with pytest.raises(InputError, match=message):
        Steering(pack).attach(model(llama))


def test_a_pack_that_is_tied_to_a_model_fits_only_that_one(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    identity = Engine.load(tmp_path, device="cpu").identity
    tied, sibling = replace(PACK, model=identity), copy.deepcopy(llama)
    older = replace(PACK, model=identity.model_copy(update={"embedding_sample": None}))
    nn.init.normal_(sibling.get_input_embeddings().weight)
    for pack, model in ((tied, llama.model), (tied, copy.deepcopy(llama).half()), (older, llama)):
        Steering(pack).attach(model).close()
    gpt2 = tiny_model("GPT2LMHeadModel")
    for pack, model in ((tied, sibling), (tied, gpt2), (older, gpt2)):
        with pytest.raises(InputError, match=f"made for another model: {identity.id}"):
            Steering(pack).attach(model)
        Steering(pack.for_any_model()).attach(model).close()
    for other_shape in ({"num_hidden_layers": 1}, {"hidden_size": 16}):
        with pytest.raises(InputError, match="made for another model"):
            Steering(tied).attach(tiny_model("GPT2LMHeadModel", **other_shape))


@pytest.mark.gpu
@torch.no_grad()
def test_blocks_may_be_on_several_devices():
    blocks, steering = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)]), Steering(PACK, STEER)
    with steering.attach(blocks):
        wanted = blocks[1](blocks[0](X))
    blocks[1].cuda()
    with steering.attach(blocks):
        assert_close(blocks[1](blocks[0](X).cuda()).cpu(), wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.network
@pytest.mark.slow
def test_the_example_on_smollm2_equals_a_plain_hook(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "attach.py"))
    plain, steered = capsys.readouterr().out.splitlines()
    assert plain[10:] != steered[10:]
    model, strength = example["model"], example["STRENGTH"]
    edits = {n: lambda x, v=v: x + strength * v for n, v in example["vectors"].items()}
    with plain_hooks(model.model.layers, edits):
        assert steered == f"steered   {example['answer']()!r}"


def test_the_example_that_trains_through_steering(capsys):
    runpy.run_path(str(ROOT / "examples" / "gradient.py"))
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 10
