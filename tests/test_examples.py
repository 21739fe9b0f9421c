import runpy

import matplotlib.image
import torch

from pointattn import tasks
from tests.support import ROOT
from tests.surveys import village, write_las


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_packed_batch(monkeypatch):
    names = run_example("packed_batch.py", monkeypatch)
    torch.testing.assert_close(names["together"], names["alone"])
    assert names["nearby"].linear_k.weight.grad.abs().sum() > 0


def test_plot_tokens(monkeypatch, tmp_path):
    names = run_example("plot_tokens.py", monkeypatch, tmp_path / "tokens.png")
    assert matplotlib.image.imread(tmp_path / "tokens.png").std() > 0.05
    assert len(names["supertoken"].unique()) > 4
    assert ((names["score"] > 0.5) == names["is_object"]).float().mean() > 0.95


def test_draw_attention(monkeypatch, tmp_path):
    names = run_example("draw_attention.py", monkeypatch, tmp_path / "attention.png")
    assert matplotlib.image.imread(tmp_path / "attention.png").std() > 0.05
    for matrix, _, _, line in names["weights"]:  # the captions say which lines sum to 1
        sums = matrix.sum(dim=1 if line == "row" else 0)
        torch.testing.assert_close(sums, torch.ones_like(sums), rtol=0, atol=1e-4)


def test_train_airborne(monkeypatch, tmp_path):
    write_las(tmp_path / "tile.las", *village())
    arguments = tmp_path, "--out", tmp_path / "run", "--steps", 1, "--size", 0.003
    run_example("train_airborne.py", monkeypatch, *arguments)
    made, shipped = (tasks.load_run(run, "cpu").config for run in (tmp_path / "run", "airborne"))
    assert (made.classes, made.fields, made.density) == (shipped.classes, shipped.fields, shipped.density)
    assert made.network | {"extent": 0} == shipped.network | {"extent": 0}
