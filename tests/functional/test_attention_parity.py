"""Operator x backend x dtype x layout x awkward size: outputs and every gradient."""

import pytest
import torch

from tests import parity
from tests.parity import OPERATORS, Sizes, assert_parity
from tests.support import DTYPES

every_operator = pytest.mark.parametrize("operator", OPERATORS)
# Each of the two left out runs a subset of its neighbour's code.
fullest_operators = pytest.mark.parametrize(
    "operator", [name for name in OPERATORS if name not in ("point", "channel")]
)

LAYOUTS = {
    "dense": Sizes(),
    "packed": Sizes(points=[70, 3], queries=[5, 66], heads=1),
    "dense queries on packed points": Sizes(points=[19, 67], queries=5, heads=1),
}


@every_operator
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_and_layouts(backend, operator, dtype, layout):
    assert_parity(OPERATORS[operator](LAYOUTS[layout]), dtype)


@fullest_operators
@pytest.mark.parametrize(("queries", "points"), [(1, 1), (17, 17), (63, 63), (65, 65), (129, 129), (5, 131)])
def test_ragged_last_tile(backend, operator, queries, points):
    assert_parity(OPERATORS[operator](Sizes(points, queries, clouds=2, heads=3 if queries < 100 else 1)), torch.float16)


@fullest_operators
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_row_past_a_tile(backend, operator, dtype):
    assert_parity(OPERATORS[operator](Sizes(129, 129, clouds=1, heads=2)), dtype)


@fullest_operators
@pytest.mark.parametrize(("dim", "value_dim"), [(3, 3), (8, 8), (18, 18), (40, 40), (48, 48), (130, 130), (64, 256)])
def test_odd_widths(backend, operator, dim, value_dim):
    assert_parity(OPERATORS[operator](Sizes(points=19, queries=7, clouds=1, dim=dim, value_dim=value_dim)))


@every_operator
def test_empty_clouds_in_a_pack(backend, operator):
    assert_parity(OPERATORS[operator](Sizes(points=[3, 5, 0, 1, 0], queries=[0, 5, 0, 1, 2], heads=2)))


@every_operator
@pytest.mark.parametrize("sizes", [Sizes(points=0), Sizes(clouds=0), Sizes(points=[0], queries=[3])], ids=str)
def test_no_points_at_all(backend, operator, sizes):
    assert_parity(OPERATORS[operator](sizes))


@every_operator
@pytest.mark.parametrize("points", [1100, [900, 0, 1300]], ids=str)
def test_few_queries_over_many_points(backend, operator, points):
    if operator == "offset":
        points = 300 if isinstance(points, int) else [250, 0, 140]
    assert_parity(OPERATORS[operator](Sizes(points, queries=7, clouds=1, heads=1)), torch.float16)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize(("tokens", "shared"), [(1, False), (5, True), (64, False), (300, True)])
def test_any_number_of_supertokens(backend, hard, tokens, shared):
    assert_parity(parity.pooling(Sizes(points=90, queries=tokens, heads=1), hard, shared=shared))


@pytest.mark.parametrize("hidden", [1, 8])
def test_hidden_units(backend, hidden):
    assert_parity(parity.point(Sizes(hidden=hidden), position=True, key_bias="shared"))


@pytest.mark.parametrize("normalize", ["softmax", "sum"])
def test_weighted_attention_without_position(backend, normalize):
    assert_parity(parity.weighted(Sizes(), normalize, position=False))


def test_pooling_without_bias(backend):
    assert_parity(parity.pooling(Sizes(), bias=False))


@pytest.mark.parametrize(("dim", "dtype"), [(320, torch.bfloat16), (1280, torch.float16)])
def test_wide_channel_heads(backend, dim, dtype):
    assert_parity(parity.channel(Sizes(points=20, clouds=1, heads=1, dim=dim), unit_norm=True), dtype)
