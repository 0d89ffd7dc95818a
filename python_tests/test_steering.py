"""`Steering` alone, as another project would use it, and the schedules behind its table."""

import copy
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import dense_shift, random_pack, random_sae, random_saes, whole_dictionary_edit
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from dlmengine import Pack, Steering
from dlmengine.errors import InputError
from dlmengine.steering import op

PACK, SAE = random_pack(layers=[1, 2]), random_saes()[1]
X = torch.randn(3, 7, 32, generator=torch.Generator().manual_seed(0))


def expected(x, steer):
    return whole_dictionary_edit(x, SAE, dense_shift(PACK, SAE, 1, steer))


def table(steer, schedule="uniform", steps=4, pack=PACK):
    """α as [attributes, layers, steps]."""
    return Steering(pack, steer, steps, schedule).alpha[0].permute(2, 1, 0)


def with_sports(**fields):
    topic = PACK.attributes["topic"]
    topic = replace(topic, poles=[topic.poles[0].model_copy(update=fields), topic.poles[1]])
    return replace(PACK, attributes=PACK.attributes | {"topic": topic})


class Host(nn.Module):
    def __init__(self, steering):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.steering = steering

    def forward(self, x, mask=None):
        for layer, block in enumerate(self.blocks):
            x = self.steering(x + block(x).tanh(), layer, mask)
        return x


def test_edits_in_place_under_a_mask_and_leaves_other_layers_alone():
    steering, x, mask = Steering(PACK, {"sports": 2, "negative": 1}), X.clone(), X[..., 0] > 0
    assert torch.equal(steering(x, layer=0), X)
    assert steering(x, layer=1, mask=mask.long()) is x
    assert_close(x, torch.where(mask[..., None], expected(X, {"sports": 2, "positive": -1}), X))


def test_each_row_has_its_own_steering_schedule_and_step():
    steers, schedules = [{"sports": 2}, None, {"formal": -1}], [[1, 0.5], "uniform", np.ones(2) * 3]
    steering = Steering(PACK, steers, steps=2, schedule=schedules)
    steering.set_step([1, 0, 0])
    rows = [expected(X[0], {"sports": 1}), X[1], expected(X[2], {"formal": -3})]
    assert_close(steering(X.clone(), 1), torch.stack(rows))
    steering.set_step(0)
    assert_close(steering(X.clone(), 1)[0], expected(X[0], {"sports": 2}))


def test_one_steering_serves_rows_at_different_steps():
    steering = Steering(PACK, {"sports": 1}, steps=3, schedule=[1, 2, 3])
    steering.set_step(torch.tensor([2, 0, 9]))
    rows = [expected(X[0], {"sports": 3}), expected(X[1], {"sports": 1}), X[2]]
    assert_close(steering(X.clone(), 1), torch.stack(rows))
    steering.set_step(1)
    assert_close(steering(X[:2].clone(), 1), expected(X[:2], {"sports": 2}))


@pytest.mark.parametrize("first", [0, [0, 0, 0]])
def test_a_replayed_call_of_the_op_sees_every_later_step(monkeypatch, first):
    """A CUDA graph keeps the addresses and strides that it captured."""
    steering, calls, real = Steering(PACK, {"sports": 1}, 3, [1, 2, 3]), [], op.steer_
    steering.set_step(first)
    monkeypatch.setattr(op, "steer_", lambda x, *captured: calls.append(captured))
    steering(X.clone(), 1)
    for step, strengths in (([2, 0, 1], [3, 1, 2]), (1, [2, 2, 2])):
        steering.set_step(step)
        real(x := X.clone(), *calls[0])
        assert_close(x, torch.stack([expected(X[i], {"sports": strengths[i]}) for i in range(3)]))


@pytest.mark.parametrize("kind", [tuple, list])
def test_of_a_blocks_tuple_the_first_item_is_steered(kind):
    found = Steering(PACK, {"sports": 2})(kind([X.clone(), None, "cache"]), 1)
    assert_close(found[0], expected(X, {"sports": 2}))
    assert found[1:] == kind([None, "cache"])


