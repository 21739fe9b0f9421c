"""The physics attention of Transolver (Wu et al., 2024). Its slices are supertokens."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from pointattn import functional as F
from pointattn.checks import are_plain, autocast_features, check_clouds, check_not_free, check_shape
from pointattn.functional.arguments import batched, read_pooling, unbatched
from pointattn.functional.parts import shared_dropout
from pointattn.functional.supertokens import pool
from pointattn.nn.blocks.layers import check_positive
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.torch_internals import is_exporting

_EPS = 1e-5
_STRUCTURED_TEMPERATURE_RANGE = (0.1, 5.0)


class _PhysicsAttention(nn.Module):
    """What the three layers share. They differ in how they project the points to keys and values."""

    def __init__(
        self,
        dim: int,
        heads: int,
        dim_head: int,
        dropout: float,
        slice_num: int,
        projection: Callable[[int, int], nn.Module],
    ) -> None:
        super().__init__()
        check_positive(dim=dim, heads=heads, dim_head=dim_head, slice_num=slice_num)
        self.dim, self.heads, self.dim_head, self.scale = dim, heads, dim_head, dim_head**-0.5
        self.dropout = nn.Dropout(dropout)
        self.temperature = nn.Parameter(torch.full((1, heads, 1, 1), 0.5))
        self.in_project_x, self.in_project_fx = (projection(dim, heads * dim_head) for _ in range(2))
        self.in_project_slice = nn.Linear(dim_head, slice_num)
        nn.init.orthogonal_(self.in_project_slice.weight)
        self.to_q, self.to_k, self.to_v = (nn.Linear(dim_head, dim_head, bias=False) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(heads * dim_head, dim), nn.Dropout(dropout))

    def _attend(
        self,
        k: Tensor,
        v: Tensor,
        temperature: Tensor,
        packing: Packing | None = None,
        group: ProcessGroup | None = None,
    ) -> Tensor:
        """The layer's result from its projected points, whose heads lie side by side in the last axis."""
        k, v = (x.unflatten(-1, (self.heads, self.dim_head)) for x in (k, v))
        to_slices, temperature = self.in_project_slice, temperature.view(-1, 1)
        if are_plain(to_slices):
            # The slice projection and the temperature act on the few tokens, never on the points.
            tokens = to_slices.weight[:, None] / temperature
            bias = None if to_slices.bias is None else to_slices.bias[:, None] / temperature.mT
        else:
            # A hook or an adapter must see the points. Its logits then serve as keys, which unit vectors pick out.
            k = unbatched(to_slices(batched(k, packing).transpose(1, 2)).transpose(1, 2), packing)
            tokens, bias = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device)[:, None] / temperature, None
        slices, assignment = pool(*read_pooling(tokens, k, v, 1.0, bias, packing), hard=False, eps=_EPS, group=group)
        refined = self._attend_among_slices(slices.transpose(1, 2), group).transpose(1, 2)
        return self.to_out(F.supertoken_unpool(assignment, refined).flatten(-2))

    def _attend_among_slices(self, slices: Tensor, group: ProcessGroup | None) -> Tensor:
        """(clouds, heads, slice_num, dim_head) in and out."""
        q, k, v = self.to_q(slices), self.to_k(slices), self.to_v(slices)
        # PyTorch's fused attention has no second derivative, which physics losses need.
        if q.dtype == torch.float16:  # the products of raw features leave its range
            with torch.autocast(q.device.type, enabled=False):
                logits = q.float() @ k.float().mT
        else:
            logits = q @ k.mT
        weights = (logits * self.scale).softmax(3)
        is_shared = group is not None and self.dropout.training
        return (shared_dropout(weights, self.dropout.p, group) if is_shared else self.dropout(weights)).to(v.dtype) @ v


class Physics_Attention_Irregular_Mesh(_PhysicsAttention):
    """Pool the points into slices, attend among those, and spread the result back.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads. Each has its own assignment, and its own temperature, which is not clamped.
        dim_head: the number of channels in a head.
        dropout: the probability of dropping an attention weight among the slices, and a channel of the result.
        slice_num: the number of slices.
    """

    def __init__(self, dim: int, heads: int = 8, dim_head: int = 64, dropout: float = 0.0, slice_num: int = 64) -> None:
        super().__init__(dim, heads, dim_head, dropout, slice_num, nn.Linear)

    def forward(self, x: Tensor, packing: Packing | None = None, group: ProcessGroup | None = None) -> Tensor:
        """Give every point a summary of its mesh.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each mesh lies among packed points.
            group: the processes that each hold a part of every mesh, or None if the meshes are whole. Every
                process passes its own points, and gets their results.

        Returns:
            A tensor shaped like x.
        """
        check_clouds("x", x, packing, self.dim)
        (x,) = autocast_features(x=x)  # casting once leaves the backward pass one copy to keep
        k, v = apply_linear(self.in_project_x, x), apply_linear(self.in_project_fx, x)
        return self._attend(k, v, self.temperature, packing, group)


