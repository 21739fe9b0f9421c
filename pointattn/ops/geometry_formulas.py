"""The searches in operations that ONNX has, for dense batches of any size. They form a full matrix of distances."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pointattn.portable import find_spans
from pointattn.reference.geometry import squared_distances
from pointattn.torch_internals import traced_loop


def knn(xyz: Tensor, queries: Tensor, _bounds: None, _query_bounds: None, k: int, *_: object) -> tuple[Tensor, Tensor]:
    index, squared = _lowest(squared_distances(xyz, queries), k)
    return index, squared.sqrt()


def knn_by_offset(xyz: Tensor, offset: Tensor, k: int, *_: object) -> Tensor:
    cloud = find_spans(torch.arange(xyz.shape[0], device=xyz.device), offset)
    wide = xyz.to(torch.promote_types(xyz.dtype, torch.float32))
    return _lowest(squared_distances(wide, wide).masked_fill(cloud[:, None] != cloud, torch.inf), k)[0]


def ball_query(
    xyz: Tensor, queries: Tensor, _bounds: None, _query_bounds: None, k: int, radius: float, *_: object
) -> Tensor:
    return _lowest(torch.where(squared_distances(xyz, queries) < radius * radius, 0.0, torch.inf), k)[0]


def farthest_point_sample(xyz: Tensor, *arguments: Any) -> Tensor:
    *_, count, start, _, starts = arguments
    clouds, points = xyz.shape[:2]
    rows, places = torch.arange(points, device=xyz.device), torch.arange(count, device=xyz.device)

    def is_unfinished(done: Tensor, pick: Tensor, nearest: Tensor, index: Tensor, *_: Tensor) -> Tensor:
        return done < index.shape[1]

    def take(done: Tensor, pick: Tensor, nearest: Tensor, index: Tensor, *constants: Tensor) -> tuple[Tensor, ...]:
        xyz, rows, places = constants
        squared = squared_distances(xyz, xyz.gather(1, pick[..., None].expand(-1, -1, xyz.shape[2])))[:, 0]
        nearest = torch.where(rows == pick, -2.0, nearest.minimum(squared))
        return done + 1, nearest.argmax(1, keepdim=True), nearest, torch.where(places == done, pick, index)

    first = rows.new_full((clouds, 1), start) if starts is None else starts.to(xyz.device)[:, None].clone()
    nearest = torch.where(xyz.isfinite().all(-1), torch.inf, -1.0).to(xyz.dtype)
    state = rows.new_zeros(()), first, nearest, rows.new_zeros((clouds, count))
    return traced_loop(is_unfinished, take, state, (xyz, rows, places))[3]


def _lowest(cost: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The columns of the k lowest finite costs, then -1, and those costs. ONNX gives ties to the lowest column."""
    cost, index = pad(cost, (0, k), value=torch.inf).topk(k, largest=False)
    return torch.where(cost < torch.inf, index, -1), cost
