import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn import Packing
from pointattn import functional as F
from tests.geometry import assert_matches_reference, on_x
from tests.support import DEVICE


def with_gradients(xyz, other, **options):
    out = F.chamfer_distance(xyz, other, **options)
    return out, torch.autograd.grad(out, (xyz, other), torch.arange(1, len(out) + 1).to(out))


def random_points(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def test_known_distances(path):
    xyz, other = on_x(0, 4), on_x(0, 1, 7, 2)
    assert F.chamfer_distance(xyz, other).tolist() == [4 / 2 + (1 + 9 + 4) / 4]
    assert F.chamfer_distance(xyz, other, squared=False).tolist() == [2 / 2 + (1 + 3 + 2) / 4]


@pytest.mark.parametrize(("dims", "squared"), [(2, True), (3, False), (6, True)])
def test_values_and_gradients_match_the_reference(backend, dims, squared):
    xyz, other = random_points(2, 30, dims), random_points(2, 17, dims)
    assert_matches_reference(lambda: with_gradients(xyz, other, squared=squared))


@given(
    sizes=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 40)), min_size=1, max_size=4), is_dense=st.booleans()
)
@settings(max_examples=10)
def test_packed_clouds_match_the_reference_and_are_symmetric(sizes, is_dense):
    packing, other_packing = (Packing.from_lengths(lengths) for lengths in zip(*sizes, strict=True))
    xyz, other = random_points(packing.total, 3), random_points(other_packing.total, 3)
    if is_dense:
        other, other_packing = random_points(len(sizes), 7, 3), None
    out, _ = assert_matches_reference(lambda: with_gradients(xyz, other, packing=packing, other_packing=other_packing))
    assert torch.equal(out, F.chamfer_distance(other, xyz, packing=other_packing, other_packing=packing))


def test_equal_clouds_have_no_gradient(path):
    xyz = random_points(1, 5, 3)
    out, grads = with_gradients(xyz, xyz.detach().requires_grad_(), squared=False)
    assert not any(x.any() for x in (out, *grads))


def test_empty_clouds_and_nan_affect_only_their_pair(path):
    packings = {"packing": Packing.from_lengths([0, 1, 2, 1]), "other_packing": Packing.from_lengths([0, 0, 1, 1])}
    out = F.chamfer_distance(on_x(1, 2, torch.nan, 3)[0], on_x(2, 5)[0], **packings)
    assert out.tolist() == [0, torch.inf, torch.inf, 8]


def test_compiles_whole():
    xyz, other, packing = random_points(12, 3), random_points(2, 5, 3), Packing.from_lengths([5, 7])
    out = torch.compile(F.chamfer_distance, backend="aot_eager", fullgraph=True)(xyz, other, packing=packing)
    expected = F.chamfer_distance(xyz, other, packing=packing)
    torch.testing.assert_close(*((x, torch.autograd.grad(x.sum(), (xyz, other))) for x in (out, expected)))
