"""What every file format is read into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pointattn.data.classes import UNLABELLED

MAX_POINTS = 500_000_000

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


class Cloud(ABC):
    """The points of one file, in the file's order, and the means to write that file again with new classes.

    Attributes:
        xyz: (points, 3) float64, as stored.
        fields: (points,) arrays: those of intensity, return_number, number_of_returns, red, green, blue and
            classification that the file has.
        metres_per_unit: along x, y and z, or None if the file does not say.
        geocentric: whether the axes are the Earth's, so that z does not point up.
    """

    suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, path: Path, columns: Mapping[str, Any]) -> None:
        self.path = path
        self.geocentric = False
        self.metres_per_unit: np.ndarray | None = None
        self.fields = {name: np.asarray(column) for name, column in columns.items()}
        if "classification" in self.fields and self.fields["classification"].dtype.kind == "f":
            self.fields["classification"] = np.nan_to_num(self.fields["classification"], nan=UNLABELLED)
        for name, values in self.fields.items():
            if values.dtype.kind not in "uif":
                raise ValueError(f"{name} does not hold numbers")
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                row = int(np.argmin(np.isfinite(values)))
                raise ValueError(f"{name} of point {row + 1} is {values[row]}")
        if missing := [axis for axis in "xyz" if axis not in self.fields]:
            raise ValueError(f"it has no {' or '.join(missing)} coordinate")
        check_point_count(len(self.fields["x"]))
        self.xyz = np.stack([self.fields.pop(axis) for axis in "xyz"], axis=1, dtype=np.float64)

    def __len__(self) -> int:
        return len(self.xyz)

    def check_output(self, target: Path, largest_code: int) -> None:
        """Raise unless `write` can store such codes at `target` and keep everything else."""
        if target.resolve().exists() and target.resolve().samefile(self.path):
            raise ValueError(f"{target} is the input, which is never overwritten: choose another output")
        if target.suffix.lower() not in self.suffixes:
            raise ValueError(f"the output keeps the input's format, so {target} must end in {', '.join(self.suffixes)}")

    @abstractmethod
    def write(self, target: Path, codes: np.ndarray) -> None:
        """Write the file again with `codes`, (points,) integers, as its classification."""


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
