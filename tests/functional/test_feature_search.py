import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn import Packing
from pointattn import functional as F
from tests.geometry import assert_matches_reference, lattice, on_path
from tests.support import DEVICE

PATHS = ["torch", "torch-host", "numba", "triton"]


@pytest.mark.parametrize("path", PATHS, indirect=True)
@pytest.mark.parametrize(("dims", "k"), [(1, 3), (2, 3), (4, 1), (5, 12), (9, 20)])
def test_matches_the_reference_through_ties(path, dims, k):
    xyz = lattice(2, 70, side=3, dims=dims).mul(3).mT.contiguous().mT  # channels first, as DGCNN keeps them
    assert_matches_reference(lambda: F.knn(xyz, xyz[:, 5:], k))


@pytest.mark.parametrize(("points", "dims", "k"), [(2500, 70, 20), (1100, 6, 70), (300, 4, 290)])
def test_many_points_dimensions_and_neighbours(backend, points, dims, k):
    if backend == "triton" and DEVICE.type == "cpu" and k < 290:
        pytest.skip("too slow for the interpreter")
    xyz = lattice(1, points, side=4, dims=dims)
    assert_matches_reference(lambda: F.knn(xyz, xyz[:, : 3 if k == 290 else 60], k))


@pytest.mark.parametrize("name", PATHS)
@given(sizes=st.lists(st.tuples(st.integers(0, 80), st.integers(0, 60)), min_size=1, max_size=3), k=st.integers(1, 9))
@settings(max_examples=4)
def test_packed_clouds_beside_points_that_are_not_finite(name, sizes, k):
    packing, query_packing = (Packing.from_lengths([3, *lengths]) for lengths in zip(*sizes, strict=True))
    xyz, queries = lattice(packing.total, side=2, dims=6), lattice(query_packing.total, side=2, dims=6)
    xyz[0, 5], xyz[2, 0], queries[1, 4] = torch.nan, torch.inf, torch.nan
    with on_path(name):
        assert_matches_reference(lambda: F.knn(xyz, queries, k, packing=packing, query_packing=query_packing))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_far_origin_costs_no_precision(backend, dtype):
    xyz = lattice(1, 40, side=64, dims=8).to(dtype)
    far = xyz + (2**17 if dtype == torch.float32 else 2**40)
    torch.testing.assert_close(F.knn(far, far, 4), F.knn(xyz, xyz, 4), rtol=0, atol=0)


@pytest.mark.parametrize("dims", [2, 5])
def test_distances_have_gradients(dims):
    xyz, queries = (torch.randn(1, 5, dims, dtype=torch.float64, device=DEVICE, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda *x: F.knn(*x, 2).distance, (xyz, queries), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *x: F.knn(*x, 2).distance, (xyz, queries), fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: F.knn(x, x, 3).distance[..., 1:], xyz)
    assert torch.autograd.gradcheck(lambda x: F.knn(x, queries.detach(), 2).distance, xyz)


def test_the_offsets_of_features_are_not_kept_for_the_backward_pass():
    x, sizes = torch.randn(1, 30, 16, device=DEVICE, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()) or saved, lambda x: x):
        index, distance = F.knn(x, x, 8)
    assert max(sizes) <= x.numel()
    index += 1
    expected = torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist").topk(8, largest=False).values
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (distance, expected)))
