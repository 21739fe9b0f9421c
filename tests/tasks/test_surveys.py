"""Labelling many tiles: reruns, bad tiles, the user's files, margins and ranks."""

import errno
import gc
import os
import shutil
import weakref
from functools import partial

import laspy
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread
from typer.testing import CliRunner

from pointattn import tasks, use_backend
from pointattn.cli import app
from pointattn.data import read_cloud
from pointattn.data.footprint import find_footprint
from pointattn.data.las import LasCloud
from pointattn.tasks.inference import BATCH_POINTS
from pointattn.tasks.labeller import Labeller
from pointattn.tasks.launch import Launch
from pointattn.tasks.survey import Survey
from tests.ranks import on_nodes, predict_or_die, srun_node, torchrun_node
from tests.surveys import ORIGIN, village, write_las

XYZ, CODES = village()
NAMES = ["0.laz", "1.laz", "2.laz", "3.laz"]


@pytest.fixture
def folder(tmp_path):
    """Four tiles in a row. Only those next to each other are within a margin."""
    for number, name in enumerate(NAMES):
        xyz, codes = village(number, 1200)
        write_las(tmp_path / "in" / name, xyz + np.array([30 * number, 0, 0]), codes, epsg=25831)
    return tmp_path / "in"


@pytest.fixture
def label(run, folder):
    return partial(tasks.predict, run, folder, folder.parent / "out", passes=1)


def names(paths):
    return [path.name for path in paths]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".pointattn"}


def test_a_rerun_labels_only_what_has_changed(tmp_path, folder, label):
    first = label()
    assert (names(first.labelled), first.points) == (NAMES, 4800)
    assert not list((tmp_path / "out").rglob("*.npz"))
    before = contents(tmp_path / "out")
    os.utime(folder / "2.laz")
    (tmp_path / "out/1.laz").unlink()
    assert names(label().labelled) == ["1.laz"]
    assert contents(tmp_path / "out") == before
    write_las(folder / "0.laz", *village(9, 1200), epsg=25831)
    again = label()
    assert (names(again.labelled), names(again.skipped)) == (NAMES[:2], NAMES[2:])
    assert names(label(keep=[1]).labelled) == NAMES


