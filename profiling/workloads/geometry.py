"""Sampling, neighbour search and grouping. Samples, ball centres and interpolation's sources are a quarter of N."""

import functools
import importlib
import math
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointattn import Packing, nn
from pointattn import functional as F
from pointattn.profiling.trial import OURS
from pointattn.profiling.workload import (
    EAGER,
    Contender,
    Inputs,
    Sweep,
    Workload,
    doublings,
    formula,
    installed,
    on_cpu,
    on_gpu,
    ours,
)

POINTNET2 = "pointnet2_ops"
# The packages to beat on a CPU, by workload.
STRONGEST_ON_CPU = {"fps": "fpsample", "knn": "pykdtree"}

_CPU = Sweep(doublings(10, 13), batch=1)
_GPU = Sweep(doublings(10, 14), batch=16)
_with_pointnet2 = installed(POINTNET2, on_gpu)


def _quarter(make: Inputs) -> int:
    """Only the doctor's cases set the queries."""
    return make.case.queries or make.case.points // 4


def _ball_inputs(make: Inputs) -> list[Any]:
    k = make.case.neighbors
    radius = (k / make.case.points) ** 0.5  # on a surface, about one and a half times k points
    return [make.xyz(), make.sample_xyz(_quarter(make)), radius, k]


def _interpolation_inputs(make: Inputs) -> list[Any]:
    return [make.random(make.case.batch, _quarter(make), make.case.width), make.sample_xyz(_quarter(make)), make.xyz()]


def _grouping_inputs(make: Inputs) -> list[Any]:
    xyz = make.xyz()
    return [make.per_point(make.case.width), F.knn(xyz, xyz, min(make.case.neighbors, make.case.points)).index]


def _chamfer_inputs(make: Inputs) -> list[Any]:
    """A prediction and its target, which is the same cloud with its points moved a little."""
    xyz = make.xyz()
    return [(xyz + 0.02 * torch.randn_like(xyz)).requires_grad_(), xyz]


def _sample(xyz: Tensor, count: int, packing: Packing | None = None) -> Tensor:
    """Indices that count within each cloud, as the rivals' do."""
    index = F.farthest_point_sample(xyz, count, packing=packing)
    return index if packing is None else index - packing.bounds_on(xyz.device)[:-1, None]


# The reference goes cloud by cloud and sorts whole rows, for exact ties. These are what users write.


def _sampling_loop(xyz: Tensor, count: int) -> Tensor:
    clouds = torch.arange(len(xyz), device=xyz.device)
    nearest, picks = torch.full_like(xyz[..., 0], torch.inf), [torch.zeros_like(clouds)]
    for _ in range(count - 1):
        torch.minimum(nearest, (xyz - xyz[clouds, picks[-1], None]).square().sum(-1), out=nearest)
        picks.append(nearest.argmax(-1))
    return torch.stack(picks, 1)


