"""What the networks' configurations share: the task, validation, and a form that JSON can hold."""

import dataclasses
import math
import numbers
import typing
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

Task = Literal["classification", "segmentation", "part_segmentation"]
TASKS: tuple[str, ...] = typing.get_args(Task)
FORMAT_VERSION = 1

_MAY_BE_ZERO = ("in_features", "num_categories", "dropout", "stem_levels")


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """The settings of every network.

    Attributes:
        task: "classification" labels clouds. "segmentation" labels points, and so does "part_segmentation", which
            requires `num_categories`.
        in_features: the channels of `features`. With 3, or 0, a call may leave `features` out.
        num_classes: the logits for each cloud or point.
        num_categories: above 0, a segmenter takes each cloud's object category too.
        width: the channels after the stem. Every other width is a multiple of it.
        attention: False leaves out the attention blocks, to show what they add.
        extent: the distance that becomes 1 after centring, in the units of `xyz`. None fits each cloud into the unit
            sphere.
        dropout: in the head. None is 0.4 for a classifier and 0 for a segmenter.
    """

    architecture: ClassVar[str]

    task: Task = "segmentation"
    in_features: int = 3
    num_classes: int
    num_categories: int = 0
    width: int = 64
    attention: bool = True
    extent: float | None = None
    dropout: float | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _validated(field.name, getattr(self, field.name), field.type))
        if self.dropout is not None and self.dropout >= 1:
            raise ValueError(f"dropout must be below 1; got {self.dropout}")
        if self.task == "part_segmentation" and not self.num_categories:
            raise ValueError("part_segmentation needs num_categories, the number of object categories")
        if self.classifies and self.num_categories:
            raise ValueError("num_categories is for segmenters: a classifier predicts the category, of num_classes")

    @property
    def classifies(self) -> bool:
        """Whether the network labels whole clouds."""
        return self.task == "classification"

    def to_dict(self) -> dict[str, Any]:
        """A form for `json.dump`, from which `models.from_dict` builds the same network."""
        settings = {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}
        return {"format_version": FORMAT_VERSION, "architecture": self.architecture, **settings}


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(NetworkConfig):
    """The further settings of 3DGTN, DTA-Former and 3DLST.

    Attributes:
        neighbors: the size of the stem's neighbourhoods.
        stem_levels: the stem's coarser levels, each with a fifth of the points of the one before.
        point_attention, channel_attention: False drops that branch of every GFL block; both False drop the blocks.
    """

    neighbors: int = 12
    stem_levels: int = 3
    point_attention: bool = True
    channel_attention: bool = True


def _validated(name: str, value: Any, kind: Any) -> Any:
    """The value as plain Python of the annotated kind."""
    choices = typing.get_args(kind)
    if typing.get_origin(kind) is Literal:
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
        return value
    if typing.get_origin(kind) is tuple:
        if not isinstance(value, tuple | list) or not value:
            raise ValueError(f"{name} must be a sequence with one number per module, such as (64, 64); got {value!r}")
        return tuple(_validated(name, item, choices[0]) for item in value)
    if type(None) in choices:
        return None if value is None else _validated(name, value, choices[0])
    if kind is bool:
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False; got {value!r}")
        return value
    is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if not (is_number and (0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO))):
        least = "of 0 or more" if name in _MAY_BE_ZERO else "above 0"
        raise ValueError(f"{name} must be {'a whole' if kind is int else 'a finite'} number {least}; got {value!r}")
    return kind(value)
