"""Point Transformer V3 (Wu et al., 2024): a U-net over voxels, with attention along space-filling curves."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.functional.voxels import CURVES, from_corner
from pointattn.models.config import Distance, NetworkConfig, Size, SizeOrZero, Sizes
from pointattn.models.heads import Classifier, Segmenter
from pointattn.models.network import Network
from pointattn.models.stem import describe_neighborhoods
from pointattn.nn import LinearNormReLU, SerializedAttention, SubmanifoldConv3d, VoxelPooling, VoxelUnpooling
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.segments import reduce_rows
from pointattn.torch_internals import is_exporting_to_onnx

_HEAD_WIDTH = 16
_GEOMETRY_WIDTH = 16  # the shape of a neighbourhood, its size, and where its point lies in its voxel


@dataclass(frozen=True, kw_only=True)
class PTv3Config(NetworkConfig):
    """The settings of Point Transformer V3. Each stage has voxels twice as large as the one before.

    Attributes:
        voxel_size: the edge of the first stage's voxels, as a share of `extent` or else of each cloud's radius.
        neighbors: how many points or voxels around each one describe the shape of the surface there.
        depths: the blocks in each stage of the encoder.
        multipliers: each stage's channels, as multiples of `width`.
        decoder_depth: the blocks in each stage of the decoder, which a classifier lacks.
        attention_from: the first stage whose blocks have attention, counted from 1.
        patch_size: the number of voxels that each voxel attends to.
        position: what tells attention where the voxels are, besides the convolutions: "none", the theses' position
            "bias", or "rotary" positions.
        mlp_ratio: the hidden channels of a block's two-layer perceptron, as a multiple of the block's.
    """

    architecture: ClassVar[str] = "ptv3"

    width: Size = 32
    voxel_size: Distance = 0.02
    neighbors: Size = 12
    depths: Sizes = (2, 2, 2, 6, 2)
    multipliers: Sizes = (1, 2, 4, 8, 16)
    decoder_depth: SizeOrZero = 2
    attention_from: Size = 1
    patch_size: Size = 1024
    position: Literal["none", "bias", "rotary"] = "none"
    mlp_ratio: Size = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.multipliers) < len(self.depths):
            raise ValueError(
                f"multipliers needs a number for each of {len(self.depths)} stages; got {self.multipliers}"
            )
        if self.attention and self.attention_from > len(self.depths):
            raise ValueError(f"attention_from must be a stage from 1 to {len(self.depths)}; got {self.attention_from}")


class PTv3(Network[PTv3Config]):
    """Point Transformer V3. It takes raw points: they are pooled into voxels, and a segmenter labels each of them.

    Args:
        config: the settings.
    """

    def __init__(self, config: PTv3Config) -> None:
        super().__init__(config)
        width, curves = config.width, itertools.cycle(CURVES)
        widths = [width * multiplier for multiplier in config.multipliers[: len(config.depths)]]
        finer = [width, *widths[:-1]]
        self.embed = LinearNormReLU(self.input_width + _GEOMETRY_WIDTH, width)
        self.geometry = nn.ModuleList(nn.Linear(_GEOMETRY_WIDTH, dim, bias=False) for dim in widths)
        self.pools = nn.ModuleList(map(VoxelPooling, finer, widths))
        self.encoder = nn.ModuleList(
            _blocks(config, stage, widths[stage], depth, curves) for stage, depth in enumerate(config.depths)
        )
        if config.classifies:
            self.head = Classifier(config, 2 * widths[-1])
            return
        self.unpools = nn.ModuleList(map(VoxelUnpooling, widths, finer, finer))
        self.decoder = nn.ModuleList(
            _blocks(config, stage, dim, config.decoder_depth, curves) for stage, dim in enumerate(widths[:-1])
        )
        self.head = Segmenter(config, width, (width, width))

    def encode(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor]:
        if is_exporting_to_onnx():
            raise NotImplementedError("ptv3 packs its voxels, and ONNX takes no packed clouds: use torch.export")
        # A cloud with a NaN becomes one voxel. Its features still carry the NaN to its logits.
        scaled = from_corner(xyz / self.config.voxel_size, packing).nan_to_num()
        grid = F.voxel_grid(scaled, 1.0, packing)
        levels = [_Level(F.voxelize(grid, 1, packing))]
        for _ in self.config.depths[1:]:
            levels.append(_Level(F.voxelize(levels[-1].voxels.grid, 2, levels[-1].voxels.packing)))

        of_points, *of_voxels = (each.to(x.dtype) for each in self._describe(scaled, packing, levels))
        x, skips = self.embed(torch.cat([x, of_points], dim=-1)), []
        for stage, level in enumerate(levels):
            skips.append(x)
            x = self.pools[stage](x, level.voxels) + apply_linear(self.geometry[stage], of_voxels[stage])
            x = level.run(self.encoder[stage], x)
        if self.config.classifies:
            clouds = levels[-1].voxels.packing
            cloud, sizes = clouds.batch_on(x.device), clouds.bounds_on(x.device).diff()
            return (torch.cat([reduce_rows(x, cloud, sizes, reduce) for reduce in ("mean", "max")], dim=-1),)
        for stage in reversed(range(len(levels))):
            x = self.unpools[stage](x, skips.pop(), levels[stage].voxels)
            if stage:
                x = levels[stage - 1].run(self.decoder[stage - 1], x)
        return (x,)

    def _describe(self, xyz: Tensor, packing: Packing | None, levels: list["_Level"]) -> list[Tensor]:
        """What the grid hides: the geometry at each point, and then at the centroids of each stage's voxels."""
        described, centroids, count = [], xyz, self.config.neighbors
        for stage, level in enumerate(levels):
            centroids = F.voxel_pool(centroids, level.voxels, "mean")
            if stage == 0:  # the points count as a stage with voxels of half the size
                offsets = xyz - F.voxel_unpool(centroids, level.voxels)
                described.append(_geometry(2 * xyz, 2 * offsets, count, packing))
            in_voxels = centroids / 2**stage
            described.append(_geometry(in_voxels, in_voxels - level.voxels.grid - 0.5, count, level.voxels.packing))
        return described


