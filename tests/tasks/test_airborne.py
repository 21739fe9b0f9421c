"""The run that ships with the package."""

import shutil
import tomllib

import pytest

from pointattn import tasks
from pointattn.tasks.run import SHIPPED_RUNS
from tests.support import ROOT
from tests.surveys import village, write_las

FOLDER = SHIPPED_RUNS["airborne"]


def test_it_is_small_and_all_its_files_go_into_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["pointattn"]
    packaged = {path for pattern in patterns for path in FOLDER.parents[1].glob(pattern)}
    assert set(FOLDER.iterdir()) <= packaged
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 2_000_000


def test_it_labels_a_village_that_is_nothing_like_its_training_tiles(tmp_path):
    tile = write_las(tmp_path / "tile.las", *village(count=9000))
    scores = tasks.evaluate("airborne", tile, passes=1)
    assert list(scores["classes"]) == ["ground", "building", "other"]
    assert scores["mean_iou"] > 85  # one point in fifty has a random class


def test_a_run_of_the_same_name_in_the_working_folder_comes_first(tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "airborne").mkdir()  # a folder of tiles, say
    assert tasks.load_run("airborne").folder == FOLDER
    shutil.copytree(run, "airborne", dirs_exist_ok=True)
    assert "vegetation" in tasks.load_run("airborne").config.classes


@pytest.mark.parametrize("out", [FOLDER, "airborne"])
def test_fine_tuning_writes_neither_over_it_nor_under_its_name(tmp_path, tiles, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="another folder"):
        tasks.train(tiles, out, from_run="airborne")
