"""How `Scores` pass through a registered op, which takes only tensors and numbers: as its last arguments."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pointattn.backend import implementation
from pointattn.interfaces import Backend
from pointattn.scores import SCORE_TENSORS, Scores, empty_like

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", float: "float", bool: "bool"}


def schema_of(record: Any) -> str:
    """The fields of a named tuple, as arguments in an op's schema."""
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in record.__annotations__.items())


def results_of(record: Any) -> str:
    """The fields of a named tuple of tensors, as the results in an op's schema."""
    return f"({', '.join(['Tensor'] * len(record._fields))})"


def backend_for(backend: str, v: Tensor, scores: Scores) -> Backend:
    return implementation(backend, v, max(v.shape[3], scores.q.shape[3]))


def split_scores(arguments: Sequence[Any]) -> tuple[Sequence[Any], Scores]:
    """The arguments before the scores, and the scores."""
    count = len(Scores._fields)
    return arguments[:-count], Scores._make(arguments[-count:])


def save_with_scores(ctx: Any, scores: Scores, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors, *[getattr(scores, name) for name in SCORE_TENSORS])
    ctx.scale = scores.scale


def load_with_scores(ctx: Any) -> tuple[Sequence[Any], Scores]:
    """What `save_with_scores` was given: the other tensors, and the scores."""
    saved, count = ctx.saved_tensors, len(SCORE_TENSORS)
    return saved[:-count], Scores(**dict(zip(SCORE_TENSORS, saved[-count:], strict=True)), scale=ctx.scale)


def empty_gradients(v: Tensor, scores: Scores) -> list[Tensor]:
    """The results of a backward op: the gradient of v, then that of each row term."""
    return [empty_like(x) for x in (v, *scores.row_terms().values())]


def by_name(scores: Scores, gradients: Sequence[Tensor]) -> dict[str, Tensor]:
    """The row terms' gradients, from a backward op's results after the first."""
    return dict(zip(scores.row_terms(), gradients, strict=True))


def in_field_order(gradients: dict[str, Tensor]) -> list[Tensor | None]:
    """One gradient or None for each field of `Scores`, as autograd takes them."""
    return [gradients.get(name) for name in Scores._fields]
