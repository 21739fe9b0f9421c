"""Blocks that work on neighbourhoods: graph convolution, 3DGTN's local aggregation, and upsampling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import are_plain, check_clouds, check_shape
from pointattn.nn.blocks.cloudwise import (
    Count,
    cloud_argsort,
    count_points,
    first_indices,
    first_points,
    packing_of,
    quarter,
    resized,
)
from pointattn.nn.blocks.edges import in_chunks
from pointattn.nn.blocks.fixed_point import centre_clouds
from pointattn.nn.blocks.layers import (
    LinearNormReLU,
    PointBatchNorm,
    at_least_float32,
    check_positive,
    project_coordinates,
    take_points,
)
from pointattn.ops.linear import apply_linear, linear
from pointattn.packing import Packing

SAMPLINGS = ("farthest", "random")
# Elements of (centres, neighbours, channels) alive at once: few enough for a CPU's cache, enough to fill a GPU.
_CPU_CHUNK, _GPU_CHUNK = 2**21, 2**26


class EdgeConvolution(nn.Module):
    """Graph convolution (Lu 3.1-3.2): the maximum over neighbours j of `MLP([F_j - F_i, F_i, p_j - p_i])`.

    The first layer is linear in each end of an edge, so it runs per point. With one layer no edge is ever formed; with
    more, edges are formed a chunk at a time and again in backward. BatchNorm and ReLU follow the maximum.

    Args:
        in_dim: the number of channels of the input.
        out_dim: the number of channels of the result.
        layers: the depth of the multi-layer perceptron (MLP), whose hidden layers are half as wide as its output.
        relative: whether the MLP sees the centre's features. If not, it gets `[F_j, p_j - p_i]`.
    """

    def __init__(self, in_dim: int, out_dim: int, layers: int = 1, relative: bool = True) -> None:
        super().__init__()
        check_positive(in_dim=in_dim, out_dim=out_dim, layers=layers)
        widths = [(out_dim + 1) // 2] * (layers - 1) + [out_dim]
        self.neighbor = nn.Linear(in_dim, widths[0], bias=False)
        self.centre = nn.Linear(in_dim, widths[0], bias=layers > 1) if relative else None
        self.offset = nn.Parameter(torch.empty(3, widths[0]).uniform_(-1, 1))
        self.deeper = nn.ModuleList(nn.Linear(widths[i - 1], widths[i], bias=i < layers - 1) for i in range(1, layers))
        for weight in self.deeper.parameters():
            if weight.ndim == 2:  # with no norm between these layers, the default would shrink the signal at each
                nn.init.kaiming_normal_(weight, nonlinearity="relu")
        self.norm = PointBatchNorm(out_dim)

    def forward(self, x: Tensor, xyz: Tensor, neighbors: Tensor, centres: Tensor | None = None) -> Tensor:
        """Returns (batch, centres, out_dim). Packed arguments and results drop the batch axis.

        Args:
            x: (batch, points, in_dim).
            xyz: (batch, points, 3), in units of about a neighbourhood's radius. float64 keeps survey coordinates exact.
            neighbors: (batch, centres, k), as from `knn` or `ball_query`, with at least one in each row.
            centres: (batch, centres), the index of each centre. By default every point is one.
        """
        check_shape("x", x, ("batch", "points", self.neighbor.in_features), ("total", self.neighbor.in_features))
        check_shape("xyz", xyz, (*x.shape[:-1], 3))
        check_shape("neighbors", neighbors, (*(x.shape[:-1] if centres is None else centres.shape), "k"))

        def at_centres(values: Tensor) -> Tensor:
            return values if centres is None else take_points(values, centres)

        projected = apply_linear(self.neighbor, x)
        # An offset is a small difference of large coordinates, which a narrower dtype would lose.
        source = at_least_float32(projected.to(torch.promote_types(projected.dtype, xyz.dtype)))
        position = project_coordinates(xyz.to(source.dtype), self.offset.to(source.dtype))
        source = source + position
        if self.centre is None:
            target = -at_centres(position)
        else:
            target = apply_linear(self.centre, at_centres(x)) - at_centres(source)
        if self.deeper:
            pooled = self._pool_edges(source, neighbors, target, projected.dtype)
        else:
            with torch.autocast(x.device.type, enabled=False):
                pooled = F.neighbor_max(source, neighbors) + target
        return self.norm.rectified(pooled.to(projected.dtype))

    def _pool_edges(self, source: Tensor, neighbors: Tensor, target: Tensor, dtype: torch.dtype) -> Tensor:
        layers, is_plain = [_with_present_weights(layer) for layer in self.deeper], are_plain(*self.deeper)

        def pool(source: Tensor, neighbors: Tensor, target: Tensor) -> Tensor:
            # In place only on tensors that are no views, whose gradients would be copied.
            edges = (F.group(source, neighbors) + target.unsqueeze(-2)).to(dtype).relu_().flatten(0, -2)
            for layer in layers[:-1]:
                edges = nn.functional.relu(layer(edges), inplace=is_plain)
            return layers[-1](edges).unflatten(0, neighbors.shape).max(dim=-2).values

        # Repeating a neighbour leaves a maximum as it is, so empty slots need no mask.
        neighbors = torch.where(neighbors < 0, neighbors[..., :1], neighbors)
        elements = _CPU_CHUNK if source.is_cpu else _GPU_CHUNK
        return in_chunks(pool, source, neighbors, target, elements=elements, may_draw=not is_plain)


def _with_present_weights(layer: Any) -> Callable[[Tensor], Tensor]:
    """By the time of backward, `functional_call` has swapped a layer's weights back."""
    if are_plain(layer):
        return functools.partial(linear, weight=layer.weight, bias=layer.bias)
    if torch.compiler.is_compiling():
        return layer
    return functools.partial(torch.func.functional_call, layer, dict(layer.named_parameters()))


