"""SciPy's KD-tree over one cloud, made to break ties by index and to skip what is not finite."""

import numpy as np
import torch
from numpy.typing import NDArray

# Neighbours asked of the tree at once.
_CHUNK = 2**20


class Tree:
    """The points of a (points, 3) float32 cloud that can be among the first k of any search."""

    def __init__(self, xyz: NDArray, k: int) -> None:
        from scipy.spatial import KDTree  # a quarter of a second, which GPU users need not pay

        kept = _first_copies(xyz, np.flatnonzero(_finite(xyz)), k)
        self.size = len(kept)
        self.index = np.append(kept, -1)  # the tree's name for a missing neighbour is its size
        self.tree = KDTree(xyz[kept], leafsize=16, balanced_tree=False, compact_nodes=False)

    def rows(self) -> NDArray:
        """The points' indices, leaf by leaf."""
        return self.index[self.tree.indices]

    def query(self, queries: NDArray, k: int, radius: float = np.inf) -> tuple[NDArray, NDArray]:
        """The distances and indices of the k nearest within a radius, both (queries, k), ties in any order."""
        workers = min(torch.get_num_threads(), 1 + len(queries) // 1024)
        distance, found = self.tree.query(queries, k, distance_upper_bound=radius, workers=workers)
        return distance.reshape(-1, k), self.index[found.reshape(-1, k)]


def nearest(xyz: NDArray, queries: NDArray, k: int) -> tuple[NDArray, NDArray]:
    """The index and the distance of the k nearest points, both (queries, k)."""
    tree = Tree(xyz, k)
    index, distance = np.full((len(queries), k), -1), np.full((len(queries), k), np.inf, np.float32)
    is_self = tree.size == len(queries) and np.array_equal(xyz, queries)
    pending, asked = tree.rows() if is_self else _nearby_together(queries), k + 1
    while len(pending):
        unsettled = []
        for rows in _chunks(pending, asked):
            apart, found = tree.query(queries[rows], asked)
            tied = np.flatnonzero((apart[:, 1:] == apart[:, :-1]).any(1))
            found[tied] = np.take_along_axis(found[tied], np.lexsort((found[tied], apart[tied])), 1)
            index[rows], distance[rows] = found[:, :k], apart[:, :k]
            # A tie that runs to the end of the list may go on to a lower index.
            unsettled.append(rows[(apart[:, k - 1] == apart[:, -1]) & (found[:, -1] >= 0)])
        pending, asked = np.concatenate(unsettled), 2 * asked
    return index, distance


def within(xyz: NDArray, queries: NDArray, radius: float, k: int) -> tuple[NDArray, NDArray]:
    """The first k points of each ball, (queries, k), and the queries whose balls were too full to tell."""
    tree = Tree(xyz, k)
    index, crowded = np.full((len(queries), k), -1), np.zeros(len(queries), bool)
    for rows in _chunks(_nearby_together(queries), 2 * k + 1):
        _, found = tree.query(queries[rows], 2 * k + 1, radius)
        crowded[rows] = found[:, -1] >= 0
        found.view(np.uint64).sort()  # unsigned, -1 comes last
        index[rows] = found[:, :k]
    return index, np.flatnonzero(crowded)


def _finite(xyz: NDArray) -> NDArray:
    x, y, z = np.isfinite(xyz).T
    return x & y & z


def _first_copies(xyz: NDArray, rows: NDArray, k: int) -> NDArray:
    """The rows without any point's copies beyond the k-th. A tree cannot split copies, and would scan them all."""
    x, y, z = xyz[rows].view(np.uint32).T
    hashes = np.sort(x * np.uint32(0x9E3779B1) + y * np.uint32(0x85EBCA77) + z)
    if not (hashes[k + 16 :] == hashes[: -k - 16]).any():
        return rows
    rows = rows[np.lexsort((x, y, z))]
    return np.concatenate([rows[:k], rows[k:][(xyz[rows[k:]] != xyz[rows[:-k]]).any(1)]])


def _nearby_together(queries: NDArray) -> NDArray:
    """The finite queries. Many are put in a spatial order, so that one finds the last one's nodes in the cache."""
    if len(queries) < 2**15:
        return np.flatnonzero(_finite(queries))
    return Tree(queries, len(queries)).rows()


def _chunks(rows: NDArray, width: int) -> list[NDArray]:
    return np.array_split(rows, 1 + len(rows) * width // _CHUNK)
