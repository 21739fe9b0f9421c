"""The position bias, in the factored form that the operators take."""

from typing import NamedTuple

from torch import Tensor

MAX_HIDDEN_UNITS = 8


class Position(NamedTuple):
    """The bias `sum_m weight[m] * relu(query[i, m] - key[j, m])` of query i and key j, shared by the heads.

    `pointattn.nn.PositionBias` makes one from coordinates.

    Attributes:
        query: (batch, queries, hidden), or (total, hidden) for packed queries. `hidden` is 1 to 8.
        key: (batch, points, hidden), or (total, hidden) for packed points.
        weight: (hidden,).
    """

    query: Tensor
    key: Tensor
    weight: Tensor
