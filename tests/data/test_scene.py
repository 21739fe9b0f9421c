from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn.data import read_cloud, terrain
from pointattn.data.blocks import MIN_POINTS, block_inputs, partition
from pointattn.data.scene import HEIGHTS, Scene, fields_of, make_scene
from pointattn.data.training_tiles import validation_area
from tests.surveys import make_las, samples_of, village

FIELDS = ["returns", "intensity", "colour"]


def read_points(path):
    cloud = read_cloud(path)
    return cloud.without(cloud.marked_noise())


def heights(xyz):
    cells, cell_of_point = terrain.occupied_cells(xyz)
    return xyz[:, 2:] - terrain.terrain_levels(xyz[:, 2], cells, cell_of_point)[cell_of_point]


def hillside():
    """A point per square metre on a slope of 1 in 5, with a roof 6 m above it, and the roof's rows."""
    xy = np.mgrid[:120, :120].reshape(2, -1).T + 0.5
    roof = (np.abs(xy - 60) < 5).all(axis=1)
    return np.column_stack([xy, xy[:, 0] / 5 + 6 * roof]), roof


def test_heights_see_a_roof_but_not_the_slope_or_low_noise():
    xyz, roof = hillside()
    found = heights(xyz)[:, 2]
    assert ((found[roof] > 3.9) & (found[roof] < 6.1)).all()
    assert np.abs(found[~roof & (xyz[:, 0] < 110)]).max() < 1e-9
    xyz[:, 2] = 6 * roof
    xyz[1, 2] -= 50  # in a corner, where every wide window holds it
    assert (heights(xyz)[2:, 2:] == 6 * roof[2:, None]).all()


@pytest.mark.parametrize("sparse_cells", [0, 300])
def test_heights_do_not_depend_on_the_patches_or_on_a_distant_point(monkeypatch, sparse_cells):
    xyz = hillside()[0] + np.random.default_rng(0).normal(0, 0.3, (120 * 120, 3))
    whole = heights(xyz)
    monkeypatch.setattr(terrain, "PATCH", 32)
    monkeypatch.setattr(terrain, "SPARSE_PATCH_CELLS", sparse_cells)
    assert (heights(np.vstack([xyz, [5e6, -5e6, 0]]))[:-1] == whole).all()


@given(st.integers(0, 99), st.integers(1, 900), st.sampled_from([20, 200]))
def test_scattered_cells_get_the_heights_that_a_raster_gives(seed, count, side):
    xyz = np.random.default_rng(seed).uniform(0, (side, side, 40), (count, 3))
    with mock.patch.object(terrain, "SPARSE_PATCH_CELLS", 0):
        expected = heights(xyz)
    assert (heights(xyz) == expected).all()


def test_scattered_points_need_no_raster_of_their_area(monkeypatch):
    monkeypatch.setattr(terrain, "ndimage", None)
    assert np.isfinite(heights(np.random.default_rng(0).uniform(0, 25_000, (5000, 3)))).all()


def test_an_unknown_value_is_zero_and_moves_no_other(tmp_path):
    make_las(*village()).write(tmp_path / "a.las")
    points = read_points(tmp_path / "a.las")
    expected = make_scene(points, FIELDS).features[:, HEIGHTS:]
    for row, name in enumerate(("number_of_returns", "intensity", "green")):
        points.fields[name] = np.where(np.arange(len(points)) == row, np.nan, points.fields[name])
    expected[0, :3] = expected[1, 3] = expected[2, 4:] = 0
    np.testing.assert_allclose(make_scene(points, FIELDS).features[:, HEIGHTS:], expected, rtol=0, atol=1e-3)


def test_features_do_not_depend_on_a_surveys_scales(tmp_path):
    las = make_las(*village())
    las.write(tmp_path / "a.las")
    las.intensity = las.intensity**2
    las.red, las.green, las.blue = las.red * 256, las.green * 256, las.blue * 256
    las.write(tmp_path / "b.las")
    first, second = (make_scene(read_points(tmp_path / name), FIELDS).features for name in ("a.las", "b.las"))
    assert (first == second).all()
    assert (first[:, HEIGHTS:].std(axis=0)[[0, 2, 3, 4]] > 0.4).all()


