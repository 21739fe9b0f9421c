"""The stem of 3DGTN, DTA-Former and 3DLST, which gives each point the shape around it at several scales."""

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.nn import EdgeConvolution, FeaturePropagation, LinearNormReLU
from pointattn.ops.linear import apply_linear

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

    def forward(self, x: Tensor, xyz: Tensor) -> Tensor:
        """From (batch, points, in_dim) and centred coordinates, (batch, points, width)."""
        k = self.neighbors if xyz.shape[1] >= self.neighbors else xyz.shape[1]
        clouds = [xyz]
        for _ in self.up:
            count = torch.sym_max(k, clouds[-1].shape[1] // _THINNING)
            clouds.append(xyz[:, :count].contiguous())
        graphs = [F.knn(cloud, cloud, k)[0] for cloud in clouds]
        offsets = [F.group(cloud, graph) - cloud[:, :, None] for cloud, graph in zip(clouds, graphs, strict=True)]
        spacings, shapes = _describe_levels(offsets)
        scaled = [cloud / spacing for cloud, spacing in zip(clouds, spacings, strict=True)]

        skips, dtype = [], x.dtype
        for level, (embed, shape, edges) in enumerate(zip(self.embed, self.shape, self.down, strict=True)):
            x = embed(x[:, : clouds[level].shape[1]], apply_linear(shape, shapes[level].to(dtype)))
            x = edges(x, scaled[level], graphs[level])
            skips.append(x)
        for level in reversed(range(len(self.up))):
            x = self.join[level](x, clouds[level + 1], skips[level], clouds[level])
            x = self.up[level](x, scaled[level], graphs[level])
        return x


class _ResidualEdges(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.edges = EdgeConvolution(dim, dim)
        self.mix = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, xyz: Tensor, neighbors: Tensor) -> Tensor:
        return x + apply_linear(self.mix, self.edges(x, xyz, neighbors))


def _describe_levels(offsets: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """From each level's (batch, points, k, 3), its spacing (batch, 1, 1) and shapes (batch, points, _SHAPE_WIDTH)."""
    counts = [level.shape[1] for level in offsets]
    radii, shapes = describe_neighborhoods(torch.cat(offsets, dim=1))
    spacings, described = [], []
    for radius, shape in zip(radii.split(counts, dim=1), shapes.split(counts, dim=1), strict=True):
        # Averaging square roots keeps a far outlier from setting the scale.
        spacing = radius.sqrt().mean(dim=1, keepdim=True).square()
        spacings.append(spacing)
        described.append(torch.cat([shape, (radius / spacing + 0.1).log()], dim=-1))
    return spacings, described


def describe_neighborhoods(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The size and the shape of neighbourhoods, from their moments and with no eigen-decomposition.

    Args:
        offsets: (..., k, 3), from a point to its neighbours.

    Returns:
        The root-mean-square radius (..., 1), and (..., 12) values free of scale: the mean offset, the six entries
        of `n n^T` for the normal n, the breadth (0 on a line), and the thickness (0 on a plane) and its logarithm.
    """
    # Planes of (k, ...) make every sum run over whole rows.
    planes = offsets.movedim((-1, -2), (0, 1)).contiguous()
    radius = (planes.square().sum(dim=0).mean(dim=0) + 1e-16).sqrt()
    planes = planes / radius
    mean = planes.mean(dim=1)
    planes = planes - mean[:, None]
    diagonal = planes.square().mean(dim=1)  # xx, yy, zz
    mixed = (planes.roll(1, 0) * planes.roll(2, 0)).mean(dim=1)  # yz, zx, xy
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
