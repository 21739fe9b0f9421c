"""Finding noise that the file does not mark, so that it is not taken for the terrain or for the top of a canopy.

Real things join up into large bodies, and noise comes singly or in small clumps. A point that is found here is still
labelled like any other, so mistaking a real point for noise costs little.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from pointattn.data.terrain import occupied_cells

# Columns are as wide as it takes to hold this many points, so that surfaces join up at any density and noise does not.
POINTS_PER_COLUMN, MIN_COLUMN_METRES = 4, 0.3

# All lengths below are in column widths. A body is a group of touching voxels that covers so many columns.
SURFACE_VOXEL, SURFACE_COLUMNS = (1, 1, 0.25), 32
FLOOR_VOXEL, FLOOR_COLUMNS = (6, 6, 1), 24
CANOPY_VOXEL, CANOPY_COLUMNS = (2, 2, 2), 16
NEAR_COLUMNS = 16
# A surface is ground if it holds the lowest point of a square of this side.
GROUND_SIDE = 64
# A real point may lie this far below a surface. One that lies at most RISE above the ground is level with it.
DEPTH, RISE = 0.5, 3
# Where the ground is farther away than GAP, it may fall by SLOPE, or by COVERED_SLOPE under a closed surface.
GAP, SLOPE, COVERED_SLOPE = 2, 0.15, 0.05
# A surface is closed if its nearest columns lie within this radius and this range of heights, and if at most this
# share of the points in a square of this side lies below it.
CLOSED_RADIUS, CLOSED_RANGE, CLOSED_SHARE, CLOSED_SIDE = 3, 1.5, 0.12, 24
# A floor is noise after all if more than this share of it lies under closed surfaces.
MAX_HIDDEN_SHARE = 0.25
SLAB_VOXELS, QUERY_POINTS = 2**19, 2**16


def surface_heights(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The heights, (points,) each, from which to take the terrain and the top of the canopy.

    They are the points' own, except that low noise is raised to the surface above it in the first, and that whatever
    floats on its own is minus infinity in the second.
    """
    z = xyz[:, 2]
    if len(xyz) < POINTS_PER_COLUMN * SURFACE_COLUMNS:
        return z, z
    width = _column_width(xyz)
    scaled = xyz / width
    low, surface = _find_low_noise(scaled)
    raised = z.copy()
    raised[low] = surface * width
    footprint = _join(scaled, CANOPY_VOXEL)[1]
    return raised, np.where(footprint >= min(CANOPY_COLUMNS, footprint.max()), z, -np.inf)


def _column_width(xyz: np.ndarray) -> float:
    width = MIN_COLUMN_METRES
    while (filled := len(xyz) / len(occupied_cells(xyz[:, :2] / width)[0])) < POINTS_PER_COLUMN:
        width *= max(1.1, (POINTS_PER_COLUMN / filled) ** 0.5)
    return width


