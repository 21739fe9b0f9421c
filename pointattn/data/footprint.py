"""The ground that a tile covers, as a convex polygon. Tiles may thus be turned, clipped or overlapping."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import ConvexHull, QhullError

SAMPLE_POINTS, STRAY_SHARE = 20_000, 0.03
CHUNK_POINTS = 2**13


@dataclass(frozen=True)
class Footprint:
    """A convex polygon on the map.

    Attributes:
        corners: (corners, 2), anticlockwise, in the file's units.
        lengths: (2,) the metres in a unit of x and of y.
    """

    corners: np.ndarray
    lengths: np.ndarray

    def depth(self, xy: np.ndarray) -> np.ndarray:
        """(points,): how many metres each of (points, 2) lies inside the nearest edge. It is negative outside."""
        corners = (self.corners - self.corners[0]) * self.lengths
        inward = (np.roll(corners, -1, axis=0) - corners) @ [[0, 1], [-1, 0]]
        inward /= np.linalg.norm(inward, axis=1, keepdims=True)
        offsets = (inward * corners).sum(axis=1, keepdims=True)
        chunks = np.array_split(xy, 1 + len(xy) // CHUNK_POINTS)
        return np.concatenate(
            [(inward * self.lengths @ (chunk - self.corners[0]).T - offsets).min(axis=0) for chunk in chunks]
        )

    def box(self, reach: float = 0) -> np.ndarray:
        """(2, 2): the least and the greatest x and y within `reach` metres, in the file's units."""
        return np.array([self.corners.min(axis=0), self.corners.max(axis=0)]) + [[-reach], [reach]] / self.lengths

    def can_adjoin(self, other: "Footprint") -> bool:
        """False for another unit, and for two files of one place, such as two years or two floors of a house."""
        pairs = (self, other), (other, self)
        is_stacked = any(a.depth(b.box().mean(axis=0, keepdims=True))[0] > 0 for a, b in pairs)
        return not is_stacked and np.allclose(self.lengths, other.lengths, rtol=0.01)


def find_footprint(xy: np.ndarray, lengths: np.ndarray) -> Footprint | None:
    """The hull of (points, 2) without any that lie far from the rest, or None if they cover no area."""
    if len(xy) < 3:
        return None
    sample = xy[:: 1 + len(xy) // SAMPLE_POINTS]
    low, high = np.quantile(sample, [STRAY_SHARE, 1 - STRAY_SHARE], axis=0)
    low, high = low - (high - low), high + (high - low)

    def hull(points: np.ndarray) -> Footprint:
        points = points[((low <= points) & (points <= high)).all(axis=1)]
        return Footprint(points[ConvexHull((points - low) * lengths).vertices], lengths)

    try:
        rough = hull(sample)  # only the few points outside it can be further corners
        return hull(np.concatenate([rough.corners, xy[rough.depth(xy) < 0]]))
    except (QhullError, ValueError):
        return None
