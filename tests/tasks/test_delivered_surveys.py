"""Surveys as they are delivered: with noise, overlapping strips, unknown values and no unit."""

import laspy
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from pointattn import tasks
from pointattn.data import read_cloud
from pointattn.data.scene import HEIGHTS, Scene
from pointattn.tasks import charts
from tests.surveys import CLASSES, TINY, in_strips, make_las, samples_of, village, with_noise, write_las

pytestmark = pytest.mark.usefixtures("few_charts")
XYZ, CODES = village()
ONE_STEP = TINY | {"steps": 1, "validation": 0}


def with_marked_points(path):
    """The village, with low and high noise and withheld ground among its points. Returns the file and those rows."""
    marked = np.arange(len(XYZ) + 60) % 51 == 0
    xyz, codes = np.empty((len(marked), 3)), np.empty(len(marked), int)
    xyz[~marked], codes[~marked] = XYZ, CODES
    xyz[marked], codes[marked] = XYZ[:60] + np.tile([-0.4, 3, -0.2], 20)[:, None] * (0, 0, 1), np.tile([7, 18, 2], 20)
    las = make_las(xyz, codes)
    las.withheld = marked & (codes == 2)
    las.write(path)
    las.points = las.points[~marked]
    las.write(path.with_stem("clean"))
    return path, marked


def test_marked_points_keep_their_class_and_change_no_other(tmp_path, run):
    path, marked = with_marked_points(tmp_path / "a.las")
    codes = tasks.predict(run, path, tmp_path / "b.laz")
    assert (laspy.read(tmp_path / "b.laz").classification == codes).all()
    assert codes[marked].tolist() == [7, 18, 2] * 20
    assert (codes[~marked] == tasks.predict(run, tmp_path / "clean.las")).all()
    scores = tasks.evaluate(run, path)
    assert scores["confusion"] == tasks.evaluate(run, tmp_path / "clean.las")["confusion"]
    assert scores["skipped"] == {"noise": 60, "no_position": 0, "other_class": 60}


def test_training_leaves_marked_points_out_unless_it_learns_their_code(tmp_path, caplog):
    path, _ = with_marked_points(tmp_path / "a.las")
    marked, clean = (
        tasks.train(file, tmp_path / file.stem, **ONE_STEP).config for file in (path, tmp_path / "clean.las")
    )
    assert marked == clean
    assert "class 7 and 18 are left out as noise" in caplog.text
    poles = tasks.train(path, tmp_path / "poles", classes="ground=2,pole=7", **ONE_STEP)
    scores = tasks.evaluate(poles, path, passes=1)
    assert (scores["classes"]["pole"]["count"], scores["skipped"]["noise"]) == (20, 40)


def test_a_file_of_noise_alone_passes_through(tmp_path, run):
    path = write_las(tmp_path / "a.las", XYZ[:9], np.full(9, 7))
    tasks.predict(run, path, tmp_path / "b.las")
    assert (tmp_path / "b.las").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("heights", "clump"), [((-8, -1), 1), ((-70, 100), 1), ((-70, 100), 6), ((-20, 20), 6)])
def test_unmarked_noise_costs_the_real_points_little(tmp_path, run, heights, clump):
    clean = tasks.evaluate(run, write_las(tmp_path / "a.las", XYZ, CODES))
    noisy = tasks.evaluate(run, write_las(tmp_path / "b.las", *with_noise(XYZ, CODES, heights, clump)))
    assert noisy["count"] == clean["count"]
    assert noisy["mean_iou"] > clean["mean_iou"] - 2


@pytest.mark.usefixtures("few_charts")
def test_overlapping_strips_are_labelled_as_one_is(tmp_path, tiles):
    # Only a third of the blocks have strips, so the shared run's 100 steps are too few to learn them reliably.
    run = tasks.train(tiles, tmp_path / "run", classes=CLASSES, steps=300, **TINY).folder
    assert tasks.evaluate(run, write_las(tmp_path / "a.las", *in_strips(XYZ, CODES, 5)))["mean_iou"] > 95


