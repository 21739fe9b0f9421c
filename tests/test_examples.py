import runpy

import matplotlib.image
import torch

from tests.support import ROOT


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
