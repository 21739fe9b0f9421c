"""The stem of 3DGTN, DTA-Former and 3DLST, which gives each point the shape around it at several scales."""

from typing import Any

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.nn import EdgeConvolution, FeaturePropagation, LinearNormReLU
from pointattn.nn.blocks.cloudwise import at_least, at_most, cloud_mean, count_points, first_points, packing_of
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.portable import add_tiny

_THINNING = 5
_SHAPE_WIDTH = 13


class Stem(nn.Module):
    """A small U-net of residual graph convolutions over nearest neighbours.

    Each coarser level is the first fifth of the one before, so the points must come in a shuffled order. Offsets
    are measured in each level's own spacing, which makes one set of weights fit any density.
    """

    def __init__(self, in_dim: int, width: int, neighbors: int, levels: int) -> None:
        super().__init__()
        self.neighbors = neighbors
        widths = [width] + [2 * width] * levels
        self.embed = nn.ModuleList(map(LinearNormReLU, [in_dim, *widths[:-1]], widths))
        self.shape = nn.ModuleList(nn.Linear(_SHAPE_WIDTH, dim, bias=False) for dim in widths)
        self.down = nn.ModuleList(map(_ResidualEdges, widths))
        self.join = nn.ModuleList(map(FeaturePropagation, widths[1:], widths[:-1], widths[:-1]))
        self.up = nn.ModuleList(map(_ResidualEdges, widths[:-1]))

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None = None) -> Tensor:
        """From dense or packed (..., in_dim) and centred coordinates (..., 3), features (..., width)."""
        clouds, packings, counts = [xyz], [packing], []
        for _ in self.up:
            counts.append(count_points(clouds[-1], packings[-1], self._thinned))
            clouds.append(first_points(clouds[-1], packings[-1], counts[-1]).contiguous())
            packings.append(packing_of(counts[-1]))
        levels = list(zip(clouds, packings, strict=True))
        graphs = [F.knn(cloud, cloud, self.neighbors, packing=packing).index for cloud, packing in levels]
        scaled, shapes = _describe_levels(levels, graphs)

        skips, dtype = [], x.dtype
        for level, (embed, shape, edges) in enumerate(zip(self.embed, self.shape, self.down, strict=True)):
            if level:
                x = first_points(x, packings[level - 1], counts[level - 1])
            x = embed(x, apply_linear(shape, shapes[level].to(dtype)))
            x = edges(x, scaled[level], graphs[level])
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.join[level](x, clouds[level + 1], skips[level], *levels[level], packings[level + 1])
            x = self.up[level](x, scaled[level], graphs[level])
        return x

    def _thinned(self, size: Any) -> Any:
        """The size of the next level, which keeps a whole neighbourhood if the cloud has one."""
        return at_most(at_least(size // _THINNING, self.neighbors), size)


class _ResidualEdges(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.edges = EdgeConvolution(dim, dim)
        self.mix = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, xyz: Tensor, neighbors: Tensor) -> Tensor:
        return x + apply_linear(self.mix, self.edges(x, xyz, neighbors))


def _describe_levels(
    levels: list[tuple[Tensor, Packing | None]], graphs: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Each level's coordinates in units of its spacing, and the shape around each point, (..., _SHAPE_WIDTH)."""
    offsets = [F.group(cloud, graph) - cloud[..., None, :] for (cloud, _), graph in zip(levels, graphs, strict=True)]
    # One call for all the levels saves a GPU about a hundred launches.
    radii, shapes = describe_neighborhoods(torch.cat(offsets, dim=-3), torch.cat(graphs, dim=-2) >= 0)
    counts = [graph.shape[-2] for graph in graphs]
    scaled, described = [], []
    for (cloud, packing), radius, shape in zip(levels, radii.split(counts, -2), shapes.split(counts, -2), strict=True):
        # Averaging square roots keeps a far outlier from setting the scale.
        spacing = cloud_mean(radius.sqrt(), packing, then=torch.square)
        scaled.append(cloud / spacing)
        described.append(torch.cat([shape, (radius / spacing + 0.1).log()], dim=-1))
    return scaled, described


def describe_neighborhoods(offsets: Tensor, is_present: Tensor) -> tuple[Tensor, Tensor]:
    """The size and the shape of neighbourhoods, from their moments and with no eigen-decomposition.

    Args:
        offsets: (..., k, 3), from a point to its neighbours.
        is_present: (..., k), False where a cloud of fewer than k points has no neighbour to give.

    Returns:
        The root-mean-square radius (..., 1), and (..., 12) values free of scale: the mean offset, the six entries
        of `n n^T` for the normal n, the breadth (0 on a line), and the thickness (0 on a plane) and its logarithm.
    """
    # Planes of (k, ...) make every sum run over whole rows.
    present = is_present.movedim(-1, 0).contiguous().to(offsets.dtype)
    planes, count = offsets.movedim((-1, -2), (0, 1)).contiguous() * present, present.sum(dim=0)
    radius = add_tiny(planes.square().sum(dim=0).sum(dim=0) / count, 1e-16).sqrt()
    planes = planes / radius
    mean = planes.sum(dim=1) / count
    planes = planes.addcmul(mean[:, None], present, value=-1)
    diagonal = planes.square().sum(dim=1) / count  # xx, yy, zz
    x, y, z = planes.unbind()
    mixed = torch.stack([(a * b).sum(dim=0) for a, b in ((y, z), (z, x), (x, y))]) / count
    # The covariance's adjugate has the same eigenvectors, and the normal's eigenvalue is its largest by far.
    adjugate_diagonal = diagonal.roll(1, 0) * diagonal.roll(2, 0) - mixed.square()
    adjugate_mixed = mixed.roll(1, 0) * mixed.roll(2, 0) - diagonal * mixed
    area = adjugate_diagonal.sum(dim=0, keepdim=True) + 1e-3
    volume = (diagonal * adjugate_diagonal + 2 * mixed * adjugate_mixed).sum(dim=0, keepdim=True) / 3
    thickness = (volume.clamp(min=0) / area + 1e-4).sqrt()
    # The factors bring each value's spread near 1.
    normal = 3 * torch.cat([adjugate_diagonal, adjugate_mixed]) / area
    shape = torch.cat([3 * mean, normal, 6 * area.sqrt(), 8 * thickness, (8 * thickness).log()])
    return radius[..., None], shape.movedim(0, -1)
