"""Whether a LAS header counts all of its file's points, by what else it says about them."""

import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import laspy
import numpy as np

from pointattn.data.cloud import check_points_held, miscounted
from pointattn.data.laz import CompressedPoints

# In stored units. A header that was never updated has bounds that are too tight, and text lies 500 times as far out.
NEARBY = 2**20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Declared:
    """What a header says about the points.

    Attributes:
        by_return: how many are first returns, second returns and so on.
        bounds: (2, 3): the least and the greatest x, y and z, in stored units.
    """

    path: Path
    count: int
    by_return: np.ndarray
    bounds: np.ndarray

    def check_surplus(self, records: laspy.PackedPointRecord, surplus: np.ndarray, is_whole: bool) -> None:
        """Raise if the bytes behind the counted points of a LAS file are further points, and not a trailer.

        Args:
            records: the counted points and the surplus.
            surplus: (records beyond the count, point size) uint8.
            is_whole: whether no bytes are left over.
        """
        filled = np.flatnonzero(surplus.any(axis=1))  # zeros are padding
        if not len(filled):
            return
        xyz = _stored_xyz(records)
        known = np.vstack([self.bounds, xyz[: self.count]])
        low, high = np.fmin.reduce(known), np.fmax.reduce(known)
        margin, beyond = np.fmax(high - low, NEARBY), xyz[self.count + filled]
        near = ((low - margin <= beyond) & (beyond <= high + margin)).all(axis=1)
        if near.all() or (not self.count and is_whole and not near.any()):
            check_points_held(self.count, self.count + int(filled[-1]) + 1)
        if near[0] or near.mean() > 0.9 or not self.count:
            raise miscounted(self.count, "more")
        if is_whole:
            log.warning(
                "%s: the %s bytes behind its points would lie far outside its bounds, so they are not read as points.",
                self.path,
                f"{surplus.size:,}",
            )

    def check_last_chunk(self, records: laspy.PackedPointRecord, possible: range, chunks: CompressedPoints) -> None:
        """Raise unless the count is the best supported of those that a LAZ file's bytes allow.

        On a regular grid a point takes far less than a byte, so neighbouring counts can give the same bytes.

        Args:
            records: the points for the greatest possible count.
        """
        support = self._support(records, possible)
        ranks = [[n for n in possible if support[n] == rank] for rank in sorted(set(support.values()), reverse=True)]
        fits = cache(chunks.encodes_alike)
        # Another encoder may end its chunks differently, and then no count fits.
        best = next(filter(None, (list(filter(fits, rank)) for rank in ranks)), ranks[0])
        if self.count not in best:
            by_returns, *_ = support[best[0]]
            exact = list(filter(fits, [n for n in possible if support[n][0]] if by_returns else possible))
            if len(exact) == 1:
                check_points_held(self.count, exact[0])
            held = "more" if self.count < best[0] else "fewer" if self.count > best[-1] else "another number"
            raise miscounted(self.count, held)
        if self.count < best[-1]:
            log.warning(
                "%s may hold a few more points than the %s that its header counts and that are read: its last "
                "points are so regular that LAZ does not show where they end.",
                self.path,
                f"{self.count:,}",
            )

    def _support(self, records: laspy.PackedPointRecord, counts: range) -> dict[int, tuple[bool, bool, bool]]:
        """For each count, whether so many points match the counts by return, reach the bounds, and keep within them."""
        xyz, returns = _stored_xyz(records), np.asarray(records["return_number"])
        extent, tally, done = np.stack([xyz[0], xyz[0]]), np.zeros(16, int), 0
        support = {}
        for count in counts:
            seen = np.vstack([extent, xyz[done:count]])
            extent = np.stack([seen.min(axis=0), seen.max(axis=0)])
            tally += np.bincount(returns[done:count], minlength=16)
            done = count
            outside = (extent - self.bounds) * [[-1], [1]]
            support[count] = (
                np.array_equal(tally[1 : len(self.by_return) + 1], self.by_return),
                bool((np.abs(outside) < 0.99).all()),  # some writers take the bounds before they round the points
                bool((outside < 0.99).all()),
            )
        return support


def _stored_xyz(records: laspy.PackedPointRecord) -> np.ndarray:
    return np.stack([records[axis] for axis in "XYZ"], axis=1)
