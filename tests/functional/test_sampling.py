import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests.geometry import FAST_PATHS, assert_matches_reference, lattice, on_path, on_x
from tests.support import DEVICE


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ((0, 0, 1, 1), torch.float32, [0, 2, 1, 3]),
        ((1, 0, 0.9, 0.5), torch.float32, [0, 1]),
        ((1e-3, 0, 0.9e-3, 0.5e-3), torch.float32, [0, 1]),
        ((0, 300, 400), torch.float16, [0, 2]),
        ((0, 2e5, 3e5), torch.float32, [0, 2]),
        ((4841948, 4841948.03, 4841948.10, 4841948.21), torch.float64, [0, 3, 2, 1]),
        ((0, torch.nan, 1, torch.inf, 0, 3), torch.float32, [0, 5, 2, 4, 1, 3]),
        ((torch.nan, 0, 1, 3), torch.float32, [0, 1, 3, 2]),
        ((torch.nan, torch.nan, torch.inf), torch.float64, [0, 1, 2]),
    ],
)
def test_known_samples(path, values, dtype, expected):
    assert F.farthest_point_sample(on_x(*values, dtype=dtype), len(expected)).tolist() == [expected]


@pytest.mark.parametrize("path", FAST_PATHS, indirect=True)
@pytest.mark.parametrize(("clouds", "points", "count", "side"), [(2, 1, 1, 4), (1, 300, 16, 8), (2, 70, 12, 2)])
def test_matches_the_reference_through_ties(path, clouds, points, count, side):
    xyz = torch.cat([lattice(clouds, points, side=side)] * 2, dim=-1)[..., 1:4]
    assert_matches_reference(lambda: F.farthest_point_sample(xyz, count, start=points // 2))


@pytest.mark.parametrize("points", [1025, 16_384, 100_000])
def test_large_clouds(backend, points):
    xyz, count = lattice(1, points, side=256), 3 if backend == "triton" else 300
    assert_matches_reference(lambda: F.farthest_point_sample(xyz, count))


def test_cells_of_several_blocks(monkeypatch):
    xyz = lattice(2, 300, side=4)
    with on_path("triton-indexed"):
        monkeypatch.setattr("pointattn.kernels.gpu.sampling._CELLS", 4)
        assert_matches_reference(lambda: F.farthest_point_sample(xyz, 6))


@pytest.mark.parametrize("name", FAST_PATHS)
@given(sizes=st.lists(st.tuples(st.integers(0, 90), st.integers(0, 6)), min_size=2, max_size=3))
@settings(max_examples=5)
def test_packed_equals_cloud_by_cloud_beside_a_nan(name, sizes):
    lengths, counts = [5, *(length for length, _ in sizes)], [4, *(min(size) for size in sizes)]
    xyz, packing = lattice(sum(lengths), side=4), Packing.from_lengths(lengths)
    xyz[1] = torch.nan
    with on_path(name):
        index = F.farthest_point_sample(xyz, Packing.from_lengths(counts), packing=packing)
    with use_backend("reference"):
        for cloud, first, together in zip(xyz.split(lengths), packing.bounds, index.split(counts), strict=False):
            assert torch.equal(together, int(first) + F.farthest_point_sample(cloud[None], len(together))[0])


def test_start_counts_within_each_cloud(path):
    xyz, packing = on_x(0, 1, 5, 0, 9, 2)[0], Packing.from_lengths([3, 3])
    assert F.farthest_point_sample(xyz, 2, start=1, packing=packing).tolist() == [[1, 2], [4, 3]]
    assert F.farthest_point_sample(xyz.view(2, 3, 3), Packing([0, 1, 3]), start=1).tolist() == [1, 1, 0]
    assert F.farthest_point_sample(xyz, 0, packing=packing).shape == (2, 0)


def test_permuting_and_translating_a_cloud(path):
    xyz, order = lattice(1, 60, side=1024), torch.randperm(60, device=DEVICE)
    moved = F.farthest_point_sample(xyz[:, order].double() + 6.8e6, 8, start=int(order.argmin()))
    assert torch.equal(order[moved], F.farthest_point_sample(xyz, 8))


def test_impossible_samples_are_refused(path):
    xyz = on_x(0, 0, 1, 1)
    with pytest.raises(ValueError, match="count is 5, but cloud 0 has only 4 points"):
        F.farthest_point_sample(xyz, 5)
    with pytest.raises(ValueError, match="start is 1, but cloud 1 has only 1 points"):
        F.farthest_point_sample(xyz[0], 1, start=1, packing=Packing([0, 3, 4]))
    with pytest.raises(ValueError, match="as many clouds"):
        F.farthest_point_sample(xyz, Packing([0, 1, 2]))
    with pytest.raises(TypeError, match="count must be an integer"):
        F.farthest_point_sample(xyz, 0.5)


def test_each_cloud_may_have_its_own_start(path):
    xyz = on_x(0, 1, 5, 0, 9, 2)[0]
    for start in ([2, 1], torch.tensor([2, 7, 1], dtype=torch.int32, device=DEVICE)[::2]):
        assert F.farthest_point_sample(xyz.view(2, 3, 3), 2, start=start).tolist() == [[2, 0], [1, 0]]
    packing, samples = Packing.from_lengths([1, 0, 2, 3]), Packing.from_lengths([1, 0, 0, 3])
    assert F.farthest_point_sample(xyz, samples, start=[0, 0, 9, 2], packing=packing).tolist() == [0, 5, 4, 3]


@given(lengths=st.lists(st.integers(0, 200), min_size=1, max_size=4), percent=st.integers(0, 100))
def test_a_ratio_is_rounded_up_exactly(lengths, percent):
    packing, xyz = Packing.from_lengths([100, *lengths]), lattice(100 + sum(lengths))
    samples = Packing.from_lengths(-(-packing.lengths * percent // 100))
    assert torch.equal(F.sample_packing(packing, percent / 100).bounds, samples.bounds)
    expected = F.farthest_point_sample(xyz, samples, packing=packing)
    assert torch.equal(F.farthest_point_sample(xyz, ratio=percent / 100, packing=packing), expected)
    assert torch.equal(F.farthest_point_sample(xyz[None, :100], ratio=percent / 100), expected[None, :percent])


def test_each_cloud_may_have_its_own_ratio():
    xyz = lattice(2, 100)
    index = F.farthest_point_sample(xyz, 7)
    assert torch.equal(F.farthest_point_sample(xyz, ratio=[0.07, 0.025]), torch.cat([index[0], index[1, :3]]))


def test_a_ratio_and_starts_compile_whole():
    compiled = torch.compile(F.farthest_point_sample, backend="eager", fullgraph=True, dynamic=True)
    xyz, options = lattice(2, 100), {"ratio": 0.07, "start": torch.tensor([3, 5])}
    assert torch.equal(compiled(xyz, **options), F.farthest_point_sample(xyz, 7, start=[3, 5]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "count or ratio; got neither"),
        ({"count": 1, "ratio": 0.5}, TypeError, "count or ratio; got both"),
        ({"ratio": 1.5}, ValueError, "from 0 to 1; got 1.5"),
        ({"ratio": [0.5, torch.nan]}, ValueError, "from 0 to 1; got nan"),
        ({"ratio": [0.5] * 3}, ValueError, "ratio must have shape"),
        ({"count": 1, "start": [0, 4]}, ValueError, "start is 4, but cloud 1 has only 4 points"),
        ({"count": 1, "start": [0, -1]}, ValueError, "start must be 0 or more; got -1 for cloud 1"),
        ({"count": 1, "start": [0]}, ValueError, "start must have shape"),
        ({"count": 1, "start": [0.0, 1.0]}, TypeError, "start must hold integers"),
    ],
)
def test_wrong_ratios_and_starts_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        F.farthest_point_sample(lattice(2, 4), **options)