@pytest.mark.parametrize(("density", "most"), [(3, 0.6), (3000, 0.06)])
def test_training_sees_layers_whose_heights_agree_with_them(tmp_path, monkeypatch, density, most):
    monkeypatch.setattr("pointattn.data.scene_samples.TILT", 0)
    plane = Scene(XYZ * (1, 1, 0), np.zeros((len(XYZ), HEIGHTS), np.float16), density)
    samples = samples_of(plane, 0 * CODES, tmp_path, density=density, validation=0)
    blocks = [samples[number] for number in range(40)]
    layered = [block for block in blocks if block["xyz"][:, 2].any()]
    assert 6 < len(layered) < 22
    assert most / 3 < max(np.ptp(block["xyz"][:, 2].numpy()) for block in layered) < most
    for block in layered:
        order = block["xyz"][:, 2].argsort()
        assert (block["features"][order, 0].diff() > -1e-5).all()
        assert (block["features"][order, HEIGHTS - 1].diff() < 1e-5).all()


def test_unknown_values_leave_the_rest_alone(tmp_path, run):
    table = pd.DataFrame(XYZ, columns=list("xyz")).assign(intensity=np.arange(len(XYZ)) % 97.0, label=CODES)
    table.loc[[5, 6], "intensity"] = np.nan, np.inf
    table.drop(7).to_csv(tmp_path / "without.csv", index=False)
    table.loc[7, ["x", "label"]] = np.nan, 99
    table.to_csv(tmp_path / "a.csv", index=False)
    codes = tasks.predict(run, tmp_path / "a.csv", tmp_path / "b.csv", preview=tmp_path / "b.png")
    assert (read_cloud(tmp_path / "b.csv").fields["classification"] == codes).all()
    assert codes[7] == 99
    assert (np.delete(codes, 7) == tasks.predict(run, tmp_path / "without.csv")).all()
    assert tasks.evaluate(run, tmp_path / "a.csv", passes=1)["skipped"]["no_position"] == 1
    assert tasks.train(tmp_path / "a.csv", tmp_path / "run", classes=CLASSES, **ONE_STEP).config.fields == ["intensity"]


def test_every_task_says_when_it_assumes_metres(tmp_path, run, caplog):
    bare, tagged = write_las(tmp_path / "a.las", XYZ, CODES), write_las(tmp_path / "b.las", XYZ, CODES, epsg=25831)
    for path, units, said in ((bare, None, 3), (bare, "metres", 0), (tagged, None, 0)):
        caplog.clear()
        tasks.train(path, tmp_path / f"{path.stem} {units}", units=units, **ONE_STEP)
        tasks.evaluate(run, path, units=units, passes=1)
        tasks.predict(run, path, units=units, passes=1)
        assert caplog.text.count("metres are assumed. If that is wrong, give another, such as --units feet") == said


def test_millimetres_are_refused_until_they_are_named(tmp_path, run):
    path = write_las(tmp_path / "a.las", XYZ * 1000, CODES, scales=(1, 1, 1))
    with pytest.raises(ValueError, match="--units millimetres"):
        tasks.train(path, tmp_path / "run", **ONE_STEP)
    with pytest.raises(ValueError, match="--units millimetres"):
        tasks.predict(run, path)
    assert tasks.evaluate(run, path, units="millimetres")["mean_iou"] > 90


def test_a_tile_in_feet_among_training_tiles_in_metres_is_refused(tmp_path, tiles):
    with pytest.raises(ValueError, match=r"feet\.las names no unit, and may be in feet"):
        tasks.train([tiles, write_las(tmp_path / "feet.las", XYZ / 0.3048, CODES)], tmp_path / "run", **ONE_STEP)


def test_the_preview_has_map_coordinates_and_whole_labels(tmp_path, run, monkeypatch):
    figures, figure_class = [], charts.Figure
    monkeypatch.setattr(charts, "Figure", lambda **options: figures.append(figure_class(**options)) or figures[0])
    feet = XYZ / 0.3048
    path = write_las(tmp_path / "a.las", feet, epsg=2263)
    tasks.predict(run, path, preview=tmp_path / "a.png", passes=1)
    (axes,) = figures[0].axes
    edges = np.transpose([axes.get_xlim(), axes.get_ylim()])
    np.testing.assert_allclose(edges, [feet[:, :2].min(axis=0), feet[:, :2].max(axis=0)], rtol=0, atol=6)
    picture = imread(tmp_path / "a.png")
    assert (picture[[0, -1]] == 1).all()
    assert (picture[:, [0, -1]] == 1).all()
