"""Large sampling and search jobs of other devices, which a tree on the host finishes sooner than a scan in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from pointattn.backend import numba_obstacle


def can_help(xyz: Tensor) -> bool:
    """Tensors on a CPU reach the fallback only if it was asked for, or if the CPU kernels cannot run."""
    return not xyz.is_cpu and numba_obstacle(torch.device("cpu")) is None


def run(kernel: Callable[..., None], results: list[Tensor], *arguments: object) -> None:
    """Calls a function of `kernels.cpu` on copies of its arguments, and copies back those that are its results."""
    copies = {id(x): x.cpu() for x in arguments if isinstance(x, Tensor)}
    kernel(*(copies.get(id(x), x) for x in arguments))
    for result in results:
        result.copy_(copies[id(result)])
