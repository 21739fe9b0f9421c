"""Coordinates in other units, brought to metres."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointattn.data.cloud import Cloud, Points
from pointattn.data.terrain import occupied_cells

FOOT = 0.3048
METRES_PER_DEGREE = 111_195.0
LENGTHS = {"metres": 1.0, "feet": FOOT, "centimetres": 0.01, "millimetres": 0.001}
UNITS = (*LENGTHS, "degrees")
# No survey is so sparse that most of its points are alone in a square of this side, unless it is a small excerpt.
LONELY_SIDE, EXCERPT_POINTS = 5.0, 2000

log = logging.getLogger(__name__)


def degree_lengths(xyz: np.ndarray) -> np.ndarray:
    """Metres per degree of longitude and of latitude where the points lie, and 1 for their heights."""
    latitude = np.median(xyz[:, 1]) if len(xyz) else 0.0
    return np.array([METRES_PER_DEGREE * np.cos(np.radians(latitude)), METRES_PER_DEGREE, 1.0])


def within_degrees(xyz: np.ndarray) -> bool:
    return bool((np.abs(xyz[:, :2]) <= (360, 90)).all())


def check_units(units: str | None) -> str | None:
    """The name of a unit as `UNITS` spells it."""
    units = units and units.replace("meters", "metres")
    if units is not None and units not in UNITS:
        raise ValueError(f"units must be one of {', '.join(UNITS)}; got {units!r}")
    return units


def unit_lengths(xyz: np.ndarray, metres_per_unit: np.ndarray | None, units: str | None) -> np.ndarray:
    """(3,): the metres in a unit of each axis, from the user's `units`, or else from the file's, or else 1."""
    if (units := check_units(units)) is not None:
        return degree_lengths(xyz) if units == "degrees" else np.full(3, LENGTHS[units])
    return np.ones(3) if metres_per_unit is None else metres_per_unit


def local_metres(cloud: Cloud | Points, units: str | None = None) -> np.ndarray:
    """(points, 3) float64: metres from the cloud's median. `units` overrides what the file says."""
    units = check_units(units)
    if cloud.geocentric:
        raise ValueError(f"{cloud.path} has geocentric coordinates, in which z does not point up: project it first")
    if units == "degrees" and not within_degrees(cloud.xyz):
        raise ValueError(f"{cloud.path}: its x and y are too large to be longitude and latitude")
    local = cloud.xyz - [np.median(column) for column in cloud.xyz.T]
    if units is not None or cloud.metres_per_unit is not None:
        local *= unit_lengths(cloud.xyz, cloud.metres_per_unit, units)
    elif within_degrees(cloud.xyz) and 0 < 20 * np.ptp(local[:, :2]) < min(np.ptp(local[:, 2]), 20):
        raise ValueError(
            f"{cloud.path} names no coordinate system, and is so much taller than wide that x and y look like "
            "degrees. Say which they are with --units degrees or --units metres"
        )
    return local


def check_metres(path: Path, xyz: np.ndarray, run_density: float, block_points: int) -> None:
    """Raise if a file that names no unit is too sparse to be in metres, which is all that gives other units away."""
    if len(xyz) >= EXCERPT_POINTS and _density(xyz / LONELY_SIDE) < 1.5:
        raise ValueError(
            f"{path} names no unit, and as metres its points would lie over {LONELY_SIDE:.0f} m apart, so it may be in "
            "feet, centimetres or millimetres. Say which with --units millimetres, for example, or --units metres"
        )
    if len(xyz) < block_points or (as_metres := _density(xyz)) > run_density / 2:
        return
    if (as_feet := _density(xyz * FOOT)) < 2 * run_density:
        raise ValueError(
            f"{path} names no unit, and may be in feet: that makes {as_feet:.1f} points per square metre and "
            f"metres make {as_metres:.1f}, where the run is trained for {run_density:.1f}. "
            "Say which with --units feet or --units metres"
        )


def report_assumed_metres(paths: Sequence[Path]) -> None:
    if paths:
        subject = name_files(paths, "names", "name")
        log.warning("%s no unit, so metres are assumed. If that is wrong, give another, such as --units feet.", subject)


def name_files(paths: Sequence[Path], singular: str, plural: str) -> str:
    """The start of a sentence about one or more files, up to its verb."""
    return f"{paths[0]} {singular}" if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more {plural}"


def _density(xyz: np.ndarray) -> float:
    return len(xyz) / len(occupied_cells(xyz)[0])
