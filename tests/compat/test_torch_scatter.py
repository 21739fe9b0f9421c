import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from pointattn.compat import torch_scatter
from pointattn.segments import REDUCTIONS
from tests.support import DEVICE

reductions = st.sampled_from(REDUCTIONS)


def reduced(rows, reduce):
    if not len(rows):
        return rows.sum(0)
    result = getattr(rows, reduce)(0)
    return result.values if reduce in ("max", "min") else result


@given(
    st.lists(st.integers(0, 12), min_size=2, max_size=6).map(sorted), reductions, st.sampled_from([(), (3,), (2, 2)])
)
def test_segment_csr_reduces_each_range(bounds, reduce, trailing):
    src = torch.randn(12, *trailing, device=DEVICE).round().requires_grad_()  # full of ties
    indptr = torch.tensor(bounds, device=DEVICE)
    out = torch_scatter.segment_csr(src, indptr, reduce=reduce)
    expected = torch.stack([reduced(src[start:end], reduce) for start, end in itertools.pairwise(bounds)])
    upstream = torch.randn_like(out)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y, src, upstream)] for y in (out, expected)))
    torch.testing.assert_close(torch_scatter.segment_csr(src.detach()[None], indptr[None], reduce=reduce)[0], out)


@given(reductions, st.integers(-2, 1), st.booleans())
def test_scatter_takes_any_axis_and_index(reduce, dim, by_element):
    src = torch.randn(6, 6, device=DEVICE)
    index = torch.randint(4, (6, 6) if by_element else (6,), device=DEVICE)
    whole = index if by_element else index.unsqueeze(1 - dim % 2).expand(6, 6)
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    expected = torch.zeros_like(src).scatter_reduce(dim, whole, src, name, include_self=False)
    torch.testing.assert_close(torch_scatter.scatter(src, index, dim, dim_size=6, reduce=reduce), expected)


def test_positions_of_extremes_and_means_of_integers(installed):
    from torch_scatter import scatter_max, scatter_mean, scatter_min, segment_csr

    src, index = torch.tensor([[-1, -2, 5, 5]], device=DEVICE), torch.tensor([[0, 0, 2, 2]], device=DEVICE)
    assert [y.tolist() for y in scatter_max(src, index)] == [[[-1, 0, 5]], [[0, 4, 2]]]
    assert [y.tolist() for y in scatter_min(src, index[0], 1)] == [[[-2, 0, 5]], [[1, 4, 2]]]
    assert scatter_mean(src, index).tolist() == [[-2, 0, 5]]
    assert segment_csr(src[0], index.new_tensor([0, 2, 4]), reduce="mean").tolist() == [-1, 5]


def test_segment_csr_reads_no_value_on_the_host():
    with FakeTensorMode(), torch.device(DEVICE):  # a fake tensor holds no values, so a wait for the GPU would raise
        assert torch_scatter.segment_csr(torch.empty(9, 2), torch.empty(4).long(), reduce="max").shape == (3, 2)


X, INDEX = torch.ones(3), torch.tensor([0, 2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_scatter.segment_csr(X, INDEX), "never decrease"),
        (lambda: torch_scatter.segment_csr(X, INDEX.int()), "must be int64"),
        (lambda: torch_scatter.segment_csr(X.expand(2, 3), INDEX.expand(2, 3)), "does not provide an indptr"),
        (lambda: torch_scatter.scatter(X, INDEX, dim_size=2), "below dim_size"),
        (lambda: torch_scatter.scatter(X, INDEX, reduce="mul"), "does not provide reduce='mul'"),
        (lambda: torch_scatter.scatter_add(X, INDEX, out=X), "does not provide out=a tensor"),
        (lambda: torch_scatter.scatter_softmax, "does not provide 'scatter_softmax'"),
    ],
)
def test_what_is_wrong_or_lacking_is_named(call, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError, AttributeError), match=message):
        call()
