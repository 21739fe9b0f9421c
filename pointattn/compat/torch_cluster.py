"""A stand-in for the sampling and the searches of `torch_cluster` 1.6.3. The results follow its CUDA kernels.

Points are (total, dims), and `batch` gives the cloud of each, sorted. Edges are (2, edges) int64. Like the originals,
these functions wait for the GPU, since the size of a result depends on the data.
"""

import torch
from torch import Tensor

from pointattn import functional as F
from pointattn.checks import check_integer, check_shape
from pointattn.compat.unsupported import missing_function, missing_names
from pointattn.functional.coordinates import read_search
from pointattn.functional.geometry import search_balls
from pointattn.functional.sampling import sample_in_any_dimension
from pointattn.packing import Integers, Packing

__all__ = ["fps", "knn", "knn_graph", "radius", "radius_graph"]
__version__ = "1.6.3"
__getattr__ = missing_names("torch_cluster")

# PyTorch Geometric imports these as soon as it finds the package.
graclus_cluster = missing_function("torch_cluster", "graclus_cluster")
grid_cluster = missing_function("torch_cluster", "grid_cluster")

_FLOWS = ("source_to_target", "target_to_source")


def fps(
    src: Tensor, batch: Tensor | None = None, ratio: Tensor | float | None = None, random_start: bool = True,
    batch_size: int | None = None, ptr: Integers | None = None,
) -> Tensor:  # fmt: skip
    """Farthest point sampling.

    Args:
        src: (total, dims).
        batch: (total,), or None for one cloud.
        ratio: the share of each cloud to pick, rounded up: one number or (clouds,). By default it is 0.5.
        random_start: whether each cloud starts at a random point, which `torch.manual_seed` fixes, or at its first.
        batch_size: the number of clouds, if the last ones are empty.
        ptr: (clouds + 1,) boundaries, in place of `batch`.

    Returns:
        (samples,) rows of `src`, one cloud after another.
    """
    src = _as_rows("src", src)
    packing = _read_batch("batch", batch, src, batch_size) if ptr is None else Packing.from_cu_seqlens(ptr)
    if not isinstance(ratio, Tensor):  # the original rounds up a product in float32
        ratio = torch.tensor(0.5 if ratio is None else ratio, dtype=torch.float32, device="cpu")
    lengths = packing.lengths
    start = torch.randint_like(lengths, 2**62) % lengths.clamp(min=1) if random_start else 0
    return sample_in_any_dimension(src, F.sample_packing(packing, ratio), start, packing)


def knn(
    x: Tensor, y: Tensor, k: int, batch_x: Tensor | None = None, batch_y: Tensor | None = None, cosine: bool = False,
    num_workers: int = 1, batch_size: int | None = None,
) -> Tensor:  # fmt: skip
    """The k nearest points of `x` to each of `y`.

    Args:
        x: (total, dims).
        y: (queries, dims).
        k: any number from 1. A smaller cloud gives fewer edges.
        batch_x: (total,), or None for one cloud.
        batch_y: (queries,), or None for one cloud.
        cosine: whether to rank by the angle instead.
        num_workers: changes no result. The threads are those of `torch.set_num_threads`.
        batch_size: the number of clouds, if the last ones are empty.

    Returns:
        (2, edges): rows of `y`, rising, above rows of `x`, nearest first.
    """
    x, y = _as_rows("x", x), _as_rows("y", y)
    packing, query_packing = _read_batches(x, y, batch_x, batch_y, batch_size)
    if cosine:
        x, y = (rows / rows.norm(dim=1, keepdim=True) for rows in read_search(x, y, packing, query_packing, "dims")[:2])
    return _as_edges(F.knn(x, y, k, packing=packing, query_packing=query_packing).index)


def knn_graph(
    x: Tensor, k: int, batch: Tensor | None = None, loop: bool = False, flow: str = "source_to_target",
    cosine: bool = False, num_workers: int = 1, batch_size: int | None = None,
) -> Tensor:  # fmt: skip
    """Edges between each point and its k nearest.

    Args:
        x: (total, dims).
        k: any number from 1.
        batch: (total,), or None for one cloud.
        loop: whether a point counts as its own neighbour.
        flow: "source_to_target" puts the neighbours in the first row, and "target_to_source" in the second.
        cosine: whether to rank by the angle instead.
        num_workers: changes no result.
        batch_size: the number of clouds, if the last ones are empty.

    Returns:
        (2, edges).
    """
    edges = knn(x, x, k if loop else k + 1, batch, batch, cosine, num_workers, batch_size)
    return _directed(edges if loop else edges[:, edges[0] != edges[1]], flow)


