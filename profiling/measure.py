"""The jobs that a worker does. Each yields what it learns as it goes, the dearest first."""

import functools
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pointattn.backend import triton_obstacle
from pointattn.profiling import meters
from pointattn.profiling.call import prepared
from pointattn.profiling.trial import DTYPES, Case, Site, Trial, is_ours
from pointattn.profiling.workload import EAGER
from pointattn.profiling.workloads import GEOMETRY, WORKLOADS

Fields = Iterator[dict[str, Any]]

# The largest matrix of scores for which the float64 formula is run.
_EXACT_PAIRS = {"cpu": 2**24, "cuda": 2**29}
_EXACT_CLOUDS = 256  # of a pack, which the formula takes cloud by cloud
# The variable that moves each compiler's cache, and the files that hold a kernel there.
KERNEL_CACHES = {"TRITON_CACHE_DIR": "*.cubin", "NUMBA_CACHE_DIR": "*.nbc"}


def warm_up(trial: Trial, site: Site) -> Fields:
    """Compile whatever the trial needs."""
    _load_pytorch(site.device)
    with prepared(trial, site) as call:
        first_call_ms, waiting = meters.first_call(call, site.device)
        yield {"first_call_ms": first_call_ms, "waiting": waiting}


def measure(trial: Trial, site: Site) -> Fields:
    """A first turn of timing, then memory, the work that a call does, and error."""
    workload = WORKLOADS[trial.case.workload]
    contender = workload.contenders[trial.contender]
    _load_pytorch(site.device)
    with prepared(trial, site) as call:
        yield {"turn": _turn(call, trial, site), "note": _fallback_note(trial, site.device)}

        results: list[Tensor] = []
        peak = meters.peak_bytes(lambda: results.extend(call()), site.device)
        output_bytes, result_bytes = results[0].nbytes, sum(result.nbytes for result in results)
        # Backward reads the inputs again and a gradient as large as the output, and does twice the arithmetic.
        yield {
            "peak_bytes": peak if contender.weighable else None,
            "input_bytes": call.input_bytes,
            "result_bytes": result_bytes,
            "moved_bytes": call.input_bytes + result_bytes + call.backward * (call.input_bytes + output_bytes),
            "flops": workload.flops and workload.flops(trial.case) * (3 if call.backward else 1),
        }
    if workload.exact and contender.comparable and _is_formula_affordable(trial.case, site.device):
        yield {"error": error_of(results, trial, site)}


def take_turn(trial: Trial, site: Site) -> Fields:
    """The inputs are made anew, so that a contender holds no memory while the others run."""
    with prepared(trial, site) as call:
        yield {"turn": _turn(call, trial, site)}


def count_launches(trial: Trial, site: Site) -> Fields:
    with prepared(trial, site) as call:
        call()
        yield {"launches": meters.launches(call, site.device)}


def start_cold(trial: Trial, site: Site) -> Fields:
    """In a new process with empty `KERNEL_CACHES`: the first call, and the kernels that other sizes then add."""

    def kernels() -> set[Path]:
        return {path for name, pattern in KERNEL_CACHES.items() for path in Path(os.environ[name]).rglob(pattern)}

    yield from warm_up(trial, site)
    compiled = kernels()
    for points in (trial.case.points + 37, 2 * trial.case.points):
        with prepared(replace(trial, case=replace(trial.case, points=points)), site) as call:
            call()
    yield {"recompiled": len(kernels() - compiled)}


def ceilings(dtypes: Sequence[str], site: Site) -> Fields:
    """What the device reaches in a large copy (bytes read plus written) and in a large matrix product."""

    def milliseconds(function: meters.Function) -> float:
        return statistics.median(ms for _ in range(3) for ms in meters.turn(function, site.device).blocks_ms)

    elements, side = (2**27, 8192) if site.device.type == "cuda" else (2**24, 1024)
    source = torch.rand(elements, device=site.device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    yield {"copy GB/s": 2 * source.nbytes / milliseconds(copy) / 1e6}
    for dtype in dtypes if site.device.type == "cuda" else ["float32"]:  # most CPUs only emulate the others
        left, right = torch.randn(2, side, side, device=site.device, dtype=DTYPES[dtype])
        product = functools.partial(torch.mm, left, right)
        yield {f"{dtype} TFLOP/s": 2 * side**3 / milliseconds(product) / 1e9}


def error_of(results: Sequence[Tensor], trial: Trial, site: Site) -> float:
    """The worst relative error, by norm, of the output and the inputs' gradients; of indices, the share that differ."""
    # On a CPU the formula is slow, so a case's contenders share its result. On a GPU memory is what is short.
    exact = _remembered_exact if site.device.type == "cpu" else _exact
    errors = [
        (got.double() - want).norm() / want.norm().clamp(min=1e-30)
        if want.is_floating_point()
        else (got != want).double().mean()
        for got, want in zip(results, exact(replace(trial, contender=EAGER), site), strict=False)
    ]
    return torch.stack(errors).max().item()


def _turn(call: meters.Function, trial: Trial, site: Site) -> meters.Turn:
    turn = meters.turn(call, site.device)
    starts_threads = WORKLOADS[trial.case.workload].contenders[trial.contender].starts_threads
    return turn._replace(waiting=None) if starts_threads else turn


def _fallback_note(trial: Trial, device: torch.device) -> str:
    """Nobody sees a worker's warnings, and figures from a GPU pass for the kernels' unless they say otherwise."""
    is_geometry = trial.case.workload in GEOMETRY
    obstacle = device.type == "cuda" and is_ours(trial.contender) and triton_obstacle(device, is_geometry)
    return f"the PyTorch fallback ran: {obstacle}" if obstacle else ""


def _load_pytorch(device: torch.device) -> None:
    """What PyTorch loads for any first product and backward pass must not count as a contender's first call."""
    matrix = torch.ones(2, 2, device=device, requires_grad=True)
    torch.autograd.grad(matrix @ matrix, matrix, matrix)


def _exact(trial: Trial, site: Site) -> Sequence[Tensor]:
    with prepared(trial, site, float64=True) as call:
        return call()[: 1 + sum(tensor.requires_grad for tensor in call.tensors)]


_remembered_exact = functools.lru_cache(maxsize=1)(_exact)


def _is_formula_affordable(case: Case, device: torch.device) -> bool:
    rows = case.points if WORKLOADS[case.workload].quadratic else max(case.queries, case.width, case.neighbors)
    pairs = case.batch * max(case.heads, 1) * rows * case.points
    return pairs <= _EXACT_PAIRS[device.type] and not (case.packed and case.batch > _EXACT_CLOUDS)
