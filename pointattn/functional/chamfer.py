"""The Chamfer distance between pairs of clouds."""

import torch
from torch import Tensor

from pointattn.backend import current_backend
from pointattn.functional.coordinates import read_search
from pointattn.functional.geometry import search_nearest
from pointattn.ops.channel import gram
from pointattn.packing import Packing
from pointattn.portable import larger_size
from pointattn.reference import geometry as reference


def chamfer_distance(
    xyz: Tensor,
    other: Tensor,
    *,
    squared: bool = True,
    packing: Packing | None = None,
    other_packing: Packing | None = None,
) -> Tensor:
    """The mean distance from each point to the nearest of the other cloud, plus the same in the other direction.

    Args:
        xyz: (batch, points, dims), or (total, dims) with `packing`.
        other: (batch, other points, dims), or (other total, dims) if it is packed.
        squared: whether the distances are squared before their mean is taken.
        packing: where each cloud lies in `xyz`, if it is packed.
        other_packing: where each cloud lies in `other`, if it is packed. By default it is `packing`.

    Returns:
        (clouds,), in float32 unless the coordinates are float64, with gradients to both clouds. It is inf for a pair
        with a coordinate that is not finite or with one empty cloud, and 0 for two empty clouds.
    """
    xyz, other, other_packing = read_search(xyz, other, packing, other_packing, "dims", "other")
    if current_backend() == "reference":
        return reference.chamfer_distance(xyz, other, squared, packing, other_packing)
    there = _mean_distance(xyz, other, squared, packing, other_packing)
    return there + _mean_distance(other, xyz, squared, other_packing, packing)


def _mean_distance(
    source: Tensor, target: Tensor, squared: bool, packing: Packing | None, target_packing: Packing | None
) -> Tensor:
    distance = search_nearest(target, source, 1, target_packing, packing, squared).distance.squeeze(-1)
    if packing is None:
        return distance.sum(1) / larger_size(distance.shape[1], 1)
    # Unlike `segment_reduce`, this operator has second derivatives, and keeps its digits without float64.
    bounds, is_infinite = packing.bounds_on(distance.device), distance == torch.inf
    terms = torch.stack([distance.masked_fill(is_infinite, 0), is_infinite.to(distance.dtype)], dim=-1)
    sums, infinities = gram(terms[None, :, None], None, 1, bounds, current_backend())[:, 0, -1].unbind(-1)
    return (sums / bounds.diff().clamp(min=1)).masked_fill(infinities > 0, torch.inf)