class LocalFeatureAggregation(nn.Module):
    """Local feature aggregation (LFA, Lu 3.1-3.3), which keeps a quarter of the points as centres.

    Graph convolutions over several balls around each centre describe it.

    Args:
        in_dim: the number of channels of the input.
        out_dims: the number of output channels of each ball.
        radii: the radius of each ball, in the units of `xyz`.
        neighbors: the most points that each ball takes.
        layers: the depth of each ball's multi-layer perceptron. One layer is much faster, since it forms no edges.
        sampling: how to pick the centres: "farthest", or "random", which takes evenly spaced rows in evaluation.
        graph_convolution: whether the perceptron sees the centre's features.
    """

    def __init__(
        self,
        in_dim: int,
        out_dims: Sequence[int] = (64, 128, 128),
        radii: Sequence[float] = (0.1, 0.2, 0.4),
        neighbors: Sequence[int] = (16, 32, 128),
        layers: int = 3,
        sampling: str = "farthest",
        graph_convolution: bool = True,
    ) -> None:
        super().__init__()
        if not 0 < len(out_dims) == len(radii) == len(neighbors):
            raise ValueError(
                f"out_dims, radii and neighbors must each hold one value per ball; got {out_dims}, {radii}, {neighbors}"
            )
        if sampling not in SAMPLINGS:
            raise ValueError(f"sampling must be one of {', '.join(SAMPLINGS)}; got {sampling!r}")
        check_positive(radii=min(radii), neighbors=min(neighbors))
        self.in_dim, self.radii, self.neighbors, self.sampling = in_dim, tuple(radii), tuple(neighbors), sampling
        self.balls = nn.ModuleList(EdgeConvolution(in_dim, dim, layers, graph_convolution) for dim in out_dims)

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None = None) -> tuple[Tensor, Tensor]:
        """Pick the centres and describe them.

        Args:
            x: (batch, points, in_dim), or (total, in_dim) with `packing`.
            xyz: like x, with 3 channels.
            packing: where each cloud lies in `x`, if it is packed.

        Returns:
            The centres' features, (batch, ceil(points / 4), sum(out_dims)), and their rows of `xyz`. If the points
            are packed, both are packed by `centre_packing(packing)`.
        """
        check_clouds("x", x, packing, self.in_dim)
        check_shape("xyz", xyz, (*x.shape[:-1], 3))
        # float64 coordinates stay float64, since the parts of a scattered cloud can lie far from its mean.
        centred = centre_clouds(xyz, torch.promote_types(x.dtype, xyz.dtype), packing)
        count = count_points(xyz, packing, quarter)
        centres = self._sample(centred, packing, count)
        queries = take_points(centred, centres)
        scales = []
        for ball, radius, k in zip(self.balls, self.radii, self.neighbors, strict=True):
            neighbors = F.ball_query(centred, queries, radius, k, packing=packing, query_packing=packing_of(count))
            scales.append(ball(x, centred / radius, neighbors, centres))
        return torch.cat(scales, dim=-1), take_points(xyz, centres)

    def centre_packing(self, packing: Packing | None) -> Packing | None:
        """The packing of what `forward` returns.

        Args:
            packing: that of the points, or None for dense clouds, whose centres are dense too.
        """
        return None if packing is None else resized(packing, quarter)

    def _sample(self, xyz: Tensor, packing: Packing | None, count: Count) -> Tensor:
        if self.sampling == "farthest":
            return F.farthest_point_sample(xyz, count, packing=packing)
        if self.training:
            draws = torch.rand(xyz.shape[:-1], device=xyz.device)
            return first_points(cloud_argsort(draws, packing, descending=True), packing, count)
        return first_indices(xyz, packing, count, step=4)


class FeaturePropagation(nn.Module):
    """The decoder's step (Lu 3.2.1): interpolate coarse features, join them to the fine ones, and mix the two.

    Args:
        coarse_dim: the channels of the coarse points.
        fine_dim: the channels of the fine points.
        out_dim: the channels of the result.
    """

    def __init__(self, coarse_dim: int, fine_dim: int, out_dim: int) -> None:
        super().__init__()
        self.coarse = nn.Linear(coarse_dim, out_dim, bias=False)
        self.fine = LinearNormReLU(fine_dim, out_dim)

    def forward(
        self,
        coarse: Tensor,
        coarse_xyz: Tensor,
        fine: Tensor,
        fine_xyz: Tensor,
        packing: Packing | None = None,
        coarse_packing: Packing | None = None,
    ) -> Tensor:
        """Returns new features for the fine points, with `out_dim` channels.

        Args:
            coarse: (batch, samples, coarse_dim), or (total samples, coarse_dim) with `coarse_packing`.
            coarse_xyz: like `coarse`, with 3 channels.
            fine: (batch, points, fine_dim), or (total, fine_dim) with `packing`.
            fine_xyz: like `fine`, with 3 channels.
            packing: where each cloud lies in `fine`, if it is packed.
            coarse_packing: where each cloud lies in `coarse`, if it is packed.
        """
        check_clouds("coarse", coarse, coarse_packing, self.coarse.in_features)
        check_clouds("fine", fine, packing, "fine_dim")
        check_shape("fine_xyz", fine_xyz, (*fine.shape[:-1], 3))
        # Interpolation is linear, so the projection runs first, on the fewer points.
        projected = apply_linear(self.coarse, coarse)
        return self.fine(
            fine, F.interpolate(projected, coarse_xyz, fine_xyz, packing=coarse_packing, query_packing=packing)
        )
