"""Which backend each operator gets on this machine, and whether it gives the right result."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from pointattn.backend import resolve_backend
from pointattn.profiling.call import prepared
from pointattn.profiling.measure import error_of
from pointattn.profiling.sweep import DEFAULT_WORKLOADS
from pointattn.profiling.trial import DTYPES, FORWARD, OURS, STEP, Case, Site, Trial
from pointattn.profiling.workload import EAGER
from pointattn.profiling.workloads import GEOMETRY, WORKLOADS

# No size fills a tile.
_SIZES = {"batch": 2, "heads": 2, "queries": 37, "points": 301, "width": 40, "neighbors": 9}
_FLOOR_ROUNDINGS = {"float32": 16, "bfloat16": 2}


class Check(NamedTuple):
    """`error` and `allowed` are relative to the float64 formula. A check that raised has a `failure` instead."""

    operator: str
    dtype: str
    backend: str
    reason: str
    error: float = torch.nan
    allowed: float = torch.nan
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed


def examine(device: torch.device) -> Iterator[Check]:
    """Run every operator forward and backward on small inputs."""
    for name in (*DEFAULT_WORKLOADS, *GEOMETRY):
        workload = WORKLOADS[name]
        sizes = {size: value for size, value in _SIZES.items() if getattr(workload.gpu, size)}
        for dtype in _FLOOR_ROUNDINGS if device.type == "cuda" else ["float32"]:
            if workload.exact and dtype in workload.dtypes:
                case = Case(name, dtype=dtype, **sizes)  # type: ignore[arg-type]
                yield _check(Trial(case, OURS, STEP if workload.differentiable else FORWARD), Site(device))


def _check(trial: Trial, site: Site) -> Check:
    name, dtype = trial.case.workload, trial.case.dtype
    check = Check(name, dtype, *resolve_backend("auto", site.device, DTYPES[dtype]))
    try:
        ours, formula = (_error(each, site) for each in (trial, replace(trial, contender=EAGER)))
    except Exception as error:  # the other operators may still work
        return check._replace(failure=f"{type(error).__name__}: {error}")
    # The rule of the parity suite: twice the error of the formula in the same dtype, and a few roundings.
    return check._replace(error=ours, allowed=2 * formula + _FLOOR_ROUNDINGS[dtype] * torch.finfo(DTYPES[dtype]).eps)


def _error(trial: Trial, site: Site) -> float:
    with prepared(trial, site) as call:
        results = call()
    return error_of(results, trial, site)
