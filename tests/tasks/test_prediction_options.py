"""Probabilities, kept classes, a dimension of its own, and clouds in memory."""

import json
import shutil

import laspy
import numpy as np
import pandas as pd
import pytest

from pointattn import tasks
from pointattn.data import read_cloud
from tests.surveys import make_las, village, write_las

XYZ, CODES = village(count=1500)


def test_probabilities_agree_with_the_classes_and_the_entropy(tmp_path, run):
    source = write_las(tmp_path / "a.las", XYZ, np.r_[7, CODES[1:]])
    codes, shares = tasks.predict(run, source, tmp_path / "b.laz", probabilities=True)
    written = laspy.read(tmp_path / "b.laz")
    assert list(written.point_format.extra_dimension_names) == ["ground", "vegetation", "building", "entropy"]
    assert np.array_equal(np.stack([written.ground, written.vegetation, written.building], 1), shares, equal_nan=True)
    assert np.isnan([*shares[0], written.entropy[0]]).all()
    assert (written.classification == codes).all()
    assert codes.tolist() == [7, *np.array([2, 5, 6])[shares[1:].argmax(axis=1)]]
    np.testing.assert_allclose(shares[1:].sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(written.entropy[1:], -(shares * np.log(shares + 1e-30)).sum(axis=1)[1:], atol=1e-6)

    with pytest.raises(ValueError, match="already has a dimension named ground: give --overwrite"):
        tasks.predict(run, tmp_path / "b.laz", tmp_path / "c.laz", probabilities=True)
    tasks.predict(run, tmp_path / "b.laz", tmp_path / "c.laz", probabilities=True, overwrite=True)
    assert (tmp_path / "c.laz").read_bytes() == (tmp_path / "b.laz").read_bytes()


def test_names_that_a_file_cannot_hold_give_way_to_the_code(tmp_path, run):
    changed = shutil.copytree(run, tmp_path / "run")
    config = json.loads((changed / "config.json").read_text())
    config["classes"] = {"bare soil": [2], "=1+1": [5], "Red": [6]}
    (changed / "config.json").write_text(json.dumps(config))
    pd.DataFrame(XYZ, columns=list("xyz")).to_csv(tmp_path / "a.csv", index=False)
    tasks.predict(changed, tmp_path / "a.csv", tmp_path / "b.csv", probabilities=True, passes=1)
    assert list(pd.read_csv(tmp_path / "b.csv"))[3:] == ["classification", "bare_soil", "class_5", "class_6", "entropy"]


@pytest.mark.parametrize("dimension", [None, "predicted"])
def test_kept_classes_stay_and_change_no_other_label(tmp_path, run, dimension):
    own = np.where(CODES == 6, 0, CODES)
    source = write_las(tmp_path / "a.las", XYZ, own)
    expected = np.where(np.isin(own, [1, 4]), own, tasks.predict(run, source, passes=1))
    codes = tasks.predict(run, source, tmp_path / "b.las", keep="1, 4", dimension=dimension, passes=1)
    written = laspy.read(tmp_path / "b.las")
    assert codes.tolist() == np.array(written[dimension or "classification"]).tolist() == expected.tolist()
    assert (written.classification == (own if dimension else expected)).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": "water"}, "as in 9,17"),
        ({"keep": [-1]}, "as in 9,17"),
        ({"dimension": "gps_time"}, "standard field"),
        ({"dimension": "Label"}, "standard field"),
        ({"dimension": "x" * 32}, "up to 31"),
        ({"dimension": "ground", "probabilities": True}, "choose another"),
        ({"margin": -1}, "margin must be"),
        ({"out": "b.las"}, "no file format"),
        ({"source": XYZ.T}, "1,500 columns"),
        ({"source": XYZ[None]}, "a row for each point"),
        ({"source": []}, "must be a folder"),
    ],
)
def test_bad_options_are_named(run, options, cause):
    with pytest.raises(ValueError, match=cause):
        tasks.predict(run, **{"source": XYZ} | options)


def test_clouds_in_memory_are_labelled_as_their_files_are(tmp_path, run):
    las = make_las(XYZ / 0.3048, np.r_[7, CODES[1:]], epsg=2263)
    las.write(tmp_path / "a.las")
    before, expected = las.points.array.tobytes(), tasks.predict(run, tmp_path / "a.las", probabilities=True)[1]
    for source in (las, cloud := read_cloud(tmp_path / "a.las")):
        assert np.array_equal(tasks.predict(run, source, probabilities=True)[1], expected, equal_nan=True)
    assert las.points.array.tobytes() == before
    assert (tasks.predict(run, las, tmp_path / "b.laz") == laspy.read(tmp_path / "b.laz").classification).all()

    table = pd.DataFrame(cloud.xyz * cloud.metres_per_unit, columns=list("XYZ")).assign(**cloud.fields)[1:]
    for source, columns in ((table, None), (table.to_records(index=False), None), (table.to_numpy(), list(table))):
        shares = tasks.predict(run, source, columns=columns, probabilities=True)[1]
        assert np.abs(shares - expected[1:]).mean() < 1e-3
