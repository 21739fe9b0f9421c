"""Every use of a private or version-dependent part of Triton.

`tests/kernels/test_triton_internals.py` checks what each one assumes.
"""

import functools
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Whether Triton fuses a multiplication with the addition that follows depends on its version, unless it is told.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


def tensor_variant(tensor: Tensor) -> tuple[Any, ...]:
    """What Triton compiles into a kernel about a tensor argument."""
    return tensor.dtype, tensor.data_ptr() % 16 == 0


def integer_variant(number: int) -> tuple[Any, ...]:
    """What Triton compiles into a kernel about an integer argument."""
    return number == 1, number % 16 == 0, -(2**31) <= number < 2**31


def parameters(kernel: Any) -> dict[str, bool]:
    """For each of a kernel's parameters, in order, whether it is a `tl.constexpr`."""
    return {parameter.name: parameter.is_constexpr for parameter in kernel.params}


def run_compiled(compiled: Any, programs: int, *arguments: Any) -> None:
    """Launches what an earlier launch returned. It takes every argument by position, the constants included."""
    compiled[programs, 1, 1](*arguments)


class AbsentDriver:
    """The part of a CUDA driver that Triton needs in order to compile."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps one cache for each device

    def get_current_stream(self, _device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def use_driver(driver: AbsentDriver) -> Iterator[None]:
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield


@contextmanager
def compile_only(capability: int) -> Iterator[list[Any]]:
    """Inside, a launch compiles its kernel for such a GPU and runs nothing. Yields the compiled kernels."""
    compiled: list[Any] = []
    run = triton.JITFunction.run

    def warm_up(kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled.append(run(kernel, *arguments, **{**options, "warmup": True}))

    with use_driver(AbsentDriver(capability)), mock.patch.object(triton.JITFunction, "run", warm_up):
        yield compiled


def gpu_ir(compiled: Any) -> str:
    """A kernel's code after Triton has given it layouts and shared memory."""
    return compiled.asm["ttgir"]


def ptx(compiled: Any) -> str:
    """A kernel's code as Triton hands it to NVIDIA's assembler."""
    return compiled.asm["ptx"]


def shared_bytes(compiled: Any) -> int:
    """The shared memory that one program of a kernel takes."""
    return compiled.metadata.shared


def tensor_memory_columns(compiled: Any) -> int:
    """What a kernel takes of the memory that holds sm_100's products."""
    return getattr(compiled.metadata, "tmem_size", None) or 0


@functools.lru_cache(maxsize=8)
def disassemble(compiled: Any) -> str:
    """A kernel's registers, stack and machine instructions, as the cuobjdump in Triton's wheel prints them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", binary.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
