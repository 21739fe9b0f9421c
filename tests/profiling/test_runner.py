import math

import pytest
import torch
from rich.progress import Progress

from pointattn.profiling.runner import Limits, Runner
from pointattn.profiling.trial import COLD, FORWARD, Case, Site, Trial
from tests.profiling.samples import results_of, scripted_workers

TIMED = {"median_ms": 2.0, "first_call_ms": 3.0}


def trial(points=256, contender="pointattn", workload="point", **options):
    return Trial(Case(workload, 1, heads=1, points=points, width=16), contender, **options)


def run(trials, results=None, device="cpu", jobs=1, **limits):
    results = results or results_of()
    Runner(results, Site(torch.device(device)), Limits(jobs, 10**9, **limits), Progress(disable=True)).run(trials)
    return results.measurements


def test_on_a_gpu_all_compiling_precedes_all_timing_and_tracing_comes_last(monkeypatch):
    answers = {
        "start_cold": {"first_call_ms": 4000.0, "recompiled": 0},
        "warm_up": {"first_call_ms": 900.0},
        "measure": TIMED,
        "count_launches": {"launches": 5},
    }
    log = scripted_workers(monkeypatch, lambda job, _: dict(answers[job]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    trials = [trial(points, contender) for points in (256, 512) for contender in ("pointattn", "eager", "compile")]
    cold, *timed = run([*trials, trial(mode=COLD)], device="cuda:1", jobs=3)

    jobs = [job for job, *_ in log]
    assert jobs == ["ceilings", "start_cold", *["warm_up"] * 4, *["measure"] * 6, *["count_launches"] * 6]
    assert (cold.first_call_ms, cold.recompiled) == (4000, 0)
    assert [each.trial for each in timed] == trials
    assert [(each.first_call_ms, each.launches) for each in timed] == [(900, 5), (3, 5), (900, 5)] * 2
    for each in trials:  # compiled code stays in the process that compiled it
        assert len({worker for _, subject, worker, _ in log if subject == each}) == 1
    workers = {worker for _, _, worker, _ in log}
    assert [job for job, _, worker, _ in log if "TRITON_CACHE_DIR" in worker.environment] == ["start_cold"]
    assert all(worker.closed and worker.environment["CUDA_VISIBLE_DEVICES"] == "6" for worker in workers)


def test_what_failed_in_company_is_tried_again_and_what_is_not_compiled_waits(monkeypatch):
    slow, crowded, plain = trial(contender="compile"), trial(contender="flex"), trial(contender="eager")
    warm_ups = {slow: {"status": "timed out"}, crowded: {"status": "out of memory"}}
    scripted_workers(monkeypatch, lambda job, subject: warm_ups[subject] if job == "warm_up" else dict(TIMED))
    measurements = run([slow, crowded, plain], jobs=2)
    assert [(each.trial, each.status) for each in measurements] == [(crowded, "ok"), (plain, "ok"), (slow, "ok")]


def test_sizes_past_an_exhausted_one_are_marked_and_not_tried(monkeypatch):
    exhausted = trial(512, "eager")
    log = scripted_workers(monkeypatch, lambda _, each: {"status": "out of memory"} if each == exhausted else {**TIMED})
    others = [trial(256, "eager"), trial(1024), trial(1024, "eager", mode=FORWARD), trial(1024, "eager", "offset")]
    measurements = run([exhausted, trial(1024, "eager"), *others])
    assert [each.status for each in measurements] == ["out of memory"] * 2 + ["ok"] * 4
    assert [subject for _, subject, *_ in log[1:]] == [exhausted, *others]


@pytest.mark.parametrize(
    ("answer", "status", "median_ms"),
    [({"error": math.nan}, "failed", None), ({"status": "out of memory", "note": "in float64"}, "ok", 2.0)],
)
def test_a_time_stands_unless_the_result_is_not_finite(monkeypatch, answer, status, median_ms):
    scripted_workers(monkeypatch, lambda *_: TIMED | answer)
    (measurement,) = run([trial()])
    assert (measurement.status, measurement.median_ms, measurement.error) == (status, median_ms, None)


def test_no_job_may_run_past_the_time_limit(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("pointattn.profiling.runner.time.monotonic", lambda: clock[0])

    def take_a_while(*_):
        clock[0] += 50
        return dict(TIMED)

    log = scripted_workers(monkeypatch, take_a_while)
    measurements = run([trial(256), trial(512), trial(1024)], total_seconds=100)
    assert [each.status for each in measurements] == ["ok", "ok", "not run"]
    assert log[1][-1] < 100
    assert log[2][-1] < 50


@pytest.mark.parametrize(("stage", "kept"), [("warm_up", 0), ("measure", 1)])
def test_an_interrupt_keeps_what_was_measured_and_ends_the_workers(monkeypatch, stage, kept):
    def answer(job, subject):
        if (job, subject) == (stage, trial(512)):
            raise KeyboardInterrupt
        return dict(TIMED)

    log, results = scripted_workers(monkeypatch, answer), results_of()
    with pytest.raises(KeyboardInterrupt):
        run([trial(256), trial(512), trial(1024)], results, jobs=2)
    assert len(results.measurements) == kept
    assert all(worker.closed for _, _, worker, _ in log)
