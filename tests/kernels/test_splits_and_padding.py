"""Paths that small random problems leave idle: splits with several heads, presplit halves, and overflowing padding."""

from unittest import mock

import pytest
import torch

from pointattn import functional as F
from tests import parity
from tests.parity import OPERATORS, Sizes, assert_parity
from tests.support import DEVICE

tl = pytest.importorskip("triton.language")
plan = pytest.importorskip("pointattn.kernels.gpu.plan")

kernels_only = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def three_splits(monkeypatch):
    """Every launch that may split does, as for a large cloud on a large card. Some splits are left empty."""
    for module in ("plan", "channel"):
        monkeypatch.setattr(f"pointattn.kernels.gpu.{module}.count_splits", lambda *_: 3)


@kernels_only
@pytest.mark.usefixtures("three_splits")
@pytest.mark.parametrize("operator", [name for name in OPERATORS if name not in ("point", "channel")])
def test_splits_keep_their_heads_apart(backend, operator):
    # Pooling takes 70 tokens in two passes, and the reconstruction splits them.
    sizes = Sizes(points=140, queries=70, clouds=1, heads=2)
    assert_parity(OPERATORS[operator](sizes._replace(points=70) if operator == "offset" else sizes))


@kernels_only
@pytest.mark.usefixtures("three_splits")
@pytest.mark.parametrize("hard", [False, True])
def test_one_tile_of_tokens_over_split_clouds(backend, hard):
    assert_parity(parity.pooling(Sizes(points=[140, 3], queries=5, heads=2), hard))


@kernels_only
@pytest.mark.usefixtures("three_splits")
def test_merged_weights_stay_normalised_under_a_finite_mask(backend):
    q, v = torch.zeros(1, 1, 1, 16, device=DEVICE), torch.zeros(1, 140, 1, 16, device=DEVICE, requires_grad=True)
    F.point_attention(q, v.detach(), v, key_bias=torch.full((1, 140), -1e9, device=DEVICE)).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 140))


@kernels_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_position_bias_sums_as_a_gpu_chains_them(backend, dtype, monkeypatch):
    monkeypatch.setattr("pointattn.kernels.gpu.row_sums._CHAINS", tl.constexpr(True))
    assert_parity(parity.point(Sizes(points=70, queries=70, clouds=1, heads=1), position=True), dtype)


@kernels_only
@pytest.mark.parametrize(
    ("operator", "sizes"),
    [
        ("point", Sizes(points=70, queries=33, dim=40, value_dim=18)),
        ("weighted, softmax", Sizes(points=[70, 0, 3], queries=[5, 2, 9])),
        ("soft pooling", Sizes(points=20, queries=70, clouds=1)),
    ],
    ids=["dense", "packed", "pooling"],
)
def test_presplit_float32(backend, operator, sizes, monkeypatch):
    monkeypatch.setattr(plan, "_PRESPLIT_MIN_ROWS", 0)
    with mock.patch.object(plan, "presplit", wraps=plan.presplit) as presplit:
        assert_parity(OPERATORS[operator](sizes))
    assert presplit.call_count >= 2


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("tokens", [5, 70])
def test_very_low_scores_give_padded_tokens_no_weight(backend, hard, tokens):
    problem = parity.pooling(Sizes(points=9, queries=tokens, clouds=1, heads=1), hard)
    assert_parity(problem.with_inputs(bias=problem.inputs["bias"] - 200))


@pytest.mark.parametrize("normalize", ["softmax", "sum"])
def test_a_large_position_bias_gives_padded_tokens_no_weight(backend, normalize):
    problem = parity.weighted(Sizes(points=9, queries=5, clouds=1, heads=1), normalize)
    u, t = problem.inputs["u"] - 256, problem.inputs["t"] - 256  # the padding stays at 0
    assert_parity(problem.with_inputs(u=u, t=t, w=torch.ones(3)), input_size=8)
