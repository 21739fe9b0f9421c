"""The learned position bias, with BatchNorm statistics over all pairs of points and no pair ever formed."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pointattn.backend import current_backend
from pointattn.checks import are_plain, check_clouds, check_float, check_queries
from pointattn.ops.channel import gram
from pointattn.ops.collectives import check_group, sum_over
from pointattn.packing import Packing
from pointattn.position import MAX_HIDDEN_UNITS, Position
from pointattn.scores import sum_dtype
from pointattn.segments import repeat_rows


class PositionBias(nn.Module):
    """`score(relu(norm(embed(p_i - p_j))))` for each query i and point j of a cloud, as a `Position`.

    `embed` has no bias, since `norm` would remove it. The result is float32 under autocast too.

    Args:
        hidden: the number of hidden units, 1 to 8.
    """

    def __init__(self, hidden: int = 3) -> None:
        super().__init__()
        if not 1 <= hidden <= MAX_HIDDEN_UNITS:
            raise ValueError(f"hidden must be 1 to {MAX_HIDDEN_UNITS}; got {hidden}")
        self.embed = nn.Linear(3, hidden, bias=False)
        self.norm = nn.BatchNorm1d(hidden)
        self.score = nn.Linear(hidden, 1, bias=False)

    def forward(
        self,
        xyz: Tensor,
        query_xyz: Tensor | None = None,
        packing: Packing | None = None,
        query_packing: Packing | None = None,
        group: ProcessGroup | None = None,
    ) -> Position:
        """Make the factors of the bias from coordinates.

        Args:
            xyz: the points, (batch, points, 3), or packed (total, 3). Survey coordinates should come as float64.
            query_xyz: the queries, (batch, queries, 3), or packed. By default they are the points themselves.
            packing: where each cloud lies among packed points.
            query_packing: where each cloud lies among packed queries, if that differs from `packing`.
            group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
                process passes the same `query_xyz` and its own points.

        Returns:
            The `position` argument of the attention functions.
        """
        if group is not None:
            check_group(group)
            if query_xyz is None:
                raise ValueError("query_xyz must be given with a group, and be the same on every process; got None")
        weight = _matrix_of(self.embed, 3)
        weight = weight.to(sum_dtype(weight))
        clouds = check_clouds("xyz", xyz, packing, 3)
        check_float("xyz", xyz, weight.device)
        sides = [(xyz, packing)]
        if query_xyz is not None:
            sides.append((query_xyz, check_queries("query_xyz", query_xyz, clouds, packing, query_packing, 3)))
            check_float("query_xyz", query_xyz, weight.device)

        # Not a matrix product, which autocast and TF32 would round.
        embedded = [(offsets.unsqueeze(-2) * weight).sum(-1) for offsets in _centred(sides, weight.dtype)]
        keys, queries = embedded[0], embedded[-1]
        mean, variance = self.norm.running_mean, self.norm.running_var
        if (self.norm.training or mean is None) and (group is not None or keys.numel()) and queries.numel():
            mean, variance, pairs = _pair_statistics(queries, keys, sides[-1][1], packing, group)
            self._track(mean, variance, pairs)
        assert mean is not None and variance is not None  # noqa: PT018
        gain = self.norm.weight * (variance.to(weight.dtype) + self.norm.eps).rsqrt()
        query = torch.addcmul(self.norm.bias.to(weight.dtype), queries - mean, gain)
        return Position(query, keys * gain, _matrix_of(self.score, len(weight)).squeeze(0).to(weight.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `half()` leaves the statistics in float32: the variance of a few hundred metres is past float16's range.
        before = dict(self.norm.named_buffers())
        super()._apply(fn, recurse)
        for name, statistic in list(self.norm.named_buffers()):
            if statistic.dtype == torch.float16 and not before[name].is_meta:
                setattr(self.norm, name, before[name].to(statistic.device, torch.float32))
        return self

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, pairs: Tensor | int) -> None:
        norm = self.norm
        if norm.running_mean is None or norm.running_var is None or norm.num_batches_tracked is None:
            return
        has_pairs = (pairs > 0).to(norm.num_batches_tracked.dtype) if isinstance(pairs, Tensor) else 1
        norm.num_batches_tracked += has_pairs
        momentum = 1 / norm.num_batches_tracked.clamp(min=1) if norm.momentum is None else norm.momentum
        others = (pairs - 1).clamp(min=1) if isinstance(pairs, Tensor) else max(pairs - 1, 1)
        norm.running_mean += momentum * (mean - norm.running_mean) * has_pairs
        norm.running_var += momentum * (variance * (pairs / others) - norm.running_var) * has_pairs


def _matrix_of(layer: nn.Linear, in_features: int) -> Tensor:
    """The matrix that a layer applies, even if it is pruned or has an adapter. A constant term would cancel."""
    if are_plain(layer):
        return layer.weight
    like = next(layer.parameters(), layer.weight)
    with torch.autocast(like.device.type, enabled=False):
        images = layer(torch.eye(in_features + 1, in_features, dtype=like.dtype, device=like.device))
    return (images[:-1] - images[-1]).mT


def _centred(sides: list[tuple[Tensor, Packing | None]], dtype: torch.dtype) -> list[Tensor]:
    """Each side's coordinates, less the mean of its cloud's points, which are the first side."""
    xyz, packing = sides[0]
    if xyz.numel() == 0:
        return [coordinates.to(dtype) for coordinates, _ in sides]
    # A first point as origin makes the coordinates small before they are narrowed or summed.
    bounds = None if packing is None else packing.bounds_on(xyz.device)
    first = xyz[:, 0] if bounds is None else xyz[bounds[:-1].clamp(max=xyz.shape[0] - 1)]
    first = first.detach().to(torch.promote_types(xyz.dtype, dtype))
    offsets = [(coordinates - _per_row(first, side_packing)).to(dtype) for coordinates, side_packing in sides]
    if bounds is None:
        mean = offsets[0].mean(1)
    else:
        sums = gram(offsets[0][None, :, None], None, 1, bounds, current_backend())[:, 0, -1]
        mean = sums / bounds.diff().clamp(min=1)[:, None]
    return [offset - _per_row(mean, side[1]) for offset, side in zip(offsets, sides, strict=True)]


def _pair_statistics(
    queries: Tensor, keys: Tensor, query_packing: Packing | None, packing: Packing | None, group: ProcessGroup | None
) -> tuple[Tensor, Tensor, Tensor | int]:
    """The mean and variance of `query - key` over each cloud's pairs, and their number. Keys have mean 0 by cloud."""
    if packing is None and query_packing is None and group is None:
        variance, mean = torch.var_mean(queries, (0, 1), correction=0)
        key_variance = variance if keys is queries else keys.square().mean((0, 1))
        return mean, variance + key_variance, queries.shape[0] * queries.shape[1] * keys.shape[1]
    query_counts, key_counts = _lengths(queries, query_packing), _lengths(keys, packing)
    pairs = (query_counts * key_counts).sum()

    def pair_mean(values: Tensor, side_packing: Packing | None, partners: Tensor) -> Tensor:
        shares = _per_row((partners / pairs.clamp(min=1))[:, None], side_packing)
        return (values * shares).flatten(0, -2).sum(0)

    mean = pair_mean(queries, query_packing, key_counts)
    query_variance = pair_mean((queries - mean).square(), query_packing, key_counts)
    variance = query_variance + pair_mean(keys.square(), packing, query_counts)
    if group is None:
        return mean, variance, pairs
    # Each process has centred on its own points, which leaves the differences as they are.
    all_pairs = sum_over(pairs, group)
    share = pairs / all_pairs.clamp(min=1)
    overall_mean = sum_over(share * mean, group)
    return overall_mean, sum_over(share * (variance + (mean - overall_mean).square()), group), all_pairs


def _lengths(rows: Tensor, packing: Packing | None) -> Tensor:
    if packing is None:
        return rows.new_full((rows.shape[0],), rows.shape[1])
    return packing.bounds_on(rows.device).diff().to(rows.dtype)


def _per_row(per_cloud: Tensor, packing: Packing | None) -> Tensor:
    """(clouds, channels), made to broadcast against the rows of dense or packed clouds."""
    return per_cloud.unsqueeze(1) if packing is None else repeat_rows(per_cloud, packing.batch_on(per_cloud.device))
