"""The CPU geometry kernels against the reference, on clouds large and odd enough to reach every part of their tree."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests.geometry import assert_matches_reference, lattice, on_path
from tests.support import DTYPES


@pytest.fixture(autouse=True)
def _numba(poisoned_buffers):
    with on_path("numba"):
        yield


# Each takes points of a lattice, whose distances are exact in float32. Far parts need float64 for that.
SHAPES = {
    "cube": lambda xyz: xyz,
    "plane": lambda xyz: xyz * torch.tensor([1, 0, 1]),
    "line": lambda xyz: xyz[:, :1].expand(-1, 3),
    "sorted": lambda xyz: xyz[xyz[:, 0].argsort()],
    "copies": lambda xyz: (xyz * 3).floor() / 4,
    "one point": torch.zeros_like,
    "outliers": lambda xyz: xyz.double() * torch.where(torch.rand(len(xyz), 1) < 0.01, 2**14, 1),
    "padded": lambda xyz: (xyz.double() + 2**15) * (torch.arange(len(xyz)) < len(xyz) // 3)[:, None],
    "holes": lambda xyz: (xyz / (torch.rand(xyz.shape) > 0.1)).where(torch.rand(xyz.shape) > 0.1, torch.nan),
}
# Around a leaf, a node, the longest scans and two levels of nodes.
SIZES = st.sampled_from([1, 15, 16, 17, 256, 257, 1024, 1025, 1537, 4096, 4097]) | st.integers(1, 5000)
SEEDS = st.integers(0, 2**16)


def cloud(shape, points):
    return SHAPES[shape](lattice(points, side=1024))[None]


def searches(xyz, queries, k, radius, **packings):
    return *F.knn(xyz, queries, k, **packings), F.ball_query(xyz, queries, radius, k, **packings)


def assert_some_queries_match(xyz, queries, k, radius):
    some = torch.randperm(queries.shape[1])[:24]
    actual = [result[:, some] for result in searches(xyz, queries, k, radius)]
    with use_backend("reference"):
        torch.testing.assert_close(actual, list(searches(xyz, queries[:, some], k, radius)))


@pytest.mark.parametrize("shape", SHAPES)
@given(SEEDS, SIZES, st.sampled_from([1, 2, 3, 8, 16, 17, 33, 130]), st.sampled_from([1 / 32, 1 / 8, 1]), st.data())
@settings(max_examples=12)
def test_searches(shape, seed, points, k, radius, data):
    torch.manual_seed(seed)
    xyz = cloud(shape, points)
    others = cloud(data.draw(st.sampled_from([shape, "cube"])), data.draw(SIZES))
    for queries in (xyz, others):
        assert_some_queries_match(xyz, queries, k, radius)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("points", "count"), [(257, 257), (1537, 1537), (4097, 20), (4097, 200)])
def test_sampling(shape, points, count):
    xyz = cloud(shape, points)
    assert_matches_reference(lambda: F.farthest_point_sample(xyz, count, start=points - 1))


@pytest.mark.parametrize("shape", ["outliers", "holes"])
def test_a_cloud_too_large_for_the_cache(shape):
    xyz = cloud(shape, 66_000)
    for queries in (xyz, cloud(shape, 9000)):
        assert_some_queries_match(xyz, queries, 3, 1 / 32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_coordinates_of_every_magnitude(dtype):
    """Their extents overflow and underflow, and each sort leaves nearly all of them in one bucket."""
    limits = torch.finfo(dtype)
    exponents = torch.linspace(-1, 1, 1000, dtype=dtype)
    values = torch.cat([limits.max**exponents, -(limits.max**exponents), limits.tiny * limits.eps * torch.rand(99)])
    xyz = torch.nn.functional.pad(values[torch.randperm(len(values))][None, :, None], (0, 2))
    assert_matches_reference(lambda: (F.knn(xyz, xyz[:, :300], 2).index, F.farthest_point_sample(xyz, 300)))


@given(SEEDS, st.lists(st.tuples(st.integers(0, 40) | SIZES, st.integers(0, 150)), min_size=1, max_size=8))
@settings(max_examples=10)
def test_packs(seed, sizes):
    torch.manual_seed(seed)
    packing, query_packing = (Packing.from_lengths(lengths) for lengths in zip(*sizes, strict=True))
    xyz, queries = lattice(packing.total, side=64), lattice(query_packing.total, side=64)
    samples = Packing.from_lengths([min(size) for size in sizes])
    assert_matches_reference(
        lambda: (
            searches(xyz, queries, 5, 1 / 16, packing=packing, query_packing=query_packing),
            searches(queries, queries, 5, 1 / 4, packing=query_packing),
            F.farthest_point_sample(xyz, samples, packing=packing),
        )
    )


@given(SEEDS, st.integers(1, 3), st.integers(1, 140), st.integers(1, 40), st.integers(1, 100), st.sampled_from(DTYPES))
@settings(max_examples=30)
def test_neighbor_max(seed, clouds, queries, k, channels, dtype):
    torch.manual_seed(seed)
    values = torch.tensor([-torch.inf, -1, 0, 1, 2, torch.inf, torch.nan], dtype=dtype)
    features = values[torch.tensor([4.0, 30, 30, 30, 9, 1, 1]).multinomial(clouds * 50 * channels, True)]
    features = features.view(clouds, 50, channels).requires_grad_()
    index = torch.randint(-20, 50, (clouds, queries, k)).clamp(min=-1)
    upstream = torch.randint(-1, 2, (clouds, queries, channels)).to(dtype)

    def step():
        out = F.neighbor_max(features, index)
        return out, torch.autograd.grad(out, features, upstream)

    assert_matches_reference(step, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_number_of_threads_gives_the_same_bits(dtype, monkeypatch):
    xyz, features = torch.rand(2, 3000, 3), torch.randn(2, 3000, 70).to(dtype).requires_grad_()

    def step(threads):
        monkeypatch.setattr("pointattn.kernels.cpu.threads.available", lambda: threads)
        index, distance, ball = searches(xyz, xyz, 9, 0.05)
        out = F.neighbor_max(features, index) + F.interpolate(features, xyz, xyz + 0.01)
        return distance, ball, out, torch.autograd.grad(out, features, out), F.farthest_point_sample(xyz, 99)

    torch.testing.assert_close(step(5), step(1), atol=0, rtol=0)


@pytest.mark.parametrize("wrong", [5, -2, 2**32])
def test_an_index_spoilt_before_the_backward_pass_raises(wrong):
    index = torch.zeros(1, 3, 2, dtype=torch.int64)
    out = F.neighbor_max(torch.ones(1, 5, 2, requires_grad=True), index)
    index.numpy()[0, 1, 0] = wrong  # autograd does not see this
    with pytest.raises(IndexError):
        out.sum().backward()


def test_changed_bounds_raise():
    xyz, packing = lattice(8), Packing([0, 3, 8])
    packing.bounds[1:] += 100
    for call in (lambda: F.knn(xyz, xyz, 2, packing=packing), lambda: F.farthest_point_sample(xyz, 2, packing=packing)):
        with pytest.raises(ValueError, match="bounds"):
            call()