def radius(
    x: Tensor, y: Tensor, r: float, batch_x: Tensor | None = None, batch_y: Tensor | None = None,
    max_num_neighbors: int = 32, num_workers: int = 1, batch_size: int | None = None, ignore_same_index: bool = False,
) -> Tensor:  # fmt: skip
    """The points of `x` that are nearer than `r` to each of `y`.

    Args:
        x: (total, dims).
        y: (queries, dims).
        r: the radius.
        batch_x: (total,), or None for one cloud.
        batch_y: (queries,), or None for one cloud.
        max_num_neighbors: a fuller ball keeps its lowest rows.
        num_workers: changes no result.
        batch_size: the number of clouds, if the last ones are empty.
        ignore_same_index: whether row i of `y` skips row i of `x`.

    Returns:
        (2, edges): rows of `y` above rows of `x`, both rising.
    """
    x, y = _as_rows("x", x), _as_rows("y", y)
    packing, query_packing = _read_batches(x, y, batch_x, batch_y, batch_size)
    most = check_integer("max_num_neighbors", max_num_neighbors, 1)
    width = min(most + ignore_same_index, max(int(packing.lengths.max()), 1))  # callers give huge limits to mean none
    index = search_balls(*read_search(x, y, packing, query_packing, "dims"), packing, r, width)
    if ignore_same_index:
        is_other = index != torch.arange(len(y), device=y.device)[:, None]
        index = torch.where(is_other & (is_other.cumsum(1) <= most), index, -1)
    return _as_edges(index)


def radius_graph(
    x: Tensor, r: float, batch: Tensor | None = None, loop: bool = False, max_num_neighbors: int = 32,
    flow: str = "source_to_target", num_workers: int = 1, batch_size: int | None = None,
) -> Tensor:  # fmt: skip
    """Edges between points that are nearer than `r` to each other.

    Args:
        x: (total, dims).
        r: the radius.
        batch: (total,), or None for one cloud.
        loop: whether a point counts as its own neighbour.
        max_num_neighbors: a fuller ball keeps its lowest rows.
        flow: "source_to_target" puts the neighbours in the first row, and "target_to_source" in the second.
        num_workers: changes no result.
        batch_size: the number of clouds, if the last ones are empty.

    Returns:
        (2, edges).
    """
    return _directed(radius(x, x, r, batch, batch, max_num_neighbors, num_workers, batch_size, not loop), flow)


def _as_rows(name: str, points: Tensor) -> Tensor:
    check_shape(name, points, ("total", "dims"), ("total",))
    return points.detach() if points.ndim == 2 else points.detach()[:, None]


def _read_batch(name: str, batch: Tensor | None, points: Tensor, batch_size: int | None) -> Packing:
    if batch is None:
        return Packing([0, len(points)])
    check_shape(name, batch, (len(points),))
    packing = Packing.from_batch(batch, batch_size or 1)
    if batch_size is not None and packing.clouds != batch_size:
        raise ValueError(f"batch_size is {batch_size}, but {name} holds {packing.clouds} clouds")
    return packing


def _read_batches(
    x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Packing, Packing]:
    """The packings of both. The one with fewer clouds gains empty ones at its end."""
    packing = _read_batch("batch_x", batch_x, x, batch_size)
    if batch_y is batch_x and len(y) == len(x):  # a search among the points themselves can then share one tree
        return packing, packing
    query_packing = _read_batch("batch_y", batch_y, y, batch_size)
    clouds = max(packing.clouds, query_packing.clouds)
    if clouds > 1 and (batch_x is None or batch_y is None):
        raise ValueError(f"give both batch_x and batch_y, since one of them holds {clouds} clouds")
    if packing.clouds != query_packing.clouds:
        return _read_batches(x, y, batch_x, batch_y, clouds)
    return packing, query_packing


def _as_edges(index: Tensor) -> Tensor:
    query, slot = (index >= 0).nonzero(as_tuple=True)
    return torch.stack([query, index[query, slot]])


def _directed(edges: Tensor, flow: str) -> Tensor:
    if flow not in _FLOWS:
        raise ValueError(f"flow must be one of {', '.join(_FLOWS)}; got {flow!r}")
    return edges.flip(0) if flow == "source_to_target" else edges
