import json
import shutil

import laspy
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from pointattn import tasks
from pointattn.data import read_cloud
from pointattn.data.las import LasCloud
from pointattn.tasks.charts import USUAL_COLOURS
from tests.surveys import make_las, village, write_las

XYZ, CODES = village()


def accuracy(predicted, codes=CODES):
    return (predicted == np.where(codes == 4, 5, codes))[codes != 1].mean()


def test_an_unseen_tile_is_labelled_in_order_with_first_codes(tmp_path, run):
    source = write_las(tmp_path / "a.laz", XYZ, epsg=25831)
    codes = tasks.predict(run, source, tmp_path / "new" / "b.laz", preview=tmp_path / "b.png")
    assert set(codes) == {2, 5, 6}
    assert accuracy(codes) > 0.97
    written = laspy.read(tmp_path / "new" / "b.laz")
    assert written.points.array.tobytes() == make_las(XYZ, codes).points.array.tobytes()
    assert written.header.parse_crs().to_epsg() == 25831
    pixels = imread(tmp_path / "b.png")[..., :3]
    ground, roof = (
        np.isclose(pixels, to_rgb(USUAL_COLOURS[name]), atol=0.01).all(-1) for name in ("ground", "building")
    )
    assert ground.sum() / roof.sum() == pytest.approx((codes == 2).sum() / (codes == 6).sum(), rel=0.3)
    assert np.argwhere(roof).mean(axis=0)[0] > np.argwhere(ground).mean(axis=0)[0]  # the roof is in the south


def test_the_files_own_classes_play_no_part(tmp_path, run):
    labelled, bare = write_las(tmp_path / "a.las", XYZ, CODES), write_las(tmp_path / "b.las", XYZ)
    assert (tasks.predict(run, labelled, device="cpu") == tasks.predict(run, bare, device="cpu")).all()


def test_missing_fields_are_named_and_done_without(tmp_path, run, caplog):
    pd.DataFrame(XYZ, columns=list("xyz")).to_csv(tmp_path / "a.csv", index=False)
    tasks.predict(run, tmp_path / "a.csv", tmp_path / "b.csv")
    assert "has no returns or intensity or colour" in caplog.text
    assert accuracy(read_cloud(tmp_path / "b.csv").fields["classification"]) > 0.95


@pytest.mark.parametrize("count", [0, 1, 2, 63])
def test_tiny_tiles_get_a_label_per_point(tmp_path, run, count):
    preview = tmp_path / "b.png" if count < 2 else None
    tasks.predict(run, write_las(tmp_path / "a.las", XYZ[:count]), tmp_path / "b.laz", preview=preview)
    assert np.isin(laspy.read(tmp_path / "b.laz").classification, [2, 5, 6]).sum() == count


def test_points_all_in_one_place_get_labels(tmp_path, run):
    assert np.isin(tasks.predict(run, write_las(tmp_path / "a.las", XYZ[[0] * 1000])), [2, 5, 6]).sum() == 1000


@pytest.mark.parametrize("offset", [(0, 0, 1000), (0, 0, -1000), (100_000, 0, 0)])
def test_a_stray_point_does_not_spoil_the_rest(tmp_path, run, offset):
    codes = tasks.predict(run, write_las(tmp_path / "a.las", np.vstack([XYZ, XYZ[1] + offset])))
    assert accuracy(codes[:-1]) > 0.97


@pytest.mark.parametrize(("epsg", "metres"), [(2263, [0.3048] * 3), (4326, [55_600, 111_200, 1])])
def test_feet_and_degrees_are_labelled_as_metres_are(tmp_path, run, epsg, metres):
    xyz = (XYZ - XYZ.min(axis=0)) / metres + (10, 60, 0)
    source = write_las(tmp_path / "a.las", xyz, epsg=epsg, scales=0.001 / np.array(metres))
    assert accuracy(tasks.predict(run, source)) > 0.97


def test_a_denser_survey_is_labelled_as_well(tmp_path, run):
    xyz, codes = village(count=30_000)
    assert accuracy(tasks.predict(run, write_las(tmp_path / "a.las", xyz), passes=1), codes) > 0.97


def test_a_code_too_large_for_the_format_is_refused_before_any_work(tmp_path, run, monkeypatch):
    changed = shutil.copytree(run, tmp_path / "run")
    config = json.loads((changed / "config.json").read_text())
    config["classes"]["building"] = [64]
    (changed / "config.json").write_text(json.dumps(config))
    assert 64 in tasks.predict(changed, write_las(tmp_path / "6.las", XYZ, point_format=6), tmp_path / "fits.las")
    monkeypatch.setattr("pointattn.tasks.labeller.classify_scene", None)
    with pytest.raises(ValueError, match=r"64 does not fit .* format 3"):
        tasks.predict(changed, write_las(tmp_path / "3.las", XYZ, point_format=3), tmp_path / "b.las")
    assert not (tmp_path / "b.las").exists()


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_the_input_is_never_overwritten(tmp_path, run, link):
    out = source = write_las(tmp_path / "a.las", XYZ)
    if link:
        getattr(out := tmp_path / "b.las", link)(source)
    with pytest.raises(ValueError, match="is the input"):
        tasks.predict(run, source, out)


def test_the_input_is_not_overwritten_through_a_folder_yet_to_be_made(tmp_path, run):
    with pytest.raises(ValueError, match="is the input"):
        tasks.predict(run, write_las(tmp_path / "a.las", XYZ), tmp_path / "new" / ".." / "a.las")


def test_an_interrupted_write_leaves_the_earlier_output(tmp_path, run, monkeypatch):
    def write_half(self, target, *_):
        target.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(LasCloud, "write", write_half)
    (tmp_path / "b.las").write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        tasks.predict(run, write_las(tmp_path / "a.las", XYZ), tmp_path / "b.las", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.las", "b.las"]
    assert (tmp_path / "b.las").read_bytes() == b"earlier"


def test_a_file_that_may_be_in_feet_is_refused_until_its_units_are_given(tmp_path, run):
    xyz, codes = village(3)
    feet = write_las(tmp_path / "feet.las", xyz / 0.3048, codes)
    for command in (tasks.predict, tasks.evaluate):
        with pytest.raises(ValueError, match="may be in feet"):
            command(run, feet)
    assert tasks.evaluate(run, feet, units="feet")["mean_iou"] > 90
    assert len(tasks.predict(run, feet, units="metres")) == len(xyz)
    assert len(tasks.predict(run, write_las(tmp_path / "sparse.las", xyz[::4]))) == len(xyz) // 4
