"""When a layer's plain formula is cheaper than the operators that avoid its large tensors."""

import torch
from torch import Tensor

from pointattn.backend import current_backend
from pointattn.torch_internals import has_saved_tensor_hooks

# Below this many elements a tensor stays in a CPU's cache, or costs a GPU less than the launches that would avoid it.
_CPU_SMALL, _GPU_SMALL = 2**21, 2**24


def small_size(features: Tensor) -> int:
    """The most elements that an intermediate tensor may have on that device before avoiding it pays."""
    return _CPU_SMALL if features.is_cpu else _GPU_SMALL


def prefers_formula(elements: int, features: Tensor) -> bool:
    """Whether to run the plain formula, given the size of its largest tensor. A named backend is obeyed."""
    backend = current_backend()
    return backend == "reference" or ((backend == "auto" or _may_be_repeated()) and elements <= small_size(features))


def _may_be_repeated() -> bool:
    """Checkpointing repeats a layer on `auto`, and must get the same tensors. Compiled code cannot tell if it is on."""
    return torch.compiler.is_compiling() or has_saved_tensor_hooks()
