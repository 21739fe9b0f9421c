"""Validation shared by the public functions. Each error names the argument, what was expected and what came."""

from numbers import Integral

import torch
from torch import Tensor, nn

from pointattn.packing import Packing
from pointattn.torch_internals import differ, has_hooks, is_exporting, is_exporting_to_onnx, is_free

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PLAIN_LAYERS = (nn.Linear, nn.Conv1d, nn.BatchNorm1d, nn.ReLU)

# An axis is a name, when any size will do, or the size that it must have.
Shape = tuple[str | int, ...]


def check_shape(name: str, tensor: Tensor, *shapes: Shape) -> None:
    """Require a tensor with one of the shapes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    actual = tensor.shape
    for shape in shapes:
        if len(shape) == len(actual) and _fits(shape, actual):
            return
    expected = " or ".join(f"({', '.join(str(axis) for axis in shape)})" for shape in shapes)
    raise ValueError(f"{name} must have shape {expected}; got {tuple(actual)}")


def check_float(name: str, tensor: Tensor, device: torch.device) -> None:
    """Require a floating-point tensor on the device of the other arguments."""
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64; got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on the device of the other arguments, {device}; got {tensor.device}")


def check_integer(name: str, value: object, least: int) -> int:
    """Require a whole number of at least `least`. Returns it as a plain or a traced int."""
    if not isinstance(value, (int, torch.SymInt)):
        if not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer; got {type(value).__name__}")
        value = int(value)
    if value < least:
        raise ValueError(f"{name} must be {least} or more; got {value}")
    return value  # type: ignore[return-value]


def check_clouds(name: str, tensor: Tensor, packing: Packing | None, *trailing: str | int) -> int:
    """Require (batch, points, *trailing), or (total, *trailing) with a packing. Returns the number of clouds."""
    if packing is None:
        if isinstance(tensor, Tensor) and tensor.ndim == len(trailing) + 1:
            raise ValueError(
                f"{name} must have shape (batch, points, {', '.join(str(axis) for axis in trailing)}), or come with "
                f"a Packing, as in packing=..., if it is packed; got {tuple(tensor.shape)}"
            )
        check_shape(name, tensor, ("batch", "points", *trailing))
        return tensor.shape[0]
    if not isinstance(packing, Packing):
        raise TypeError(
            f"the packing of {name} must be a Packing, from Packing.from_lengths, from_offset, from_batch or "
            f"from_cu_seqlens; got {type(packing).__name__}"
        )
    if is_exporting() and is_exporting_to_onnx():
        raise NotImplementedError(
            f"{name} is packed, and ONNX would fix the sizes of its clouds. Export with a dense batch, whose size can "
            "stay free too"
        )
    check_shape(f"{name}, being packed,", tensor, ("total", *trailing))
    if not packing.covers(tensor.shape[0]):
        raise ValueError(
            f"{name} has {tensor.shape[0]} rows, but its packing covers {packing.total}. Clouds of 3 and 5 points "
            "are from_lengths([3, 5]), from_offset([3, 8]) or from_cu_seqlens([0, 3, 8])"
        )
    return packing.clouds


def check_queries(
    name: str, tensor: Tensor, clouds: int, packing: Packing | None, query_packing: Packing | None, *trailing: str | int
) -> Packing | None:
    """Require dense or packed queries for `clouds` clouds. Returns their packing, or None if they are dense."""
    is_dense = isinstance(tensor, Tensor) and tensor.ndim == len(trailing) + 2
    if query_packing is None and not is_dense:
        query_packing = packing
    query_clouds = check_clouds(name, tensor, query_packing, *trailing)
    if differ(query_clouds, clouds):
        raise ValueError(f"{name} must hold as many clouds as the points do, {clouds}; got {query_clouds}")
    return query_packing


def check_not_free(points: int, reason: str) -> None:
    """For layers that take one number of points. ONNX's exporter would fix a free number without a word."""
    if is_exporting() and is_exporting_to_onnx() and is_free(points):
        raise ValueError(f"the number of points cannot stay free: {reason}")


def autocast_features(**features: Tensor) -> list[Tensor]:
    """The tensors in autocast's dtype if it is on. They must then agree in dtype and device."""
    first_name, first = next(iter(features.items()))
    device = first.device
    for name, tensor in features.items():
        check_float(name, tensor, device)
    tensors = list(features.values())
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        tensors = [tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors]
    for name, tensor in zip(features, tensors, strict=True):
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(f"{name} must have the dtype of {first_name}, {tensors[0].dtype}; got {tensor.dtype}")
    return tensors


def are_plain(*layers: nn.Module) -> bool:
    """Whether their weights say all that the layers do: nothing replaces, wraps or hooks them."""
    return all(
        type(layer) in _PLAIN_LAYERS and not has_hooks(layer) and "forward" not in layer.__dict__ for layer in layers
    )


def _fits(shape: Shape, actual: torch.Size) -> bool:
    for axis, size in zip(shape, actual, strict=True):  # noqa: SIM110 (a generator costs twice as much)
        if not isinstance(axis, str) and axis != size:
            return False
    return True