def _geometry(xyz: Tensor, offsets: Tensor, neighbors: int, packing: Packing | None) -> Tensor:
    graph = F.knn(xyz, xyz, neighbors, packing=packing).index
    radius, shape = describe_neighborhoods(F.group(xyz, graph) - xyz[..., None, :], graph >= 0)
    return torch.cat([shape, (radius + 0.1).log(), 3 * offsets], dim=-1)


class _Level:
    """The voxels of one stage, with the neighbours and the orders that its blocks share."""

    def __init__(self, voxels: F.Voxels) -> None:
        self.voxels, self.table = voxels, F.neighbor_table(voxels.grid, 3, voxels.packing)
        self._orders: dict[str, Tensor | None] = {}

    def run(self, blocks: nn.Module, x: Tensor) -> Tensor:
        for block in blocks.children():
            x = block(x, self)
        return x

    def order(self, curve: str) -> Tensor | None:
        if curve not in self._orders:
            self._orders[curve] = F.serialize(self.voxels.grid, curve, self.voxels.packing)
        return self._orders[curve]


class _Block(nn.Module):
    """A convolution, attention and a two-layer perceptron, each added to the features."""

    def __init__(self, config: PTv3Config, dim: int, curve: str | None) -> None:
        super().__init__()
        self.conv, self.conv_norm = SubmanifoldConv3d(dim, dim), nn.LayerNorm(dim)
        self.attention = None
        if curve is not None:
            heads = max(count for count in range(1, max(1, dim // _HEAD_WIDTH) + 1) if dim % count == 0)
            self.attention_norm = nn.LayerNorm(dim)
            self.attention = SerializedAttention(
                dim, heads, config.patch_size, curve, config.position == "bias", config.position == "rotary"
            )
        self.mlp_norm = nn.LayerNorm(dim)
        self.widen = nn.Linear(dim, config.mlp_ratio * dim)
        self.narrow = nn.Linear(config.mlp_ratio * dim, dim, bias=False)  # the BatchNorm after a stage would cancel one

    def forward(self, x: Tensor, level: _Level) -> Tensor:
        x = x + self.conv_norm(self.conv(x, level.table))
        if self.attention is not None:
            order = level.order(self.attention.curve)
            x = x + self.attention(self.attention_norm(x), level.voxels.grid, level.voxels.packing, order)
        return x + apply_linear(self.narrow, nn.functional.gelu(apply_linear(self.widen, self.mlp_norm(x))))


def _blocks(config: PTv3Config, stage: int, dim: int, depth: int, curves: Iterator[str]) -> nn.ModuleList:
    attends = config.attention and stage + 1 >= config.attention_from
    return nn.ModuleList(_Block(config, dim, next(curves) if attends else None) for _ in range(depth))
