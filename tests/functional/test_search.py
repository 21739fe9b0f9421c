import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests.geometry import FAST_PATHS, assert_matches_reference, lattice, on_path, on_x
from tests.support import DEVICE, far_apart_rows

fast_paths = pytest.mark.parametrize("path", FAST_PATHS, indirect=True)


@fast_paths
@pytest.mark.parametrize(("clouds", "points", "k"), [(2, 1, 2), (2, 65, 3), (1, 63, 7), (1, 129, 10), (1, 150, 40)])
def test_searches_match_the_reference_through_ties(path, clouds, points, k):
    xyz, queries = lattice(clouds, points, side=4), lattice(clouds, 17, side=8) * 2 - 0.5
    assert_matches_reference(lambda: (F.knn(xyz, queries, k), F.ball_query(xyz, queries, 0.75, k)))


def test_large_clouds_match_the_reference(backend):
    xyz = torch.randn(1, 4200, 3, device=DEVICE)
    queries = xyz[0, 0] + 0.1 * torch.randn(1, 20, 3, device=DEVICE)
    assert_matches_reference(lambda: (F.knn(xyz, queries, 32), F.ball_query(xyz, queries, 0.3, 32)))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("radius", [0, 1 / 16, 0.25, float("inf")])
@pytest.mark.parametrize("path", ["torch", "numba"], indirect=True)
def test_balls_of_every_size(path, radius, is_sorted):
    xyz, queries = lattice(1, 6000, side=32), lattice(1, 100, side=32)
    xyz[:, 3000:4000] = queries[:, 1:2]
    xyz = xyz[:, xyz[0, :, 0].argsort()] if is_sorted else xyz
    assert_matches_reference(lambda: (F.ball_query(xyz, queries, radius, 6), F.knn(xyz, queries, 6)))


def test_survey_coordinates(path):
    xyz = (4841948 + on_x(0, 0.03, 0.10, 0.21, dtype=torch.float64)).roll(1, -1)
    index, distance = F.knn(xyz, xyz, 2)
    assert index[0].tolist() == [[0, 1], [1, 0], [2, 1], [3, 2]]
    assert distance[0, :, 1].tolist() == pytest.approx([0.03, 0.03, 0.07, 0.11], abs=2e-9)
    assert F.ball_query(xyz, xyz, 0.08, 3)[0].tolist() == [[0, 1, -1], [0, 1, 2], [1, 2, -1], [3, -1, -1]]


@pytest.mark.parametrize("padding", [0, 1e12, torch.nan])
def test_padding_changes_nothing_in_a_survey(path, padding):
    survey = lattice(1, 40, side=1024).double() + torch.tensor([500_000, 4_841_948, 100], device=DEVICE)
    padded = torch.nn.functional.pad(survey, (0, 0, 0, 60), value=padding)
    features = torch.randn(1, 100, 2, device=DEVICE)

    def search(xyz):
        near = F.knn(xyz, survey, 4), F.ball_query(xyz, survey, 0.3, 4)
        return *near, F.interpolate(features[:, : xyz.shape[1]], xyz, survey + 0.01)

    torch.testing.assert_close(search(padded), search(survey), atol=0, rtol=0)


@fast_paths
def test_far_apart_parts_of_a_cloud_keep_their_detail(path):
    parts = 2.0**22 * torch.randint(-2, 3, (5, 3), device=DEVICE).double()
    xyz = (lattice(70, side=64) + parts[torch.arange(70, device=DEVICE) % 5]).view(2, 35, 3)
    features, packing = torch.randn(70, 2, device=DEVICE), Packing.from_lengths([45, 25])
    points, queries = xyz.flatten(0, 1), xyz + 1 / 128
    assert_matches_reference(
        lambda: (
            F.farthest_point_sample(xyz, 20),
            F.knn(points, queries, 3, packing=packing),
            F.ball_query(points, queries, 0.5, 3, packing=packing),
            F.interpolate(features, points, queries, packing=packing),
        )
    )


@fast_paths
def test_float64_tells_apart_what_float32_cannot(path):
    xyz, origin = on_x(1 + 1e-12, 1, 0, 0.1 + 1e-12, 0.1 - 1e-12, dtype=torch.float64), on_x(0, dtype=torch.float64)
    assert F.knn(xyz, origin, 4).index.tolist() == [[[2, 4, 3, 1]]]
    assert F.ball_query(xyz, origin, 0.1, 3).tolist() == [[[2, 4, -1]]]
    assert F.farthest_point_sample(xyz.flip(1), 2, start=2).tolist() == [[2, 4]]


@fast_paths
@pytest.mark.parametrize("k", [1, 5])
def test_queries_far_from_the_surface(path, k):
    """From the middle of a sphere, nearly every box may hold the nearest point."""
    xyz = (256 * torch.nn.functional.normalize(torch.randn(1, 1200, 3, device=DEVICE), dim=-1)).round()
    queries = torch.cat([lattice(1, 6, side=4) * 4, lattice(1, 2, side=4) * 4 + 1024], dim=1)
    assert_matches_reference(lambda: F.knn(xyz, queries, k))


