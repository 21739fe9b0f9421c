"""Time, memory and launches of any function, by the same method on every device."""

import itertools
import math
import time
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler import profile  # torch.profiler's wrapper spends seconds importing the compiler

Function = Callable[[], Any]

_BLOCK_SECONDS = 0.005  # long enough to hide the wait for the device at its end
_WARM_UP_SECONDS = 0.02
_TIMING_SECONDS = 0.05
_FEWEST_BLOCKS = 3


class Timing(NamedTuple):
    """Milliseconds a call: the median and the quartiles."""

    median_ms: float
    low_ms: float
    high_ms: float
    calls: int


def seconds(function: Function, device: torch.device, calls: int = 1) -> float:
    """The wall-clock time of calls made back to back, from an idle device until it is idle again."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _wait(device)
    return time.perf_counter() - start


def timing(function: Function, device: torch.device) -> Timing:
    """Time blocks of calls as a training loop makes them, so that Python counts whenever the device waits for it.

    The function should have been called once already.
    """
    warm_up = [seconds(function, device)]
    while sum(warm_up) < _WARM_UP_SECONDS:
        warm_up.append(seconds(function, device))
    calls = math.ceil(_BLOCK_SECONDS / min(warm_up))
    blocks = warm_up if len(warm_up) == 1 else []  # for so slow a function the first call was warm-up enough
    while len(blocks) < _FEWEST_BLOCKS or sum(blocks) < _TIMING_SECONDS:
        blocks.append(seconds(function, device, calls))
    median, low, high = np.quantile(np.array(blocks) * 1e3 / calls, [0.5, 0.25, 0.75]).tolist()
    return Timing(median, low, high, calls * len(blocks))


def peak_bytes(function: Function, device: torch.device) -> int:
    """The most memory that one call holds at a time, its results included and its inputs not."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(profile_memory=True) as trace:
        tracemalloc.start()  # NumPy's arrays bypass PyTorch's allocator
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


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
