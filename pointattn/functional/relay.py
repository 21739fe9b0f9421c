"""Carries a handle's gradient across the edge of a function that is checkpointed with `use_reentrant=True`.

That form of checkpointing follows the tensors among a function's arguments and results, but none inside an object.
So beyond the edge a handle swaps its tensors for stand-ins, which are leaves. A `Relay` collects their gradients, and
adds them to those of the real tensors when the backward pass gets there. It gets there later, since autograd runs
the newest nodes first. A gradient that cannot be handed over raises an error.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointattn import torch_internals as internals

Terms = Any  # a named tuple with tensors among its fields, such as `Scores`
Remake = Callable[[Terms], Tensor | None]

LOST_GRADIENT = (
    "a map, an assignment or a selection crosses the edge of a checkpointed function in a way that would lose its "
    "gradient. Pass use_reentrant=False to checkpoint"
)
_STATISTIC = "statistic"


class Relay:
    """The gradients of one handle's stand-ins, on their way to the real tensors.

    Args:
        real: the terms, or None if the checkpointed function made them. They then have no graph until it runs again.
        remake: computes from the terms the handle's statistic, if it has one.
    """

    def __init__(self, real: Terms | None, remake: Remake | None) -> None:
        self._real, self._remake = real, remake
        self._gradients: dict[str, Tensor] = {}
        self._hooks: list[Any] | None = None  # a list during a backward pass
        self._receiver: Terms | None = None

    def stand_ins(self, terms: Terms, statistic: Tensor | None) -> tuple[Terms, Tensor | None]:
        leaves = {name: self._stand_in(name, term) for name, term in _floats(terms).items()}
        return terms._replace(**leaves), None if statistic is None else self._stand_in(_STATISTIC, statistic)

    def expect_from(self, checkpoint: Any) -> None:
        """A checkpoint runs a backward pass of its own, whose end must not be taken for the end of the whole."""
        checkpoint.register_prehook(lambda _: self._begin())

    def hand_over(self, terms: Terms) -> None:
        """Gives what has been collected to terms that the checkpointed function has just made again."""
        if self._gradients:
            self._deliver_to(terms)

    def _stand_in(self, name: str, tensor: Tensor) -> Tensor:
        leaf = tensor.detach()
        if self._real is None or tensor.requires_grad:
            leaf.requires_grad_().register_post_accumulate_grad_hook(functools.partial(self._take, name))
        return leaf

    def _take(self, name: str, leaf: Tensor) -> None:
        self._begin()
        grad, leaf.grad = leaf.grad, None
        self._collect(name, grad)

    def _collect(self, name: str, grad: Tensor | None) -> None:
        if grad is not None:
            self._gradients[name] = self._gradients[name] + grad if name in self._gradients else grad

    def _begin(self) -> None:
        if self._hooks is None:
            self._hooks = []
            internals.after_backward(self._end)
            if self._real is not None:
                self._deliver_to(self._real)

    def _deliver_to(self, terms: Terms) -> None:
        self._receiver, relay = terms, weakref.ref(self)  # a parameter must not keep the gradients of a failed pass

        def add(name: str, grad: Tensor | None) -> Tensor | None:
            if (alive := relay()) is None or grad is None:
                return None
            alive._pass_on_statistic()
            return grad + alive._gradients.pop(name) if name in alive._gradients else None

        needy = {name: term for name, term in _floats(terms).items() if term.requires_grad}
        self._hooks = [term.register_hook(functools.partial(add, name)) for name, term in needy.items()]

    def _pass_on_statistic(self) -> None:
        """Turns the statistic's gradient into gradients of the terms."""
        if self._receiver is not None and self._remake is not None and _STATISTIC in self._gradients:
            leaves = {name: term.detach().requires_grad_() for name, term in _floats(self._receiver).items()}
            with torch.enable_grad():
                statistic: Any = self._remake(self._receiver._replace(**leaves))
            gradients = torch.autograd.grad(statistic, list(leaves.values()), self._gradients.pop(_STATISTIC))
            for name, grad in zip(leaves, gradients, strict=True):
                self._collect(name, grad)

    def _end(self) -> None:
        """Sees to the terms that the backward pass never reached."""
        self._pass_on_statistic()
        for hook in self._hooks or ():
            hook.remove()
        left, receiver, self._gradients, self._receiver, self._hooks = self._gradients, self._receiver, {}, None, None
        left = {name: grad for name, grad in left.items() if receiver is None or getattr(receiver, name).requires_grad}
        if not left:
            return
        if self._real is None:
            raise RuntimeError(LOST_GRADIENT)
        try:  # another relay may need the same graph
            torch.autograd.backward([getattr(receiver, name) for name in left], list(left.values()), retain_graph=True)
        except RuntimeError as error:  # the pass that has just ended has freed a part of their graph
            raise RuntimeError(LOST_GRADIENT) from error


def going_out(terms: Terms, remake: Remake) -> Relay | None:
    """Call this for each new handle. Returns its relay if a checkpointed function is running for the first time.

    When that function runs again, it makes its handles in the same order, and each gets its forerunner's gradients.
    """
    if relays := getattr(internals.running_node(), "pointattn_going_out", None):
        if torch.is_grad_enabled():
            relays[0].hand_over(terms)
        relays.rotate(-1)
    if (checkpoint := internals.reentrant_checkpoint()) is None:
        return None
    relay = Relay(None, remake)
    vars(checkpoint).setdefault("pointattn_going_out", collections.deque()).append(relay)
    return relay


def coming_in(terms: Terms, statistic: Tensor | None = None, remake: Remake | None = None) -> tuple[Terms, Any]:
    """Call this for each use of a handle. Returns its tensors, or their stand-ins if it comes from beyond the edge."""
    if torch.compiler.is_compiling():
        return terms, statistic
    checkpoint, known = internals.reentrant_checkpoint(), getattr(internals.running_node(), "pointattn_coming_in", {})
    if checkpoint is None and not known:
        return terms, statistic
    # When the function runs again, only what came from outside is still the same tensors.
    key = (*map(id, _floats(terms).values()), id(statistic))
    if key in known:
        terms, statistic = known[key][1]
    if checkpoint is not None and internals.any_requires_grad(*terms):
        coming = vars(checkpoint).setdefault("pointattn_coming_in", {})
        if key not in coming:
            relay = Relay(terms, remake)
            relay.expect_from(checkpoint)
            coming[key] = statistic, relay.stand_ins(terms, statistic)  # what the key names must stay alive
    return terms, statistic


def _floats(terms: Terms) -> dict[str, Tensor]:
    return {name: x for name, x in terms._asdict().items() if isinstance(x, Tensor) and x.is_floating_point()}
