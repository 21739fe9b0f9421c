"""3DGTN, the 3D dual-attention GLocal Transformer Network."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from pointattn.models.config import Size, TransformerConfig
from pointattn.models.heads import Classifier, Segmenter
from pointattn.models.transformer import Transformer, global_block
from pointattn.nn import FeaturePropagation, LocalFeatureAggregation
from pointattn.nn.blocks.cloudwise import cloud_max, cloud_sizes, to_points
from pointattn.packing import Packing

# For each module, the radius and the most neighbours of its three balls.
_RADII: tuple[tuple[float, ...], ...] = ((0.1, 0.2, 0.4), (0.2, 0.4, 0.8), (0.4, 0.8, 1.0))
_NEIGHBORS: tuple[tuple[int, ...], ...] = ((16, 32, 128), (32, 64, 128), (16, 32, 64))
_POINTS_FOR_RADII = 1024


@dataclass(frozen=True, kw_only=True)
class GTNConfig(TransformerConfig):
    """The settings of 3DGTN.

    Attributes:
        edge_layers: the depth of LFA's MLPs. One layer is much faster, since it forms no edges.
        multi_scale: False keeps only the middle ball of each module, at the module's full width.
        sampling: how LFA picks its centres, "farthest" or "random".
        graph_convolution: False gives LFA a plain MLP of the neighbours, without the centre's features.
    """

    architecture: ClassVar[str] = "3dgtn"

    edge_layers: Size = 3
    multi_scale: bool = True
    sampling: Literal["farthest", "random"] = "farthest"
    graph_convolution: bool = True


class GTN(Transformer[GTNConfig]):
    """3DGTN: the stem, then stages of `LocalFeatureAggregation` and `GlobalFeatureLearning`.

    Each stage keeps a quarter of the points of the one before. The classifier joins the maxima of two stages. The
    segmenter has three stages, and a decoder without attention.

    Args:
        config: the settings. `forward` is that of `Network`.
    """

    def __init__(self, config: GTNConfig) -> None:
        super().__init__(config)
        depth = 2 if config.classifies else 3
        widths = [config.width] + [5 * config.width * 2**stage for stage in range(depth)]
        self.stages = nn.ModuleList(_Stage(config, stage, widths[stage]) for stage in range(depth))
        if config.classifies:
            self.head = Classifier(config, sum(widths[1:]))
        else:
            decoded = [2 * config.width * 2**stage for stage in range(depth)]
            self.decoder = nn.ModuleList(map(FeaturePropagation, [*decoded[1:], widths[-1]], widths[:-1], decoded))
            self.head = Segmenter(config, decoded[0], (decoded[0], decoded[0]))

    def encode(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor]:
        # Shrinking a sparser cloud to the spacing that the radii are meant for keeps its balls from running empty.
        density = cloud_sizes(xyz, packing).clamp(max=_POINTS_FOR_RADII).to(xyz.dtype) / _POINTS_FOR_RADII
        levels = [(self.stem(x, xyz, packing), xyz * to_points(density.sqrt(), packing), packing)]
        for stage in self.stages:
            levels.append(stage(*levels[-1]))
        if self.config.classifies:
            return (torch.cat([cloud_max(features, packing) for features, _, packing in levels[1:]], dim=-1),)
        x = levels[-1][0]
        for level in reversed(range(len(self.decoder))):
            _, coarse_xyz, coarse_packing = levels[level + 1]
            x = self.decoder[level](x, coarse_xyz, *levels[level], coarse_packing)
        return (x,)


class _Stage(nn.Module):
    def __init__(self, config: GTNConfig, stage: int, in_dim: int) -> None:
        super().__init__()
        fifth = config.width * 2**stage
        first, last = (0, 3) if config.multi_scale else (1, 2)
        self.aggregate = LocalFeatureAggregation(
            in_dim,
            (fifth, 2 * fifth, 2 * fifth) if config.multi_scale else (5 * fifth,),
            _RADII[stage][first:last],
            _NEIGHBORS[stage][first:last],
            config.edge_layers,
            config.sampling,
            config.graph_convolution,
        )
        self.enhance = global_block(config, 5 * fifth, head_width=40)

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor, Tensor, Packing | None]:
        x, xyz = self.aggregate(x, xyz, packing)
        packing = self.aggregate.centre_packing(packing)
        return x if self.enhance is None else self.enhance(x, xyz, packing), xyz, packing
