"""Checks of a tensor's values that compile, and that never wait for a GPU."""

import torch
from torch import Tensor

from pointattn.torch_internals import assert_on_device, has_dispatch_mode


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether Python can look at the values without waiting for a device or breaking a traced graph."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu and not has_dispatch_mode()


def require(condition: Tensor, message: str) -> None:
    """Raise a ValueError unless the condition holds. On a GPU or in a traced graph, assert it when the code runs."""
    if not is_free_to_read(condition):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)
