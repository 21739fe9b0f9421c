"""What a device offers the kernels, and how they are launched on it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from pointattn.kernels.gpu import relaunch, replay
from pointattn.kernels.gpu.triton_internals import INTERPRETED, LAUNCH_OPTIONS

# Shared memory that one program may use, in bytes, by compute capability.
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


class Card(NamedTuple):
    """The facts about a GPU that choose tiles and splits."""

    capability: int
    processors: int


@functools.cache
def card(device: torch.device) -> Card:
    """The GPU behind a device. The interpreter stands in for a small one."""
    if device.type != "cuda":
        return Card(capability=90, processors=8)
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Run a kernel over a one-dimensional grid, on the tensors' own device."""
    if programs == 0:
        return
    options |= LAUNCH_OPTIONS
    if INTERPRETED:
        again: Any = functools.partial(_interpret, kernel, programs, options)
        again(*arguments)
    elif device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            again = relaunch.run(kernel, programs, device.index, arguments, options)
    else:
        again = relaunch.run(kernel, programs, device.index, arguments, options)
    replay.note_launch(again, arguments)


def _interpret(kernel: Any, programs: int, options: dict[str, Any], *arguments: Any) -> None:
    with np.errstate(all="ignore"), replay.unrecorded():  # masked lanes overflow harmlessly
        kernel[(programs,)](*replay.filled(arguments), **options)


def obstacle(device: torch.device, geometry: bool = False) -> str | None:
    """Why kernels cannot run on a device, or None if they can. Those for `geometry` need no tensor cores."""
    if not INTERPRETED:
        if device.type != "cuda" or torch.version.hip:
            return f"the kernels need an NVIDIA GPU (or TRITON_INTERPRET=1), and the tensors are on {device}"
        family, oldest = ("geometry", 70) if geometry else ("attention", 80)  # Triton's code needs at least sm_70
        if (capability := card(device).capability) < oldest:
            return f"the {family} kernels need a GPU of sm_{oldest} or newer, and {device} is sm_{capability}"
    try:
        launch(_write_one, 1, device, torch.empty(1, dtype=torch.float32, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing C compiler, header or driver library each raise their own kind
        return f"Triton cannot start ({type(error).__name__}: {error})"
    return None


@triton.jit
def _write_one(target: tl.tensor) -> None:
    tl.store(target, 1.0)
