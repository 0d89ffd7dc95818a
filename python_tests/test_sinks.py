"""Attention sinks are left out of what is learned from states."""

import pytest
import torch

from dlmengine.sae.sinks import ordinary_tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_token_far_longer_than_the_median_at_any_layer_is_a_sink(dtype):
    early, late = torch.ones(6, 64, dtype=dtype), torch.full((6, 64), 500, dtype=dtype)
    early[0] *= 11
    early[1] *= 9
    late[4] *= 100
    assert ordinary_tokens([early, late]).tolist() == [False, True, True, True, False, True]
    assert ordinary_tokens([early[:0]]).tolist() == []
