"""Heights above the terrain, from geometry alone. They carry context from far beyond a block."""

import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial import cKDTree

# In cells of one metre. Opening the lowest points by a window removes whatever is narrower than it, keeps slopes, and
# does not spread low noise as a plain minimum would.
WINDOWS = (1, 5, 15, 51)
PATCH = 512
# A cell that lies this many metres below all others in such a window holds noise.
PIT_DEPTH, PIT_WINDOW = 10.0, 9
HALO = max(WINDOWS) + PIT_WINDOW


def occupied_cells(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The square metres that hold a point, (cells, 2), and each point's among them, (points,)."""
    grid = np.floor(xyz[:, :2]).astype(np.int64)
    grid -= grid.min(axis=0)
    stride = grid[:, 1].max() + 1
    cell_of_point, keys = pd.factorize(grid[:, 0] * stride + grid[:, 1])
    return np.stack(np.divmod(keys, stride), axis=1), cell_of_point


def terrain_levels(z: np.ndarray, cells: np.ndarray, cell_of_point: np.ndarray) -> np.ndarray:
    """(cells, len(WINDOWS)): the terrain under each cell, as each window sees it."""
    lowest = np.full(len(cells), np.inf)
    np.minimum.at(lowest, cell_of_point, z)
    levels = np.empty((len(cells), len(WINDOWS)))
    # Patch by patch, so that a corridor or a stray point does not need a raster of its whole bounding box.
    tree = cKDTree(cells, balanced_tree=False)
    patches = cells // PATCH
    for patch in pd.DataFrame(patches).drop_duplicates().to_numpy():
        near = np.array(tree.query_ball_point((patch + 0.5) * PATCH, PATCH / 2 + HALO, p=np.inf))
        inside = (patches[near] == patch).all(axis=1)
        levels[near[inside]] = _open(cells[near], lowest[near])[inside]
    return levels


def _open(cells: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    rows, columns = (cells - cells.min(axis=0)).T
    raster = np.full((rows.max() + 1, columns.max() + 1), np.inf)
    raster[rows, columns] = lowest
    empty = np.isinf(raster)
    others = np.arange(PIT_WINDOW**2).reshape(PIT_WINDOW, -1) != PIT_WINDOW**2 // 2
    around = ndimage.minimum_filter(raster, footprint=others, mode="constant", cval=np.inf)
    raster = np.where(np.isfinite(around) & (raster < around - PIT_DEPTH), around, raster)
    levels = []
    for window in WINDOWS:
        eroded = np.where(empty, -np.inf, ndimage.minimum_filter(raster, window, mode="nearest"))
        levels.append(ndimage.maximum_filter(eroded, window, mode="nearest")[rows, columns])
    return np.stack(levels, axis=1)
