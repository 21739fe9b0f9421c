"""Compiling the kernels for a GPU that is not there, to learn what they would need on it."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from pointattn.kernels.gpu import device, replay, triton_internals


class Footprint(NamedTuple):
    """What one program of a compiled kernel occupies."""

    shared_bytes: int
    registers: int
    spilled_bytes: int


@contextmanager
def compiling_for(capability: int, processors: int = 132) -> Iterator[list[Any]]:
    """Inside, launchers given CPU tensors compile their kernels and run nothing. Yields the compiled kernels."""
    if device.INTERPRETED:
        raise RuntimeError("compiling needs a process without TRITON_INTERPRET")
    with (
        triton_internals.compile_only(capability) as compiled,
        mock.patch.object(device, "card", return_value=device.Card(capability, processors)),
        mock.patch.object(replay, "CALLS_BEFORE_RECORDING", math.inf),
        mock.patch("pointattn.backend.triton_obstacle", return_value=None),
    ):
        yield compiled


def footprint(kernel: Any) -> Footprint:
    """The resources of a kernel from `compiling_for`."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", triton_internals.disassemble(kernel)))
    return Footprint(triton_internals.shared_bytes(kernel), int(usage["REG"]), int(usage["STACK"]))


def is_serialised(kernel: Any) -> bool:
    """Whether ptxas has given up on overlapping sm_90's tensor-core instructions, and waits after each one."""
    asked = triton_internals.ptx(kernel)
    if asked.count("wgmma.mma_async") <= asked.count("wgmma.commit_group"):
        return False
    # `gsb0` marks the last instruction of a group that is waited for.
    return all("gsb0" in x for x in re.findall(r"HGMMA.*", triton_internals.disassemble(kernel)))


def refills_too_early(kernel: Any) -> bool:
    """Whether a loop overwrites shared memory that a product may still be reading.

    On sm_90 Triton lets a product run on into the next step, for which its operands need a buffer per stage. It gives
    them one fewer if anything else reads them too.
    """
    code = triton_internals.gpu_ir(kernel)
    sources = dict(re.findall(r"(%\w+) = ttg.memdesc_\w+ (%\w+)", code))
    buffers = dict(re.findall(r"(%\w+) = ttg.local_alloc : \(\) -> !ttg.memdesc<(\d+)x", code))
    for operands in re.findall(r"warp_group_dot_wait (.*) {pendings = [1-9]", code):
        for name in operands.split(", "):
            while name in sources:
                name = sources[name]
            if name in buffers and int(buffers[name]) < kernel.metadata.num_stages:
                return True
    return False
