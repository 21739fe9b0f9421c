"""Whole segmentation networks, against themselves on the dense attention formulas."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from pointattn import models
from pointattn.functional import attention, channel, supertokens
from pointattn.profiling.trial import FORWARD, OURS, Trial
from pointattn.profiling.workload import OURS_COMPILED, Contender, Inputs, Sweep, Workload, doublings, formula, on_gpu
from pointattn.profiling.workloads.modules import call_module

OURS_GRAPHED = f"{OURS}-graph"


@contextmanager
def dense_attention() -> Iterator[None]:
    """The reference backend for attention alone: a sampling loop in Python would flatter us."""
    with ExitStack() as stack:
        for module in (attention, channel, supertokens):
            stack.enter_context(mock.patch.object(module, "current_backend", _reference))
        yield


def _reference() -> str:
    return "reference"


def _inputs(name: str, make: Inputs) -> list[Any]:
    # A voxel holds about two points at any N. Voxels of one size would hardly grow in number with N.
    options: dict[str, Any] = {"voxel_size": 2 / make.case.points**0.5} if name == "ptv3" else {}
    return [models.create(name, task="segmentation", in_features=3, num_classes=6, **options), make.xyz()]


def _can_be_captured(trial: Trial, device: torch.device) -> bool:
    """A graph cannot hold Point Transformer V3, whose number of voxels depends on the data."""
    return on_gpu(trial, device) and trial.mode == FORWARD and trial.case.workload != "ptv3"


NETWORKS = {
    name: Workload(
        f"{name} for segmentation",
        partial(_inputs, name),
        {
            OURS: Contender(call_module),
            OURS_COMPILED: Contender(call_module, compiled=True),
            # A graph allocates when it is captured.
            OURS_GRAPHED: Contender(call_module, applies=_can_be_captured, graphed=True, weighable=False),
            **formula(call_module, context=dense_attention),
        },
        cpu=Sweep(doublings(10, 12), batch=2),
        gpu=Sweep(doublings(10, 14, 2), batch=16),
        autocast=True,
        exact=False,  # training draws random numbers, and a rounding can change which tokens are kept
    )
    for name in models.NAMES
}