class _StructuredMesh(_PhysicsAttention):
    """Physics attention whose keys and values are convolutions over a grid."""

    _AXES: tuple[str, ...]  # the attributes that hold the grid's size, which callers may change
    _CONVOLUTION: type[nn.Conv2d | nn.Conv3d]

    def __init__(self, dim: int, heads: int, dim_head: int, dropout: float, slice_num: int, kernel: int) -> None:
        if kernel < 1 or kernel % 2 == 0:
            raise ValueError(f"kernel must be positive and odd, so that the mesh keeps its size; got {kernel}")
        projection = functools.partial(self._CONVOLUTION, kernel_size=kernel, padding=kernel // 2)
        super().__init__(dim, heads, dim_head, dropout, slice_num, projection)

    def forward(self, x: Tensor) -> Tensor:
        """Give every point a summary of its mesh.

        Args:
            x: the features, (batch, points, dim), with the mesh's last axis running fastest. They may instead keep
                the mesh's axes, as (batch, H, W, dim) or (batch, H, W, D, dim). The mesh can then have any size.

        Returns:
            A tensor shaped like x.
        """
        check_shape("x", x, ("batch", "points", self.dim), ("batch", *self._AXES, self.dim))
        (x,) = autocast_features(x=x)
        # With the channels last in memory, neither the convolutions nor the pooling need a copy.
        grid = (self._as_mesh(x) if x.ndim == 3 else x).movedim(-1, 1)
        k, v = (project(grid).movedim(1, -1).flatten(1, -2) for project in (self.in_project_x, self.in_project_fx))
        return self._attend(k, v, self.temperature.clamp(*_STRUCTURED_TEMPERATURE_RANGE)).view(x.shape)

    def _as_mesh(self, x: Tensor) -> Tensor:
        size = [getattr(self, axis) for axis in self._AXES]
        if is_exporting():
            check_not_free(x.shape[1], f"pass x as (batch, {', '.join(self._AXES)}, {self.dim}) and free those axes")
        if x.shape[1] != math.prod(size):
            raise ValueError(
                f"x has {x.shape[1]} points, but the layer's mesh has {' x '.join(map(str, size))}. For a mesh of "
                f"another size, pass x as (batch, {', '.join(self._AXES)}, {self.dim})"
            )
        return x.unflatten(1, size)


class Physics_Attention_Structured_Mesh_2D(_StructuredMesh):
    """Physics attention on a mesh of H x W points, whose keys and values are convolutions over that mesh.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads. Each has its own assignment, and its own temperature, clamped to 0.1 to 5.
        dim_head: the number of channels in a head.
        dropout: the probability of dropping an attention weight among the slices, and a channel of the result.
        slice_num: the number of slices.
        H: the number of points along the mesh's first axis.
        W: the number of points along its second axis.
        kernel: the width of the convolutions, which is odd.
    """

    _AXES, _CONVOLUTION = ("H", "W"), nn.Conv2d

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        dim_head: int = 64,
        dropout: float = 0.0,
        slice_num: int = 64,
        H: int = 101,
        W: int = 31,
        kernel: int = 3,
    ) -> None:
        check_positive(H=H, W=W)
        super().__init__(dim, heads, dim_head, dropout, slice_num, kernel)
        self.H, self.W = H, W


class Physics_Attention_Structured_Mesh_3D(_StructuredMesh):
    """Physics attention on a mesh of H x W x D points, whose keys and values are convolutions over that mesh.

    Args:
        dim: the number of channels, in and out.
        heads: the number of heads. Each has its own assignment, and its own temperature, clamped to 0.1 to 5.
        dim_head: the number of channels in a head.
        dropout: the probability of dropping an attention weight among the slices, and a channel of the result.
        slice_num: the number of slices.
        H: the number of points along the mesh's first axis.
        W: the number of points along its second axis.
        D: the number of points along its third axis.
        kernel: the width of the convolutions, which is odd.
    """

    _AXES, _CONVOLUTION = ("H", "W", "D"), nn.Conv3d

    def __init__(
        self,
        dim: int,
        heads: int = 8,
        dim_head: int = 64,
        dropout: float = 0.0,
        slice_num: int = 32,
        H: int = 32,
        W: int = 32,
        D: int = 32,
        kernel: int = 3,
    ) -> None:
        check_positive(H=H, W=W, D=D)
        super().__init__(dim, heads, dim_head, dropout, slice_num, kernel)
        self.H, self.W, self.D = H, W, D
