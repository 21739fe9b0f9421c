"""A cloud as a network takes it: local metres, and features that mean the same in every survey."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pointattn.data.cloud import Points
from pointattn.data.strays import surface_heights
from pointattn.data.terrain import WINDOWS, occupied_cells, terrain_levels
from pointattn.data.units import local_metres

HEIGHTS = len(WINDOWS) + 1
MAX_HEIGHT, NOISE_REACH = 300.0, 10.0
# In metres: how far under the terrain the network sees noise, and how far over the canopy it sees a speck.
NOISE_DEPTH, SPECK_HEIGHT = 2.0, 3.0
MAX_EXTENT = 1e8

# The columns of a file behind each optional input, and the number of features made of them. Zeros mean "unknown".
FIELD_COLUMNS = {
    "returns": ("return_number", "number_of_returns"),
    "intensity": ("intensity",),
    "colour": ("red", "green", "blue"),
}
FIELD_WIDTHS = {"returns": 3, "intensity": 1, "colour": 3}


@dataclass(frozen=True)
class Scene:
    """One file, ready to be cut into blocks.

    Attributes:
        xyz: (points, 3) float64, in metres from the scene's median.
        features: (points, channels) float16: HEIGHTS heights and depths in metres, then the fields.
        density: points per occupied square metre.
    """

    xyz: np.ndarray
    features: np.ndarray
    density: float


class Margin(NamedTuple):
    """Points of other files around a tile.

    Attributes:
        xyz: (points, 3) float64, as stored.
        fields: (points, channels) float16, from `encode_fields`. Each file's values are scaled on their own.
        distance: (points,) in metres from the tile.
    """

    xyz: np.ndarray
    fields: np.ndarray
    distance: np.ndarray


def fields_of(cloud: Points) -> list[str]:
    """The optional inputs that a cloud has. LAS files hold zeros where nothing was recorded."""
    return [
        field
        for field, names in FIELD_COLUMNS.items()
        if all(name in cloud.fields for name in names)
        and cloud.fields[names[-1]][np.isfinite(cloud.fields[names[-1]])].any()
    ]


def field_channels(fields: Sequence[str]) -> dict[str, slice]:
    """Where each field lies among a scene's features."""
    ends = HEIGHTS + np.cumsum([FIELD_WIDTHS[field] for field in fields], dtype=int)
    return {field: slice(end - FIELD_WIDTHS[field], end) for field, end in zip(fields, ends.tolist(), strict=True)}


def feature_count(fields: Sequence[str]) -> int:
    return HEIGHTS + sum(FIELD_WIDTHS[field] for field in fields)


def make_scene(
    cloud: Points,
    fields: Sequence[str],
    units: str | None = None,
    *,
    find_noise: bool = True,
    margin: Margin | None = None,
) -> Scene:
    """Describe at least one point, followed by the points of its `margin` if there is one."""
    if margin is not None:
        xyz = local_metres(replace(cloud, xyz=np.concatenate([cloud.xyz, margin.xyz])), units)
    else:
        xyz = local_metres(cloud, units)
    if (reach := max(xyz.max(), -xyz.min())) > MAX_EXTENT:
        raise ValueError(f"{cloud.path} has a point {reach:.3g} m from the others, and the limit is {MAX_EXTENT:.0e} m")
    bottoms, tops, is_speck = surface_heights(xyz) if find_noise else (xyz[:, 2], xyz[:, 2], None)
    # Noise stays among the inputs, so that it is labelled, but from far away it would sway a small block.
    xyz[:, 2] = xyz[:, 2].clip(tops[np.isfinite(tops)].min() - NOISE_REACH, tops.max() + NOISE_REACH)
    cells, cell_of_point = occupied_cells(xyz)
    features = np.zeros((len(xyz), feature_count(fields)), np.float16)
    levels = terrain_levels(bottoms, cells, cell_of_point)
    for channel, level in enumerate(levels.T):
        features[:, channel] = np.clip(xyz[:, 2] - level[cell_of_point], 0, MAX_HEIGHT)
    # The depth below the top tells a wall under its roof from a bush of the same height.
    top = np.full(len(cells), -np.inf)
    np.maximum.at(top, cell_of_point, tops)
    features[:, HEIGHTS - 1] = np.clip(top[cell_of_point] - xyz[:, 2], 0, MAX_HEIGHT)
    del bottoms, tops
    if is_speck is not None:
        # Even a few metres of noise can sway a flat block. The features keep the heights that were found above.
        np.maximum(xyz[:, 2], levels[cell_of_point, 0] - NOISE_DEPTH, out=xyz[:, 2])
        ceiling = np.maximum(top, levels[:, -1])[cell_of_point[is_speck]] + SPECK_HEIGHT
        xyz[is_speck, 2] = np.minimum(xyz[is_speck, 2], ceiling)
    features[: len(cloud), HEIGHTS:] = encode_fields(cloud, fields)
    if margin is not None:
        features[len(cloud) :, HEIGHTS:] = margin.fields
    return Scene(xyz, features, len(xyz) / len(cells))


def encode_fields(cloud: Points, fields: Sequence[str]) -> np.ndarray:
    """(points, channels) float16. Fields that the cloud lacks, and values that are not finite, are left at zero."""
    encoded, present = np.zeros((len(cloud), feature_count(fields) - HEIGHTS), np.float16), fields_of(cloud)
    for field, channels in field_channels(fields).items():
        if field in present:
            columns = [cloud.fields[name] for name in FIELD_COLUMNS[field]]
            known = np.logical_and.reduce([np.isfinite(column) for column in columns])
            if known.any():
                rows = slice(None) if known.all() else known  # a slice copies nothing
                values = ENCODERS[field](*(column[rows] for column in columns))
                encoded[rows, channels.start - HEIGHTS : channels.stop - HEIGHTS] = values
    return encoded


def _encode_returns(number: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Whether a return is its pulse's only one, the last of several, or an earlier one."""
    return np.stack([count == 1, (count > 1) & (number >= count), (count > 1) & (number < count)], axis=1)


def _encode_intensity(intensity: np.ndarray) -> np.ndarray:
    """The rank within the file, from -1 to 1: every survey has a scale of its own."""
    level, _ = pd.factorize(intensity, sort=True)
    counts = np.bincount(level)
    return ((2 * counts.cumsum() - counts) / len(level) - 1).astype(np.float32)[level, None]


def _encode_colour(*channels: np.ndarray) -> np.ndarray:
    """From -1 to 1, whether the file counts to 1, to 255 or to 65,535."""
    colour = np.stack(channels, axis=1, dtype=np.float32)
    return colour * (2 / (np.abs(colour).max() or 1)) - 1


ENCODERS: dict = {"returns": _encode_returns, "intensity": _encode_intensity, "colour": _encode_colour}
