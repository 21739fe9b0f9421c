"""Coordinates in feet or degrees, brought to metres."""

import numpy as np

from pointattn.data.cloud import Cloud

UNITS = ("metres", "feet", "degrees")
FOOT = 0.3048
METRES_PER_DEGREE = 111_195.0


def degree_lengths(xyz: np.ndarray) -> np.ndarray:
    """Metres per degree of longitude and of latitude where the points lie, and 1 for their heights."""
    latitude = np.median(xyz[:, 1]) if len(xyz) else 0.0
    return np.array([METRES_PER_DEGREE * np.cos(np.radians(latitude)), METRES_PER_DEGREE, 1.0])


def within_degrees(xyz: np.ndarray) -> bool:
    return bool((np.abs(xyz[:, :2]) <= (360, 90)).all())


def local_metres(cloud: Cloud, units: str | None = None) -> np.ndarray:
    """(points, 3) float64: metres from the cloud's median. `units` overrides what the file says."""
    units = "metres" if units == "meters" else units
    if cloud.geocentric:
        raise ValueError(f"{cloud.path} has geocentric coordinates, in which z does not point up: project it first")
    if units is not None and units not in UNITS:
        raise ValueError(f"units must be one of {', '.join(UNITS)}; got {units!r}")
    if units == "degrees" and not within_degrees(cloud.xyz):
        raise ValueError(f"{cloud.path}: its x and y are too large to be longitude and latitude")
    local = cloud.xyz - np.median(cloud.xyz, axis=0)
    if units is not None:
        local *= degree_lengths(cloud.xyz) if units == "degrees" else FOOT if units == "feet" else 1.0
    elif cloud.metres_per_unit is not None:
        local *= cloud.metres_per_unit
    elif within_degrees(cloud.xyz) and 0 < 20 * np.ptp(local[:, :2]) < min(np.ptp(local[:, 2]), 20):
        raise ValueError(
            f"{cloud.path} names no coordinate system, and is so much taller than wide that x and y look like "
            "degrees. Say which they are with --units degrees or --units metres"
        )
    return local
