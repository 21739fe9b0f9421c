"""What a backend provides: one module for each family of operators, which mypy checks against these protocols.

A backend only fills tensors. `pointattn.ops` checks the arguments, allocates the results and says what they mean.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from pointattn.neighbor_table import NeighborTable
from pointattn.scores import Attended, Pooled, Scores


class Attention(Protocol):
    def attend(self, scores: Scores, v: Tensor, exp_scores: bool, attended: Attended) -> None:
        """Fills `attended`. With `exp_scores` the softmax is over `exp(scores)`, which must be at most 1."""

    def attend_backward(
        self, scores: Scores, v: Tensor, exp_scores: bool, attended: Attended,
        grad_out: Tensor, grad_lse: Tensor | None, grad_v: Tensor, grads: Scores,
    ) -> None:  # fmt: skip
        """Fills `grad_v` and `grads`, which come from `Scores.empty_gradients`."""


class Supertokens(Protocol):
    """The scores have no term but the tokens' bias."""

    def pool(self, scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled) -> None:
        """Fills `pooled`."""

    def pool_backward(
        self, scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled,
        grad_pooled: Tensor, grad_mass: Tensor | None, grad_v: Tensor, grads: Scores,
    ) -> None:  # fmt: skip
        """Fills `grad_v` and `grads`, which come from `Scores.empty_gradients`."""

    def gather(self, scores: Scores, tokens: Tensor, choice: Tensor, out: Tensor) -> None:
        """Fills `out` with each point's chosen token."""

    def scatter(self, scores: Scores, values: Tensor, choice: Tensor, out: Tensor) -> None:
        """Fills `out` with the sum of the values of each token's points."""


class Mix(NamedTuple):
    """`out = x @ matrix + shift * shifted` for each cloud and head, where a missing `shifted` is 1."""

    x: Tensor  # (batch, points, heads, dim)
    matrix: Tensor  # (clouds, heads, dim, dim)
    shift: Tensor | None  # (clouds, heads, dim)
    shifted: Tensor | None  # like x
    out: Tensor  # like x


class Channel(Protocol):
    def gram(self, a: Tensor, b: Tensor, power: int, bounds: Tensor | None, moments: Tensor) -> None:
        """Fills `moments`, as `ops.channel.channel_gram` describes them."""

    def mix(self, products: Sequence[Mix], bounds: Tensor | None) -> None:
        """Fills the `out` of one or two products of the same shapes."""


class ChannelScores(NamedTuple):
    """What gives the weights `dropout * softmax(scale * q^T k)`, which mix the channels of each cloud and head."""

    q: Tensor  # (batch, points, heads, dim)
    k: Tensor
    head_scale: Tensor | None  # (heads,), in place of `scale`
    dropout: Tensor | None  # (clouds, heads, dim, dim): the factor of each weight
    bounds: Tensor | None
    scale: float
    unit_norm: bool


class ChannelAttention(Protocol):
    def attend(self, scores: ChannelScores, v: Tensor, moments: Tensor, out: Tensor) -> None:
        """Fills `out`, and for its own backward pass `moments`, shaped as by `ops.channel.channel_gram`."""

    def attend_backward(
        self, scores: ChannelScores, v: Tensor, moments: Tensor, grad_out: Tensor,
        grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, grad_scale: Tensor | None,
    ) -> None:  # fmt: skip
        """Fills the gradients. That of `head_scale` has a row for each cloud."""


class Sampling(Protocol):
    def farthest_point_sample(
        self, xyz: Tensor, bounds: Tensor | None, longest: int, start: int | Tensor, index: Tensor,
        sample_bounds: Tensor | None,
    ) -> None:  # fmt: skip
        """Fills `index`: (clouds, count), or flat with `sample_bounds`. `start` may be (clouds,) and contiguous."""


class NearestSearch(Protocol):
    def knn(
        self, xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None,
        index: Tensor, distance: Tensor,
    ) -> None:  # fmt: skip
        """Fills `index` and `distance`, (..., queries, k)."""


class Search(NearestSearch, Protocol):
    def ball_query(
        self, xyz: Tensor, queries: Tensor, bounds: Tensor | None, query_bounds: Tensor | None,
        radius: float, index: Tensor,
    ) -> None:  # fmt: skip
        """Fills `index`, (..., queries, k)."""


class Grouping(Protocol):
    """Features are (batch, points, channels), and the index is (batch, queries, k)."""

    def neighbor_max(self, features: Tensor, index: Tensor, out: Tensor, winners: Tensor | None) -> None:
        """Fills `out`, and `winners` with the slot that gave each maximum."""

    def neighbor_sum(self, features: Tensor, index: Tensor, weight: Tensor, out: Tensor) -> None:
        """Fills `out` with the weighted sums."""

    def neighbor_spread(
        self, grad: Tensor, index: Tensor, winners: Tensor | None, weight: Tensor | None, out: Tensor
    ) -> None:
        """Fills `out`, the gradient of the features, given the winners of a maximum or the weights of a sum."""


class Convolution(Protocol):
    """Features are (rows, channels) with at least one row, and the weight is (out, slots, in)."""

    def sort_keys(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys, which are not negative, in rising order, and the row of each. Equal keys keep their order."""

    def find_neighbors(self, keys: Tensor, rows: Tensor, steps: Tensor, sources: Tensor, order: Tensor) -> None:
        """Fills a table's `sources` and `order`.

        `keys` are sorted, and number the voxels of `rows`. A slot reads the first row whose key is greater by the
        slot's entry in `steps`, (kx, ky, kz). The centre reads the row itself.
        """

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, table: NeighborTable, out: Tensor) -> None:
        """Fills `out`."""

    def input_gradient(self, grad: Tensor, weight: Tensor, table: NeighborTable, out: Tensor) -> None:
        """Fills `out`, the gradient of x."""

    def weight_gradient(self, x: Tensor, grad: Tensor, table: NeighborTable, out: Tensor) -> None:
        """Fills `out`, the gradient of the weight."""


class Backend(NamedTuple):
    attention: Attention
    supertokens: Supertokens
    channel: Channel
    channel_attention: ChannelAttention
    sampling: Sampling
    search: Search
    feature_search: NearestSearch  # in more than three dimensions
    grouping: Grouping
    convolution: Convolution
