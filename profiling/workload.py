"""How a workload is described: its inputs, and the contenders that compute the same function of them."""

import functools
import importlib.util
import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointattn import Packing, use_backend
from pointattn.backend import BACKENDS
from pointattn.profiling import coordinates, machine
from pointattn.profiling.trial import DTYPES, OURS, Case, Site, Trial

EAGER = "eager"
COMPILE = "compile"
OURS_COMPILED = f"{OURS}-compile"

Applies = Callable[[Trial, torch.device], bool]


class Inputs:
    """Makes a case's random inputs. Those that need a gradient come with `requires_grad`."""

    def __init__(self, case: Case, site: Site) -> None:
        self.case, self.device, self.cloud = case, site.device, site.cloud
        self.lengths = _ragged_lengths(case) if case.packed else (case.points,) * case.batch
        self.rows = (sum(self.lengths),) if case.packed else (case.batch, case.points)
        # From lengths on the device, as users have them, or each compiled call would copy the bounds there.
        self.packing = Packing.from_lengths(torch.tensor(self.lengths, device=self.device)) if case.packed else None

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=DTYPES[self.case.dtype], requires_grad=True)

    def per_point(self, *trailing: int) -> Tensor:
        """(batch, points, *trailing), or (total, *trailing) when packed."""
        return self.random(*self.rows, *trailing)

    def per_token(self, *trailing: int) -> Tensor:
        """(batch, queries, *trailing)."""
        return self.random(self.case.batch, self.case.queries, *trailing)

    def keep(self) -> Tensor:
        """A float32 decision score for each point."""
        return torch.rand(self.rows, device=self.device, requires_grad=True)

    def xyz(self) -> Tensor:
        return torch.tensor(coordinates.blocks(self.lengths, self.cloud), device=self.device).reshape(*self.rows, 3)

    def sample_xyz(self, count: int) -> Tensor:
        """(batch, count, 3): evenly spaced rows of each cloud."""
        parts = self.xyz().reshape(-1, 3).split(self.lengths)
        return torch.stack([part[torch.arange(count) * len(part) // count] for part in parts])


def anywhere(trial: Trial, device: torch.device) -> bool:
    return True


@dataclass(frozen=True)
class Contender:
    """One way to compute a workload.

    Attributes:
        run: maps the inputs to one tensor. Ours also take `packing` when the case is packed.
        arrange: puts the inputs into this contender's best layout, outside the timing.
        context: is held around building and measuring.
        applies: whether it can take a trial on a device.
        compiled: runs through torch.compile.
        tuned: on a GPU, the compiler times its candidates for each kernel.
        graphed: is replayed from a CUDA graph.
        takes_packing: otherwise a packed case is given to it cloud by cloud.
        by_default: otherwise a sweep runs it only when asked to.
        comparable: false if its result follows another convention, so that no error can be given.
        weighable: false if it allocates where the memory meter cannot see.
        starts_threads: each call starts threads that wait for one another, which is no sign of a busy machine.
    """

    run: Callable[..., Tensor]
    arrange: Callable[[Sequence[Any]], Sequence[Any]] = list
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    applies: Applies = anywhere
    compiled: bool = False
    tuned: bool = False
    graphed: bool = False
    takes_packing: bool = False
    by_default: bool = True
    comparable: bool = True
    weighable: bool = True
    starts_threads: bool = False

    def can_run(self, trial: Trial, device: torch.device) -> bool:
        """Whether it applies, and would really be compiled if it says so."""
        stays_eager = self.compiled and trial.case.dtype == "bfloat16" and not machine.has_bfloat16(device)
        return self.applies(trial, device) and not stays_eager


class Sweep(NamedTuple):
    """The default sizes of a workload on one kind of device."""

    points: tuple[int, ...]
    batch: int
    heads: int = 0
    queries: int = 0
    width: int = 0
    neighbors: int = 0


@dataclass(frozen=True)
class Workload:
    """Something to measure.

    Attributes:
        inputs: the arguments of every contender: tensors, and modules whose parameters get gradients.
        flops: the arithmetic of a forward pass by the formula.
        quadratic: the formula pairs every point with every other.
        per_point: the result has a row for each point, not for each token.
        autocast: 16-bit cases keep float32 parameters and run under autocast.
        exact: the eager contender in float64 gives the right result.
    """

    title: str
    inputs: Callable[[Inputs], list[Any]]
    contenders: dict[str, Contender]
    cpu: Sweep
    gpu: Sweep
    flops: Callable[[Case], float] | None = None
    quadratic: bool = False
    per_point: bool = True
    differentiable: bool = True
    packs: bool = False
    autocast: bool = False
    exact: bool = True
    dtypes: Sequence[str] = field(default=tuple(DTYPES))


def on_gpu(trial: Trial, device: torch.device) -> bool:
    return device.type == "cuda"


def on_cpu(trial: Trial, device: torch.device) -> bool:
    return device.type == "cpu"


def installed(package: str, where: Applies) -> Applies:
    """For a rival from another package, which takes part where it is installed."""
    return lambda trial, device: where(trial, device) and importlib.util.find_spec(package) is not None


def ours(run: Callable[..., Tensor]) -> dict[str, Contender]:
    """The package as users call it, compiled, and on each backend that `auto` chooses from."""
    form = functools.partial(Contender, run, takes_packing=True, by_default=False)
    contenders = {OURS: form(by_default=True), OURS_COMPILED: form(compiled=True)}
    for backend in BACKENDS:
        if applies := {"triton": on_gpu, "numba": on_cpu, "torch": anywhere}.get(backend):
            contenders[f"{OURS}-{backend}"] = form(context=functools.partial(use_backend, backend), applies=applies)
    return contenders


def formula(run: Callable[..., Tensor], **options: Any) -> dict[str, Contender]:
    """A plain PyTorch formula, eager and compiled."""
    return {EAGER: Contender(run, **options), COMPILE: Contender(run, compiled=True, **options)}


def doublings(first: int, last: int, step: int = 1) -> tuple[int, ...]:
    """2**first to 2**last."""
    return tuple(2**exponent for exponent in range(first, last + 1, step))


def _ragged_lengths(case: Case) -> tuple[int, ...]:
    """From half to one and a half times `points` in no order, with the total of the dense batch."""
    spread = [(2 * cloud + 1 - case.batch) * case.points / (2 * case.batch + 1) for cloud in range(case.batch)]
    random.Random(0).shuffle(spread)
    return tuple(case.points + int(difference) for difference in spread)
