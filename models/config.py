"""What the networks' configurations share: the task, validation, and a form that JSON can hold."""

import dataclasses
import functools
import typing
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge, Gt, Interval, MinLen

from pointattn.validation import validated

Task = Literal["classification", "segmentation", "part_segmentation"]
TASKS: tuple[str, ...] = typing.get_args(Task)
FORMAT_VERSION = 1

Size = Annotated[int, Gt(0)]
Sizes = Annotated[tuple[Size, ...], MinLen(1)]
SizeOrZero = Annotated[int, Ge(0)]
Distance = Annotated[float, Gt(0)]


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
    in_features: SizeOrZero = 3
    num_classes: Size
    num_categories: SizeOrZero = 0
    width: Size = 64
    attention: bool = True
    extent: Distance | None = None
    dropout: Annotated[float, Interval(ge=0, lt=1)] | None = None

    def __post_init__(self) -> None:
        # The validated values are plain Python: a list has become a tuple, and a NumPy number an int or a float.
        kind: Any = type(self)
        vars(self).update(vars(validated(_fields_of(kind), vars(self))))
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
        point_attention: whether each `GlobalFeatureLearning` block keeps its point-wise branch.
        channel_attention: whether it keeps its channel-wise branch. Without either branch, the blocks are left out.
    """

    neighbors: Size = 12
    stem_levels: SizeOrZero = 3
    point_attention: bool = True
    channel_attention: bool = True


@functools.cache
def _fields_of(kind: type[NetworkConfig]) -> type:
    """A dataclass with the same fields and no `__post_init__`, which validation would otherwise run again."""
    fields = [(field.name, field.type) for field in dataclasses.fields(kind)]
    rules = {"allow_inf_nan": False}
    return dataclasses.make_dataclass(kind.__name__, fields, namespace={"__pydantic_config__": rules})
