import json
import shlex
import shutil

import laspy
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from pointattn.cli import app
from tests.surveys import village, write_las


def invoke(command):
    return CliRunner().invoke(app, shlex.split(command))


@pytest.fixture
def desk(tmp_path, monkeypatch, tiles, run):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiles, "tiles")
    for name in ("trained", "newer", "cut", "other"):
        shutil.copytree(run, name)
    (tmp_path / "newer/config.json").write_text('{"format_version": 2}')
    (tmp_path / "cut/model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-9])
    save_file({"weight": torch.ones(1)}, "other/model.safetensors")
    (tmp_path / "cut.laz").write_bytes(write_las(tmp_path / "tile.laz", *village()).read_bytes()[:9000])
    (tmp_path / "empty.las").touch()
    (tmp_path / "bare.xyz").write_text("1 2 3\n4 5 6\n")
    return tmp_path


def test_from_tiles_to_a_labelled_tile(desk):
    options = "--steps 2 --points 128 --option width=8 --option tokens=4 --option hard=True --fields intensity"
    trained = invoke(f"train tiles --classes [red]=2,tall=4+5+6 --out run --device cpu {options}")
    assert trained.exit_code == 0, trained.output
    assert "smaller size" in trained.stderr
    config = json.loads((desk / "run/config.json").read_text())
    assert (config["network"]["tokens"], config["network"]["hard"], config["fields"]) == ([4], True, ["intensity"])

    table = invoke("evaluate run tile.laz").stdout
    scores = json.loads((desk / "run/evaluation/scores.json").read_text())
    assert f"mIoU {scores['mean_iou']:.1f}" in table
    assert "[red]" in table
    assert "Points not scored: 60 of other classes" in table

    assert invoke("predict run tile.laz --out labelled.laz --preview").exit_code == 0
    assert set(laspy.read("labelled.laz").classification) <= {2, 4}
    assert (desk / "labelled.png").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train missing", "missing: No such file"),
        ("train empty.las", "is empty"),
        ("train tiles cut.laz", "cut short"),
        ("train bare.xyz", "has no labels"),
        ("train tiles --classes a=8,b=9", "hold the codes 1, 2, 4, 5, 6"),
        ("train tiles --model pointnet", "3dlst"),
        ("train tiles --option depth=3", "width"),
        ("train tiles --option width=1000000", "parameters"),
        ("train tiles --points 1000000000", "points must be"),
        ("train tiles --batch-size 0", "batch size must be"),
        ("train tiles --steps 5 --epochs 5", "not both"),
        ("train tiles --epochs 10000000 --points 64", "steps must be"),
        ("train tiles --learning-rate nan", "learning rate must be"),
        ("train tiles --device tpu", "device must be"),
        ("train tiles --units yards", "units must be"),
        ("train tiles --out tile.laz/run", "cannot write"),
        ("train tiles --out trained", "another training"),
        ("evaluate tiles trained", "not a run folder"),
        ("evaluate newer tiles", "format version is 2"),
        ("evaluate trained missing", "No such file"),
        ("evaluate trained tiles --out tile.laz", "cannot write"),
        ("predict cut tile.laz --out b.laz", "damaged or cut short"),
        ("predict other tile.laz --out b.laz", "another network"),
        ("predict trained cut.laz --out b.laz", "cut short"),
        ("predict trained tiles --out b.laz", "is a folder"),
        ("predict trained trained/curves.png --out b.laz", "name ends in"),
        ("predict trained tile.laz --out b.ply", "must end in .las"),
        ("predict trained tile.laz --out empty.las/b.laz", "cannot write"),
        ("predict trained tile.laz --out b.laz --passes 1000000", "passes must be"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(desk, command, cause):
    before = set(desk.rglob("*"))
    result = invoke(command)
    assert result.exit_code == 1
    (line,) = result.output.splitlines()
    assert cause in line
    assert set(desk.rglob("*")) == before


def test_every_command_takes_the_names_of_columns(desk):
    xyz, codes = village(count=600, side=15)
    np.savetxt("numbered.csv", np.column_stack([np.arange(600), xyz, codes]), "%d,%.2f,%.2f,%.2f,%d")
    small = "--steps 1 --points 128 --option width=8 --option tokens=4"
    for command in (f"train numbered.csv {small}", "evaluate run numbered.csv", "predict run numbered.csv --out b.csv"):
        assert "looks like point numbers" in invoke(command).output
        assert invoke(f"{command} --columns id,x,y,z,label").exit_code == 0
    assert (np.loadtxt("b.csv", delimiter=",")[:, :4] == np.loadtxt("numbered.csv", delimiter=",")[:, :4]).all()


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("predict trained tile.laz --out out/b.laz", "b.laz"),
        ("predict trained tile.laz --out out/b.las", "b.las"),
        ("evaluate trained tile.laz --out out", "errors.png"),
        ("train few.csv --out out --steps 1 --points 128 --option width=8 --validation 0", "checkpoint.pt"),
    ],
)
def test_a_full_disk_is_named_with_the_file_and_leaves_no_part(desk, command, file):
    resource = pytest.importorskip("resource")
    np.savetxt("few.csv", np.column_stack(village(count=64, side=5)), delimiter=",", header="x,y,z,label")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        result = invoke(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.stderr.splitlines()[-1] == f"error: out/{file}: cannot write this file (File too large)"
    assert {path.name for path in (desk / "out").iterdir()} <= {"config.json"}