def _find_low_noise(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the low noise among points given in column widths, and the height of the surface above each."""
    body, footprint = _join(xyz, SURFACE_VOXEL)
    in_surface = footprint >= SURFACE_COLUMNS
    rows, nothing = np.flatnonzero(~in_surface), (np.zeros(0, int), np.zeros(0))
    if len(rows) in (0, len(xyz)):
        return nothing
    bottoms = _lowest_of_columns(xyz, np.flatnonzero(in_surface), 1)
    nearest = _finder(xyz[bottoms])
    parts = np.array_split(rows, 1 + len(rows) // QUERY_POINTS)
    rows = np.concatenate([part[_rise(xyz[part], nearest(xyz[part])[1]) < -DEPTH] for part in parts])
    if not len(rows):
        return nothing
    distances, heights = nearest(xyz[rows])
    points, hidden = xyz[rows], _under_closed_surface(xyz, rows, distances, heights)

    # Alleys between roofs, and the floor of a wood, are level with the nearest ground.
    lowest = _lowest_of_columns(xyz, bottoms, GROUND_SIDE)
    ground_distances, ground_heights = _finder(xyz[bottoms[np.isin(body[bottoms], body[lowest])]])(points)
    rise, away = _rise(points, ground_heights), np.maximum(ground_distances[:, 0] - GAP, 0)
    hidden &= (rise < -DEPTH - COVERED_SLOPE * away) | (rise > RISE + COVERED_SLOPE * away)
    sunk = rise < -DEPTH - SLOPE * away

    # Water and sparse ground may lie lower still, but they form wide floors.
    floor, footprint = _join(points, FLOOR_VOXEL)
    hidden_share = (np.bincount(floor, hidden) / np.bincount(floor))[floor]
    on_floor = (footprint >= FLOOR_COLUMNS) & (hidden_share <= MAX_HIDDEN_SHARE)

    # A ramp makes a deck count as ground, and pulses pass through its gaps to the level of the land all around.
    _, land = _finder(xyz[_lowest_of_columns(xyz, bottoms, CLOSED_SIDE)])(points)
    on_land = ((np.abs(land - points[:, 2:]) < 2 * DEPTH).mean(axis=1) > 0.5) & (rise < -RISE)

    noise = (hidden | (sunk & ~on_floor)) & ~on_land
    return rows[noise], heights[noise, 0]


def _under_closed_surface(xyz: np.ndarray, rows: np.ndarray, distances: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Which of `rows`, all the points that lie below a surface, have one above them that no pulse could pass."""
    square = occupied_cells(xyz[:, :2] / CLOSED_SIDE)[1]
    share_below = np.bincount(square[rows])[square[rows]] / np.bincount(square)[square[rows]]
    height_range = np.ptp(np.quantile(heights, [0.2, 0.75], axis=1), axis=0)
    return (distances[:, -1] < CLOSED_RADIUS) & (height_range < CLOSED_RANGE) & (share_below < CLOSED_SHARE)


def _finder(bottoms: np.ndarray) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """A function from points to the distances and heights, (points, near), of the `bottoms` nearest on the map."""
    tree = cKDTree(bottoms[:, :2], balanced_tree=False)

    def nearest(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances, near = tree.query(xyz[:, :2], range(1, 1 + min(NEAR_COLUMNS, len(bottoms))))
        return distances, bottoms[near, 2]

    return nearest


def _rise(xyz: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Each point's height above the lower quartile of its `heights`, the lowest of which may be noise."""
    return xyz[:, 2] - np.quantile(heights, 0.25, axis=1)


def _lowest_of_columns(xyz: np.ndarray, rows: np.ndarray, width: float) -> np.ndarray:
    """Of `rows`, the lowest in each column."""
    column, z = occupied_cells(xyz[rows, :2] / width)[1], xyz[rows, 2]
    lowest = np.full(column.max() + 1, np.inf)
    np.minimum.at(lowest, column, z)
    is_lowest = z == lowest[column]
    chosen = np.empty(len(lowest), rows.dtype)
    chosen[column[is_lowest]] = rows[is_lowest]
    return chosen


def _join(xyz: np.ndarray, voxel: tuple[float, float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Join the voxels that hold points and touch. For each point, its body and how many columns that covers."""
    columns, keys = occupied_cells(xyz[:, :2] / voxel[:2])
    keys += (np.floor(xyz[:, 2] / voxel[2]) - np.floor(xyz[:, 2].min() / voxel[2])).astype(np.int64) * len(columns)
    voxel_of_point, keys = pd.factorize(keys)
    level, column = np.divmod(keys, len(columns))
    body = _connect(columns, column, level)
    footprint = np.bincount(pd.unique(body.astype(np.int64) * len(columns) + column) // len(columns))
    return body[voxel_of_point], footprint[body].astype(np.int32)[voxel_of_point]


def _connect(columns: np.ndarray, column: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Each voxel's body. The touching pairs take much memory, so they are found for one slab of voxels at a time."""
    body, x = np.arange(len(column), dtype=np.int32), columns[column, 0]
    edges = np.unique(np.quantile(x, np.linspace(0, 1, 2 + len(x) // SLAB_VOXELS), method="lower"))
    for low, high in zip(edges, edges[1:] if len(edges) > 1 else edges, strict=False):
        rows = np.flatnonzero((low <= x) & (x <= high))  # slabs share their edges, which joins bodies across them
        tree = cKDTree(np.column_stack([columns[column[rows]], level[rows]]), balanced_tree=False, compact_nodes=False)
        pairs = body[rows][tree.query_pairs(1, p=np.inf, output_type="ndarray")]
        links = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(body), len(body)))
        body = connected_components(links, directed=False)[1][body]
    return body
