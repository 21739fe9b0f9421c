"""Applying a formula for dense batches to packed ones, cloud by cloud."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pointattn.position import Position
from pointattn.reference.attention import attention_map, attention_scores
from pointattn.scores import Scores

# A tensor with a batch axis, and the bounds of its clouds if it is packed along its second axis.
Clouds = tuple[Tensor | None, Tensor | None]


def by_cloud[Result](formula: Callable[..., Result], *arguments: Clouds) -> list[Result]:
    """The formula's result for each cloud, or just one for the whole batch if nothing is packed."""
    packed = [bounds for _, bounds in arguments if bounds is not None]
    if not packed:
        return [formula(*(tensor for tensor, _ in arguments))]
    clouds = len(packed[0]) - 1
    return [formula(*cloud) for cloud in zip(*(_split(*argument, clouds) for argument in arguments), strict=True)]


def by_map(formula: Callable[..., Tensor], scores: Scores, *arguments: Clouds) -> list[Tensor]:
    """`by_cloud` for a formula whose first argument is the attention map of `scores`."""
    may_be_masked = scores.key_bias is not None
    return by_scores(lambda dense, *others: formula(attention_map(dense, may_be_masked), *others), scores, *arguments)


def by_scores[Result](formula: Callable[..., Result], scores: Scores, *arguments: Clouds) -> list[Result]:
    """`by_cloud` for a formula whose first argument is the matrix of `scores`."""

    def with_scores(
        q: Tensor, u: Tensor, k: Tensor, t: Tensor, key_bias: Tensor | None, keep: Tensor | None, *others: Tensor
    ) -> Result:
        position = None if scores.weight is None else Position(u, t, scores.weight)
        return formula(attention_scores(q, k, scores.scale, position, key_bias, keep), *others)

    queries = [(tensor, scores.query_bounds) for tensor in (scores.q, scores.u)]
    keys = [(tensor, scores.key_bounds) for tensor in (scores.k, scores.t, scores.key_bias, scores.key_gain)]
    return by_cloud(with_scores, *queries, *keys, *arguments)


def join(results: list[Tensor], bounds: Tensor | None) -> Tensor:
    """The clouds' results as one tensor, packed if there are bounds."""
    return results[0] if len(results) == 1 else torch.cat(results, dim=0 if bounds is None else 1)


def _split(tensor: Tensor | None, bounds: Tensor | None, clouds: int) -> Sequence[Tensor | None]:
    if tensor is None:
        return [None] * clouds
    return tensor.split(1) if bounds is None else tensor.split(bounds.diff().tolist(), dim=1)
