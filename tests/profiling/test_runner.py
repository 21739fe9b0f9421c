import math

import pytest
import torch
from rich.progress import Progress

from pointattn.profiling.runner import Limits, Runner
from pointattn.profiling.trial import COLD, FORWARD, WARM, Case, Site, Trial
from tests.profiling.samples import results_of, scripted_workers, timed


def trial(points=256, contender="pointattn", workload="point", **options):
    return Trial(Case(workload, 1, heads=1, points=points, width=16), contender, **options)


def run(contests, results=None, device="cpu", jobs=1, **limits):
    """One stage. A trial that is not in a list is a contest of its own."""
    results, stage = results or results_of(), [each if isinstance(each, list) else [each] for each in contests]
    Runner(results, Site(torch.device(device)), Limits(jobs, 10**9, **limits), Progress(disable=True)).run([stage])
    return results.measurements


def subjects(log, job):
    return [subject for name, subject, *_ in log if name == job]


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("pointattn.profiling.runner.time.monotonic", lambda: now[0])
    return now


def test_on_a_gpu_all_compiling_precedes_all_timing_and_tracing_comes_last(monkeypatch):
    answers = {
        "start_cold": {"first_call_ms": 4000.0, "recompiled": 0},
        "warm_up": {"first_call_ms": 900.0, "waiting": 0.9},
        "measure": timed(),
        "take_turn": timed(),
        "count_launches": {"launches": 5},
    }
    log = scripted_workers(monkeypatch, lambda job, _: dict(answers[job]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    trials = [trial(points, contender) for points in (256, 512) for contender in ("pointattn", "eager", "compile")]
    cold, *others = run([*trials, trial(mode=COLD)], device="cuda:1", jobs=3)

    jobs = [job for job, *_ in log if job != "take_turn"]
    assert jobs == ["start_cold", *["warm_up"] * 4, "ceilings", *["measure"] * 6, *["count_launches"] * 6]
    assert (cold.first_call_ms, cold.recompiled) == (4000, 0)
    assert [each.trial for each in others] == trials
    assert [(each.first_call_ms, each.launches) for each in others] == [(900, 5), (3, 5), (900, 5)] * 2
    assert {each.waiting for each in others} == {0}
    for each in trials:  # compiled code stays in the process that compiled it
        assert len({worker for _, subject, worker, _ in log if subject == each}) == 1
    workers = {worker for _, _, worker, _ in log}
    assert [job for job, _, worker, _ in log if "TRITON_CACHE_DIR" in worker.environment] == ["start_cold"]
    assert all(worker.closed and worker.environment["CUDA_VISIBLE_DEVICES"] == "6" for worker in workers)


def test_what_failed_in_company_is_tried_again_and_what_is_not_compiled_waits(monkeypatch):
    slow, crowded, plain = trial(contender="compile"), trial(contender="flex"), trial(contender="eager")
    warm_ups = {slow: {"status": "timed out"}, crowded: {"status": "out of memory"}}
    scripted_workers(monkeypatch, lambda job, subject: warm_ups[subject] if job == "warm_up" else timed())
    measurements = run([slow, crowded, plain], jobs=2)
    assert [(each.trial, each.status) for each in measurements] == [(crowded, "ok"), (plain, "ok"), (slow, "ok")]


def test_sizes_past_an_exhausted_one_are_marked_and_not_tried(monkeypatch):
    exhausted = trial(512, "eager")
    log = scripted_workers(monkeypatch, lambda _, each: {"status": "out of memory"} if each == exhausted else timed())
    others = [trial(256, "eager"), trial(1024), trial(1024, "eager", mode=FORWARD), trial(1024, "eager", "offset")]
    measurements = run([exhausted, trial(1024, "eager"), *others])
    assert [each.status for each in measurements] == ["out of memory"] * 2 + ["ok"] * 4
    assert subjects(log, "measure") == [exhausted, *others]


@pytest.mark.parametrize(
    ("answer", "status", "median_ms"),
    [({"error": math.nan}, "failed", None), ({"status": "out of memory", "note": "in float64"}, "ok", 2.0)],
)
def test_a_time_stands_unless_the_result_is_not_finite(monkeypatch, answer, status, median_ms):
    scripted_workers(monkeypatch, lambda *_: timed() | answer)
    (measurement,) = run([trial()])
    assert (measurement.status, measurement.median_ms, measurement.error) == (status, median_ms, None)


def test_no_job_may_run_past_the_time_limit(monkeypatch, clock):
    def take_a_while(job, _):
        clock[0] += 50 * (job == "measure")
        return timed()

    log = scripted_workers(monkeypatch, take_a_while)
    measurements = run([trial(256), trial(512), trial(1024)], total_seconds=100)
    assert [each.status for each in measurements] == ["ok", "ok", "not run"]
    assert log[1][-1] < 100
    assert log[-1][-1] < 50


def test_a_late_run_only_adds_the_sweeps_that_have_no_figure(monkeypatch, clock):
    def take_a_while(*_):
        clock[0] += 50
        return timed()

    scripted_workers(monkeypatch, take_a_while)
    measurements = run([trial(512), trial(256), trial(workload="offset")], hurry_seconds=45)
    assert [each.status for each in measurements] == ["ok", "not run", "ok"]


def test_a_second_attempt_that_gets_less_far_loses_nothing(monkeypatch):
    results, contest = results_of(), [trial(), trial(contender="eager")]
    for answer, kept in ((timed(5), 5), ({"status": "timed out"}, 5), (timed(4), 4)):
        scripted_workers(monkeypatch, lambda *_, answer=answer: dict(answer))
        assert [each.median_ms for each in run([contest], results)] == [kept, kept]


def test_a_stage_is_timed_before_the_next_is_compiled(monkeypatch):
    log = scripted_workers(monkeypatch, lambda job, _: {} if job == "warm_up" else timed())
    first, second = trial(contender="compile"), trial(contender="flex")
    Runner(results_of(), Site(torch.device("cpu")), Limits(2, 10**9), Progress(disable=True)).run(
        [[[first]], [[second]]]
    )
    assert [(job, each) for job, each, *_ in log if job in ("warm_up", "measure")] == [
        (job, each) for each in (first, second) for job in ("warm_up", "measure")
    ]


def test_contenders_alternate_and_a_hopeless_rival_is_timed_once(monkeypatch, clock):
    costs = {
        trial(): 1.0,
        trial(contender="sdpa-cpu"): 5.0,
        trial(contender="flex"): 9.0,
        trial(contender="eager"): 16.0,
    }
    log = scripted_workers(monkeypatch, lambda _, each: timed(costs[each]))
    measurements = run([list(costs)])
    assert subjects(log, "take_turn") == list(costs)[:3] * 3
    assert [(each.median_ms, each.calls) for each in measurements] == [(1, 4), (5, 4), (9, 4), (16, 1)]


def test_disturbed_turns_are_repeated_and_left_out(monkeypatch, clock):
    work = {"moved_bytes": 5e6, "flops": 5e9}
    answers = iter([timed(90, waiting=0.5) | work, timed(1), timed(80, waiting=0.4), timed(2), timed(3), timed(4, 0.1)])
    scripted_workers(monkeypatch, lambda *_: next(answers))
    (found,) = run([trial()])
    assert (found.low_ms, found.median_ms, found.high_ms, found.waiting) == (1.75, 2.5, 3.25, 0.1)
    assert (found.gb_per_s, found.tflop_per_s) == (2, 2)


def test_a_busy_machine_is_recorded_and_not_waited_for(monkeypatch, clock):
    def collapse(*_):
        clock[0] += 1
        return timed(600, waiting=0.5)

    log = scripted_workers(monkeypatch, collapse)
    assert [each.waiting for each in run([[trial(), trial(contender="eager")]])] == [0.5, 0.5]
    assert subjects(log, "take_turn") == [trial(), trial(contender="eager")]


def test_a_warm_start_is_a_new_process_on_the_cache_of_the_cold_one(monkeypatch):
    log = scripted_workers(monkeypatch, lambda job, _: {"first_call_ms": 5000.0 if job == "start_cold" else 400.0})
    measurements = run([[trial(size, mode=COLD), trial(size, mode=WARM)] for size in (256, 512)], threads=3)
    assert [(each.mode, each.first_call_ms) for each in measurements] == [(COLD, 5000), (WARM, 400)] * 2
    workers = [worker for _, _, worker, _ in log[:4]]
    caches = [worker.environment["NUMBA_CACHE_DIR"] for worker in workers]
    assert len(set(workers)) == 4
    assert caches[0] == caches[1] != caches[2] == caches[3]
    assert {worker.environment["OMP_NUM_THREADS"] for _, _, worker, _ in log} == {"3"}


@pytest.mark.parametrize(("stage", "kept"), [("warm_up", 0), ("measure", 1)])
def test_an_interrupt_keeps_what_was_measured_and_ends_the_workers(monkeypatch, stage, kept):
    def answer(job, subject):
        if (job, subject) == (stage, trial(512)):
            raise KeyboardInterrupt
        return {} if job == "warm_up" else timed()

    log, results = scripted_workers(monkeypatch, answer), results_of()
    with pytest.raises(KeyboardInterrupt):
        run([trial(256), trial(512), trial(1024)], results, jobs=2)
    assert len(results.measurements) == kept
    assert all(worker.closed for _, _, worker, _ in log)
