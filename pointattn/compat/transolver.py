"""The physics attention of Transolver (Wu et al., 2024). Its slices are supertokens."""

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import are_plain, autocast_features, check_shape
from pointattn.functional.arguments import read_pooling
from pointattn.functional.supertokens import pool
from pointattn.nn.blocks.layers import at_least_float32, check_positive
from pointattn.ops.linear import apply_linear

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
        check_shape("x", x, ("batch", "points", self.dim))
        (x,) = autocast_features(x=x)  # once, so that backward keeps one copy
        k, v = (
            apply_linear(layer, x).unflatten(2, (self.heads, -1)) for layer in (self.in_project_x, self.in_project_fx)
        )
        to_slices = self.in_project_slice
        if not are_plain(to_slices):
            weights = (at_least_float32(to_slices(k.transpose(1, 2))) / self.temperature).softmax(3)
            with torch.autocast(x.device.type, enabled=False):  # a slice's sum would leave float16's range
                slices = weights.mT @ v.transpose(1, 2).to(weights.dtype) / (weights.sum(2).unsqueeze(3) + _EPS)
            return self.to_out((weights.to(v.dtype) @ self._refine(slices.to(v.dtype))).transpose(1, 2).flatten(2))

        # The slice projection and the temperature act on the few tokens, never on the points.
        temperature = self.temperature.view(-1, 1)
        tokens, bias = to_slices.weight[:, None] / temperature, to_slices.bias[:, None] / temperature.mT
        slices, assignment = pool(*read_pooling(tokens, k, v, scale=1.0, token_bias=bias), hard=False, eps=_EPS)
        refined = self._refine(slices.transpose(1, 2)).transpose(1, 2)
        return self.to_out(F.supertoken_unpool(assignment, refined).flatten(2))

    def _refine(self, slices: Tensor) -> Tensor:
        """Attention among (batch, heads, slice_num, dim_head)."""
        q, k, v = self.to_q(slices), self.to_k(slices), self.to_v(slices)
        # Not scaled_dot_product_attention, whose fused kernels have no second derivative.
        if q.dtype == torch.float16:  # the products of raw features leave its range
            with torch.autocast(q.device.type, enabled=False):
                logits = q.float() @ k.float().mT
        else:
            logits = q @ k.mT
        return self.dropout((logits * self.scale).softmax(3)).to(v.dtype) @ v
