"""Supertoken pooling. An assignment is `attention_map` from the points to the tokens."""

import torch
from torch import Tensor

from pointattn.portable import add_tiny
from pointattn.reference.attention import weighted_sum
from pointattn.scores import sum_dtype


def harden(soft: Tensor, index: Tensor) -> Tensor:
    """One-hot at `index`, (batch, points, heads), with the gradient of `soft`, (batch, heads, points, tokens)."""
    one_hot = index.mT[..., None] == torch.arange(soft.shape[-1], device=soft.device)
    return one_hot + (soft - soft.detach())


def token_mass(assignment: Tensor) -> Tensor:
    """Each token's summed weight, (batch, tokens, heads)."""
    return assignment.sum(dim=-2, dtype=sum_dtype(assignment)).mT


def divisor_of(mass: Tensor, hard: bool, eps: float) -> Tensor:
    """What a token's weighted sum is divided by."""
    # Not clamp: whether that passes a gradient at a count of exactly 1 depends on the version of torch.
    return torch.where(mass >= 1, mass, 1) if hard else add_tiny(mass, eps)


def infinite_if_zero(divisor: Tensor) -> Tensor:
    """Dividing by the result gives 0 for a token without points."""
    return divisor.masked_fill(divisor < torch.finfo(divisor.dtype).tiny, torch.inf)


def supertoken_pool(assignment: Tensor, v: Tensor, hard: bool, eps: float) -> Tensor:
    """Each token's weighted mean of v, (batch, points, heads, dim), as (batch, tokens, heads, dim)."""
    divisor = infinite_if_zero(divisor_of(token_mass(assignment), hard, eps))
    return weighted_sum(assignment.mT / divisor.mT[..., None], v)
