"""Heights above the terrain, from geometry alone. They carry context from far beyond a block."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import cKDTree

# In cells of one metre. Opening the lowest points by a window removes whatever is narrower than it, keeps slopes, and
# does not spread low noise as a plain minimum would.
WINDOWS = (1, 5, 15, 51)
PATCH, SPARSE_PATCH_CELLS = 512, 1000
# A cell that lies this many metres below all others in such a window holds noise.
PIT_DEPTH, PIT_WINDOW = 10.0, 9
HALO = max(WINDOWS) + PIT_WINDOW

# From a value for each cell, a window's side, and whether a cell's own value counts, the least in each cell's window.
WindowMinimum = Callable[[np.ndarray, int, bool], np.ndarray]


def occupied_cells(xyz: np.ndarray, width: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """The map's squares that hold a point, (cells, 2), sorted by x and then y, and each point's square, (points,)."""
    # NumPy is several times faster on one long column than on many short rows.
    x, y = (np.floor(xyz[:, axis] / width).astype(np.int64) for axis in (0, 1))
    x -= x.min()
    y -= y.min()
    stride = y.max() + 1
    x *= stride
    x += y
    keys, cell_of_point = distinct(x)
    return np.stack(np.divmod(keys, stride), axis=1), cell_of_point


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`np.unique(keys, return_inverse=True)` for integers from 0, without sorting them all."""
    span = int(keys.max()) + 1
    if span > 4 * len(keys):
        return pd.factorize(keys, sort=True)[::-1]
    is_used, position = np.zeros(span, bool), np.empty(span, np.int32)
    is_used[keys] = True
    used = np.flatnonzero(is_used)
    position[used] = np.arange(len(used))
    return used, position[keys].astype(np.int64)


def terrain_levels(z: np.ndarray, cells: np.ndarray, cell_of_point: np.ndarray) -> np.ndarray:
    """(cells, len(WINDOWS)): the terrain under each cell, as each window sees it."""
    lowest = np.full(len(cells), np.inf)
    np.minimum.at(lowest, cell_of_point, z)
    levels = np.empty((len(cells), len(WINDOWS)))
    # Patch by patch, so that a corridor or a stray point does not need a raster of its whole bounding box.
    tree = cKDTree(cells, balanced_tree=False)
    patches, patch_of_cell = occupied_cells(cells, PATCH)
    is_sparse = np.bincount(patch_of_cell) <= SPARSE_PATCH_CELLS
    for patch in np.flatnonzero(~is_sparse):
        near = np.array(tree.query_ball_point((patches[patch] + 0.5) * PATCH, PATCH / 2 + HALO, p=np.inf))
        inside = patch_of_cell[near] == patch
        levels[near[inside]] = _open(lowest[near], _raster_minimum(cells[near]))[inside]
    if (sparse := is_sparse[patch_of_cell]).any():
        near = np.flatnonzero(cKDTree(cells[sparse]).query(cells, p=np.inf, distance_upper_bound=HALO)[0] < HALO)
        levels[sparse] = _open(lowest[near], _pairwise_minimum(cells[near]))[sparse[near]]
    return levels


def _open(lowest: np.ndarray, minimum: WindowMinimum) -> np.ndarray:
    around = minimum(lowest, PIT_WINDOW, False)
    lowest = np.where(np.isfinite(around) & (lowest < around - PIT_DEPTH), around, lowest)
    return np.stack([-minimum(-minimum(lowest, window, True), window, True) for window in WINDOWS], axis=1)


def _raster_minimum(cells: np.ndarray) -> WindowMinimum:
    """Its time follows the area that the cells span."""
    rows, columns = (cells - cells.min(axis=0)).T
    raster = np.full((rows.max() + 1, columns.max() + 1), np.inf)

    def minimum(values: np.ndarray, window: int, with_centre: bool) -> np.ndarray:
        raster[rows, columns] = values
        footprint = np.ones((window, window), bool)
        footprint[window // 2, window // 2] = with_centre
        return ndimage.minimum_filter(raster, footprint=footprint, mode="constant", cval=np.inf)[rows, columns]

    return minimum


def _pairwise_minimum(cells: np.ndarray) -> WindowMinimum:
    """Its time follows the number of cells that share a window."""
    pairs = cKDTree(cells).query_pairs(max(WINDOWS) // 2, p=np.inf, output_type="ndarray")
    distances = np.abs(cells[pairs[:, 0]] - cells[pairs[:, 1]]).max(axis=1)

    def minimum(values: np.ndarray, window: int, with_centre: bool) -> np.ndarray:
        least = values.copy() if with_centre else np.full(len(values), np.inf)
        first, second = pairs[distances <= window // 2].T
        np.minimum.at(least, first, values[second])
        np.minimum.at(least, second, values[first])
        return least

    return minimum
