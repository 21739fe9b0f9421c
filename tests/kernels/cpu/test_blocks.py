"""Clouds of several blocks, whose items add up their sums in turn, and arguments that must not reach memory."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests import parity
from tests.parity import OPERATORS, Sizes, assert_parity, largest

every_operator = pytest.mark.parametrize("operator", OPERATORS)
pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@every_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [Sizes(530, 520, clouds=1), Sizes([257, 0, 600], [300, 2, 1], dim=20), Sizes(2100, 9, clouds=1, heads=1, dim=32)],
    ids=["dense", "packed", "split"],
)
def test_several_blocks(set_threads, operator, dtype, sizes):
    set_threads(3)
    assert_parity(OPERATORS[operator](sizes), dtype)


@every_operator
@given(data=st.data())
@settings(max_examples=8, phases=[Phase.generate])
def test_any_lengths_and_widths(operator, data):
    lengths = st.lists(st.integers(0, 20) | st.integers(60, 140), min_size=3, max_size=3)
    widths = st.integers(1, 100)
    torch.manual_seed(0)
    points, queries, dim, value_dim = map(data.draw, (lengths, lengths, widths, widths))
    sizes = Sizes(points, [1 + queries[0], *queries[1:]], dim=dim, value_dim=value_dim)
    problem = OPERATORS[operator](sizes).to(torch.float32)
    results = problem.run()
    with use_backend("reference"):
        exact = problem.to(torch.float64).run()
    # The parity rule compares two largest errors, which a few random shapes in a hundred fail on any backend.
    for name, result in results.items():
        assert largest(result - exact[name]) <= 1e-5 * (1 + largest(exact[name])), name


@pytest.mark.parametrize("width", [23, 150])
def test_a_single_key_gives_its_scores_no_gradient_at_all(width):
    results = parity.point(Sizes(points=1, value_dim=width), position=True).to(torch.float32).run()
    assert not any(results[name].any() for name in ("dq", "dk", "du", "dt"))


def test_heads_wider_than_a_gpu_takes():
    assert_parity(parity.point(Sizes(dim=300, value_dim=520), position=True))


def test_split_keys_of_which_a_whole_block_is_masked():
    problem = parity.point(Sizes(3000, 5, clouds=2, heads=1), key_bias="shared")
    problem.inputs["bias"][0, :2500] = problem.inputs["bias"][1, 500:] = -torch.inf
    assert_parity(problem)


@pytest.mark.parametrize("function", [F.point_attention, F.offset_attention, F.channel_attention])
@pytest.mark.parametrize("bounds", [[0, 9, 8], [0, -1, 8], [1, 3, 8], [0, 3, 2**40], [0, 3, 7]])
def test_bounds_that_were_changed_are_refused(function, bounds):
    x, packing = torch.randn(8, 1, 4), Packing([0, 3, 8])
    packing.bounds[:] = torch.tensor(bounds)
    with pytest.raises(ValueError, match="bounds of a Packing"):
        function(x, x, x, packing=packing)


@pytest.mark.parametrize("wrong", [-1, 3, 2**40])
def test_a_stored_choice_out_of_range_is_refused(wrong):
    tokens, x = torch.randn(3, 1, 4), torch.randn(1, 8, 1, 4)
    _, assignment = F.supertoken_pool(tokens, x, x, hard=True)
    assignment._index[0, 5] = wrong
    with pytest.raises(IndexError):
        F.supertoken_unpool(assignment, tokens)


def test_a_tensor_whose_memory_was_freed_is_refused():
    x, freed = torch.randn(1, 8, 1, 4), torch.randn(1, 8, 1, 4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="memory on the CPU"):
        F.point_attention(x, freed, x)
