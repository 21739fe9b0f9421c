"""What Lu's three networks share: the stem and the sizing of their global blocks."""

from pointattn.models.config import TransformerConfig
from pointattn.models.network import Network
from pointattn.models.stem import Stem
from pointattn.nn import GlobalFeatureLearning


class Transformer[Config: TransformerConfig](Network[Config]):
    """A network that starts with the neighbourhood stem."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.stem = Stem(self.input_width, config.width, config.neighbors, config.stem_levels)


def global_block(
    config: TransformerConfig, dim: int, head_width: int = 32, position_bias: bool = True
) -> GlobalFeatureLearning | None:
    """A GFL block whose heads are at least `head_width` wide if `dim` is, or None if the options leave it out."""
    if not (config.attention and (config.point_attention or config.channel_attention)):
        return None
    heads = max(count for count in range(1, max(1, dim // head_width) + 1) if dim % count == 0)
    return GlobalFeatureLearning(dim, heads, position_bias, config.point_attention, config.channel_attention)
