"""spconv's sparse tensor."""

import copy
from collections.abc import Hashable, Sequence
from typing import NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from pointattn.checks import check_shape
from pointattn.compat.unsupported import check_options, describe_lack, missing_names
from pointattn.neighbor_table import NeighborTable

__getattr__ = missing_names("spconv.pytorch.core")


class SharedTable(NamedTuple):
    """What layers with the same `indice_key` share: a table, and what it was made from."""

    table: NeighborTable
    indices: Tensor
    dilation: list[int]


class SparseConvTensor:
    """Features on the occupied voxels of a batch of clouds.

    Args:
        features: (total, channels).
        indices: (total, 4) int32: the cloud of each row, then its voxel's x, y and z. Rows may come in any order.
        spatial_shape: the number of voxels along x, y and z. Only `dense` needs it.
        batch_size: the number of clouds. Only `dense` needs it.
        indice_dict: the neighbour tables that earlier layers have left, by `indice_key`.

    The other arguments are spconv's, and must keep their defaults.
    """

    def __init__(
        self, features: Tensor, indices: Tensor, spatial_shape: Sequence[int], batch_size: int,
        grid: Tensor | None = None, voxel_num: Tensor | None = None,
        indice_dict: dict[Hashable, SharedTable] | None = None, benchmark: bool = False,
        permanent_thrust_allocator: bool = False, enable_timer: bool = False, force_algo: object = None,
    ) -> None:  # fmt: skip
        check_options(
            "spconv.pytorch.SparseConvTensor", grid=(grid, None), voxel_num=(voxel_num, None),
            benchmark=(benchmark, False), permanent_thrust_allocator=(permanent_thrust_allocator, False),
            enable_timer=(enable_timer, False), force_algo=(force_algo, None),
        )  # fmt: skip
        check_shape("features", features, ("total", "channels"))
        check_shape("indices, which hold the cloud, x, y and z,", indices, ("total", 4))
        if indices.dtype != torch.int32:
            raise TypeError(f"indices must be int32; got {indices.dtype}")
        if len(spatial_shape) != 3:
            raise ValueError(f"spatial_shape must hold the sizes along x, y and z; got {spatial_shape}")
        self._features, self.indices = features, indices
        self.spatial_shape, self.batch_size = [int(length) for length in spatial_shape], batch_size
        self.indice_dict = {} if indice_dict is None else indice_dict

    @property
    def features(self) -> Tensor:
        """(total, channels). As in spconv, only `replace_feature` changes them."""
        return self._features

    @features.setter
    def features(self, _: Tensor) -> None:
        raise ValueError("features cannot be assigned; use x = x.replace_feature(features)")

    def replace_feature(self, feature: Tensor) -> Self:
        """A tensor on the same voxels, with `feature` (total, any number of channels) as its features."""
        check_shape("feature", feature, ("total", "channels"))
        replaced = copy.copy(self)
        replaced._features = feature
        return replaced

    def dense(self, channels_first: bool = True) -> Tensor:
        """(batch, channels, x, y, z) with zeros in the empty voxels, or with the channels last."""
        volume = self.features.new_zeros(self.batch_size, *self.spatial_shape, self.features.shape[1])
        volume[self.indices.long().unbind(1)] = self.features
        return volume.movedim(-1, 1).contiguous() if channels_first else volume

    def __add__(self, other: "SparseConvTensor | Tensor") -> Self:
        return self.replace_feature(self.features + (other.features if isinstance(other, SparseConvTensor) else other))

    __radd__ = __add__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(describe_lack("spconv.pytorch.SparseConvTensor", repr(name)))

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"
