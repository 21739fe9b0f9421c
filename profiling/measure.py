"""The jobs that a worker does. Each yields fields of a `Measurement` as it learns them, the dearest first."""

import functools
import os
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
from pointattn.profiling.workloads import WORKLOADS

Fields = Iterator[dict[str, Any]]

# The largest matrix of scores for which the float64 formula is run.
_EXACT_PAIRS = {"cpu": 2**24, "cuda": 2**29}


def warm_up(trial: Trial, site: Site) -> Fields:
    """Compile whatever the trial needs."""
    with prepared(trial, site) as call:
        yield {"first_call_ms": _first_call_ms(call, site.device)}


def measure(trial: Trial, site: Site) -> Fields:
    """First call, time, memory and error."""
    workload = WORKLOADS[trial.case.workload]
    contender = workload.contenders[trial.contender]
    with prepared(trial, site) as call:
        first_call_ms = _first_call_ms(call, site.device)
        timing = meters.timing(call, site.device)
        yield {"first_call_ms": first_call_ms, **timing._asdict(), "note": _fallback_note(trial, site.device)}

        results: list[Tensor] = []
        peak = meters.peak_bytes(lambda: results.extend(call()), site.device)
        output_bytes, result_bytes = results[0].nbytes, sum(result.nbytes for result in results)
        # Backward reads the inputs again and a gradient as large as the output, and does twice the arithmetic.
        moved = call.input_bytes + result_bytes + call.backward * (call.input_bytes + output_bytes)
        flops = workload.flops and workload.flops(trial.case) * (3 if call.backward else 1)
        yield {
            "peak_bytes": None if contender.graphed else peak,  # a graph allocates when it is captured
            "input_bytes": call.input_bytes,
            "result_bytes": result_bytes,
            "gb_per_s": moved / timing.median_ms / 1e6,
            "tflop_per_s": flops and flops / timing.median_ms / 1e9,
        }
    if workload.exact and contender.comparable and _pairs(trial.case) <= _EXACT_PAIRS[site.device.type]:
        yield {"error": error_of(results, trial, site)}


def count_launches(trial: Trial, site: Site) -> Fields:
    with prepared(trial, site) as call:
        call()
        yield {"launches": meters.launches(call, site.device)}


def start_cold(trial: Trial, site: Site) -> Fields:
    """In a new process with an empty TRITON_CACHE_DIR: the first call, and the kernels that other sizes then add."""
    cache = Path(os.environ["TRITON_CACHE_DIR"])
    yield from warm_up(trial, site)
    compiled = set(cache.rglob("*.cubin"))
    for points in (trial.case.points + 37, 2 * trial.case.points):
        with prepared(replace(trial, case=replace(trial.case, points=points)), site) as call:
            call()
    yield {"recompiled": len(set(cache.rglob("*.cubin")) - compiled)}


def ceilings(dtypes: Sequence[str], site: Site) -> Fields:
    """What the device reaches in a large copy (bytes read plus written) and in a large matrix product."""

    def milliseconds(function: meters.Function) -> float:
        function()
        return meters.timing(function, site.device).median_ms

    elements, side = (2**27, 8192) if site.device.type == "cuda" else (2**24, 1024)
    source = torch.rand(elements, device=site.device)
    copy = functools.partial(torch.empty_like(source).copy_, source)
    yield {"copy GB/s": 2 * source.nbytes / milliseconds(copy) / 1e6}
    for dtype in dtypes:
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


def _fallback_note(trial: Trial, device: torch.device) -> str:
    """Nobody sees a worker's warnings, and figures from a GPU pass for the kernels' unless they say otherwise."""
    obstacle = device.type == "cuda" and is_ours(trial.contender) and triton_obstacle(device)
    return f"the PyTorch fallback ran: {obstacle}" if obstacle else ""


def _first_call_ms(call: meters.Function, device: torch.device) -> float:
    # What PyTorch loads for any first product and backward pass is no contender's doing.
    matrix = torch.ones(2, 2, device=device, requires_grad=True)
    torch.autograd.grad(matrix @ matrix, matrix, matrix)
    return 1e3 * meters.seconds(call, device)


def _exact(trial: Trial, site: Site) -> Sequence[Tensor]:
    with prepared(trial, site, float64=True) as call:
        return call()[: 1 + sum(tensor.requires_grad for tensor in call.tensors)]


_remembered_exact = functools.lru_cache(maxsize=1)(_exact)


def _pairs(case: Case) -> int:
    rows = case.points if WORKLOADS[case.workload].quadratic else max(case.queries, case.width, case.neighbors)
    return case.batch * max(case.heads, 1) * rows * case.points
