import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from pointattn.profiling import measure, meters
from pointattn.profiling.trial import COLD, FORWARD, STEP, Case, Site, Trial
from tests.support import DEVICE

CPU = torch.device("cpu")
MIB = 2**20


def fields_of(job, subject):
    return {name: value for update in job(subject, Site(DEVICE)) for name, value in update.items()}


def test_a_turn_leaves_out_the_warm_up(monkeypatch):
    costs, clock = iter([0.007, 0.006, 0.0055, 0.008]), [0.0]
    monkeypatch.setattr(meters.time, "perf_counter", lambda: clock[0])

    def function():
        clock[0] += next(costs)

    turn = meters.turn(function, CPU)
    assert (turn.first_call_ms, *turn.blocks_ms, turn.calls) == pytest.approx((7, 5.5, 8, 2))


@pytest.mark.parametrize("meter", [meters.turn, meters.first_call])
def test_waiting_is_that_of_the_working_thread_that_waited_most(monkeypatch, meter):
    before = {"main": (5, 5), "watchdog": (1, 1)}
    readings = iter([before, {"main": (5.9, 5.1), "new": (0.6, 0.4), "watchdog": (1.001, 1.8)}])
    monkeypatch.setattr(meters, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(meters.machine, "thread_seconds", lambda: next(readings))
    assert meter(print, CPU)[-1] == pytest.approx(0.4)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the system does not count waiting")
def test_the_system_counts_this_threads_time():
    ran, _ = meters.machine.thread_seconds()[f"/proc/self/task/{threading.get_native_id()}/schedstat"]
    assert ran == pytest.approx(time.thread_time(), abs=0.1)


def test_short_calls_are_timed_in_blocks(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(meters.time, "perf_counter", lambda: clock[0])

    def function():
        clock[0] += 2**-14

    turn = meters.turn(function, CPU)
    assert turn.blocks_ms == pytest.approx([1e3 * 2**-14] * 2)
    assert turn.calls > 100


def test_peak_memory_is_the_most_held_at_once():
    def allocate():
        first = torch.empty(8 * MIB, dtype=torch.uint8, device=DEVICE)
        torch.empty(4 * MIB, dtype=torch.uint8, device=DEVICE)
        del first
        return torch.empty(10 * MIB, dtype=torch.uint8, device=DEVICE)

    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
    assert meters.peak_bytes(allocate, DEVICE) == pytest.approx(12 * MIB, rel=0.01)


def test_peak_memory_on_a_cpu_counts_numpy():
    assert meters.peak_bytes(lambda: np.empty(MIB), CPU) == pytest.approx(8 * MIB, rel=0.01)


def test_peak_memory_on_a_cpu_counts_numba():
    numba = pytest.importorskip("numba")

    allocate = numba.njit(lambda size: np.empty(size))
    allocate(1)
    assert meters.peak_bytes(lambda: allocate(MIB), CPU) == pytest.approx(8 * MIB, rel=0.01)


def test_launches_are_counted():
    x = torch.ones(1000, device=DEVICE)
    assert meters.launches(lambda: x.neg_().neg_().neg_(), DEVICE) == 3 * meters.launches(x.neg_, DEVICE) > 0


@pytest.mark.parametrize(("mode", "tensors_moved", "passes"), [(FORWARD, 4, 1), (STEP, 11, 3)])
def test_traffic_and_arithmetic_follow_from_the_formula(mode, tensors_moved, passes):
    fields = fields_of(measure.measure, Trial(Case("channel", 2, heads=3, points=100, width=8), mode=mode))
    tensor_bytes = 2 * 3 * 100 * 8 * 4
    assert fields["input_bytes"] == 3 * tensor_bytes
    assert fields["peak_bytes"] >= fields["result_bytes"] == (4 if mode == STEP else 1) * tensor_bytes
    assert fields["moved_bytes"] == tensors_moved * tensor_bytes
    assert fields["flops"] == passes * 2 * 2 * (2 * 3 * 100 * 8 * 8)
    assert fields["error"] < 1e-5


def test_the_dense_rival_is_seen_to_hold_its_scores():
    case = Case("offset", 1, heads=1, points=2048, width=8)
    ours, dense = (fields_of(measure.measure, Trial(case, name))["peak_bytes"] for name in ("pointattn", "eager"))
    assert ours < 2048 * 2048 * 4 < dense


@pytest.mark.parametrize("suffix", ["cubin", "nbc"])
def test_a_cold_start_counts_the_kernels_that_later_sizes_add(monkeypatch, tmp_path, suffix):
    for name in measure.KERNEL_CACHES:
        monkeypatch.setenv(name, str(tmp_path))
    prepared = measure.prepared

    def compile_for_each_size(trial, site):
        (tmp_path / f"{trial.case.points}.{suffix}").touch()
        return prepared(trial, site)

    monkeypatch.setattr(measure, "prepared", compile_for_each_size)
    fields = fields_of(measure.start_cold, Trial(Case("point", 1, heads=1, points=64, width=16), "eager", COLD))
    assert fields["recompiled"] == 2
    assert fields["first_call_ms"] > 0