def nearest_by_matrix(xyz: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Distances and indices."""
    return torch.cdist(queries, xyz).topk(k, largest=False)


def _chamfer_by_matrix(xyz: Tensor, other: Tensor) -> Tensor:
    distances = torch.cdist(xyz, other)
    return distances.min(2).values.square().mean(1) + distances.min(1).values.square().mean(1)


def _ball_by_matrix(xyz: Tensor, queries: Tensor, radius: float, k: int) -> Tensor:
    points = xyz.shape[1]
    rows = torch.arange(points, device=xyz.device, dtype=torch.int32)
    first = torch.where(torch.cdist(queries, xyz) < radius, rows, points).topk(k, largest=False).values
    return first.masked_fill(first == points, -1)


def _gather(features: Tensor, index: Tensor) -> Tensor:
    rows = index.flatten(1)[..., None].expand(-1, -1, features.shape[-1])
    return features.gather(1, rows).unflatten(1, index.shape[1:])


def _interpolation_weights(distance: Tensor) -> Tensor:
    weight = (distance.square() + 1e-8).reciprocal()
    return weight / weight.sum(-1, keepdim=True)


def _interpolate_by_matrix(features: Tensor, xyz: Tensor, queries: Tensor) -> Tensor:
    distance, index = nearest_by_matrix(xyz, queries, 3)
    return (_gather(features, index) * _interpolation_weights(distance).to(features.dtype)[..., None]).sum(2)


@functools.cache
def _pointnet2() -> Any:
    return importlib.import_module(f"{POINTNET2}.pointnet2_utils")


def _pointnet2_rival(run: Callable[..., Tensor], **options: Any) -> dict[str, Contender]:
    def applies(trial: Any, device: torch.device) -> bool:
        return trial.case.dtype == "float32" and _with_pointnet2(trial, device)

    return {POINTNET2: Contender(run, applies=applies, **options)}


def _pointnet2_layout(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Features stored channel by channel, and int32 indices."""
    features, *others = inputs
    return [features.mT.contiguous().mT, *(each if each.is_floating_point() else each.int() for each in others)]


def _pointnet2_interpolate(features: Tensor, xyz: Tensor, queries: Tensor) -> Tensor:
    distance, index = _pointnet2().three_nn(queries, xyz)
    return _pointnet2().three_interpolate(features.mT, index, _interpolation_weights(distance)).mT


def _cpu_rival(package: str, run: Callable[..., Tensor], **options: Any) -> dict[str, Contender]:
    return {package: Contender(run, applies=installed(package, on_cpu), weighable=False, **options)}


def _stack(arrays: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(arrays[0][None] if len(arrays) == 1 else np.stack(arrays))


def _fpsample(xyz: Tensor, count: int, height: int) -> Tensor:
    """Its quickest exact method. It counts the start in the order of its own tree, so its picks differ from ours."""
    from fpsample import bucket_fps_kdline_sampling

    return _stack([bucket_fps_kdline_sampling(cloud, count, height, 0).view(np.int64) for cloud in xyz.numpy()])


_best_heights: dict[tuple[int, int], int] = {}


def _with_best_height(inputs: Sequence[Any]) -> list[Any]:
    """Adds the height of the tree at which fpsample is fastest, found by trying those that suit the size."""
    xyz, count = inputs
    cloud = xyz[:1] if xyz.ndim == 3 else xyz[None, : 4 * count]  # of a pack, as many points as its mean cloud has
    points = cloud.shape[1]

    def seconds(height: int) -> float:
        return min(timeit.repeat(partial(_fpsample, cloud, count, height), number=1, repeat=1 + 2**16 // points))

    if (points, count) not in _best_heights:
        middle = max(2, round(0.55 * math.log2(points) - 2.4))
        _best_heights[points, count] = min((middle, middle - 1, middle + 1), key=seconds)
    return [xyz, count, _best_heights[points, count]]


def _pykdtree(xyz: Tensor, k: int) -> Tensor:
    from pykdtree.kdtree import KDTree

    return _stack([KDTree(cloud).query(cloud, k)[0].reshape(-1, k) for cloud in xyz.numpy()])


def _scipy(xyz: Tensor, k: int) -> Tensor:
    from scipy.spatial import KDTree

    trees = [KDTree(cloud, balanced_tree=False) for cloud in xyz.numpy()]
    return _stack([tree.query(tree.data, k, workers=torch.get_num_threads())[0].reshape(-1, k) for tree in trees])


_search = partial(Workload, quadratic=True, differentiable=False, dtypes=["float32"])

GEOMETRY = {
    "fps": _search(
        "Farthest point sampling",
        lambda make: [make.xyz(), _quarter(make)],
        ours(_sample)
        | {EAGER: Contender(_sampling_loop)}
        | _cpu_rival("fpsample", _fpsample, arrange=_with_best_height, comparable=False)
        | _pointnet2_rival(lambda xyz, count: _pointnet2().furthest_point_sample(xyz, count)),
        _CPU,
        _GPU,
        per_point=False,
        packs=True,
    ),
    "knn": _search(
        "k nearest neighbours",
        lambda make: [make.xyz(), make.case.neighbors],
        ours(lambda xyz, k, packing=None: F.knn(xyz, xyz, k, packing=packing).distance)
        | formula(lambda xyz, k: nearest_by_matrix(xyz, xyz, k)[0])
        | _cpu_rival("pykdtree", _pykdtree)
        | _cpu_rival("scipy", _scipy, starts_threads=True),
        _CPU._replace(neighbors=16),
        _GPU._replace(neighbors=32),
        packs=True,
    ),
    "feature-knn": _search(
        "k nearest neighbours in feature space",
        lambda make: [make.per_point(make.case.width).detach(), make.case.neighbors],
        ours(lambda x, k, packing=None: F.knn(x, x, k, packing=packing).distance)
        | formula(lambda x, k: nearest_by_matrix(x, x, k)[0]),
        _CPU._replace(width=64, neighbors=20),
        _GPU._replace(width=64, neighbors=20),
        packs=True,
    ),
    "chamfer": Workload(
        "Chamfer distance",
        _chamfer_inputs,
        ours(F.chamfer_distance) | formula(_chamfer_by_matrix),
        _CPU,
        _GPU,
        quadratic=True,
        per_point=False,
        dtypes=["float32"],
    ),
    "ball-query": _search(
        "Ball query",
        _ball_inputs,
        ours(F.ball_query)
        | formula(_ball_by_matrix)
        | _pointnet2_rival(
            lambda xyz, queries, radius, k: _pointnet2().ball_query(radius, k, xyz, queries), comparable=False
        ),
        _CPU._replace(neighbors=16),
        _GPU._replace(neighbors=32),
    ),
    "interpolate": Workload(
        "Three-point interpolation",
        _interpolation_inputs,
        ours(F.interpolate)
        | formula(_interpolate_by_matrix)
        | _pointnet2_rival(_pointnet2_interpolate, arrange=_pointnet2_layout),
        _CPU._replace(width=64),
        _GPU._replace(width=128),
        quadratic=True,
    ),
    "neighbor-max": Workload(
        "Maximum over neighbours",
        _grouping_inputs,
        ours(F.neighbor_max)
        | formula(lambda features, index: _gather(features, index).max(2).values)
        | _pointnet2_rival(
            lambda features, index: _pointnet2().grouping_operation(features.mT, index).max(-1).values.mT,
            arrange=_pointnet2_layout,
        ),
        _CPU._replace(width=64, neighbors=16),
        _GPU._replace(width=128, neighbors=32),
    ),
    "lts": Workload(
        "Learnable token sparsification",
        lambda make: [nn.TokenSparsification(make.case.width), make.per_point(make.case.width), _quarter(make)],
        {OURS: Contender(lambda module, x, count: module(x, count).tokens)},
        _CPU._replace(width=64),
        _GPU._replace(width=64),
        autocast=True,
        exact=False,
    ),
}
