"""Coordinates to profile on: blocks of a real cloud, or generated terrain."""

import functools
import math
from pathlib import Path

import numpy as np

# Enough for blocks that differ, and few enough that cutting one is quick.
_KEPT_POINTS = 1_000_000


def store_cloud(xyz: np.ndarray, largest: int, path: Path) -> None:
    """Save the middle of a (points, 3) cloud for `blocks`, repeated side by side if `largest` points need it."""
    if not len(xyz):
        raise ValueError("the cloud has no points")
    xyz = xyz - np.median(xyz, axis=0)
    copies = math.ceil(largest / len(xyz))
    columns = math.ceil(math.sqrt(copies))
    shifts = np.stack([*np.divmod(np.arange(copies), columns), np.zeros(copies)], axis=1) * np.ptp(xyz, axis=0)
    xyz = (shifts[:, None] + xyz).reshape(-1, 3)
    np.save(path, _nearest(xyz, np.zeros(3), min(len(xyz), max(largest, _KEPT_POINTS))))


@functools.lru_cache(maxsize=2)
def blocks(lengths: tuple[int, ...], cloud: Path | None) -> np.ndarray:
    """(sum of lengths, 3) float32: one block after another, each centred and scaled into the unit sphere."""
    random = np.random.default_rng(0)
    if cloud is None:
        parts = [_terrain(length, random) for length in lengths]
    else:
        xyz = np.load(cloud)
        parts = [_nearest(xyz, xyz[random.integers(len(xyz))], length) for length in lengths]
    parts = [part - part.mean(axis=0) for part in parts]
    return np.concatenate([part / (np.linalg.norm(part, axis=1).max() or 1) for part in parts]).astype(np.float32)


def _nearest(xyz: np.ndarray, centre: np.ndarray, count: int) -> np.ndarray:
    """The points nearest in x and y, in their given order."""
    distance = np.square(xyz[:, :2] - centre[:2]).sum(axis=1)
    return xyz[np.sort(np.argpartition(distance, count - 1)[:count])]


def _terrain(count: int, random: np.random.Generator) -> np.ndarray:
    """An airborne survey in metres, at 16 points a square metre: rolling ground, flat roofs and tree crowns."""
    x, y = random.uniform(0, math.sqrt(count) / 4, (2, count)) + random.uniform(0, 1000, (2, 1))
    ground = 2 * np.sin(x / 23) * np.cos(y / 31) + random.normal(0, 0.03, count)
    roofs = 7 * ((x % 25 < 10) & (y % 20 < 8))
    crowns = np.maximum(np.sin(x / 2.3) * np.sin(y / 2.9) - 0.6, 0) * random.uniform(0, 30, count)
    return np.stack([x, y, ground + np.where(roofs, roofs, crowns)], axis=1)
