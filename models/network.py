"""What every network does around its own blocks: check the input, and put each cloud in a standard form."""

from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from pointattn.checks import check_float, check_shape
from pointattn.models.config import NetworkConfig
from pointattn.nn.blocks.layers import centre_clouds, take_points

Config = TypeVar("Config", bound=NetworkConfig)


class Network(nn.Module, Generic[Config]):
    """The base of the networks. A subclass defines `encode` and `head`."""

    head: nn.Module

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    @property
    def input_width(self) -> int:
        """The channels that `encode` receives: the coordinates, then the features."""
        return 3 + self.config.in_features

    def encode(self, x: Tensor, xyz: Tensor) -> tuple[Tensor, ...]:
        """The head's arguments, from (batch, points, input_width) and centred, scaled, shuffled coordinates."""
        raise NotImplementedError

    def forward(self, xyz: Tensor, features: Tensor | None = None, category: Tensor | None = None) -> Tensor:
        """Returns logits: (batch, classes) from a classifier, (batch, points, classes) from a segmenter.

        Args:
            xyz: (batch, points, 3), with any origin. float64 keeps survey coordinates exact.
            features: (batch, points, in_features). Left out, the centred and scaled coordinates stand in.
            category: with `num_categories`, each cloud's category: (batch,) integers or (batch, categories) one-hot.
        """
        weight = next(self.head.parameters())
        self._check_points(xyz, features, weight.device)
        category = self._one_hot(category, xyz.shape[0], weight)

        xyz = centre_clouds(xyz, weight.dtype)
        if self.config.extent is None:
            radius = torch.linalg.vector_norm(xyz, dim=-1, keepdim=True).amax(dim=1, keepdim=True)
            xyz = xyz / torch.where(radius > 0, radius, 1)
        else:
            xyz = xyz / self.config.extent
        if features is None:
            features = xyz[..., : self.config.in_features]
        x = torch.cat([xyz.to(weight.dtype), features.to(weight.dtype)], dim=-1)

        order = shuffled_order(xyz)
        encoded = self.encode(take_points(x, order), take_points(xyz, order))
        if self.config.classifies:
            return self.head(*encoded)
        logits = self.head(*encoded, category=category)
        return torch.empty_like(logits).scatter_(1, order[..., None].expand_as(logits), logits)

    def _check_points(self, xyz: Tensor, features: Tensor | None, device: torch.device) -> None:
        check_shape("xyz", xyz, ("batch", "points", 3))
        check_float("xyz", xyz, device)
        if xyz.shape[0] == 0 or xyz.shape[1] == 0:
            raise ValueError(f"xyz must hold at least one cloud of at least one point; got {tuple(xyz.shape)}")
        width = self.config.in_features
        if features is not None:
            check_shape(f"features, with in_features={width},", features, (*xyz.shape[:2], width))
            check_float("features", features, device)
        elif width not in (0, 3):
            raise ValueError(
                f"features of shape (batch, points, {width}) are missing: the network has in_features={width}. "
                "For coordinates alone, create it with in_features=3"
            )

    def _one_hot(self, category: Tensor | None, batch: int, like: Tensor) -> Tensor | None:
        count = self.config.num_categories
        if category is None:
            if count:
                raise ValueError(f"category is missing: the network has num_categories={count}")
            return None
        if not count:
            raise ValueError("category was given, but the network was created without num_categories")
        check_shape("category", category, (batch,), (batch, count))
        if category.ndim == 1:
            if category.is_floating_point():
                raise TypeError(f"category must hold integers, or be one-hot; got {category.dtype} of shape ({batch},)")
            # On a GPU, reading the values would stall it; one_hot asserts there instead.
            if category.is_cpu and not torch.compiler.is_compiling() and ((category < 0) | (category >= count)).any():
                raise ValueError(f"category must be from 0 to {count - 1}; got {category.tolist()}")
            category = nn.functional.one_hot(category.long(), count)
        return category.to(like)


def shuffled_order(xyz: Tensor) -> Tensor:
    """(batch, points): an order that looks random, yet follows from the centred coordinates alone.

    Any prefix of it is an even sample of the cloud. Whatever depends on order (the first farthest point, the first
    k in a ball, a tie between neighbours) then gives one result, however the points were stored.
    """
    x, y, z = xyz.detach().double().unbind(-1)
    height = x + 2**0.5 * y + 3**0.5 * z
    # Each point's place within one of many thin slabs. They lie closer together than the points of a surface do,
    # and askew to any grid.
    slab = height.abs().mean(dim=1, keepdim=True).clamp(min=1e-30) / xyz.shape[1] ** 0.5
    return (height / slab + 0.3).remainder(1).argsort(stable=True)
