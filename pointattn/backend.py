"""Which implementation runs: the user's choice, and what `auto` makes of this machine."""

import functools
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from pointattn.channel_mixing import TwoProducts
from pointattn.interfaces import Backend
from pointattn.torch_internals import wrap_recomputation

BACKENDS = ("auto", "triton", "numba", "torch", "reference")
MAX_KERNEL_WIDTH = 256  # of a head on a GPU
_KERNELS_BY_DEVICE = {"cuda": "triton", "cpu": "numba"}
_GEOMETRY_FAMILIES = ("sampling", "search", "feature_search", "grouping")

# A ContextVar would break torch.compile(fullgraph=True).
_choice = threading.local()


def choose_device(name: str | None) -> torch.device:
    """The named device, or else the first GPU if there is one."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:INDEX; got {name!r}")
    if (index := int(match[1] or 0)) >= torch.cuda.device_count():
        raise ValueError(f"there is no {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)


def current_backend() -> str:
    """The backend that this thread asked for. Checkpoints around the call will repeat it on the same one."""
    backend = getattr(_choice, "backend", "auto")
    if not torch.compiler.is_compiling():
        # Otherwise one backend's backward pass would read what another's forward pass had saved.
        wrap_recomputation(lambda: use_backend(backend))
    return backend


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Run this thread's operators, and later their backward passes, on one backend.

    Args:
        backend: "auto" (the default), "triton" (the GPU kernels), "numba" (the CPU kernels), "torch" (the fallback,
            with memory linear in N) or "reference" (the dense formulas). Kernels that are asked for by name and
            cannot run raise an error that says why.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    previous = current_backend()
    _choice.backend = backend
    try:
        yield
    finally:
        _choice.backend = previous


@functools.cache
def triton_obstacle(device: torch.device, geometry: bool = False) -> str | None:
    """Why the Triton kernels, or just those for `geometry`, cannot run on a device. None if they can."""
    try:
        from pointattn.kernels.gpu import device as kernel_device
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return kernel_device.obstacle(device, geometry)


@functools.cache
def numba_obstacle(device: torch.device) -> str | None:
    """Why the Numba kernels cannot run on a device, or None if they can."""
    if device.type != "cpu":
        return f"the CPU kernels need tensors on the CPU, and these are on {device}"
    try:
        from pointattn.kernels.cpu import target
    except ImportError as error:
        return f"Numba cannot be imported ({error})"
    return target.obstacle()


def resolve_backend(
    backend: str, device: torch.device, dtype: torch.dtype, width: int = 0, geometry: bool = False
) -> tuple[str, str]:
    """The backend that runs for such tensors, "triton", "numba" or "torch", and the reason.

    `geometry` asks for sampling, search and grouping, which also run on GPUs that are too old for attention.
    """
    if backend in ("torch", "reference"):
        return "torch", "it was asked for"
    kernels = _KERNELS_BY_DEVICE.get(device.type) if backend == "auto" else backend
    if kernels is None:
        return "torch", "the kernels need tensors on a CPU or an NVIDIA GPU"
    obstacle: str | None
    if dtype == torch.float64:
        obstacle = "the kernels do not take float64"
    elif kernels == "numba":
        obstacle = numba_obstacle(device)
    elif width > MAX_KERNEL_WIDTH:
        obstacle = f"the kernels take heads up to {MAX_KERNEL_WIDTH} wide, and these are {width} wide"
    else:
        obstacle = triton_obstacle(device, geometry)
    if obstacle is None:
        return kernels, "the kernels run on this device"
    if backend != "auto":
        raise RuntimeError(f"the {backend} backend cannot run: {obstacle}")
    if (kernels, dtype) != ("numba", torch.float64):  # float64 on a CPU is for checking results, where speed is no aim
        _warn_once(obstacle)
    return "torch", obstacle


@functools.cache
def outruns_blas(backend: str) -> bool:
    """Whether that backend has a float32 product for CPU tensors that is known to beat PyTorch's on this processor."""
    if backend not in ("auto", "numba") or not torch.backends.mkl.is_available() or numba_obstacle(torch.device("cpu")):
        return False
    from pointattn.kernels.cpu import target

    return target.IS_AMD and target.INSTRUCTION_SET == "AVX-512"


def implementation(backend: str, tensor: Tensor, width: int = 0) -> Backend:
    """The functions that run for such a tensor. `width` is that of a head which the kernels must hold whole.

    Call it inside a registered op: it may warn, which torch.compile cannot trace.
    """
    request = backend, tensor.device, tensor.dtype, width
    if tensor.is_cuda and backend in ("auto", "triton") and triton_obstacle(tensor.device) is not None:
        return cast(Backend, _ByFamily(*request))
    return _LOADERS[resolve_backend(*request)[0]]()


class _ByFamily:
    """A backend for a GPU that may run only some kernels. It chooses, and warns, when a family is asked for."""

    def __init__(self, backend: str, device: torch.device, dtype: torch.dtype, width: int) -> None:
        self._request = backend, device, dtype, width

    def __getattr__(self, family: str) -> Any:
        return getattr(_LOADERS[resolve_backend(*self._request, family in _GEOMETRY_FAMILIES)[0]](), family)


@functools.cache
def _load_triton() -> Backend:
    from pointattn.kernels.gpu import (
        attention,
        channel,
        convolution,
        feature_search,
        grouping,
        sampling,
        search,
        supertokens,
    )

    return Backend(
        attention, supertokens, channel, TwoProducts(channel), sampling, search, feature_search, grouping, convolution
    )


@functools.cache
def _load_numba() -> Backend:
    from pointattn.kernels.cpu import (
        attention,
        channel,
        channel_attention,
        convolution,
        feature_search,
        grouping,
        sampling,
        search,
        supertokens,
    )

    return Backend(
        attention, supertokens, channel, channel_attention, sampling, search, feature_search, grouping, convolution
    )


@functools.cache
def _load_fallback() -> Backend:
    from pointattn.fallback import attention, channel, convolution, grouping, sampling, search, supertokens

    return Backend(
        attention, supertokens, channel, TwoProducts(channel), sampling, search, search, grouping, convolution
    )


_LOADERS = {"triton": _load_triton, "numba": _load_numba, "torch": _load_fallback}


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"pointattn is using its slower PyTorch fallback: {obstacle}", RuntimeWarning, stacklevel=2)
