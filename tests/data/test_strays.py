"""Unmarked noise leaves the other points' heights as they were, and real hollows are not taken for it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from pointattn.data.in_memory import as_cloud
from pointattn.data.scene import make_scene
from pointattn.data.strays import _join, surface_heights
from pointattn.data.terrain import occupied_cells, terrain_levels
from tests.surveys import ORIGIN, village, with_noise


def levels(xyz):
    cells, cell_of_point = occupied_cells(xyz)
    return terrain_levels(surface_heights(xyz)[0], cells, cell_of_point)[cell_of_point]


def field(density, side=40):
    return np.random.default_rng(0).uniform(0, (side, side, 0.05), (int(density * side**2), 3))


@given(
    st.sampled_from([(-8, -1), (-70, 100), (-5, -5)]),
    st.sampled_from([1, 5, 20]),
    st.sampled_from([0, 0.2]),
    st.integers(0, 99),
)
def test_two_per_cent_of_noise_does_not_move_the_terrain(heights, clump, slope, seed):
    xyz, codes = village(count=13_500)
    noisy = with_noise(xyz, codes, heights, clump, seed)[0] - ORIGIN
    noisy[:, 2] += slope * noisy[:, 0]
    moved = np.abs(levels(noisy)[: len(xyz)] - levels(noisy[: len(xyz)])) > 0.5
    assert moved[codes != 4].mean() < 0.02


def test_high_noise_is_no_canopy_but_a_wire_and_a_tree_are():
    xyz, codes = village(count=13_500)
    wire = np.linspace((0, 16, 9), (30, 16, 9), 90)
    noisy = with_noise(xyz, codes, (15, 100), 5, 0)[0] - ORIGIN
    tops = np.isfinite(surface_heights(np.vstack([noisy, wire]))[1])
    assert not tops[len(xyz) : len(noisy)].any()
    assert tops[len(noisy) :].all()
    assert tops[: len(xyz)].mean() > 0.99


def test_the_network_sees_scattered_noise_near_the_surface_and_all_else_in_place():
    xyz, codes = village(count=13_500)
    wire = np.linspace((0, 16, 9), (30, 16, 9), 90)
    noisy = with_noise(xyz, codes, (-70, 100), 1, 0)[0] - ORIGIN
    points = np.vstack([noisy, wire])
    seen = make_scene(as_cloud(points, None), [], "metres").xyz
    moved = seen[:, 2] - points[:, 2]
    seen[:, 2] -= np.median(moved)
    is_real = np.r_[np.ones(len(xyz), bool), np.zeros(len(noisy) - len(xyz), bool), np.ones(len(wire), bool)]
    assert np.isclose(moved, np.median(moved))[is_real].mean() > 0.999
    low, high = np.quantile(seen[~is_real, 2] - np.median(points[: len(xyz)][codes == 2, 2]), [0.1, 0.75])
    assert -3 < low < high < 4


HOLLOWS = {
    "pit": lambda x, y: 3 * (np.hypot(x - 20, y - 20) < 3),
    "ditch": lambda x, y: 1.5 * (np.abs(x - y) < 0.8),
    "v-shaped ditch": lambda x, y: np.maximum(2 - np.abs(x - 20), 0),
    "sunken road": lambda x, y: 6 * (np.abs(x - 20) < 2),
}


@pytest.mark.parametrize("depth", HOLLOWS.values(), ids=HOLLOWS)
def test_a_real_hollow_stays_terrain(depth):
    xyz = field(15)
    xyz[:, 2] -= depth(xyz[:, 0], xyz[:, 1])
    hollow = xyz[:, 2] < -0.5
    assert (surface_heights(xyz)[0] == xyz[:, 2])[hollow].mean() > 0.97


def test_sparse_ground_under_a_wood_stays_terrain():
    ground, crowns = field(0.6), field(15)
    crowns[:, 2] = 15 - np.random.default_rng(1).exponential(1, len(crowns))
    xyz = np.vstack([ground, crowns])
    assert (surface_heights(xyz)[0][: len(ground)] == ground[:, 2]).mean() > 0.97


def test_an_alley_between_roofs_stays_terrain():
    xyz = field(15)
    alley = (np.abs(xyz[:, 0] - 20) < 0.4) & (np.abs(xyz[:, 1] - 20) < 1)
    xyz[(np.abs(xyz[:, :2] - 20) < 10).all(axis=1) & ~alley, 2] += 8
    assert (surface_heights(xyz)[0] == xyz[:, 2])[alley].all()


@given(st.integers(1, 400), st.sampled_from([1, 3, 9, 40]), st.integers(0, 99))
def test_bodies_are_the_groups_of_touching_voxels(count, side, seed):
    voxels = np.random.default_rng(seed).integers(0, (side, side, 14), (count, 3))
    filled = np.zeros((side, side, 14), bool)
    filled[*voxels.T] = True
    expected = ndimage.label(filled, np.ones((3, 3, 3)))[0][*voxels.T]
    body, footprint = _join(voxels - 7.5, (1, 1))
    assert ((body[:, None] == body) == (expected[:, None] == expected)).all()
    assert footprint.tolist() == [len(set(map(tuple, voxels[expected == own, :2]))) for own in expected]


def test_working_in_parts_changes_nothing(monkeypatch):
    xyz = with_noise(*village(count=13_500), (-20, 20))[0] - ORIGIN
    whole = surface_heights(xyz)
    monkeypatch.setattr("pointattn.data.strays.QUERY_POINTS", 200)
    np.testing.assert_array_equal(surface_heights(xyz), whole)
