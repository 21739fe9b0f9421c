import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import Packing, use_backend
from pointattn import functional as F
from pointattn.functional.voxels import CURVES
from pointattn.segments import REDUCTIONS
from tests.parity import Problem, assert_parity
from tests.support import DEVICE, DTYPES

CUBE = torch.tensor(list(itertools.product(range(8), repeat=3)), device=DEVICE)
packs = st.lists(st.integers(0, 40), min_size=1, max_size=4)


def grid_of(*rows, extent=6):
    return torch.randint(extent, (*rows, 3), device=DEVICE) - extent // 2


def test_the_z_curve_interleaves_the_bits_of_x_y_and_z():
    def code(voxel):
        return int("".join(itertools.chain(*zip(*(f"{axis:016b}" for axis in voxel), strict=True))), 2)

    grid = torch.randint(2**16, (200, 3), device=DEVICE)
    grid[0] = 0
    assert grid[F.serialize(grid[None])[0]].tolist() == sorted(grid.tolist(), key=code)


@pytest.mark.parametrize("bits", [3, 4, 5, 16])
def test_the_hilbert_curve_steps_from_each_voxel_to_one_that_touches_it(bits):
    path = CUBE[F.serialize(CUBE[None], "hilbert", bits=bits)[0]]
    assert (path.diff(dim=0).abs().sum(1) == 1).all()
    assert ((path // 2).view(-1, 8, 3).diff(dim=1) == 0).all()  # unlike a snake, it finishes each small cube first


@pytest.mark.parametrize("curve", ["z", "hilbert"])
def test_a_transposed_curve_swaps_x_and_y(curve):
    assert F.serialize(CUBE[None], f"{curve}-trans").equal(F.serialize(CUBE[None, :, [1, 0, 2]], curve))


@given(packs, st.sampled_from(CURVES), st.integers(1, 16))
def test_each_cloud_of_a_pack_is_sorted_as_the_reference_sorts_it_alone(lengths, curve, bits):
    packing = Packing.from_lengths(lengths)
    grid = grid_of(packing.total, extent=2**bits) + 10**6 * packing.batch_on(DEVICE)[:, None]
    with use_backend("reference"):
        orders = [F.serialize(cloud[None], curve, bits=bits)[0] for cloud in grid.split(lengths)]
    expected = torch.cat([order + start for order, start in zip(orders, packing.bounds.tolist(), strict=False)])
    assert F.serialize(grid, curve, packing, bits=bits).equal(expected)


def test_more_clouds_than_a_sorting_key_has_bits_for():
    grid = grid_of(2**15 + 5, 2)
    packed = F.serialize(grid.flatten(0, 1), "z", Packing.from_lengths([2] * len(grid)))
    assert packed.equal((F.serialize(grid) + 2 * torch.arange(len(grid), device=DEVICE)[:, None]).flatten())


def test_the_grid_starts_at_each_clouds_corner_and_keeps_survey_precision():
    xyz = torch.tensor([[0.0, 0.26, 0.0], [0.11, 0.0, 0.49], [7.0, 7.0, 7.0]], dtype=torch.float64) + 6.8e6
    assert F.voxel_grid(xyz, 0.1, Packing.from_lengths([2, 0, 1])).tolist() == [[0, 2, 0], [1, 0, 4], [0, 0, 0]]
    assert F.voxel_grid(xyz[None, :2], 0.1).tolist() == [[[0, 2, 0], [1, 0, 4]]]


@given(packs, st.integers(1, 3))
def test_voxels_are_the_distinct_cells_of_each_cloud(lengths, stride):
    packing = Packing.from_lengths(lengths)
    grid = grid_of(packing.total)
    voxels = F.voxelize(grid, stride, packing)
    assert voxels.packing.lengths.tolist() == [len({*map(tuple, c.tolist())}) for c in (grid // stride).split(lengths)]
    assert voxels.grid[voxels.parents].equal(grid // stride)
    assert voxels.packing.batch_on(DEVICE)[voxels.parents].equal(packing.batch_on(DEVICE))
    assert voxels.sizes.equal(voxels.parents.bincount())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("packed", [False, True])
def test_parity_of_pooling_and_unpooling(dtype, reduce, packed):
    grid, packing = (grid_of(90), Packing.from_lengths([50, 0, 40])) if packed else (grid_of(2, 45), None)
    voxels = F.voxelize(grid, 2, packing)

    def function(x):
        pooled = F.voxel_pool(x, voxels, reduce)
        return {"pooled": pooled, "spread": F.voxel_unpool(pooled, voxels)}

    x = (3 * torch.randn(*grid.shape[:-1], 5)).round()  # full of ties
    results = assert_parity(Problem(function, {"x": x}), dtype)
    assert results["spread"].equal(results["pooled"][voxels.parents])


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_nan_shows_in_its_own_voxel_alone(reduce, with_gradient):
    voxels = F.voxelize(CUBE[None], 4)
    x = torch.randn(1, len(CUBE), 2, device=DEVICE)
    x[0, 77, 1] = torch.nan
    with torch.set_grad_enabled(with_gradient):
        pooled = F.voxel_pool(x.requires_grad_(), voxels, reduce)
    assert pooled.isnan().nonzero().tolist() == [[voxels.parents[0, 77], 1]]


GRID = torch.tensor([[[0, 0, 0], [1, 2, 9]]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.voxel_grid(GRID.float(), 0), "voxel_size must be a finite number above 0"),
        (lambda: F.voxel_grid(GRID.float(), 1e-4), "may span 65536 voxels"),
        (lambda: F.voxel_grid(GRID / 0, 1), "must be finite"),
        (lambda: F.serialize(GRID.float()), "grid must hold integers"),
        (lambda: F.serialize(GRID, "peano"), "one of z, z-trans"),
        (lambda: F.serialize(GRID, bits=3), "may span 8 voxels"),
        (lambda: F.serialize(GRID, bits=17), "at most 16"),
        (lambda: F.voxelize(GRID << 16), "may span 65536 voxels"),
        (lambda: F.voxelize(GRID, 0), "stride must be 1 or more"),
        (lambda: F.voxel_pool(torch.ones(1, 3, 4), F.voxelize(GRID)), "a row for each point"),
        (lambda: F.voxel_pool(torch.ones(1, 2, 4), F.voxelize(GRID), "median"), "one of max, min"),
        (lambda: F.voxel_pool(torch.ones(1, 2, 4), GRID), "result of voxelize"),
        (lambda: F.voxel_unpool(torch.ones(3, 4), F.voxelize(GRID)), "a row for each voxel"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
