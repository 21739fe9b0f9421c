"""What gets measured: a case is a workload at one size, and a trial is one contender on it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import torch
from annotated_types import Interval

Count = Annotated[int, Interval(ge=0, lt=2**63)]

OURS = "pointattn"
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

FORWARD = "forward"
STEP = "step"  # forward and backward
COLD = "cold"  # the first call of a new process with an empty kernel cache
WARM = "warm"  # the first call of the next process, which finds the kernels in that cache
FIRST_CALLS = (COLD, WARM)

# The smallest and largest value of each size.
LIMITS = {
    "batch": (1, 65_536),
    "heads": (1, 256),
    "queries": (1, 65_536),
    "points": (16, 2**26),
    "width": (1, 2048),
    "neighbors": (1, 4096),
}


def is_ours(contender: str) -> bool:
    """Whether a contender is this package in some form, as opposed to a rival."""
    return contender.startswith(OURS)


@dataclass(frozen=True)
class Case:
    """A size is 0 where the workload has no such thing. Packed clouds hold `points` on average."""

    workload: str
    batch: Count
    heads: Count = 0
    queries: Count = 0
    points: Count = 0
    width: Count = 0
    neighbors: Count = 0
    dtype: str = "float32"
    packed: bool = False

    @property
    def series(self) -> "Case":
        """What the cases of one sweep over N have in common."""
        return replace(self, points=0)

    @property
    def label(self) -> str:
        """Such as "16x8x1024x40 bfloat16": clouds, heads, queries, points and width, as far as they apply."""
        sizes = (self.batch, self.heads, self.queries, self.points or "N", self.width)
        neighbors = f" k={self.neighbors}" if self.neighbors else ""
        return f"{'x'.join(str(size) for size in sizes if size)}{neighbors} {self.dtype}{' packed' * self.packed}"


@dataclass(frozen=True)
class Trial:
    case: Case
    contender: str = OURS
    mode: str = STEP


# Trials whose times will be compared, and which are therefore timed in turns.
Contest = list[Trial]


@dataclass(frozen=True)
class Site:
    """Where trials run, and the .npy file that their coordinates come from, if not from generated terrain."""

    device: torch.device
    cloud: Path | None = None
