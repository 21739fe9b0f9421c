"""Which backend each operator gets on this machine, and whether it gives the right result."""

import functools
import multiprocessing
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import torch

from pointattn.backend import current_backend, resolve_backend, use_backend
from pointattn.profiling import machine
from pointattn.profiling.call import prepared
from pointattn.profiling.measure import error_of
from pointattn.profiling.runner import Limits
from pointattn.profiling.sweep import ATTENTION_WORKLOADS
from pointattn.profiling.trial import DTYPES, FORWARD, OURS, STEP, Case, Site, Trial
from pointattn.profiling.workload import EAGER
from pointattn.profiling.workloads import GEOMETRY, WORKLOADS

_OPERATORS = (
    *ATTENTION_WORKLOADS, "unpool-hard", "convolution", "fps", "knn", "feature-knn", "ball-query", "interpolate",
    "neighbor-max",
)  # fmt: skip
# One operator of each family of kernels.
_IN_FLOAT16 = ("point-bias", "channel", "pool-soft", "convolution", "neighbor-max")
# No size fills a tile.
_SIZES = {"batch": 2, "heads": 2, "queries": 37, "points": 301, "width": 40, "neighbors": 9}
# Sizes at which other kernels take over.
_OTHER_PATHS = {
    "split softmax": [Case("cross-bias", 1, 1, 5, 4200, 24)],
    "few tokens": [Case("pool-soft", 2, 2, 13, 301, 24)],
    "many tokens": [Case(name, 2, 2, 150, 301, 24) for name in ("pool-soft", "pool-hard")],
    "tree search": [Case("knn", 1, points=1100, neighbors=9), Case("ball-query", 1, 0, 37, 4200, neighbors=9)],
    "cell sampler": [Case("fps", 1, queries=19, points=17_000)],
}
_FLOOR_ROUNDINGS = {"float32": 16, "bfloat16": 2, "float16": 2}


class Check(NamedTuple):
    """`error` and `allowed` are relative to the float64 formula. A check that raised has a `failure` instead."""

    operator: str
    dtype: str
    variant: str
    backend: str
    reason: str
    error: float = torch.nan
    allowed: float = torch.nan
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def examine(device: torch.device) -> Iterator[Check]:
    """Run every operator forward and backward on small inputs, which between them reach every kernel."""
    check, cases = functools.partial(_check, Site(device), current_backend()), zip(*_cases(device), strict=True)
    if (processes := _count_processes(device)) == 1:
        yield from map(check, *cases)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(check, *cases)


def _count_processes(device: torch.device) -> int:
    """One process would spend several minutes on compiling the GPU kernels."""
    return Limits.of(device).jobs if device.type == "cuda" else 1


def _cases(device: torch.device) -> Iterator[tuple[str, Case]]:
    for name in _OPERATORS:
        workload = WORKLOADS[name]
        sizes = {size: value for size, value in _SIZES.items() if getattr(workload.gpu, size)}
        case = Case(name, **sizes)  # type: ignore[arg-type]
        wanted = {"float32": True, "bfloat16": machine.has_bfloat16(device), "float16": name in _IN_FLOAT16}
        yield from (("", replace(case, dtype=dtype)) for dtype in workload.dtypes if wanted[dtype])
        if workload.packs:
            yield "packed", replace(case, packed=True)
    yield from ((variant, case) for variant, cases in _OTHER_PATHS.items() for case in cases)


def _check(site: Site, backend: str, variant: str, case: Case) -> Check:
    name, dtype = case.workload, case.dtype
    trial = Trial(case, OURS, STEP if WORKLOADS[name].differentiable else FORWARD)
    with use_backend(backend), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pointattn is using")  # the check carries the reason
        check = Check(name, dtype, variant, *resolve_backend(backend, site.device, DTYPES[dtype], 0, name in GEOMETRY))
        try:
            # A kernel that has run before is launched by other code than a new one, so ours are called twice.
            ours, formula = _error(trial, site, calls=2), _error(replace(trial, contender=EAGER), site, calls=1)
        except Exception as error:  # the other operators may still work
            return check._replace(failure=f"{type(error).__name__}: {error}")
    # The rule of the parity suite: twice the error of the formula in the same dtype, and a few roundings.
    return check._replace(error=ours, allowed=2 * formula + _FLOOR_ROUNDINGS[dtype] * torch.finfo(DTYPES[dtype]).eps)


def _error(trial: Trial, site: Site, calls: int) -> float:
    with prepared(trial, site) as call:
        results = [call() for _ in range(calls)]
    return torch.tensor([error_of(each, trial, site) for each in results]).max().item()  # Python's max can skip a NaN
