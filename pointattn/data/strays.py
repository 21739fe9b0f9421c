"""Finding noise that the file does not mark, so that it is not taken for the terrain or for the top of a canopy.

Real things join up into large bodies, and noise comes singly or in small clumps. A point that is found here is still
labelled like any other, so mistaking a real point for noise costs little.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from pointattn.data.terrain import distinct, occupied_cells

# Columns are as wide as it takes to hold this many points, so that surfaces join up at any density and noise does not.
POINTS_PER_COLUMN, MIN_COLUMN_METRES = 4, 0.3

# All lengths below are in column widths, and voxels are (width, height).
# A body is a group of touching voxels that covers so many columns.
SURFACE_VOXEL, SURFACE_COLUMNS = (1, 0.25), 32
FLOOR_VOXEL, FLOOR_COLUMNS = (6, 1), 24
CANOPY_VOXEL, CANOPY_COLUMNS = (2, 2), 16
SPECK_COLUMNS = 4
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
QUERY_POINTS = 2**16


def surface_heights(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The heights, (points,) each, from which to take the terrain and the top of the canopy, and a mask of the specks.

    The heights are the points' own, except that low noise is raised to the surface above it in the first, and that
    whatever floats on its own is minus infinity in the second. A speck is a floating body of very few points.
    """
    z = xyz[:, 2]
    if len(xyz) < POINTS_PER_COLUMN * SURFACE_COLUMNS:
        return z, z, np.zeros(len(z), bool)
    width = _column_width(xyz)
    scaled = xyz / width
    low, surface = _find_low_noise(scaled)
    raised = z.copy()
    raised[low] = surface * width
    footprint = _join(scaled, CANOPY_VOXEL)[1]
    floats = footprint < min(CANOPY_COLUMNS, footprint.max())
    return raised, np.where(floats, -np.inf, z), floats & (footprint <= SPECK_COLUMNS)


def _column_width(xyz: np.ndarray) -> float:
    width = MIN_COLUMN_METRES
    while (filled := len(xyz) / len(occupied_cells(xyz, width)[0])) < POINTS_PER_COLUMN:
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
    square = occupied_cells(xyz, CLOSED_SIDE)[1]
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
    # A row is so short that sorting it is several times faster than np.quantile.
    ranked, (below, share) = np.sort(heights, axis=1), divmod((heights.shape[1] - 1) / 4, 1)
    low, high = ranked[:, int(below)], ranked[:, int(below) + (share > 0)]
    return xyz[:, 2] - (low + share * (high - low))


def _lowest_of_columns(xyz: np.ndarray, rows: np.ndarray, width: float) -> np.ndarray:
    """Of `rows`, the lowest in each column."""
    points = xyz.take(rows, axis=0)
    column, z = occupied_cells(points, width)[1], points[:, 2]
    lowest = np.full(column.max() + 1, np.inf)
    np.minimum.at(lowest, column, z)
    is_lowest = z == lowest[column]
    chosen = np.empty(len(lowest), rows.dtype)
    chosen[column[is_lowest]] = rows[is_lowest]
    return chosen


def _join(xyz: np.ndarray, voxel: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Join the voxels that hold points and touch. For each point, its body and how many columns that covers."""
    columns, keys = occupied_cells(xyz, voxel[0])
    level = np.floor(xyz[:, 2] / voxel[1]).astype(np.int64)
    level -= level.min()
    levels = level.max() + 2  # the empty level on top keeps one column's voxels from touching the next column's
    keys *= levels
    keys += level
    del level
    # A stack is a run of voxels on top of each other. Its ends are keys, which sort by column and then by level.
    voxels = np.sort(keys)
    gaps = np.flatnonzero(np.diff(voxels) > 1)
    bottoms, tops = voxels[np.r_[0, gaps + 1]], voxels[np.r_[gaps, -1]]
    del voxels
    body = _connect(columns, bottoms, tops, levels)
    covered = distinct(body.astype(np.int64) * len(columns) + bottoms // levels)[0]
    body = body[_find_stacks(keys, tops, levels)]
    return body, np.bincount(covered // len(columns)).astype(np.int32)[body]


def _find_stacks(keys: np.ndarray, tops: np.ndarray, levels: int) -> np.ndarray:
    """The stack that holds each voxel. Most are their column's lowest, and need no search."""
    stack = np.flatnonzero(np.diff(tops // levels, prepend=-1))[keys // levels]
    higher = np.flatnonzero(keys > tops[stack])
    stack[higher] = tops.searchsorted(keys[higher])
    return stack


def _connect(columns: np.ndarray, bottoms: np.ndarray, tops: np.ndarray, levels: int) -> np.ndarray:
    """Each stack's body.

    A stack is linked only to the lowest that it touches in each of the eight columns around it. That finds every
    contact, because of two stacks that touch, at least one is the lowest that the other touches.
    """
    stride, column = columns[:, 1].max() + 2, bottoms // levels
    places, own = columns @ (stride, 1), np.arange(len(column), dtype=np.int32)
    links = np.empty((len(column), 8), np.int32)
    for side, step in enumerate(x * stride + y for x, y in product((-1, 0, 1), repeat=2) if x or y):
        beside = places.searchsorted(places + step).clip(max=len(places) - 1)
        is_occupied = places[beside] == places + step
        shift = (beside[column] - column) * levels
        other = tops.searchsorted(bottoms + shift - 1).clip(max=len(tops) - 1)
        touches = is_occupied[column] & (bottoms[other] <= tops + shift + 1) & (tops[other] >= bottoms + shift - 1)
        links[:, side] = np.where(touches, other, own)
    graph = csr_array((np.ones(links.size), links.ravel(), 8 * np.arange(len(links) + 1)), shape=(len(links),) * 2)
    return connected_components(graph, directed=False)[1]
