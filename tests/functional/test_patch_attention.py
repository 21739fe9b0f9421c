from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from pointattn import Packing, Position
from pointattn import functional as F
from tests.parity import Problem, Sizes, assert_parity
from tests.support import DEVICE, DTYPES


def patches(sizes, patch_size, position=False):
    packing = sizes.packings().get("packing")
    order = F.serialize(torch.randint(9, (*sizes.rows(sizes.points), 3), device=DEVICE), "hilbert", packing)

    def function(q, k, v, u=None, t=None, w=None):
        factors = None if w is None else Position(u, t, w)
        return {"out": F.patch_attention(q, k, v, order, patch_size, position=factors, packing=packing)}

    return Problem(function, sizes._replace(queries=sizes.points).attention_inputs(position))


def test_the_points_left_over_attend_to_the_last_whole_patch():
    x = torch.randn(1, 10, 2, 4, device=DEVICE)
    parts = [(x[:, :4], x[:, :4]), (x[:, 4:8], x[:, 4:8]), (x[:, 8:], x[:, 6:])]
    expected = torch.cat([F.point_attention(q, k, k) for q, k in parts], dim=1)
    torch.testing.assert_close(F.patch_attention(x, x, x, patch_size=4), expected)
    torch.testing.assert_close(F.patch_attention(x, x, x), F.point_attention(x, x, x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_parity(backend, dtype):
    is_packed = dtype != torch.bfloat16
    sizes = Sizes([37, 0, 5] if is_packed else 21, heads=1, value_dim=8)
    assert_parity(patches(sizes, 16, position=dtype == torch.float32), dtype)


@given(st.integers(0, 30) | st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(1, 12), st.booleans())
def test_any_lengths_whether_or_not_the_host_knows_them(points, patch_size, is_known):
    with mock.patch.object(Packing, "is_known", is_known):
        assert_parity(patches(Sizes(points), patch_size, position=True))


def serialized(x, grid, bounds):
    packing = Packing.from_cu_seqlens(bounds, x.shape[0])
    return F.patch_attention(F.rotary(x, grid), x, x, F.serialize(grid, "hilbert", packing), 8, packing=packing)


def test_compiles_as_one_graph_for_any_bounds():
    torch.compiler.reset()
    compiled = torch.compile(serialized, fullgraph=True, dynamic=True, backend="eager")
    for bounds, stance in [([0, 3, 8, 29], "default"), ([0, 19, 19, 20, 21, 53], "fail_on_recompile")]:
        x = torch.randn(bounds[-1], 2, 6, device=DEVICE)
        arguments = x, torch.randint(9, (len(x), 3), device=DEVICE), torch.tensor(bounds, device=DEVICE)
        with torch.compiler.set_stance(stance):
            out = compiled(*arguments)
        torch.testing.assert_close(out, serialized(*arguments))


def test_reads_no_value_on_the_host():
    with FakeTensorMode(), torch.device(DEVICE):  # a fake tensor holds no values, so a wait for the GPU would raise
        x = torch.empty(50, 2, 6)
        assert serialized(x, torch.empty(50, 3).int(), torch.empty(4).int()).shape == x.shape


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "dim"), [((2, 9), 18), ((9,), 16)])
def test_parity_of_rotary_positions(dtype, rows, dim):
    inputs = {"x": torch.randn(*rows, 2, dim), "positions": 5 * torch.randn(*rows, 3)}
    assert_parity(Problem(lambda x, positions: {"out": F.rotary(x, positions, 50)}, inputs), dtype)


def test_rotary_positions_multiply_pairs_of_channels_by_a_complex_phase():
    x, positions = torch.randn(5, 2, 14, dtype=torch.float64), torch.randint(-99, 99, (5, 3))
    u, v = x[..., :12].unflatten(-1, (3, 2, 2)).unbind(-2)
    turned = torch.complex(u, v) * (1j * positions.double()[:, None, :, None] / torch.tensor([1, 10])).exp()
    expected = torch.cat([torch.stack([turned.real, turned.imag], -2).flatten(-3), x[..., 12:]], -1)
    torch.testing.assert_close(F.rotary(x, positions), expected)


X, TWO = torch.ones(4, 1, 6), Packing.from_lengths([2, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.patch_attention(X, X, X, torch.tensor([0, 0, 2, 3]), packing=TWO), "each index .* once"),
        (lambda: F.patch_attention(X, X, X, torch.tensor([0, 2, 1, 3]), packing=TWO), "cloud's own rows"),
        (lambda: F.patch_attention(X, X, X, torch.arange(4.0), packing=TWO), "order must be int64"),
        (lambda: F.patch_attention(X, X, X, torch.arange(3), packing=TWO), "order must have shape"),
        (lambda: F.patch_attention(X, X, X, patch_size=0, packing=TWO), "patch_size must be 1 or more"),
        (lambda: F.patch_attention(X[:3], X, X, packing=TWO), "q must have shape"),
        (lambda: F.rotary(X[..., :5], torch.ones(4, 3)), "at least 6 channels"),
        (lambda: F.rotary(X, torch.ones(4, 2)), "positions must have shape"),
        (lambda: F.rotary(X, torch.ones(4, 3), 0), "above 0"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
