"""The CPU's attention kernel and its unpacked product, against float64 and against plain torch."""

import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from block_support import SMALL, whole_checkpoint
from support import SETTINGS, mixed_requests, random_pack
from torch.testing import assert_close

from dlmengine import _C, Engine, Request, doctor
from dlmengine.errors import BuildError
from dlmengine.layers import attention, ragged
from dlmengine.layers.ragged import Layout, attention_reference, ragged_attention
from dlmengine.steering.op import ordered_linear

KERNELS = _C.attention_kernels()
each_kernel = pytest.mark.parametrize("kernel", range(len(KERNELS)), ids=KERNELS)
PACK = random_pack()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_case(seed):
    """Heads that are slices of one tensor, and each of the layout's tables or none."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lanes, length = rng.choice([(1, 1), (3, 1), (2, 7), (3, 13), (1, 131)])
    keys, size = rng.choice([1, 15, 33, 128, 129, 300]), rng.choice([1, 8, 18, 64, 80, 128])
    key_heads, shared = rng.choice([1, 3]), rng.choice([1, 3])

    def below(most, *shape):
        return torch.randint(most, shape, generator=generator)

    reach = below(keys + 3, lanes, length)
    tables = [
        below(lanes * length, 1, lanes * length).unique()[None],
        below(lanes * keys, lanes, keys),
        below(5, lanes, keys) > 0,
        reach - rng.choice([3, 40, 200]),
        reach,
    ]
    layout = Layout(lanes, length, *(rng.choice([table, None]) for table in tables))
    count = lanes * length if layout.places is None else layout.places.numel()
    q = noise(count, key_heads * shared + 1, size, seed=seed)[:, 1:]
    k, v = noise(lanes * keys, 2 * key_heads, size, seed=seed + 1).chunk(2, 1)
    return q, k, v, layout, size**-0.5


@each_kernel
def test_it_equals_the_reference(kernel):
    for seed in range(60):
        case = random_case(seed)
        assert_close(ragged_attention(*case, kernel), attention_reference(*case).float())


@each_kernel
def test_a_query_has_the_same_bits_alone(kernel):
    for seed in range(30):
        q, k, v, layout, scale = random_case(seed)
        places = torch.arange(len(q))[None] if layout.places is None else layout.places
        alone = [
            ragged_attention(own, k, v, layout._replace(places=place), scale, kernel)
            for own, place in zip(q.split(1), places.split(1, 1), strict=True)
        ]
        assert torch.equal(ragged_attention(q, k, v, layout, scale, kernel), torch.cat(alone))


@each_kernel
def test_weights_over_their_whole_range(kernel):
    """The peak rises from block to block for one query, and falls for the other."""
    q, v = torch.tensor([1.0, -1.0]).view(2, 1, 1), noise(400, 1, 1)
    for spread in (1, 30, 300, 1e30):
        k = torch.linspace(-spread, 0, 400).view(-1, 1, 1)
        case = q, k, v, Layout(1, 2), 1.0
        assert_close(ragged_attention(*case, kernel), attention_reference(*case).float())


@each_kernel
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_token_spoils_all_that_see_it_and_no_other(kernel, spoiled, bad):
    qkv, reach = noise(3, 300, 2, 16), torch.arange(1, 151).repeat(2, 1)
    layout = Layout(2, 150, first=reach - 20, reach=reach)
    healthy = ragged_attention(*qkv, layout, 0.25, kernel)
    qkv[spoiled, 121] = bad
    found, sees = ragged_attention(*qkv, layout, 0.25, kernel), torch.zeros(300, dtype=torch.bool)
    sees[121:141] = True
    assert not found[sees].isfinite().any() and torch.equal(found[~sees], healthy[~sees])


@each_kernel
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_unpacked_product(kernel, is_transposed):
    for inputs, outputs in [(1, 1), (1, 40), (31, 1), (256, 32), (515, 97)]:
        w = noise(inputs, outputs, seed=1).T if is_transposed else noise(outputs, inputs, seed=1)
        x = noise(400, inputs) / inputs**0.5
        found = ordered_linear(x.view(2, 200, -1), w, kernel).flatten(0, 1)
        assert_close(found, (x.double() @ w.double().T).float())
        for count in range(10):
            assert torch.equal(ordered_linear(x[:count], w, kernel), found[:count])


def test_the_unpacked_product_passes_opcheck_and_gradients():
    x, w = noise(2, 3, 8), noise(5, 8)
    results = torch.library.opcheck(torch.ops.dlmengine.linear.default, (x, w))
    assert set(results.values()) == {"SUCCESS"}
    ordered_linear(x.requires_grad_(), w).sum().backward()
    assert_close(x.grad, w.sum(0).expand_as(x))
    for wrong, message in [(noise(5, 9), "x must be"), (noise(5, 16)[:, ::2], "contiguous")]:
        with pytest.raises(RuntimeError, match=message):
            ordered_linear(x.detach(), wrong)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": noise(6, 4, 8).double()}, "q must be Float"),
        ({"q": noise(6, 4, 16)[..., ::2]}, "with D contiguous"),
        ({"q": noise(6, 3, 8)}, "key heads must divide"),
        ({"q": noise(5, 4, 8)}, "q must fill the lanes"),
        ({"v": noise(9, 2, 8)}, "one shape"),
        ({"k": noise(9, 2, 8), "v": noise(9, 2, 8)}, "k must fill the lanes"),
        ({"lanes": 0}, "at least one lane"),
        ({"places": torch.arange(1, 7)[None]}, "places holds 6"),
        ({"places": torch.arange(-1, 5)[None]}, "places holds -1"),
        ({"read": torch.full((2, 4), 10)}, "read holds 10"),
        ({"read": torch.zeros(2, 4, dtype=torch.int32)}, "read must be Long"),
        ({"sees": torch.ones(2, 4, dtype=torch.bool)}, r"sees must have shape \[2, 5\]"),
        ({"reach": torch.ones(2, 5, dtype=torch.int64)}, r"reach must have shape \[2, 3\]"),
        ({"kernel": len(KERNELS)}, "no kernel"),
    ],
)
def test_the_op_names_a_bad_argument(change, message):
    good = {"q": noise(6, 4, 8), "k": noise(10, 2, 8), "v": noise(10, 2, 8), "scale": 1.0}
    with pytest.raises(RuntimeError, match=message):
        torch.ops.dlmengine.attend(**good | Layout(2, 3)._asdict() | change)


def test_doctor_checks_each_kernel(monkeypatch):
    checks = [check for name, check in doctor.checks() if name.startswith("attention on cpu")]
    assert len(checks) == len(KERNELS)
    right = ragged._attend
    for check in checks:
        check()
        with monkeypatch.context() as patch, pytest.raises(BuildError, match="disagrees"):
            patch.setattr(ragged, "_attend", lambda *a: right(*a[:7], None, *a[8:]))  # hides no key
            check()


@pytest.mark.parametrize(("family", "settings"), [SETTINGS[i] for i in (1, 5, 12, 16)], ids=str)
def test_the_padded_path_gives_the_same_tokens(tiny_engine, family, settings, monkeypatch):
    engine = tiny_engine(family)
    expected = engine.generate(mixed_requests(), pack=PACK, **settings)
    monkeypatch.setattr(attention, "is_fusable", lambda x: False)
    assert engine.generate(mixed_requests(), pack=PACK, **settings) == expected


@pytest.mark.parametrize("recipe", ["sdar", "diffusiongemma", "causal"])
def test_so_it_does_by_blocks_and_in_pieces(tmp_path, recipe, monkeypatch):
    engine = Engine.load(whole_checkpoint(recipe, tmp_path / recipe), PACK, "cpu")
    ids, real = torch.arange(10, 29)[None], [[0] * 3 + [1] * 14 + [0] * 2]
    rows = [Request(p, "sports", seed=0, length=6) for p in ([5], ids[0].tolist(), [6, 7])]
    logits, samples = engine.logits(ids, real, block=4), engine.generate(rows, **SMALL[recipe])
    monkeypatch.setattr(attention, "is_fusable", lambda x: False)
    monkeypatch.setattr(attention, "QUERIES_AT_ONCE", 5)
    assert_close(engine.logits(ids, real, block=4)[:, 3:17], logits[:, 3:17], atol=5e-4, rtol=0)
    assert engine.generate(rows, **SMALL[recipe]) == samples


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_the_kernels_under_the_sanitizers(tmp_path):
    here = Path(__file__).parent
    sources = [here / "attention_driver.cpp", here.parent / "csrc/attention/cpu/kernels.cpp"]
    flags = ["-std=c++17", "-Og", "-Wall", "-Wextra", "-Werror", "-fno-sanitize-recover=all"]
    sanitizers = "-fsanitize=address,undefined,float-cast-overflow"
    subprocess.run(["g++", *flags, sanitizers, *sources, "-o", tmp_path / "driver"], check=True)
    done = subprocess.run([tmp_path / "driver"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, KERNELS), done.stderr
