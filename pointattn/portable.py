"""Operations that an exporter or the compiler refuses or gets wrong when they are written in the usual way."""

from typing import Any

import torch
from torch import Tensor

from pointattn.torch_internals import is_exporting_to_onnx


def add_tiny(x: Tensor, tiny: float) -> Tensor:
    """`x + tiny`, for float32 or float64. ONNX's optimiser takes a constant of 1e-8 or less for 0, and drops it."""
    return (x * 2.0**32 + tiny * 2.0**32) * 2.0**-32 if is_exporting_to_onnx() else x + tiny


def find_spans(rows: Tensor, ends: Tensor) -> Tensor:
    """The span that holds each row, given each span's end. ONNX would get a search just deep enough for the example."""
    return (rows[:, None] >= ends).sum(1) if is_exporting_to_onnx() else torch.bucketize(rows, ends, right=True)


def stable_argsort(keys: Tensor, descending: bool = False) -> Tensor:
    """The indices that sort the last axis. Equal keys keep their order."""
    if is_exporting_to_onnx():  # ONNX's sort is always stable, but its exporter does not know the argument
        return keys.argsort(dim=-1, descending=descending)
    return keys.argsort(dim=-1, descending=descending, stable=True)


def larger_size(size: Any, other: Any) -> Any:
    """`max` that leaves a traced size free. torch 2.11 cannot compile `torch.sym_max` of two plain integers."""
    return max(size, other) if torch.compiler.is_dynamo_compiling() else torch.sym_max(size, other)


def smaller_size(size: Any, other: Any) -> Any:
    """`min` that leaves a traced size free, like `larger_size`."""
    return min(size, other) if torch.compiler.is_dynamo_compiling() else torch.sym_min(size, other)
