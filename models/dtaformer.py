"""DTA-Former, the point Transformer with Dynamic Token Aggregation."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.models.config import Sizes, TransformerConfig
from pointattn.models.heads import Classifier, Segmenter, WideMaxPooling
from pointattn.models.transformer import Transformer, global_block
from pointattn.nn import LinearNormReLU, TokenAggregation, TokenReconstruction, TokenSparsification
from pointattn.nn.blocks.cloudwise import at_most, count_points, packing_of, quarter
from pointattn.nn.blocks.layers import take_points
from pointattn.packing import Packing


@dataclass(frozen=True, kw_only=True)
class DTAFormerConfig(TransformerConfig):
    """The settings of DTA-Former. The default width is that of size S; size L has 128.

    Attributes:
        tokens: the most tokens that each module keeps. None keeps more than a quarter of its input.
        normalize: the segmenter's reconstruction: "softmax", as printed, or "sum".
    """

    architecture: ClassVar[str] = "dtaformer"

    tokens: Sizes = (1024, 256)
    normalize: Literal["softmax", "sum"] = "softmax"


class DTAFormer(Transformer[DTAFormerConfig]):
    """DTA-Former: the stem, then stages of `TokenSparsification`, `TokenAggregation` and `GlobalFeatureLearning`.

    The classifier passes fewer and wider tokens from stage to stage. In the segmenter, each stage ends in
    `TokenReconstruction`, which leads back to all the points.

    Args:
        config: the settings. `forward` is that of `Network`.
    """

    def __init__(self, config: DTAFormerConfig) -> None:
        super().__init__(config)
        width = config.width
        counts = config.tokens if config.attention else ()
        if config.classifies:
            widths = [width * 2**stage for stage in range(len(counts) + 1)]
            self.widen = nn.ModuleList(map(LinearNormReLU, widths[:-1], widths[1:]))
            self.pool = WideMaxPooling(widths[-1], 8 * width)
            self.head = Classifier(config, 8 * width)
        else:
            widths = [width] * len(counts)
            self.reconstruct = TokenReconstruction(normalize=config.normalize)
            # At full strength from the start, the tokens drown what tells a cloud's points apart.
            self.gains = nn.Parameter(torch.full((len(counts), width), 0.02)) if counts else ()
            self.head = Segmenter(config, width, (width, width))
        self.stages = nn.ModuleList(_Stage(config, dim, count) for dim, count in zip(widths, counts, strict=False))

    def encode(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor]:
        x = self.stem(x, xyz, packing)
        if self.config.classifies:
            for stage, widen in zip(self.stages, self.widen, strict=True):
                tokens, xyz, packing, _ = stage(x, xyz, packing)
                x = widen(tokens)
            return (self.pool(x, packing),)
        for stage, gain in zip(self.stages, self.gains, strict=True):
            tokens, _, _, wca_map = stage(x, xyz, packing)
            x = self.reconstruct(x, tokens * gain.to(tokens.dtype), wca_map)
        return (x,)


class _Stage(nn.Module):
    def __init__(self, config: DTAFormerConfig, dim: int, tokens: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.select = TokenSparsification(dim)
        self.aggregate = TokenAggregation(dim)
        self.enhance = global_block(config, dim)

    def forward(
        self, x: Tensor, xyz: Tensor, packing: Packing | None
    ) -> tuple[Tensor, Tensor, Packing | None, F.AttentionMap]:
        """Returns the tokens, their coordinates, their packing and the map of the cross-attention."""
        count = count_points(x, packing, lambda size: at_most(quarter(size), self.tokens))
        selection, token_packing = self.select(x, count, packing), packing_of(count)
        tokens, wca_map = self.aggregate(selection, x, xyz, packing, token_packing)
        token_xyz = take_points(xyz, selection.index)
        if self.enhance is not None:
            tokens = self.enhance(tokens, token_xyz, token_packing)
        return tokens, token_xyz, token_packing, wca_map
