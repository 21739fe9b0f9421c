"""The state behind a handle: the map of a cross-attention, or the assignment of a pooling.

A handle keeps the inputs of the call that made it, and forms its weights from them on each use. The guards here raise
an error where that would silently give other weights, or lose a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pointattn import torch_internals as internals
from pointattn.ops.operator import Operator
from pointattn.scores import Scores, sum_dtype

_CHANGED = (
    "an argument of the call that made this map or assignment (the tokens, k, keep, a bias or a position) has since "
    "been changed in place, or a view of the same tensor has, such as v from a joint projection. "
    "Write x = x + y for x += y"
)
_LOST_GRADIENT = (
    "a map or an assignment crosses the edge of a checkpointed function, and would lose its gradient: the reentrant "
    "form follows no tensor inside an object. Pass use_reentrant=False to checkpoint"
)


class Weights:
    """The weights of a handle that never leaves the function that made it, and so needs no guard.

    Args:
        scores: the scores of the call that made the handle.
        statistic: the result of that call which carries a gradient: a map's log-sum-exp, or an assignment's mass.
    """

    def __init__(self, scores: Scores, statistic: Tensor | None) -> None:
        self.scores, self.statistic = scores, statistic

    def read(self, of_scores: bool = True, is_differentiated: bool = True) -> tuple[Scores, Any]:
        """The scores and the statistic. Without `of_scores` the caller needs only the statistic."""
        return self.scores, self.statistic


class GuardedWeights(Weights):
    """Weights that raise an error once their scores have changed, or where a checkpoint would lose their gradient.

    Args:
        scores: the scores of the call that made the handle, as `held` returns them.
        statistic: as for `Weights`.
    """

    def __init__(self, scores: Scores, statistic: Tensor | None) -> None:
        self.scores, self.statistic = scores, statistic
        # Compiled code can pass only tensors to the checks that it runs, so all that they need is
        # attached to one tensor, the ticket.
        self._ticket: Any = None
        if not torch.compiler.is_compiling():
            self._ticket = torch.empty(0, device="cpu")
            self._ticket.versions = [(term, _version_of(term)) for term in scores if isinstance(term, Tensor)]
            self._ticket.is_in_checkpoint = internals.is_in_reentrant_checkpoint()
            self._ticket.has_graph = torch.is_grad_enabled()
        elif not (torch.is_grad_enabled() or internals.is_exporting()):
            self._ticket = _ISSUE_TICKET(scores.q)

    def read(self, of_scores: bool = True, is_differentiated: bool = True) -> tuple[Scores, Any]:
        ticket, terms = self._ticket, [term for term in self.scores if isinstance(term, Tensor)]
        needs_gradient = is_differentiated and torch.is_grad_enabled()
        has_gradient = is_differentiated and any(term.requires_grad for term in terms)
        if not torch.compiler.is_compiling():
            _check(ticket, of_scores, needs_gradient, has_gradient)
        elif not internals.is_exporting() and _needs_compiled_check(ticket, needs_gradient, has_gradient):
            is_sound = _CHECK_TICKET(
                terms[0].detach(), ticket, [x.detach() for x in terms], of_scores, needs_gradient, has_gradient
            )
            internals.assert_on_device(is_sound, "")  # the compiler would drop a check whose result is unused
        return self.scores, self.statistic

    def __reduce__(self) -> tuple[Any, ...]:
        return GuardedWeights, self.read()  # copies of tensors count their changes afresh


def held(scores: Scores, exposed: Sequence[str]) -> Scores:
    """The scores, with a copy of each exposed term whose changes PyTorch would not count."""
    counts_none = torch.compiler.is_compiling() or internals.is_transformed()
    copies = {
        name: term.clone()
        for name in exposed
        if (term := getattr(scores, name)) is not None and (counts_none or term.is_inference())
    }
    # Code compiled by torch 2.11 cannot return the result of `_replace`.
    return Scores(*[copies.get(name, getattr(scores, name)) for name in Scores._fields]) if copies else scores


def in_full_precision(weights_of: Callable[[Scores], list[Tensor]], scores: Scores) -> list[Tensor]:
    """Dense weights in the features' dtype, from scores summed in float32 as the operators sum them."""
    dtype = sum_dtype(scores.q)
    with torch.autocast(scores.q.device.type, enabled=False):
        wide = weights_of(scores._replace(q=scores.q.to(dtype), k=scores.k.to(dtype)))
    return [weights.to(scores.q.dtype) for weights in wide]


def issue_ticket(like: Tensor) -> Tensor:
    """Records whether a reentrant checkpoint is why compiled code is making a handle without gradients."""
    return torch.tensor(internals.is_in_reentrant_checkpoint(), device="cpu")


def check_ticket(
    like: Tensor, ticket: Tensor | None, terms: list[Tensor], of_scores: bool, needs_gradient: bool, has_gradient: bool
) -> Tensor:
    """Raises an error, or returns True. `terms` are the scores' tensors as the compiled code sees them."""
    _check(ticket, of_scores, needs_gradient, has_gradient)
    # Compiled code makes a new tensor for a change in place, and may write it back only when it ends.
    for (term, _), seen in zip(getattr(ticket, "versions", ()) if of_scores else (), terms, strict=False):
        if seen.data_ptr() != term.data_ptr() and not torch.allclose(seen, term, rtol=0, atol=0, equal_nan=True):
            raise RuntimeError(_CHANGED)
    return like.new_ones((), dtype=torch.bool)


def _needs_compiled_check(ticket: Tensor | None, needs_gradient: bool, has_gradient: bool) -> bool:
    """A handle that compiled code made holds copies, so only a change of the gradient mode can harm it."""
    if ticket is None:
        return has_gradient and not needs_gradient
    return needs_gradient or not _is_issued(ticket)


def _is_issued(ticket: Tensor) -> bool:
    """Whether it comes from `issue_ticket`. The ticket that eager code makes is empty, and has `versions`."""
    return ticket.ndim == 0


def _version_of(term: Tensor) -> int | None:
    return None if term.is_inference() else internals.count_changes(term)


def _check(ticket: Any, of_scores: bool, needs_gradient: bool, has_gradient: bool) -> None:
    if ticket is None:
        is_from_checkpoint, has_graph = False, True
    elif _is_issued(ticket):
        is_from_checkpoint, has_graph = bool(ticket), False
    else:
        is_from_checkpoint, has_graph = ticket.is_in_checkpoint, ticket.has_graph
    if is_from_checkpoint:
        is_lost = needs_gradient and not has_graph
    else:
        is_lost = has_gradient and has_graph and internals.is_in_reentrant_checkpoint()
    if is_lost:
        raise RuntimeError(_LOST_GRADIENT)
    for term, version in getattr(ticket, "versions", ()) if of_scores else ():
        if _version_of(term) != version:
            raise RuntimeError(_CHANGED)


_ISSUE_TICKET = Operator(issue_ticket, lambda like: like.new_empty((), dtype=torch.bool, device="cpu"))
_CHECK_TICKET = Operator(check_ticket, lambda like, *_: like.new_empty((), dtype=torch.bool))
