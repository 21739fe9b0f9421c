"""SCA-Net, the network with Spatial and Channel Attention."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from pointattn.models.config import NetworkConfig, Size
from pointattn.models.heads import Classifier, Segmenter, WideMaxPooling
from pointattn.models.network import Network
from pointattn.nn import AutoPooling, LinearNormReLU, PatchAttention, PatchWeighting
from pointattn.packing import Packing


@dataclass(frozen=True, kw_only=True)
class SCAConfig(NetworkConfig):
    """The settings of SCA-Net. Without `attention`, it is a PointNet with plain max pooling.

    Attributes:
        patches: the patches that PointAT weighs.
        auto_pooling: whether a gate follows the max pooling, which makes it SCAA.
    """

    architecture: ClassVar[str] = "sca"

    patches: Size = 3
    auto_pooling: bool = False


class SCA(Network[SCAConfig]):
    """SCA-Net: a PointNet whose input is weighed by `PatchAttention` and `PatchWeighting`.

    Args:
        config: the settings. `forward` is that of `Network`.
    """

    def __init__(self, config: SCAConfig) -> None:
        super().__init__(config)
        width, pooled = config.width, 16 * config.width
        self.attend = PatchAttention(self.input_width, 2 * width, config.patches) if config.attention else None
        self.weigh = PatchWeighting()
        self.local = nn.Sequential(LinearNormReLU(self.input_width, width), LinearNormReLU(width, width))
        self.pool = nn.ModuleList(
            [LinearNormReLU(width, width), LinearNormReLU(width, 2 * width), WideMaxPooling(2 * width, pooled)]
        )
        self.gate = AutoPooling(pooled) if config.attention and config.auto_pooling else None
        if config.classifies:
            self.head = Classifier(config, pooled)
        else:
            self.head = Segmenter(config, width, (4 * width, 2 * width), cloud_dim=pooled)

    def encode(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor, ...]:
        if self.attend is not None:
            x = self.weigh(x, self.attend(x, xyz, packing), packing)
        x = self.local(x)
        first, second, pool = self.pool
        cloud = pool(second(first(x)), packing)
        if self.gate is not None:
            cloud = self.gate(cloud[:, None])  # the maximum is already taken
        return (cloud,) if self.config.classifies else (x, cloud)
