"""The physics attention of Transolver (Wu et al., 2024). Its slices are supertokens."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from pointattn import functional as F
from pointattn.checks import autocast_features, check_shape
from pointattn.nn.blocks.layers import at_least_float32, check_positive
from pointattn.nn.variants.shortcuts import are_plain

_EPS = 1e-5


class Physics_Attention_Irregular_Mesh(nn.Module):
    """Pool the points into slices, attend among those, and spread the result back.

    Args:
        dim: channels in and out.
        heads, dim_head: each head has its own assignment, and its own temperature, which is not clamped.
        dropout: on the attention among the slices, and on the result.
    """

    def __init__(self, dim: int, heads: int = 8, dim_head: int = 64, dropout: float = 0.0, slice_num: int = 64) -> None:
        super().__init__()
        check_positive(dim=dim, heads=heads, dim_head=dim_head, slice_num=slice_num)
        self.dim, self.heads, self.dim_head, self.scale = dim, heads, dim_head, dim_head**-0.5
        self.dropout = nn.Dropout(dropout)
        self.temperature = nn.Parameter(torch.full((1, heads, 1, 1), 0.5))
        self.in_project_x, self.in_project_fx = (nn.Linear(dim, heads * dim_head) for _ in range(2))
        self.in_project_slice = nn.Linear(dim_head, slice_num)
        nn.init.orthogonal_(self.in_project_slice.weight)
        self.to_q, self.to_k, self.to_v = (nn.Linear(dim_head, dim_head, bias=False) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(heads * dim_head, dim), nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        """(batch, points, dim) in and out."""
        slices, assignment = self.slice(x)
        slices, dropout = slices.transpose(1, 2), self.dropout.p if self.dropout.training else 0.0
        q, k, v = self.to_q(slices), self.to_k(slices), self.to_v(slices)
        refined = scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=self.scale)
        return self.to_out(F.supertoken_unpool(assignment, refined.transpose(1, 2)).flatten(2))

    def slice(self, x: Tensor) -> tuple[Tensor, F.Assignment]:
        """The slices, (batch, slice_num, heads, dim_head), and the assignment, whose `dense()` is the slice weights."""
        check_shape("x", x, ("batch", "points", self.dim))
        (x,) = autocast_features(x=x)  # once, so that backward keeps one copy
        k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.in_project_x, self.in_project_fx))
        # The slice projection and the temperature act on the few tokens, never on the points.
        (weight, bias), temperature = self._slice_projection(), self.temperature.view(-1, 1)
        tokens, token_bias = weight[:, None] / temperature, at_least_float32(bias)[:, None] / temperature.mT
        return F.supertoken_pool(tokens, k, v, scale=1.0, token_bias=token_bias, eps=_EPS)

    def _slice_projection(self) -> tuple[Tensor, Tensor]:
        layer, like = self.in_project_slice, self.temperature
        if are_plain(layer):
            return layer.weight, layer.bias
        # A pruned or adapted layer is still affine, so the unit vectors and the origin reveal it.
        with torch.autocast(like.device.type, enabled=False):
            images = layer(torch.eye(self.dim_head + 1, self.dim_head, device=like.device, dtype=like.dtype))
        return (images[:-1] - images[-1]).mT, images[-1]