def test_distances_come_from_differences(path):
    xyz = on_x(512695, 512804, 512700, *range(30))
    index, distance = F.knn(xyz, xyz[:, :1], 3)
    assert (index.flatten().tolist(), distance.flatten().tolist()) == ([0, 2, 1], [0, 5, 109])


def test_k_above_the_size_of_a_cloud(path):
    xyz = lattice(53)
    index, distance = F.knn(xyz, xyz, 8, packing=Packing.from_lengths([3, 50]))
    assert index[:3].sort().values.tolist() == [[-1] * 5 + [0, 1, 2]] * 3
    assert (index[:3, 3:] == -1).all()
    assert (index[3:] >= 3).all()
    assert torch.equal(distance.isinf(), index < 0)


@pytest.mark.parametrize("k", [101, 129, 2049])
def test_k_has_no_ceiling(backend, k):
    xyz = on_x(*range(3000))
    assert F.knn(xyz, xyz[:, :1], k).index.flatten().tolist() == list(range(k))
    assert F.ball_query(xyz, xyz[:, :1], 1e4, k).flatten().tolist() == list(range(k))


@fast_paths
def test_large_k_with_ties_and_too_few_points(path):
    xyz, queries = lattice(1, 280, side=2), lattice(1, 2)
    queries[0, 1] = torch.nan
    assert_matches_reference(lambda: (F.knn(xyz, queries, 300), F.ball_query(xyz, queries, 9, 300)))


def test_empty_and_overfull_balls(path):
    index = F.ball_query(on_x(0, 1), on_x(10), 0.1, 2)
    assert index.tolist() == [[[-1, -1]]]
    assert F.neighbor_max(on_x(-3, 4), index).tolist() == [[[0, 0, 0]]]
    assert F.ball_query(on_x(0.9, 0.8, 0.1, 0.2, 1), on_x(0), 1, 2).tolist() == [[[0, 1]]]
    assert F.ball_query(on_x(1, 0.5), on_x(0), 1, 2).tolist() == [[[1, -1]]]


@fast_paths
def test_empty_clouds_in_a_pack(path):
    xyz, queries = lattice(9), lattice(6)
    packings = {"packing": Packing([0, 3, 8, 8, 9, 9]), "query_packing": Packing([0, 0, 4, 5, 5, 6])}
    assert_matches_reference(lambda: (F.knn(xyz, queries, 3, **packings), F.ball_query(xyz, queries, 1, 3, **packings)))


@pytest.mark.parametrize(("clouds", "points", "count"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_batches(path, clouds, points, count):
    xyz, queries = lattice(clouds, points).double(), lattice(clouds, count)
    missing = torch.full((clouds, count, 2), -1, device=DEVICE)
    assert torch.equal(F.knn(xyz, queries, 2).index, missing)
    assert torch.equal(F.ball_query(xyz, queries, 1, 2), missing)
    assert torch.equal(F.interpolate(xyz.float(), xyz, queries), torch.zeros_like(queries))


@fast_paths
def test_what_is_not_finite_has_no_neighbours_and_is_none(path):
    xyz = lattice(3, 20)
    xyz[0, 0, 1], xyz[0, 7], xyz[0, 9, 2], xyz[1] = torch.nan, torch.inf, -torch.inf, torch.nan
    (index, _), ball = assert_matches_reference(lambda: (F.knn(xyz, xyz, 4), F.ball_query(xyz, xyz, torch.inf, 4)))
    finite = xyz.isfinite().all(-1)
    for found in (index, ball):
        assert torch.equal(found >= 0, finite[..., None].expand_as(found))
        assert torch.equal(F.group(finite[..., None], found)[..., 0], found >= 0)


@fast_paths
def test_strided_and_half_precision_coordinates(path):
    xyz = torch.cat([lattice(1, 40), lattice(1, 40)], dim=-1)[..., 2:5]
    queries = lattice(1, 9).mT.contiguous().mT.bfloat16()
    assert_matches_reference(lambda: (F.knn(xyz, queries, 3), F.ball_query(xyz, queries, 0.5, 3)))


@pytest.mark.parametrize("name", FAST_PATHS)
@given(data=st.data())
@settings(max_examples=4)
def test_packed_equals_cloud_by_cloud(name, data):
    sizes = data.draw(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 12)), min_size=2, max_size=3))
    k, is_dense = data.draw(st.integers(1, 20)), data.draw(st.booleans())
    lengths, counts = [sizes[0][0] + 1 if is_dense else size for size, _ in sizes], [count for _, count in sizes]
    clouds, queries = [lattice(length) for length in lengths], [lattice(count) for count in counts]
    xyz, packing = (torch.stack(clouds), None) if is_dense else (torch.cat(clouds), Packing.from_lengths(lengths))
    packings = {"packing": packing, "query_packing": Packing.from_lengths(counts)}
    with on_path(name):
        found = (
            F.knn(xyz, torch.cat(queries), k, **packings).index,
            F.ball_query(xyz, torch.cat(queries), 0.5, k, **packings),
        )
    for number, (cloud, centres) in enumerate(zip(clouds, queries, strict=True)):
        with use_backend("reference"):
            alone = F.knn(cloud[None], centres[None], k).index, F.ball_query(cloud[None], centres[None], 0.5, k)
        first = 0 if is_dense else sum(lengths[:number])
        for together, (index,) in zip(found, alone, strict=True):
            assert torch.equal(together.split(counts)[number], torch.where(index < 0, -1, first + index))


