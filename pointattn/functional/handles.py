"""What the map of a cross-attention and the assignment of a pooling share: they form their weights again on use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointattn.scores import Scores, sum_dtype
from pointattn.torch_internals import count_changes, is_transformed


class WatchedScores:
    """Scores that refuse to give other weights than they did at first."""

    def __init__(self, scores: Scores) -> None:
        self.unchecked, self._versions = scores, _versions_of(scores)

    def checked(self) -> Scores:
        if self._versions is not None and _versions_of(self.unchecked) not in (self._versions, None):
            raise RuntimeError(
                "an argument of the call that made this map or assignment (the tokens, k, keep, a bias or a position) "
                "has since been changed in place, or a view of the same tensor has, such as v from a joint projection. "
                "Write x = x + y for x += y"
            )
        return self.unchecked

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchedScores, (self.checked(),)  # copies of tensors count their changes afresh


def _versions_of(scores: Scores) -> list[int] | None:
    """How often each tensor has been changed in place, where PyTorch counts that."""
    if torch.compiler.is_compiling():
        return None
    return [count_changes(term) for term in scores if isinstance(term, Tensor) and not term.is_inference()]


def held(tokens: Tensor) -> Tensor:
    """The tokens for a handle to keep. Callers like to add to theirs in place, so a copy where that would not show."""
    return tokens.clone() if torch.compiler.is_compiling() or is_transformed() or tokens.is_inference() else tokens


def in_full_precision(weights_of: Callable[[Scores], list[Tensor]], scores: Scores) -> list[Tensor]:
    """Dense weights in the features' dtype, from scores summed in float32 as the operators sum them."""
    dtype = sum_dtype(scores.q)
    with torch.autocast(scores.q.device.type, enabled=False):
        wide = weights_of(scores._replace(q=scores.q.to(dtype), k=scores.k.to(dtype)))
    return [weights.to(scores.q.dtype) for weights in wide]
