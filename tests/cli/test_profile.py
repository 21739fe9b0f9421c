import signal
from unittest import mock

import numpy as np
import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

from pointattn.cli import app
from pointattn.profiling import report
from pointattn.profiling.results import read_json
from pointattn.profiling.runner import Limits
from pointattn.profiling.trial import COLD, Case, Trial
from tests.profiling.samples import VERSION_1, scripted_workers

TIMED = {"median_ms": 2.0, "low_ms": 1.9, "high_ms": 2.1}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke(arguments):
    return CliRunner().invoke(app, arguments)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_profile_on_a_cloud_then_plot(tmp_path):
    laspy = pytest.importorskip("laspy")
    tile = laspy.create(point_format=3)
    tile.x, tile.y, tile.z = np.random.default_rng(0).uniform(0, 30, (3, 200))
    tile.write("tile.las")
    done = invoke("profile --device cpu --operators point-bias --sizes 64,300 --rivals eager --cloud tile.las")
    assert done.exit_code == 0, done.output
    assert "CPU figures" in done.stdout

    (folder,) = (tmp_path / "pointattn-profile").iterdir()
    assert names_in(folder) == ["point-bias-float32.png", "results.csv", "results.json", "results.md"]
    results = read_json(folder / "results.json")
    assert (results.cloud, len(results.measurements)) == ("tile.las", 8)
    assert set(results.ceilings) == {"copy GB/s", "float32 TFLOP/s"}
    for each in results.measurements:
        assert 0 < each.low_ms <= each.median_ms <= each.high_ms
        assert each.peak_bytes > 0
        assert each.error < 1e-4

    assert invoke(["plot", str(folder), "--out", "again"]).exit_code == 0
    for name in ("point-bias-float32.png", "results.md"):
        assert (tmp_path / "again" / name).read_bytes() == (folder / name).read_bytes()


def test_a_small_cloud_is_enough_for_every_size_of_a_cold_start(tmp_path, monkeypatch):
    pytest.importorskip("laspy")
    (tmp_path / "tile.xyz").write_text("".join(f"{x} {x % 3} 0\n" for x in range(20)))
    stored = []
    monkeypatch.setattr(report.Runner, "run", lambda runner, _: stored.append(np.load(runner.site.cloud)))
    trials = [Trial(Case("point-bias", 1, heads=1, points=64, width=16), mode=COLD)]
    report.collect(trials, torch.device("cpu"), Limits(1, 10**9), tmp_path / "tile.xyz", tmp_path, Console(quiet=True))
    assert len(stored[0]) >= 128


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_measured(tmp_path, monkeypatch, sent):
    scripted_workers(monkeypatch, lambda _, trial: signal.raise_signal(sent) if trial.mode == "step" else dict(TIMED))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    done = invoke("profile --device cpu --operators channel --sizes 64 --out out")
    signal.signal(signal.SIGINT, previous)
    assert (done.exit_code, done.stderr) == (130, "interrupted: 2 of 4 trials are kept in out\n")
    results = read_json(tmp_path / "out" / "results.json")
    assert results.interrupted
    assert [each.mode for each in results.measurements] == ["forward", "forward"]


def test_an_interrupt_while_drawing_says_how_to_finish(tmp_path, monkeypatch):
    scripted_workers(monkeypatch, lambda *_: dict(TIMED))
    with mock.patch("matplotlib.figure.Figure.savefig", side_effect=KeyboardInterrupt):
        done = invoke("profile --device cpu --operators channel --sizes 64 --out out")
    assert (done.exit_code, done.stderr) == (130, "interrupted: the figures are kept; pointattn plot out draws them\n")
    assert names_in(tmp_path / "out") == ["results.csv", "results.json", "results.md"]


def test_targets_print_met_or_missed(monkeypatch):
    def answer(_, trial):
        return {"median_ms": 1.0 if trial.contender == "eager" else trial.case.points / 2048}

    scripted_workers(monkeypatch, answer)
    done = invoke("profile --device cpu --targets --operators offset")
    assert done.exit_code == 0, done.output
    assert "Targets: 2 met, 1 missed, 0 not measured." in done.stdout


@pytest.mark.parametrize(("broken", "status"), [("eager", 0), ("pointattn", 1)])
def test_only_our_own_failure_fails_the_command(tmp_path, monkeypatch, broken, status):
    failure = {"status": "failed", "note": "RuntimeError: [bold]no"}
    scripted_workers(monkeypatch, lambda _, trial: dict(failure if trial.contender == broken else TIMED))
    done = invoke("profile --device cpu --operators fps --sizes 64 --out out")
    assert done.exit_code == status
    assert f"{broken}: failed (RuntimeError: [bold]no)" in done.stdout
    assert "results.json" in names_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("profile --operators pointwise", "no operator 'pointwise'"),
        ("profile --model point", "no model 'point'"),
        ("profile --rivals flash", "no rival 'flash'"),
        ("profile --operators channel --rivals flex", "applies to none"),
        ("profile --sizes 1e9", "whole numbers"),
        ("profile --sizes 10,000", "whole numbers"),
        ("profile --sizes 99999999999", "points must be from 16 to 67,108,864"),
        ("profile --batch 0", "batch must be from 1"),
        ("profile --batch 60000 --sizes 60000000", "elements"),
        ("profile --sizes 1024,10000000", "too many to time"),
        ("profile --batch many", "--batch"),
        ("profile --minutes nan", "--minutes"),
        (f"profile --sizes {','.join(map(str, range(16, 3000)))}", "at most 5,000 trials"),
        ("profile --operators point --tokens 5", "queries cannot be set"),
        ("profile --operators knn --sizes 20 --neighbors 21", "as many points"),
        ("profile --dtype int8", "dtype must be one of"),
        ("profile --operators fps --packed", "no packed workload"),
        ("profile --targets --sizes 64", "its own sizes"),
        ("profile --targets --operators wca-sum", "no target"),
        ("profile --device cuda:99", "no cuda:99"),
        ("profile --device tpu", "device must be"),
        ("profile --cloud missing.las", "missing.las"),
        ("profile --cloud empty.las", "empty.las"),
        ("profile --out empty.las", "cannot write"),
        ("profile --out empty.las/below", "cannot write"),
        ("--sizes 64 profile", "No such option: --sizes"),
        ("plot missing.json", "No such file"),
        ("plot empty.las", "not JSON"),
        ("plot .", "results.json"),
        (f"plot '{VERSION_1}' --out empty.las", "cannot write"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, arguments, cause):
    (tmp_path / "empty.las").touch()
    done = invoke(arguments)
    assert done.exit_code in (1, 2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert names_in(tmp_path) == ["empty.las"]
