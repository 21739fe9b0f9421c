"""What the map of a cross-attention and the assignment of a pooling share: they form their weights again on use."""

from collections.abc import Callable

import torch
from torch import Tensor

from pointattn.scores import Scores, sum_dtype


def versions_of(scores: Scores) -> list[int] | None:
    """How often each tensor has been changed in place, where PyTorch counts that."""
    if torch.compiler.is_compiling():
        return None
    return [term._version for term in scores[:8] if term is not None and not term.is_inference()]


def held(tokens: Tensor) -> Tensor:
    """The tokens for a handle to keep. Callers like to add to theirs in place, so a copy where that would not show."""
    return tokens.clone() if torch.compiler.is_compiling() or tokens.is_inference() else tokens


def unchanged(scores: Scores, versions: list[int] | None) -> Scores:
    """The scores, unless they would now give other weights than when `versions` was taken."""
    if versions is not None and versions_of(scores) not in (versions, None):
        raise RuntimeError(
            "an argument of the call that made this map or assignment (the tokens, k, keep, a bias or a position) has "
            "since been changed in place, and the weights with it. Write x = x + y for x += y"
        )
    return scores


def in_full_precision(weights_of: Callable[[Scores], list[Tensor]], scores: Scores) -> list[Tensor]:
    """Dense weights in the features' dtype, from scores summed in float32 as the operators sum them."""
    dtype = sum_dtype(scores.q)
    with torch.autocast(scores.q.device.type, enabled=False):
        wide = weights_of(scores._replace(q=scores.q.to(dtype), k=scores.k.to(dtype)))
    return [weights.to(scores.q.dtype) for weights in wide]
