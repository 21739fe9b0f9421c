"""Supertoken pooling. An assignment is `attention_map` from the points to the tokens."""

import torch
from torch import Tensor

from pointattn.reference.attention import weighted_sum
from pointattn.scores import sum_dtype


def harden(soft: Tensor, index: Tensor) -> Tensor:
    """One-hot at `index`, (batch, points, heads), with the gradient of `soft`, (batch, heads, points, tokens)."""
    one_hot = index.mT[..., None] == torch.arange(soft.shape[-1], device=soft.device)
    return one_hot + (soft - soft.detach())


def token_mass(assignment: Tensor) -> Tensor:
    """Each token's summed weight, (batch, tokens, heads)."""
    return assignment.sum(dim=-2, dtype=sum_dtype(assignment)).mT


def supertoken_pool(assignment: Tensor, v: Tensor, hard: bool, eps: float) -> Tensor:
    """Each token's weighted mean of v, (batch, points, heads, dim), as (batch, tokens, heads, dim)."""
    mass = token_mass(assignment)
    # Not clamp: whether that passes a gradient at a count of exactly 1 depends on the version of torch.
    divisor = torch.where(mass >= 1, mass, 1) if hard else mass + eps
    divisor = divisor.masked_fill(divisor < torch.finfo(divisor.dtype).tiny, torch.inf)  # a token without points is 0
    return weighted_sum(assignment.mT / divisor.mT[..., None], v)
