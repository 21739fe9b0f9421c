"""Time, memory and launches of any function, by the same method on every device."""

import itertools
import math
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile  # torch.profiler's wrapper spends seconds importing the compiler

from pointattn.profiling import machine

Function = Callable[[], Any]

_BLOCK_SECONDS = 0.005  # long enough to hide the wait for the device at its end
_WARM_UP_SECONDS = 0.01
_TIMING_SECONDS = 0.01
_WORKING_SHARE = 0.05  # a thread that runs less, such as the memory watchdog, holds nobody up by waiting


class Turn(NamedTuple):
    """One short spell of timing.

    Attributes:
        blocks_ms: milliseconds a call, in each block of calls.
        waiting: the largest share of the time that a working thread waited for a core, where the system tells.
    """

    first_call_ms: float
    blocks_ms: list[float]
    calls: int = 1
    waiting: float | None = None


def seconds(function: Function, device: torch.device, calls: int = 1) -> float:
    """The wall-clock time of calls made back to back, from an idle device until it is idle again."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _wait(device)
    return time.perf_counter() - start


def first_call(function: Function, device: torch.device) -> tuple[float, float | None]:
    """The milliseconds of one call, and the waiting in it as a `Turn` counts it."""
    before = machine.thread_seconds()
    elapsed = seconds(function, device)
    return 1e3 * elapsed, _waiting(before, elapsed)


def turn(function: Function, device: torch.device) -> Turn:
    """Time blocks of calls as a training loop makes them, so that Python counts whenever the device waits for it."""
    warm_up = [seconds(function, device)]
    while sum(warm_up) < _WARM_UP_SECONDS:
        warm_up.append(seconds(function, device))
    calls = math.ceil(_BLOCK_SECONDS / min(warm_up))
    blocks: list[float] = []
    before = machine.thread_seconds()
    while sum(blocks) < _TIMING_SECONDS:
        blocks.append(seconds(function, device, calls))
    waiting = _waiting(before, sum(blocks))
    return Turn(1e3 * warm_up[0], [1e3 * block / calls for block in blocks], calls * len(blocks), waiting)


def peak_bytes(function: Function, device: torch.device) -> int:
    """The most memory that one call holds at a time, its results included and its inputs not."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(profile_memory=True) as trace:
        tracemalloc.start()  # NumPy's and Numba's arrays bypass PyTorch's allocator
        try:
            function()
            outside_torch = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = [event for event in trace.kineto_results.events() if event.name() == "[memory]"]  # type: ignore[union-attr]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0)) + outside_torch


def launches(function: Function, device: torch.device) -> int:
    """The kernels, copies and fills that one call puts on a GPU; on a CPU, all operators that it calls."""
    on_gpu = device.type == "cuda"
    _wait(device)
    with profile(use_device="cuda" if on_gpu else None, use_cpu=not on_gpu, use_kineto=True) as trace:
        function()
        _wait(device)
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = trace.kineto_results.events()  # type: ignore[union-attr]
    return sum(event.device_type() == kind and not event.is_user_annotation() for event in events)


def _waiting(before: dict[str, tuple[float, float]], elapsed: float) -> float | None:
    shares = []
    for thread, (ran, waited) in machine.thread_seconds().items():
        had_run, had_waited = before.get(thread, (0, 0))
        if ran - had_run > _WORKING_SHARE * elapsed:
            shares.append((waited - had_waited) / elapsed)
    return max(shares, default=None)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