def test_another_run_labels_everything_again(tmp_path, run, folder, label):
    label()
    other = shutil.copytree(run, tmp_path / "run")
    assert not tasks.predict(other, folder, tmp_path / "out", passes=1).labelled
    weights = bytearray((other / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (other / "model.safetensors").write_bytes(weights)
    assert names(tasks.predict(other, folder, tmp_path / "out", passes=1).labelled) == NAMES


def test_bad_tiles_are_listed_and_stop_no_other(tmp_path, run, folder):
    (folder / "1.laz").write_bytes((folder / "1.laz").read_bytes()[:3000])
    write_las(folder / "mm.las", XYZ * 1000, scales=(1, 1, 1))
    write_las(folder / "none.las", XYZ[:0])
    result = CliRunner().invoke(app, ["predict", str(run), str(folder), "--out", str(tmp_path / "out"), "--passes=1"])
    assert result.exit_code == 1
    assert "4 labelled (3,600 points" in result.stdout
    assert "2 failed" in result.stdout
    cut, millimetres = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert "1.laz: it is cut short" in cut
    assert "--units millimetres" in millimetres
    assert sorted(contents(tmp_path / "out")) == ["0.laz", "2.laz", "3.laz", "none.las"]


def test_a_full_disk_stops_the_job(label, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LasCloud, "write", fail)
    with pytest.raises(OSError, match=r"No space left.*0\.laz"):
        label()


def test_files_of_the_users_are_replaced_only_when_asked(tmp_path, run, folder, label):
    label()
    edited = laspy.read(tmp_path / "out/0.laz")
    edited.classification[0] = 9
    edited.write(tmp_path / "out/0.laz")
    (tmp_path / "out/1.png").write_text("mine")
    (tmp_path / "single.laz").write_text("mine")
    before = contents(tmp_path / "out")
    changed, foreign = tasks.predict(run, sorted(folder.iterdir())[:2], tmp_path / "out", preview=True).failed.values()
    assert "0.laz has been changed since" in changed
    assert "1.png was not written by pointattn" in foreign
    assert contents(tmp_path / "out") == before
    assert names(label(overwrite=True).labelled) == ["0.laz"]

    single = partial(tasks.predict, run, folder / "0.laz", tmp_path / "single.laz")
    with pytest.raises(FileExistsError, match="--overwrite"):
        single()
    assert (tmp_path / "single.laz").read_text() == "mine"
    single(overwrite=True, passes=1)
    assert (single(passes=2) == laspy.read(tmp_path / "single.laz").classification).all()


def test_outputs_that_would_replace_an_input_or_each_other_are_refused(tmp_path, run, folder):
    with pytest.raises(ValueError, match="is an input"):
        tasks.predict(run, folder, folder / "new" / "..", overwrite=True)
    twin = shutil.copy(folder / "1.laz", tmp_path / "0.copc.laz")
    with pytest.raises(ValueError, match="would both be written"):
        tasks.predict(run, [folder, twin], tmp_path / "out")
    assert sorted(os.listdir(folder)) == NAMES


def test_memory_holds_only_a_few_tiles(tmp_path, run, monkeypatch):
    for number in range(9):
        write_las(tmp_path / f"in/{number}.las", XYZ[:100] + np.array([40 * number, 0, 0]), epsg=25831)
    alive, counts, prepare = weakref.WeakSet(), [], Labeller.prepare

    def counted(self, cloud, margin):
        alive.add(cloud)
        counts.append(len(alive))
        return prepare(self, cloud, margin)

    monkeypatch.setattr(Labeller, "prepare", counted)
    gc.disable()  # a tile must not wait for the collector
    try:
        assert len(tasks.predict(run, tmp_path / "in", tmp_path / "out", passes=1).labelled) == 9
    finally:
        gc.enable()
    assert max(counts) <= 3


def test_a_roof_that_fills_a_tile_is_known_from_the_ground_next_door(tmp_path, run):
    is_roof = (np.abs(XYZ[:, :2] - XYZ[CODES == 6, :2].mean(axis=0)) < 5).all(axis=1)
    write_las(tmp_path / "in/roof.las", XYZ[is_roof], CODES[is_roof])
    for name, side in (("east", 1), ("west", -1)):
        rows = side * (XYZ[:, 0] - XYZ[is_roof, 0].mean()) > 5.2
        write_las(tmp_path / f"in/{name}.las", XYZ[rows], CODES[rows])
    for margin, code in ((0, 2), (25, 6)):
        tasks.predict(run, tmp_path / "in", tmp_path / "out", margin=margin)
        assert (laspy.read(tmp_path / "out/roof.las").classification == code).mean() > 0.95

    scores = tasks.evaluate(run, tmp_path / "in", tmp_path / "scores", margin=0)
    assert [tile["overall_accuracy"] < 5 for tile in scores["tiles"]] == [False, True, False]
    assert np.sum([tile["confusion"] for tile in scores["tiles"]], axis=0).tolist() == scores["confusion"]
    red, green, _ = imread(tmp_path / "scores/errors.png")[..., :3].T
    is_wrong = red - green > 0.4
    assert is_wrong[: len(red) // 2, : red.shape[1] // 2].mean() > 0.15  # the worst tile's panel comes first
    assert is_wrong[: len(red) // 2, red.shape[1] // 2 :].mean() < 0.05
    assert tasks.evaluate(run, tmp_path / "in")["overall_accuracy"] > 95


@pytest.mark.parametrize(("angle", "overlap", "metres"), [(0, 0, 1), (0.6, 0, 1), (0, 2, 1), (0, 0, 0.3048)])
def test_a_margin_holds_each_point_nearby_once(tmp_path, run, angle, overlap, metres):
    flat = np.random.default_rng(0).uniform(0, (60, 60, 1), (9000, 3))
    turn = np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
    stored, paths = (flat @ turn + ORIGIN) / metres, []
    for x, y in np.ndindex(3, 3):
        inside = (np.abs(flat[:, :2] - (20 * x + 10, 20 * y + 10)) < 10 + overlap).all(axis=1)
        paths.append(write_las(tmp_path / f"{x}{y}.las", stored[inside], epsg=25831 if metres == 1 else 2263))
    paths.append(shutil.copy(paths[1], tmp_path / "another year.las"))
    paths.append(write_las(tmp_path / "another floor.las", read_cloud(paths[4]).xyz * (1, 1, 2) + 1, epsg=25831))
    survey = Survey(paths, tasks.load_run(run), tmp_path / "rims", None, None, 8, Launch())
    found = (survey.margin_of(paths[4]).xyz * metres - ORIGIN) @ turn.T
    distance = np.abs(found[:, :2] - 30).max(axis=1) - 10 - overlap
    expected = np.abs(flat[:, :2] - 30).max(axis=1) - 10 - overlap
    assert len(np.unique(found.round(3), axis=0)) == len(found)
    assert -1 < distance.min() < distance.max() < 8.5
    assert found[:, 2].max() < 1.01
    assert ((distance > 0) & (distance < 3)).sum() == pytest.approx(((expected > 0) & (expected < 3)).sum(), abs=8)


@given(st.integers(0, 30_000), st.integers(0, 9))
def test_a_footprint_holds_all_points_but_the_strays(count, seed):
    xy = np.random.default_rng(seed).uniform(0, (100, 30), (count + 100, 2)) + ORIGIN[:2]
    footprint = find_footprint(np.vstack([xy, [[0, 0]] * 2]), np.array([1.0, 2.0]))
    assert footprint.depth(xy).min() == pytest.approx(0, abs=1e-6)
    assert footprint.depth(ORIGIN[None, :2] + (50, 15)) == pytest.approx(27, abs=3.01)
    assert find_footprint(xy * (1, 0), np.ones(2)) is None


def test_the_number_of_threads_changes_no_bit(run, monkeypatch):
    monkeypatch.setitem(BATCH_POINTS, "cpu", 2**13)
    xyz, threads, results = village(count=20_000, side=70)[0], torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(tasks.predict(run, xyz, probabilities=True, passes=1, device="cpu")[1])
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(threads)
    assert np.array_equal(*results)


def test_ranks_finish_after_a_kill_with_the_outputs_of_one_process(tmp_path, run, folder):
    (folder / "bad.laz").write_text("no points")
    options = {"passes": 1, "probabilities": True, "device": "cpu"}
    with use_backend("torch"):
        tasks.predict(run, folder, tmp_path / "alone", **options)
    job = partial(predict_or_die, run, folder, tmp_path / "out", **options)
    errors = on_nodes(torchrun_node, [partial(job, fatal_tile="3.laz")] * 2)
    assert sum("another rank has stopped" in str(error) for error in errors) == 1
    assert not (tmp_path / "out" / "3.laz").exists()
    for summary in on_nodes(srun_node, [job] * 2):
        assert (names(summary.labelled), names(summary.skipped)) == (NAMES[3:], NAMES[:3])
        assert names(summary.failed) == ["bad.laz"]
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_ranks_without_an_address_each_do_their_share(label, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    summaries = []
    for rank in range(2):
        for name, value in srun_node(rank, 2).items():
            monkeypatch.setenv(name, value)
        summaries.append(label())
    first, second = summaries
    assert (first.labelled, second.labelled) == (second.elsewhere, first.elsewhere)
    assert len(first.labelled) == len(second.labelled) == 2
