import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from pointattn import Packing
from pointattn import functional as F
from tests.support import DEVICE


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8))
def test_the_four_constructors_agree(lengths):
    ends = list(itertools.accumulate(lengths))
    batch = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    for packing in (
        Packing.from_lengths(lengths),
        Packing.from_offset(torch.tensor(ends, dtype=torch.int32)),
        Packing.from_cu_seqlens([0, *ends]),
        Packing.from_batch(batch, clouds=len(lengths)),
    ):
        assert (packing.lengths.tolist(), packing.total, packing.clouds) == (lengths, sum(lengths), len(lengths))
        assert torch.equal(packing.batch_on(batch.device), batch)


@pytest.mark.parametrize(
    ("build", "values", "message"),
    [
        (Packing.from_offset, [5, 3], "cumulative end.*from_lengths"),
        (Packing.from_offset, [], "cumulative end"),
        (Packing.from_cu_seqlens, [3, 8], "start at 0"),
        (Packing.from_lengths, [3, -1], "0 or more"),
        (Packing.from_batch, [0, 1, 0], "sorted"),
        (Packing.from_batch, [-1, 0], "counted from 0"),
        (Packing.from_lengths, [[3, 5]], "one axis"),
    ],
)
def test_wrong_conventions_are_named(build, values, message):
    with pytest.raises(ValueError, match=message):
        build(values)


def test_fractions_are_refused():
    with pytest.raises(TypeError, match="integers"):
        Packing.from_lengths([1.5])


def test_changing_the_source_afterwards_changes_nothing():
    bounds = torch.tensor([0, 3, 8])
    packing = Packing.from_cu_seqlens(bounds)
    bounds[1] = 100
    assert packing.lengths.tolist() == [3, 5]


def attend(x, bounds, total=None):
    return F.point_attention(x, x, x, packing=Packing.from_cu_seqlens(bounds, total))


def test_builds_inside_one_compiled_graph_for_any_bounds():
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for bounds, stance in [([0, 3, 8, 19], "default"), ([0, 9, 9, 20, 21, 33], "fail_on_recompile")]:
        x = torch.randn(bounds[-1], 2, 16, device=DEVICE, requires_grad=True)
        with torch.compiler.set_stance(stance):
            out = compiled(x, torch.tensor(bounds, dtype=torch.int32, device=DEVICE))
        expected = attend(x, bounds)
        torch.testing.assert_close(out, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, expected)))


@pytest.mark.parametrize(("bounds", "message"), [([0, 9, 8], "never decrease"), ([0, 3, 7], "end at the number")])
def test_wrong_bounds_fail_in_a_compiled_graph_and_beside_a_total(bounds, message):
    x, bounds = torch.randn(8, 2, 16), torch.tensor(bounds)  # on a GPU, the assertion would end the process
    with pytest.raises(RuntimeError, match=message):
        torch.compile(attend, fullgraph=True, backend="eager")(x, bounds)
    with pytest.raises(ValueError, match=message):
        attend(x, bounds, 8)


def test_a_known_total_reads_no_value():
    with FakeTensorMode():  # a fake tensor holds no values, so anything that would wait for a GPU raises
        x = torch.empty(8, 2, 16, device=DEVICE)
        assert attend(x, torch.empty(3, dtype=torch.int32, device=DEVICE), 8).shape == x.shape
