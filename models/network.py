"""What every network does around its own blocks: check the input, and put each cloud in a standard form."""

import torch
from torch import Tensor, nn

from pointattn.checks import check_clouds, check_float, check_shape
from pointattn.models.config import NetworkConfig
from pointattn.nn.blocks.cloudwise import cloud_max, to_points
from pointattn.nn.blocks.fixed_point import centre_clouds, shuffled_order
from pointattn.nn.blocks.layers import take_points
from pointattn.packing import Packing
from pointattn.reference.geometry import length
from pointattn.torch_internals import assert_on_device


class Network[Config: NetworkConfig](nn.Module):
    """The base of the networks. A subclass defines `encode` and `head`.

    Args:
        config: the settings, which the network keeps as `config`.
    """

    head: nn.Module

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    @property
    def input_width(self) -> int:
        """The channels that `encode` receives: the coordinates, then the features."""
        return 3 + self.config.in_features

    def encode(self, x: Tensor, xyz: Tensor, packing: Packing | None) -> tuple[Tensor, ...]:
        """Returns the arguments of the head. Each cloud arrives centred, scaled and shuffled, and none is empty.

        Args:
            x: (batch, points, input_width), or (total, input_width) with `packing`.
            xyz: like x, with 3 channels.
            packing: where each cloud lies in `x`, or None if the clouds are dense.
        """
        raise NotImplementedError

    def forward(
        self,
        xyz: Tensor,
        features: Tensor | None = None,
        category: Tensor | None = None,
        packing: Packing | None = None,
    ) -> Tensor:
        """Label the clouds or their points.

        Args:
            xyz: (batch, points, 3), or (total, 3) with `packing`. The origin does not matter. Survey coordinates
                need float64 to hold their millimetres.
            features: like `xyz`, with `in_features` channels. If it is left out, the centred and scaled coordinates
                take its place.
            category: each cloud's object category, as (clouds,) integers or (clouds, num_categories) one-hot rows.
                Only a network with `num_categories` takes it.
            packing: where each cloud lies in `xyz`, if it is packed.

        Returns:
            Logits. A classifier gives (clouds, num_classes). A segmenter gives (batch, points, num_classes), or
            (total, num_classes) for packed clouds.
        """
        weight = next(self.head.parameters())
        clouds = self._check_points(xyz, features, packing, weight.device)
        category = self._one_hot(category, clouds, weight)
        if packing is not None:
            packing, category = self._without_empty_clouds(packing, category)

        xyz = centre_clouds(xyz, weight.dtype, packing)
        if self.config.extent is None:
            radius = cloud_max((length(xyz) if xyz.requires_grad else xyz.norm(dim=-1))[..., None], packing)
            xyz = xyz / to_points(torch.where(radius > 0, radius, 1), packing)
        else:
            xyz = xyz / self.config.extent
        if features is None:
            features = xyz[..., : self.config.in_features]
        x = torch.cat([xyz.to(weight.dtype), features.to(weight.dtype)], dim=-1)

        order = shuffled_order(xyz, packing)
        encoded = self.encode(take_points(x, order), take_points(xyz, order), packing)
        if self.config.classifies:
            return self.head(*encoded)
        logits = self.head(*encoded, category=category, packing=packing)
        return torch.empty_like(logits).scatter_(-2, order[..., None].expand_as(logits), logits)

    def _check_points(self, xyz: Tensor, features: Tensor | None, packing: Packing | None, device: torch.device) -> int:
        """Returns the number of clouds."""
        clouds = check_clouds("xyz", xyz, packing, 3)
        check_float("xyz", xyz, device)
        if xyz.numel() == 0:
            raise ValueError(f"xyz must hold at least one cloud of at least one point; got {tuple(xyz.shape)}")
        width = self.config.in_features
        if features is not None:
            check_shape(f"features, with in_features={width},", features, (*xyz.shape[:-1], width))
            check_float("features", features, device)
        elif width not in (0, 3):
            raise ValueError(
                f"features of shape {(*xyz.shape[:-1], width)} are missing: the network has in_features={width}. "
                "For coordinates alone, create it with in_features=3"
            )
        return clouds

    def _without_empty_clouds(self, packing: Packing, category: Tensor | None) -> tuple[Packing, Tensor | None]:
        if torch.compiler.is_compiling():  # the lengths are not known until the graph runs
            assert_on_device((packing.lengths > 0).all(), "a compiled network takes no empty clouds")
            return packing, category
        has_points = packing.lengths > 0
        if has_points.all():
            return packing, category
        if self.config.classifies:
            raise ValueError(f"a classifier needs at least one point in every cloud; got {packing}")
        return Packing.from_lengths(packing.lengths[has_points]), None if category is None else category[has_points]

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
