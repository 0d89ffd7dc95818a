"""The choice of attention kernel. Without a GPU, the fused ones run for their shapes alone."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from dlmengine.layers.backends import attend, attend_without_cudnn

each_mask = pytest.mark.parametrize("shape", [None, (2, 1, 1, 13), (2, 1, 5, 13), (5, 13)], ids=str)


def inputs(shape, width=16):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 3, n, width, generator=generator) for n in (5, 13, 13))
    return q, k, v, shape and torch.rand(shape, generator=generator) < 0.7


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith("aten::_scaled_dot_product"):
            self.seen[op.name().split("_")[4]] = (args, kwargs)
        return op(*args, **(kwargs or {}))


@each_mask
@pytest.mark.parametrize("scale", [None, 1.0])
@pytest.mark.parametrize("function", [attend, attend_without_cudnn])
def test_it_equals_the_formula(function, shape, scale):
    q, k, v, mask = inputs(shape)
    scores = q @ k.mT * (scale or 16**-0.5)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    assert_close(function(q, k, v, mask, scale), scores.softmax(-1) @ v)


@each_mask
@pytest.mark.parametrize(("has_flash", "width"), [(True, 16), (True, 12), (False, 16)])
def test_the_fused_kernels_get_what_they_demand(monkeypatch, shape, has_flash, width):
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: has_flash)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: True)
    q, k, v, mask = (t if t is None else t.to("meta") for t in inputs(shape, width))
    with Calls() as calls:
        assert attend_without_cudnn(q, k, v, mask, 0.5).shape == q.shape
    [(kernel, (args, kwargs))] = calls.seen.items()
    assert kernel == ("flash" if has_flash and width == 16 and mask is None else "efficient")
    assert kwargs == {"scale": 0.5}
    if mask is not None:
        *outer, inner = args[3].stride()
        assert (args[3].shape, args[3].dtype, inner) == ((2, 3, 5, 13), q.dtype, 1)
        assert not any(stride % 8 for stride in outer)


@pytest.mark.gpu
@each_mask
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_gpu_agrees_with_torchs_own_choice_and_leaves_cudnn_out(shape, dtype):
    q, k, v, mask = inputs(shape, 64)
    q, k, v = (t.to("cuda", dtype) for t in (q, k, v))
    mask = None if mask is None else mask.cuda()
    with Calls() as calls:
        result = attend(q, k, v, mask)
    assert set(calls.seen) in ({"flash"}, {"efficient"})
    rounding = 8 * torch.finfo(torch.float16).eps
    assert_close(result, F.scaled_dot_product_attention(q, k, v, mask), atol=rounding, rtol=0)