def test_update_keeps_the_buffer_and_what_it_is_not_given():
    steering = Steering(PACK, {"sports": 5}, steps=2, schedule=[2, 1])
    address = steering.alpha.data_ptr()
    steering.update(steer={"formal": 1})
    assert_close(steering(X.clone(), 1), expected(X, {"formal": 2}))
    steering.update(schedule="uniform")
    with pytest.raises(InputError):
        steering.update(steer="spots")
    assert_close(steering(X.clone(), 1), expected(X, {"formal": 1}))
    steering.update(steer=None)
    assert torch.equal(steering(X.clone(), 1), X)
    assert steering.alpha.data_ptr() == address


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_follows_a_model_to_its_device_but_stays_float32(dtype):
    host = copy.deepcopy(Host(Steering(PACK, {"sports": 1.001}))).to(dtype)
    assert host.steering.alpha.max() == torch.tensor(1.001)
    assert_close(host.steering(X.to(dtype), 1), expected(X.to(dtype), {"sports": 1.001}))
    assert all(name.startswith("blocks") for name in host.state_dict())
    moved = host.to("meta", dtype).steering
    assert {(b.device.type, b.dtype) for b in moved.buffers() if b.is_floating_point()} == {
        ("meta", torch.float32)
    }


def test_autocast_and_inference_mode_change_nothing():
    steering = Steering(random_pack(gate="native", k=16), {"sports": 2})
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = steering(X.clone(), 1)
    assert torch.equal(inside, steering(X.clone(), 1))