def test_fields_of_zeros_count_as_missing(tmp_path):
    las = make_las(*village())
    las.red = las.green = las.blue = las.intensity = np.zeros(len(las), int)
    las.write(tmp_path / "a.las")
    cloud = read_points(tmp_path / "a.las")
    assert fields_of(cloud) == ["returns"]
    assert not make_scene(cloud, FIELDS).features[:, -4:].any()


@given(st.integers(1, 20_000), st.integers(64, 2000), st.floats(0.1, 20), st.sampled_from([0, 1, 100]))
def test_blocks_cover_every_point_at_about_the_size_asked(total, points, thinning, width):
    blocks = partition(torch.rand(total, 2) * torch.tensor([width, 1]), points, thinning, seed=0)
    assert blocks.unique().tolist() == list(range(total))
    assert max(MIN_POINTS, min(total, 0.7 * points)) <= blocks.shape[1] <= 1.5 * points
    assert blocks.numel() < max(total + len(blocks), MIN_POINTS * len(blocks) + 1)


@pytest.mark.parametrize(("thinning", "side"), [(1, 1 / 8), (4, 1 / 4)])
def test_blocks_are_compact_and_thinning_widens_them(thinning, side):
    xy = torch.rand(64_000, 2)
    low, high = xy[partition(xy, 1000, thinning, seed=0)].aminmax(dim=1)
    assert (high - low).prod(dim=1).sqrt().tolist() == pytest.approx([side] * 64, rel=0.1)


def test_a_block_keeps_survey_precision_and_tames_a_stray_point():
    xyz = torch.zeros(100, 3, dtype=torch.float64) + 4841948
    xyz[1, 0] += 0.03
    xyz[2, 2] += 1000
    local, _ = block_inputs(xyz, torch.zeros(100, HEIGHTS))
    assert local[1, 0].item() == pytest.approx(0.03, rel=1e-6)
    assert local[2, 2] == 20


def test_a_point_far_astray_leaves_a_block_within_the_span_of_a_voxel_grid():
    xyz = 20 * torch.rand(2, 200, 3, dtype=torch.float64)
    xyz[0, 0, 0] += 80_000
    local, _ = block_inputs(xyz, torch.zeros(2, 200, HEIGHTS))
    assert 1000 < local[0, 0, 0] < 4000
    torch.testing.assert_close(local[:, 1:].diff(dim=1), xyz[:, 1:].diff(dim=1).float())


def test_training_blocks_never_touch_the_validation_area(tmp_path):
    xyz, _ = village()
    scene = Scene(xyz, np.zeros((len(xyz), HEIGHTS), np.float16), density=3)
    labels = np.zeros(len(xyz), np.int16)
    held_out = validation_area(scene, labels, 0.1)
    assert held_out.sum() == 300
    assert np.ptp(xyz[held_out, :2], axis=0).prod() < 0.15 * 30 * 30
    scene.features[held_out] = 100
    samples = samples_of(scene, labels, tmp_path, density=3, validation=0.1)
    assert all(samples[number]["features"].max() < 1 for number in range(50))
    assert torch.cat([batch["features"].flatten() for batch in samples.validation_batches(4)]).min() > 1


def test_a_dense_partly_labelled_scene_is_thinned_and_validated(tmp_path):
    xyz, _ = village(count=27_000)
    scene = Scene(xyz, np.zeros((len(xyz), HEIGHTS), np.float16), density=30)
    labels = np.where(xyz[:, 0] < np.quantile(xyz[:, 0], 0.35), 0, -1).astype(np.int16)
    samples = samples_of(scene, labels, tmp_path, density=3, validation=0.1)
    assert samples.validation_batches(4)
    areas = [np.ptp(samples[number]["xyz"][:, :2].numpy(), axis=0).prod() for number in range(20)]
    assert 0.7 < np.median(areas) / (256 / 3) < 2.5
