"""3DLST's blocks: cluster the points around learned supertokens, and spread those back over the points."""

import torch
from torch import Tensor, nn

from pointattn import functional as F
from pointattn.checks import are_plain, check_clouds, check_shape
from pointattn.functional.arguments import read_pooling
from pointattn.functional.supertokens import pool
from pointattn.nn.blocks.layers import PointBatchNorm, check_positive
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing


class SupertokenOptimization(nn.Module):
    """3DLST's dynamic supertoken optimisation (DSO), which pools the points into learned supertokens.

    It computes `Z + pool(Z Wq, T Wk, T Wv)`, for supertokens Z and batch-normalised points T.

    Args:
        dim: the number of channels of the points and of the supertokens.
        tokens: the number of supertokens.
        hard: whether each point goes to its best supertoken alone.
    """

    def __init__(self, dim: int, tokens: int, hard: bool = False) -> None:
        super().__init__()
        check_positive(dim=dim, tokens=tokens)
        self.dim, self.hard = dim, hard
        self.supertokens = nn.Parameter(torch.randn(tokens, dim))
        # Without centring, what all points share would send them to the same few supertokens.
        self.norm = PointBatchNorm(dim)
        self.query, self.key, self.value = (nn.Linear(dim, dim, bias=False) for _ in range(3))
        for projection in (self.query, self.key):
            nn.init.normal_(projection.weight, std=dim**-0.5)  # logits start with a deviation of about 1

    def forward(self, x: Tensor, packing: Packing | None = None) -> tuple[Tensor, F.Assignment]:
        """Cluster each cloud's points.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            packing: where each cloud lies among packed points.

        Returns:
            The supertokens, (clouds, tokens, dim), and the assignment that `SupertokenUpsampling` takes.
        """
        check_clouds("x", x, packing, self.dim)
        keys = values = self.norm(x).unsqueeze(-2)
        queries, folds = self.query(self.supertokens), are_plain(self.key, self.value)
        if folds:  # q (T Wk)^T = (q Wk^T) T^T and A^T (T Wv) = (A^T T) Wv, so no projection runs over the points
            queries = queries @ self.key.weight
        else:
            keys, values = self.key(keys), self.value(values)
        scores, values = read_pooling(queries.unsqueeze(-2), keys, values, packing=packing)
        # The points' keys, which are the scores' queries, are a new tensor unless the norm has been replaced.
        owns_keys = type(self.norm) is PointBatchNorm and are_plain(self.norm.norm)
        pooled, assignment = pool(scores, values, self.hard, exposed=("k",) if owns_keys else ("q", "k"))
        update = self.value(pooled.squeeze(-2)) if folds else pooled.squeeze(-2)
        return self.supertokens.to(update.dtype) + update, assignment


class SupertokenUpsampling(nn.Module):
    """3DLST's cross-attention-guided upsampling (CAU), which spreads supertokens back over the points.

    It computes `T + MLP(unpool(Z))`, for points T and supertokens Z, by the assignment that pooled Z.

    Args:
        dim: the number of channels of the points and of the supertokens.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim
        self.first = nn.Linear(dim, dim, bias=False)
        self.norm = PointBatchNorm(dim)
        self.second = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, supertokens: Tensor, assignment: F.Assignment) -> Tensor:
        """Add to each point the mix of supertokens that it belongs to.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            supertokens: their features, (clouds, tokens, dim).
            assignment: the second result of `SupertokenOptimization`.

        Returns:
            A tensor shaped like x.
        """
        check_shape("supertokens", supertokens, ("batch", "tokens", self.dim))
        # Unpooling is linear, so the first layer runs before it, on the supertokens.
        spread = F.supertoken_unpool(assignment, self.first(supertokens).unsqueeze(-2)).squeeze(-2)
        check_shape("x", x, tuple(spread.shape))
        return x + apply_linear(self.second, self.norm.rectified(spread))