@pytest.mark.parametrize(("gate", "backend"), [("relu", "inductor"), ("native", "aot_eager")])
def test_compiles_whole_and_never_recompiles(gate, backend):
    torch._dynamo.reset()
    host = Host(Steering(random_pack(gate=gate, k=16), ["sports", "formal", None], steps=4))
    counter, mask, seen = CompileCounterWithBackend(backend), X[..., 0] > -1, []
    compiled = torch.compile(host, fullgraph=True, backend=counter)
    changes = [
        lambda s: None,
        lambda s: s.update(steer={"negative": 3}),
        lambda s: s.update(schedule=[0.5, 1, 2, 0]),
        lambda s: s.set_step(2),
        lambda s: s.set_step([3, 0, 1]),
        lambda s: s.update(steer=None),
    ]
    with torch.no_grad():
        for change in changes:
            change(host.steering)
            seen.append(compiled(X, mask))
            assert_close(seen[-1], host(X, mask), atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1
    assert len({result.sum().item() for result in seen}) == len(changes)


def mixed_pack(gate, **kind):
    """Features that are shifted, one that is held, and a vector."""
    saes = {1: random_sae(**kind)}
    pack = Pack.from_features(saes, {"a": {1: {3: 1.5, 9: -0.5, 40: -2}}}, gate)
    held = {"b": {1: {5: 2.0}}}
    pack = pack.merge(Pack.from_features(saes, held, gate, hold=gate != "linear"))
    if "normalization" in kind:
        return pack
    return pack.merge(Pack.from_vectors({"c": {1: X[0, 0]}}))


@pytest.mark.parametrize(
    ("gate", "kind"),
    [
        ("relu", {}),
        ("linear", {"normalization": "constant_norm_rescale"}),
        ("native", {"k": 20}),
        ("native", {"threshold": torch.full((64,), 0.5), "normalization": "layer_norm"}),
    ],
)
def test_states_that_need_a_gradient_get_the_ops_edit_and_a_true_gradient(gate, kind):
    pack, mask = mixed_pack(gate, **kind), X[:2, :3, 0] > -1
    steering = Steering(pack, [dict.fromkeys(pack.poles, 1), {pack.poles[-1]: 2, "a": -1}])
    x = X[:2, :3].clone().requires_grad_()
    assert_close(steering(x, 1, mask), steering(X[:2, :3].clone(), 1, mask))
    assert torch.equal(x, X[:2, :3])
    assert torch.autograd.gradcheck(lambda x: steering(x, 1, mask), x.double())


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gradient_below_the_edit_is_that_of_the_papers_hook(is_compiled):
    torch._dynamo.reset()
    host = Host(Steering(random_pack(layers=[1]), {"sports": 2}))
    (torch.compile(host, backend="aot_eager", fullgraph=True) if is_compiled else host)(
        X
    ).sum().backward()
    found, host.blocks[0].weight.grad = host.blocks[0].weight.grad, None
    shift = dense_shift(random_pack(layers=[1]), SAE, 1, {"sports": 2})
    del host.steering
    host.steering = lambda x, layer, _: whole_dictionary_edit(x, SAE, shift) if layer == 1 else x
    host(X).sum().backward()
    assert_close(found, host.blocks[0].weight.grad, atol=1e-4, rtol=1e-4)


def test_a_gradient_path_keeps_the_dtype_under_autocast_and_doubles_are_edited_in_place():
    steering = Steering(PACK, {"sports": 2})
    with torch.autocast("cpu"):
        assert_close(steering(X.clone().requires_grad_(), 1), expected(X, {"sports": 2}))
        assert_close(steering(X.bfloat16().requires_grad_(), 1), steering(X.bfloat16(), 1))
    steering(x := X.double(), 1)
    assert_close(x, expected(X.double(), {"sports": 2}))


def test_layers_above_the_edit_train_and_states_saved_below_it_are_an_error():
    steering, head = Steering(PACK, {"sports": 2}), nn.Linear(32, 1)
    head(steering(X.clone(), 1)).sum().backward()
    assert_close(head.weight.grad[0], expected(X, {"sports": 2}).sum((0, 1)), atol=1e-4, rtol=0)
    hidden = X.clone()
    loss = head(hidden).sum()
    steering(hidden, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Steering("pack.safetensors"), "use Pack.load"),
        (lambda: Steering(PACK, steps=0), "steps must be from 1"),
        (
            lambda: Steering(PACK, [None] * 2, schedule=["uniform"] * 3),
            "2 rows, but schedule has 3",
        ),
        (lambda: Steering(PACK)(X[0], 1), r"\[B, L, 32\], not \[7, 32\]"),
        (lambda: Steering(PACK)(X.long(), 1), "not torch.int64"),
        (lambda: Steering(PACK)({"hidden": X}, 1), "a tuple that starts with one, not dict"),
        (lambda: Steering(PACK)((None, X), 1), "not NoneType"),
        (lambda: Steering(PACK)(X, "1"), "a block's number, not '1'"),
        (lambda: Steering(PACK)(X, 1, [[True] * 7] * 3), "mask must be a tensor"),
        (lambda: Steering(PACK).set_step([0] * 5000), "from 1 to 4096, not 5000"),
        (lambda: Steering(PACK).set_step(torch.tensor(True)), "whole numbers"),
        (lambda: table({"sports": True}), "'sports' is True"),
        (lambda: table({"sports": 10**5000}), "'sports' is a huge number"),
        (lambda: table("sports", [1, 10**400]), r"not \[1, 1000"),
        (lambda: table("sports", {"sports": [10**5000]}), "not a huge number"),
        (lambda: table("sports", [True, False]), r"not \[True, False\]"),
        (lambda: Steering(PACK)(X.to("meta"), 1), r"move Steering there with \.to"),
        (lambda: Steering(PACK)(X, 1, X[0, :, 0]), r"mask must be \[3, 7\]"),
        (lambda: Steering(PACK, [None] * 2)(X, 1), "2 rows, but the batch has 3"),
        (lambda: Steering(PACK, [None] * 2).set_step([0] * 3), "2 rows, but got 3 steps"),
        (lambda: Steering(PACK, steps=4).set_step(4), "from 0 to 3, not 4"),
        (lambda: Steering(PACK).set_step(torch.tensor(0.5)), "whole numbers"),
        (lambda: Steering(PACK).update([None] * 2), "made with 1 rows, not 2"),
        (lambda: table("spots"), "Unknown pole 'spots'. Did you mean 'sports'"),
        (lambda: table({"sports": float("nan")}), "'sports' is nan"),
        (lambda: table({"sports": -float("inf")}), "'sports' is -inf"),
        (lambda: table({"sports": "2"}), "'sports' is '2'"),
        (lambda: table(2), "steer takes a pole"),
        (lambda: table("sports", "adaptiv"), "Did you mean 'adaptive'"),
        (lambda: table("sports", []), "finite weights"),
        (lambda: table("sports", [1, float("nan")]), r"not \[1, nan\]"),
        (lambda: table("sports", {"spots": [1]}), "Unknown pole 'spots'"),
        (lambda: table("sports", "optimal"), "no sensitivity.*--sensitivity"),
        (lambda: table("sports", "adaptive", pack=with_sports(fractions={})), "no block fractions"),
        (lambda: table({"sports": 1}, "uniform+e", pack=with_sports(calibration={})), "uniform.e"),
    ],
)
def test_names_a_mistake(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


NAMES = st.sampled_from(["sports", "negative", "adaptive", "uniform+e", "optimal", "", "1"])
ODD = st.recursive(
    NAMES | st.none() | st.booleans() | st.floats() | st.sampled_from([0, -2, 10**9, 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=150)
@given(steer=ODD | st.just("sports"), schedule=ODD | st.just("uniform"))
def test_any_steer_and_schedule_give_a_finite_table_or_our_own_error(steer, schedule):
    with suppress(InputError):
        assert table(steer, schedule).isfinite().all()


def test_the_second_pole_is_the_first_negated_and_a_bare_pole_is_recommended():
    assert torch.equal(table({"negative": 2}), table({"positive": -2}))
    assert table({"sports": None, "negative": None})[:, 0, 0].tolist() == pytest.approx(
        [-1.41, 2.12, 0]
    )
    assert table("business", "adaptive")[1].min() == -5


def test_a_calibrated_pole_is_never_given_a_made_up_strength():
    calibration = PACK.attributes["topic"].poles[0].calibration
    pack = with_sports(calibration={"uniform": calibration["uniform"]})
    with pytest.raises(InputError, match="no recommended strength for adaptive on 'sports'"):
        table("sports", "adaptive", pack=pack)
    assert table({"sports": 2}, "adaptive", pack=pack).max() == 2


@pytest.mark.parametrize(
    ("weights", "stretched"),
    [
        ([1, 3], [1, 1, 3, 3]),
        ([1, 2, 3], [1, 1, 2, 3]),
        ([0, 2, 4, 4, 1, 1, 0, -2], [1, 4, 1, -1]),
        (torch.tensor([1, 3]), [1, 1, 3, 3]),
    ],
)
def test_weights_are_stretched_over_the_steps(weights, stretched):
    assert (table({"sports": 2}, weights)[1] / 2).tolist() == [stretched] * 2


def test_each_pole_has_its_own_schedule():
    alpha = table({"sports": 1, "negative": 2, "formal": 3}, {"sports": [1, 0], "negative": [0, 1]})
    assert alpha[:, 0].tolist() == [[0, 0, -2, -2], [1, 1, 0, 0], [3, 3, 3, 3]]


def test_adaptive_peaks_at_one_in_each_layer_and_follows_the_sign():
    pack = with_sports(fractions={1: [0.2, 0.8], 2: [0, 0]})
    alpha = table({"sports": 4}, "adaptive", pack=pack)
    assert alpha[1].tolist() == [[1, 1, 4, 4], [4, 4, 4, 4]]  # no growth gives uniform
    assert torch.equal(table({"business": -4}, "adaptive", pack=pack), alpha)
    assert torch.equal(
        table({"sports": -4}, "adaptive", pack=pack), table({"business": 4}, "adaptive")
    )


def test_effectiveness_scales_down_the_easier_poles_given_as_numbers():
    # α* is 0.5, 2 and 2.5 under uniform; 1, 2.5 and 3 under adaptive.
    steer = {"positive": 10, "business": 10, "formal": 10}
    assert table(steer, "uniform+e")[:, 0, 0].tolist() == [2, -8, 10]
    assert table(steer | {"formal": None}, "uniform+e")[:, 0, 0].tolist() == [2.5, -10, 5]
    ratios = torch.tensor([1, 2.5, 3])[:, None, None] / 3
    assert_close(table(steer, "adaptive+e"), table(steer, "adaptive") * ratios)
