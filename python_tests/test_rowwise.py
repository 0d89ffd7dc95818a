"""The fused norm and rotation against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dlmengine.layers.norms import LayerNorm, RMSNorm
from dlmengine.layers.rotation import frequencies, plain_rotate, rotate, rotation


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("width", [1, 31, 32, 100, 4096])
@pytest.mark.parametrize("has_gain", [True, False])
def test_the_norm(width, has_gain):
    x, gain = noise(3, 9, 5, width)[:, :, 1:4], noise(width) if has_gain else None
    x[0, 0], x[1, 1, :, 0] = 0, 1e4
    expected = F.rms_norm(x.double(), [width], gain.double() if has_gain else None, 1e-5)
    assert_close(RMSNorm(gain, 1e-5)(x), expected.float())
    assert RMSNorm(gain, 1e-5)(x[:0]).shape == (0, 9, 3, width)


@pytest.mark.parametrize("width", [1, 31, 100, 4096])
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_layer_norm(width, has_bias):
    x, (gain, bias) = noise(3, 9, 5, width)[:, :, 1:4] + 3, noise(2, width)
    x[0, 0], x[1, 1, :, 0] = 0, 1e4
    expected = F.layer_norm(x.double(), [width], gain.double(), bias.double() * has_bias, 1e-5)
    assert_close(LayerNorm(gain, bias if has_bias else None, 1e-5)(x), expected.float())


@pytest.mark.parametrize("size", [2, 14, 128])
@pytest.mark.parametrize("length", [0, 1, 70])
def test_the_rotation_of_some_heads(size, length):
    x = noise(3, length, 7, size)[:, :, 1:6]
    positions = torch.arange(3 * length).view(3, length)
    turn = rotation(positions, frequencies(size // 2, 10_000, x.device))
    assert_close(rotate(x, turn), plain_rotate(x, turn))


def test_a_gradient_takes_the_plain_path():
    x = noise(1, 2, 3, 8).requires_grad_()
    turn = rotation(torch.tensor([[0, 5]]), frequencies(4, 100, x.device))
    rotate(RMSNorm(None, 1e-5)(x), turn).sum().backward()
    assert x.grad.abs().sum() > 0


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("norm", (noise(2, 8), noise(7), None, 0.1, False), r"weight must have shape \[8\]"),
        ("norm", (noise(2, 8), None, noise(7), 0.1, True), "bias must have shape"),
        ("norm", (noise(2, 0), None, None, 0.1, False), "at least one channel"),
        ("norm", (noise(2, 8).double(), None, None, 0.1, False), "x must be Float"),
        ("rotate", (noise(1, 2, 3, 7), noise(1, 2, 2, 7)), "D even"),
        ("rotate", (noise(1, 2, 3, 8), noise(1, 3, 2, 8)), "turn must be"),
    ],
)
def test_the_ops_name_a_bad_argument(name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(torch.ops.dlmengine, name)(*arguments)
