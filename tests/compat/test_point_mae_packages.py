"""The stand-ins for `knn_cuda` and `chamfer`."""

import pytest
import torch

from pointattn.compat import chamfer, knn_cuda
from tests.support import DEVICE


@pytest.mark.parametrize("dims", [3, 5])
def test_knn_in_both_layouts(dims):
    ref, query = (torch.randn(2, points, dims, device=DEVICE, requires_grad=True) for points in (20, 7))
    expected = tuple((query[:, :, None] - ref[:, None]).norm(dim=-1).topk(4, largest=False))
    found, transposed = knn_cuda.KNN(4, transpose_mode=True)(ref, query), knn_cuda.KNN(4)(ref.mT, query.mT)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(transposed, [x.mT for x in expected])
    torch.testing.assert_close(knn_cuda.knn(ref[1].T, query[1].T, 4), [x[1].T for x in expected])
    assert all(x.is_contiguous() and not x.requires_grad for x in (*found, *transposed))
    with pytest.raises(ValueError, match="k is 21, but ref has only 20 points"):
        knn_cuda.KNN(21)(ref.mT, query.mT)


def test_chamfer_matches_autograd():
    clouds = [torch.randn(2, points, 3, device=DEVICE, requires_grad=True) for points in (20, 7)]
    squared = (clouds[0][:, :, None] - clouds[1][:, None]).square().sum(-1)
    distances, indices = zip(squared.min(2), squared.min(1), strict=True)
    found = chamfer.forward(*clouds)
    torch.testing.assert_close(found, [*distances, *(index.int() for index in indices)])
    grads = [torch.randn_like(x) for x in distances]
    expected = torch.autograd.grad(distances, clouds, grads)
    with torch.no_grad():
        torch.testing.assert_close(chamfer.backward(*clouds, *found[2:], *grads), expected)
