import math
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
from pointattn.profiling.sweep import DEFAULT_WORKLOADS
from pointattn.profiling.trial import COLD, Case, Trial
from tests.profiling.samples import VERSION_1, results_of, scripted_workers, timed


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
    done = invoke(
        "profile --device cpu --operators point-bias --sizes 64,300 --rivals eager --cloud tile.las --threads 1"
    )
    assert done.exit_code == 0, done.output
    assert ", 1 thread;" in done.stdout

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
    stages = [[[Trial(Case("point-bias", 1, heads=1, points=64, width=16), mode=COLD)]]]
    report.collect(
        results_of(),
        stages,
        torch.device("cpu"),
        Limits(1, 10**9),
        tmp_path / "tile.xyz",
        tmp_path,
        Console(quiet=True),
    )
    assert len(stored[0]) >= 128


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_measured(tmp_path, monkeypatch, sent):
    scripted_workers(monkeypatch, lambda _, trial: signal.raise_signal(sent) if trial.mode == "step" else timed())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    done = invoke("profile --device cpu --operators channel --sizes 64 --out out --jobs 1")
    signal.signal(signal.SIGINT, previous)
    assert (done.exit_code, done.stderr) == (130, "interrupted: 2 trials are kept in out\n")
    results = read_json(tmp_path / "out" / "results.json")
    assert results.interrupted
    assert [each.mode for each in results.measurements] == ["forward", "forward"]


def test_an_interrupt_while_drawing_says_how_to_finish(tmp_path, monkeypatch):
    scripted_workers(monkeypatch, lambda *_: timed())
    with mock.patch("matplotlib.figure.Figure.savefig", side_effect=KeyboardInterrupt):
        done = invoke("profile --device cpu --operators channel --sizes 64 --out out --jobs 1")
    assert (done.exit_code, done.stderr) == (130, "interrupted: the figures are kept; pointattn plot out draws them\n")
    assert names_in(tmp_path / "out") == ["results.csv", "results.json", "results.md"]


def test_the_default_run_summarizes_attention_sampling_and_search(monkeypatch):
    scripted_workers(monkeypatch, lambda _, trial: timed(1.0 if trial.contender == "pointattn" else 3.0))
    monkeypatch.setattr(report.charts, "draw", lambda *_: [])
    done = invoke("profile --device cpu --jobs 1 --out out")
    assert done.exit_code == 0, done.output
    lines = done.stdout.splitlines()
    assert [line.split()[0] for line in lines if "3.00x" in line] == list(DEFAULT_WORKLOADS)
    assert {"fps", "knn"} < set(DEFAULT_WORKLOADS)
    assert max(map(len, lines[1:-2])) <= 80
    assert len(lines) <= 24


@pytest.mark.parametrize(
    ("device", "options", "limits"),
    [("cpu", "", (math.inf, 50)), ("cuda", "", (300, math.inf)), ("cpu", "--sizes 64", (math.inf, math.inf))],
)
def test_only_the_default_run_limits_its_time_unasked(monkeypatch, device, options, limits):
    monkeypatch.setattr("pointattn.backend.choose_device", lambda _: torch.device(device))
    monkeypatch.setattr(report.machine, "describe", lambda *_: {})
    monkeypatch.setattr(Limits, "of", lambda *_: Limits(1, 10**9))
    with mock.patch.object(report, "collect") as collect:
        invoke(f"profile {options}")
    given = collect.call_args.args[3]
    assert (given.total_seconds, given.hurry_seconds) == limits


TARGETS = "profile --device cpu --targets --operators offset --jobs 1 --threads 1"


def answer_targets(job, trial):
    if trial.mode in ("cold", "warm"):
        return {"first_call_ms": 2000.0}
    return timed(1.0 if trial.contender == "pointattn" else 2.5)


def test_targets_print_met_or_missed(monkeypatch):
    scripted_workers(monkeypatch, answer_targets)
    done = invoke(TARGETS)
    assert done.exit_code == 0, done.output
    assert "Targets: 6 met, 3 missed, 0 not measured." in done.stdout


def test_targets_are_saved_as_they_go_and_a_second_call_measures_only_the_rest(tmp_path, monkeypatch):
    def crash_at_the_packs(job, trial):
        if trial.case.packed:
            raise RuntimeError("the power failed")
        return timed(waiting=0.5) if trial.case.points == 3000 else answer_targets(job, trial)

    scripted_workers(monkeypatch, crash_at_the_packs)
    assert invoke(f"{TARGETS} --out out").exit_code == 1
    first = read_json(tmp_path / "out" / "results.json")
    assert first.interrupted
    assert [each.outcome for each in first.verdicts] == ["missed", *["not measured"] * 8]

    log = scripted_workers(monkeypatch, answer_targets)
    done = invoke(f"{TARGETS} --resume out")
    assert "Targets: 6 met, 3 missed, 0 not measured." in done.stdout
    second = read_json(tmp_path / "out" / "results.json")
    assert not second.interrupted
    assert second.measurements[:3] == first.measurements[:3]
    assert len({each.trial for each in second.measurements}) == len(second.measurements)
    assert not {each.trial for each in first.measurements[:3]} & {trial for _, trial, *_ in log}

    monkeypatch.setattr(report.machine, "__version__", "9.9")
    refused = invoke(f"{TARGETS} --resume out")
    assert "cannot be resumed: its pointattn was" in refused.stderr
    assert read_json(tmp_path / "out" / "results.json") == second


@pytest.mark.parametrize(("broken", "status"), [("eager", 0), ("pointattn", 1)])
def test_only_our_own_failure_fails_the_command(tmp_path, monkeypatch, broken, status):
    failure = {"status": "failed", "note": "RuntimeError: [bold]no"}
    scripted_workers(monkeypatch, lambda _, trial: dict(failure) if trial.contender == broken else timed())
    done = invoke("profile --device cpu --operators fps --sizes 64 --out out --jobs 1")
    assert done.exit_code == status
    assert f"{broken}: failed (RuntimeError: [bold]no)" in " ".join(done.stdout.split())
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
        ("profile --operators ball-query --packed", "no packed workload"),
        ("profile --operators knn --sizes 20 --packed", "as many points"),
        ("profile --threads 0", "--threads"),
        ("profile --threads 99999", "--threads can be at most"),
        ("profile --resume missing", "results.json"),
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
