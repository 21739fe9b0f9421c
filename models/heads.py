"""The last layers: pooling a cloud into one vector, and the classifier and segmenter."""

import torch
from torch import Tensor, nn

from pointattn.models.config import NetworkConfig
from pointattn.nn import LinearNormReLU
from pointattn.nn.blocks.cloudwise import cloud_argmax, to_points
from pointattn.nn.blocks.layers import take_points
from pointattn.ops.linear import linear
from pointattn.packing import Packing


class WideMaxPooling(nn.Module):
    """A linear layer, then the maximum over the points: dense or packed (..., in_dim) -> (clouds, out_dim)."""

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(out_dim, in_dim) * in_dim**-0.5)

    def forward(self, x: Tensor, packing: Packing | None = None) -> Tensor:
        # One point per channel has a gradient. Finding it first leaves backward nothing of size points x out_dim.
        if packing is None:  # a maximum along the last axis is the faster one
            winners = (self.weight.detach().expand(x.shape[0], -1, -1) @ x.detach().mT).argmax(dim=-1)
        else:
            winners = cloud_argmax(linear(x.detach(), self.weight.detach()), packing)
        return (take_points(x, winners) * self.weight).sum(dim=-1)


class Classifier(nn.Sequential):
    """Two LBR layers with dropout, then a linear layer: (batch, dim) -> (batch, classes)."""

    def __init__(self, config: NetworkConfig, dim: int) -> None:
        first, second = 8 * config.width, 4 * config.width
        dropout = 0.4 if config.dropout is None else config.dropout
        super().__init__(
            LinearNormReLU(dim, first),
            nn.Dropout(dropout),
            LinearNormReLU(first, second),
            nn.Dropout(dropout),
            nn.Linear(second, config.num_classes),
        )


class Segmenter(nn.Module):
    """Two LBR layers and a linear layer on each point, joined to what is known of its whole cloud.

    Args:
        config: the network's settings.
        dim: the channels of the points.
        hidden: the widths of the two LBR layers.
        cloud_dim: the channels of the cloud's own feature, if there is one.
    """

    def __init__(self, config: NetworkConfig, dim: int, hidden: tuple[int, int], cloud_dim: int = 0) -> None:
        super().__init__()
        context_dim = cloud_dim + config.num_categories
        self.first = LinearNormReLU(dim, hidden[0])
        self.context = nn.Linear(context_dim, hidden[0], bias=False) if context_dim else None
        self.rest = nn.Sequential(
            LinearNormReLU(*hidden), nn.Dropout(config.dropout or 0.0), nn.Linear(hidden[1], config.num_classes)
        )

    def forward(
        self, x: Tensor, cloud: Tensor | None = None, category: Tensor | None = None, packing: Packing | None = None
    ) -> Tensor:
        """Returns the logits, like x with `num_classes` channels.

        Args:
            x: (batch, points, dim), or (total, dim) with `packing`.
            cloud: (clouds, cloud_dim).
            category: (clouds, num_categories), one-hot.
            packing: where each cloud lies in `x`, if it is packed.
        """
        if self.context is None:
            return self.rest(self.first(x))
        context = torch.cat([part for part in (cloud, category) if part is not None], dim=-1)
        return self.rest(self.first(x, to_points(self.context(context), packing)))
