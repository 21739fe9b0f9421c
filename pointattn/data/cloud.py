"""What every file format is read into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pointattn.data.classes import UNLABELLED

MAX_POINTS = 500_000_000

# Values to store beside the classes, (points,) float32 or int32, by name.
Dimensions = Mapping[str, np.ndarray]

# What other programs call each column, in lower case, without punctuation and without CloudCompare's "scalar_".
SPELLINGS = {
    "x": ("x", "xm", "easting"),
    "y": ("y", "ym", "northing"),
    "z": ("z", "zm", "elevation", "height"),
    "intensity": ("intensity", "reflectance", "i"),
    "return_number": ("returnnumber", "returnnum"),
    "number_of_returns": ("numberofreturns", "numreturns"),
    "red": ("red", "r", "diffusered"),
    "green": ("green", "g", "diffusegreen"),
    "blue": ("blue", "b", "diffuseblue"),
    "classification": ("classification", "class", "label", "labels", "semclass", "semantic"),
}


@dataclass(frozen=True)
class Points:
    """Some points of a cloud. `kept`, (points in the file,) bool, says which, and the rest is as in `Cloud`."""

    path: Path
    xyz: np.ndarray
    fields: dict[str, np.ndarray]
    metres_per_unit: np.ndarray | None
    geocentric: bool
    kept: np.ndarray

    def __len__(self) -> int:
        return len(self.xyz)


class Cloud(ABC):
    """The points of one file, in the file's order, and the means to write that file again with new classes.

    Attributes:
        xyz: (points, 3) float64, as stored. Here and in the fields, a value that is not finite is unknown.
        fields: (points,) arrays: those of intensity, return_number, number_of_returns, red, green, blue and
            classification that the file has.
        metres_per_unit: along x, y and z, or None if the file does not say.
        geocentric: whether the axes are the Earth's, so that z does not point up.
        noise_codes: the classes that mean noise in this format.
    """

    suffixes: ClassVar[tuple[str, ...]]
    noise_codes: ClassVar[tuple[int, ...]] = ()

    def __init__(self, path: Path, columns: Mapping[str, Any]) -> None:
        self.path = path
        self.geocentric = False
        self.metres_per_unit: np.ndarray | None = None
        self.fields = {name: np.asarray(column) for name, column in columns.items()}
        if "classification" in self.fields and self.fields["classification"].dtype.kind == "f":
            codes = self.fields["classification"]
            self.fields["classification"] = np.where(np.isfinite(codes), codes, UNLABELLED)
        for name, values in self.fields.items():
            if values.dtype.kind not in "uif":
                raise ValueError(f"{name} does not hold numbers")
        if missing := [axis for axis in "xyz" if axis not in self.fields]:
            raise ValueError(f"it has no {' or '.join(missing)} coordinate")
        check_point_count(len(self.fields["x"]))
        self.xyz = np.stack([self.fields.pop(axis) for axis in "xyz"], axis=1, dtype=np.float64)

    def __len__(self) -> int:
        return len(self.xyz)

    def marked_noise(self, learnt_codes: Collection[int] = ()) -> np.ndarray:
        """(points,) bool: those that the file marks as noise. A code that a run learns is no such mark."""
        return np.zeros(len(self), bool)

    def without(self, noise: np.ndarray) -> Points:
        """The points that have a position and are not among `noise`, (points,) bool."""
        kept = np.logical_and.reduce([~noise, *map(np.isfinite, self.xyz.T)])
        rows = slice(None) if kept.all() else kept  # a slice copies nothing
        fields = {name: values[rows] for name, values in self.fields.items()}
        return Points(self.path, self.xyz[rows], fields, self.metres_per_unit, self.geocentric, kept)

    def check_output(self, target: Path, largest_code: int) -> None:
        """Raise unless `write` can store such codes at `target` and keep everything else."""
        if target.resolve().exists() and self.path.exists() and target.resolve().samefile(self.path):
            raise ValueError(f"{target} is the input, which is never overwritten: choose another output")
        if target.suffix.lower() not in self.suffixes:
            raise ValueError(f"the output keeps the input's format, so {target} must end in {', '.join(self.suffixes)}")

    def check_dimensions(self, dimensions: Mapping[str, np.dtype], overwrite: bool) -> None:
        """Raise unless `write` can store dimensions of these names and types. `overwrite` lets it replace some."""
        for name, dtype in dimensions.items():
            if (holds := self._can_hold(name, dtype)) is None:
                continue
            if not holds:
                raise ValueError(f"{self.path} already has a dimension named {name}, which cannot hold {dtype} values")
            if not overwrite:
                raise ValueError(f"{self.path} already has a dimension named {name}: give --overwrite to replace it")

    def _can_hold(self, name: str, dtype: np.dtype) -> bool | None:
        """Whether the file's dimension of this name can take such values, or None if it has no such dimension."""
        return None

    @abstractmethod
    def write(self, target: Path, codes: np.ndarray | None, dimensions: Dimensions | None = None) -> None:
        """Write the file again with other classes.

        Args:
            target: the new file.
            codes: (points,) integers, or None to leave the classes alone. Where a code is -1, the point keeps the
                class that it has, if the file has classes.
            dimensions: further values to store, (points,) float32 or int32, by name.
        """


def match_columns(names: Iterable[str]) -> dict[str, int]:
    """The position, among a file's column names, of each column that we know."""
    plain = [re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("scalar") for name in names]
    if repeated := [axis for axis in "xyz" if plain.count(axis) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    found = {name: [plain.index(word) for word in words if word in plain] for name, words in SPELLINGS.items()}
    return {name: positions[0] for name, positions in found.items() if positions}


def check_point_count(count: int) -> None:
    if count > MAX_POINTS:
        raise ValueError(f"it declares {count:,} points, and the limit is {MAX_POINTS:,} a file")


def miscounted(declared: int, held: str) -> ValueError:
    """The error for a header whose count is wrong, where the right one is not known. `held` is such as "more"."""
    return ValueError(
        f"its header counts {declared:,} points, but it holds {held}, and does not show "
        "exactly how many: export the file again"
    )


def check_points_held(declared: int, held: int) -> None:
    """Raise unless a file holds as many points as its header says."""
    if held < declared:
        raise ValueError(f"it is damaged or cut short: it holds {held:,} of its {declared:,} points")
    if held > declared:
        raise ValueError(
            f"its header counts {declared:,} points, but it holds {held:,}: repair the count, or export the file again"
        )
