"""Training reads its tiles from the disk, so that their number does not matter."""

import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn.data.scene import HEIGHTS, Scene
from pointattn.data.training_tiles import arrange_tile
from pointattn.tasks import preparation
from pointattn.tasks.problems import scene_problem
from tests.surveys import village, write_las

HOW = preparation.Preparation(None, ["returns"], None, None, True, points=128, density=30, validation=0)


def problem_of(data, folder):
    return scene_problem([data], HOW, folder, fields="shared", exact_density=False, seed=0)


def test_ten_times_the_tiles_take_less_than_twice_the_memory(tmp_path, tiles):
    problem_of(tiles, tmp_path / "warm")
    peaks = []
    for count in (1, 10):
        (folder := tmp_path / str(count)).mkdir()
        for number in range(count):
            shutil.copy(tiles / "1.laz", folder / f"{number}.laz")
        tracemalloc.start()
        problem_of(folder, folder / "prepared")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_tiles_with_different_codes_share_one_list_of_classes(tmp_path):
    xyz, codes = village(count=1000, side=15)
    for code in (3, 9):  # each tile has the ground, and one class that the other lacks
        flat = np.column_stack([xyz[:, :2], np.where(codes == 6, code, 0)])
        write_las(tmp_path / f"{code}.las", flat, np.where(codes == 6, code, 2))
    problem = problem_of(tmp_path, tmp_path / "prepared")
    assert list(problem.classes) == ["2", "3", "9"]
    blocks = [problem.samples[number] for number in range(30)]
    labels, heights = torch.cat([b["labels"] for b in blocks]), torch.cat([b["features"][:, 3] for b in blocks])
    ground, low, high = (heights[labels == label].median() for label in range(3))
    assert ground < low < high


def test_a_prepared_tile_is_reused_until_its_file_changes(tmp_path, monkeypatch):
    tile = write_las(tmp_path / "a.las", *village())
    before = problem_of(tile, tmp_path / "prepared").checksum
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "read_cloud", lambda *_: pytest.fail("the file was read again"))
        assert problem_of(tile, tmp_path / "prepared").checksum == before
    os.utime(write_las(tile, *village(seed=1)), (1, 1))
    assert problem_of(tile, tmp_path / "prepared").checksum != before


@given(st.integers(1, 3000), st.sampled_from([0.0, 0.1, 0.5]), st.sampled_from([0.5, 3, 30]))
def test_every_point_is_either_trained_on_or_held_out(count, validation, density):
    random = np.random.default_rng(count)
    scene = Scene(random.uniform(0, 20, (count, 3)), np.zeros((count, HEIGHTS), np.float16), density=8)
    labels = random.integers(0, 3, count).astype(np.int16)
    arrays = arrange_tile(scene, labels, points=128, density=density, validation=validation)
    training, held_out = (set(arrays[name][..., 0].flat) for name in ("xyz", "validation_xyz"))
    assert training.isdisjoint(held_out)
    assert training | held_out == set(scene.xyz[:, 0])
    assert len(training) == arrays["training_points"]
    assert (np.diff(arrays["labels"].ravel()[arrays["by_class"]]) >= 0).all()
