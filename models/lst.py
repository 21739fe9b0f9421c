"""3DLST, the 3D Learnable Supertoken Transformer."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from pointattn.models.config import Size, Sizes, TransformerConfig
from pointattn.models.heads import Classifier, Segmenter, WideMaxPooling
from pointattn.models.transformer import Transformer, global_block
from pointattn.nn import SupertokenOptimization, SupertokenUpsampling
from pointattn.packing import Packing


@dataclass(frozen=True, kw_only=True)
class LSTConfig(TransformerConfig):
    """The settings of 3DLST.

    Attributes:
        tokens: the supertokens of each module.
        hard: whether each point belongs to one supertoken alone.
    """

    architecture: ClassVar[str] = "3dlst"

    width: Size = 128
    tokens: Sizes = (512, 256)
    hard: bool = False


class LST(Transformer[LSTConfig]):
    """3DLST: the stem, then stages that pool the points into supertokens, enhance those and spread them back.

    Args:
        config: the settings. `forward` is that of `Network`.
    """

    def __init__(self, config: LSTConfig) -> None:
        super().__init__(config)
        width = config.width
        self.stages = nn.ModuleList(_Stage(config, count) for count in config.tokens if config.attention)
        self.pool = WideMaxPooling(width, 8 * width) if config.classifies else None
        self.head = Classifier(config, 8 * width) if config.classifies else Segmenter(config, width, (width, width))

    def encode(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor]:
        x = self.stem(x, xyz, packing)
        for stage in self.stages:
            x = stage(x, packing)
        return (x if self.pool is None else self.pool(x, packing),)


class _Stage(nn.Module):
    def __init__(self, config: LSTConfig, tokens: int) -> None:
        super().__init__()
        self.cluster = SupertokenOptimization(config.width, tokens, config.hard)
        self.enhance = global_block(config, config.width, position_bias=False) or nn.Identity()
        self.upsample = SupertokenUpsampling(config.width)

    def forward(self, x: Tensor, packing: Packing | None) -> Tensor:
        supertokens, assignment = self.cluster(x, packing)
        return self.upsample(x, self.enhance(supertokens), assignment)
