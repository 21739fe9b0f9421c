import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import Packing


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