@fast_paths
def test_permuting_and_translating_a_cloud(path):
    xyz, order = lattice(1, 60, side=1024), torch.randperm(60, device=DEVICE)
    moved = xyz[:, order].double() + 6.8e6
    index, distance = F.knn(xyz, xyz, 4)
    moved_index, moved_distance = F.knn(moved, moved, 4)
    assert torch.equal(order[moved_index], index[:, order])
    torch.testing.assert_close(moved_distance.float(), distance[:, order])


@pytest.mark.parametrize("is_packed", [False, True])
def test_more_clouds_than_a_grid_axis_holds(is_packed):
    xyz = lattice(33_000, 16)
    packing = Packing.from_lengths([16] * 33_000) if is_packed else None
    points, first = (xyz.flatten(0, 1), 16 * 32_998) if is_packed else (xyz, 0)
    calls = (
        lambda points, packing: F.knn(points, xyz[-len(points) :, :2], 3, packing=packing).index[:, 1],
        lambda points, packing: F.ball_query(points, xyz[-len(points) :, :2], 9, 3, packing=packing)[:, 1],
        lambda points, packing: F.farthest_point_sample(points, 3, packing=packing),
    )
    for call in calls:
        with use_backend("reference"):
            expected = call(xyz[-2:], None)
        if is_packed:
            expected += first + torch.tensor([[0], [16]], device=DEVICE)
        assert torch.equal(call(points, packing)[-2:], expected)


def test_offsets_beyond_32_bits(path):
    far = far_apart_rows(2049, 3, torch.float32)[None, ::64].copy_(lattice(1, 33))

    def search(xyz):
        return F.knn(xyz, xyz, 3), F.ball_query(xyz, xyz, 0.5, 3), F.farthest_point_sample(xyz, 20)

    torch.testing.assert_close(search(far), search(far.contiguous()), atol=0, rtol=0)


def test_distances_carry_gradients(backend):
    xyz = on_x(0, 3, 7).requires_grad_()
    _, distance = F.knn(xyz, xyz[:, :1], 4)
    distance.backward(torch.ones_like(distance))
    assert torch.equal(xyz.grad, on_x(-2, 1, 1))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_distances_carry_forward_derivatives(backend):
    with forward_ad.dual_level():
        _, distance = F.knn(forward_ad.make_dual(on_x(3, -7), on_x(1, 2)), on_x(0), 2)
        assert forward_ad.unpack_dual(distance).tangent.flatten().tolist() == [1, -2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: F.knn(x, x, 0), ValueError, "k must be 1 or more"),
        (lambda x: F.knn(x, x, 2.0), TypeError, "k must be an integer"),
        (lambda x: F.knn(x.mT, x, 2), ValueError, r"queries must have shape \(batch, points, 12\)"),
        (lambda x: F.knn(x[..., :0], x[..., :0], 2), ValueError, "at least one dimension"),
        (lambda x: F.ball_query(x.mT, x.mT, 1, 2), ValueError, r"xyz must have shape \(batch, points, 3\)"),
        (lambda x: F.knn(x[0], x[0], 2), ValueError, "Packing"),
        (lambda x: F.knn(x, x[:1], 2), ValueError, "as many clouds"),
        (lambda x: F.knn(x.long(), x, 2), TypeError, "xyz must be float32"),
        (lambda x: F.knn(x, x.to("meta"), 2), ValueError, "device"),
        (lambda x: F.knn(x[0], x[0], 2, packing=Packing([0, 4, 10])), ValueError, "12 rows"),
        (lambda x: F.knn(x[:, :1].expand(2, 10**9, 3), x, 2), ValueError, "may hold 1,000,000,000 points"),
        (lambda x: F.ball_query(x, x, -1, 2), ValueError, "radius must be 0 or more"),
        (lambda x: F.ball_query(x, x, torch.nan, 2), ValueError, "radius must be 0 or more"),
        (lambda x: F.interpolate(x[:, :5], x, x), ValueError, r"features must have shape \(2, 12, channels\)"),
    ],
)
@pytest.mark.parametrize("path", ["reference", "torch", "numba"], indirect=True)
def test_bad_input_is_named(path, call, error, message):
    with pytest.raises(error, match=message):
        call(lattice(2, 12))
