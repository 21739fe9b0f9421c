"""Clouds of different sizes, stored one after another along one axis."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from pointattn.assertions import is_free_to_read, require
from pointattn.portable import find_spans
from pointattn.torch_internals import is_exporting, opaque_size

Integers = Tensor | Sequence[int]


_CUMULATIVE = (
    "bounds must be cumulative boundaries that start at 0 and never decrease, such as [0, 3, 8] for clouds of 3 and 5 "
    "points"
)


class Packing:
    """Where each cloud lies in a packed tensor. Build it once per batch, with one of the `from_` constructors.

    The constructors copy the numbers to the host to validate them, which waits for the GPU if they are on one.
    `from_cu_seqlens` can do without that. Passing a packing to an operator does not wait.

    Args:
        bounds: (clouds + 1,) integers that rise from 0. Cloud c is rows `bounds[c]` to `bounds[c + 1]`.
    """

    _total: int | None

    def __init__(self, bounds: Integers) -> None:
        values = _read_integers("bounds", bounds)
        if len(values) < 2 or values[0] != 0 or (values.diff() < 0).any():
            raise ValueError(f"{_CUMULATIVE}; got {_preview(values)}")
        self._hold(values, int(values[-1]))

    @classmethod
    def from_cu_seqlens(cls, bounds: Integers, total: int | None = None) -> Self:
        """From FlashAttention's `cu_seqlens` or PyTorch Geometric's `ptr`.

        Inside `torch.compile` and `torch.export`, or with `total`, a tensor stays on its device and nothing waits for
        it. Wrong bounds then fail an assertion on that device.

        Args:
            bounds: (clouds + 1,), such as [0, 3, 8] for clouds of 3 and 5 points.
            total: the number of packed rows, if it is known.
        """
        may_stay = total is not None or torch.compiler.is_compiling()
        if isinstance(bounds, Tensor) and may_stay and not is_free_to_read(bounds):
            values = _read_integers("bounds", bounds, bounds.device)
            if values.shape[0] < 2:
                raise ValueError(f"{_CUMULATIVE}; got {values.shape[0]} numbers")
            if is_exporting():  # PyTorch would otherwise assume that there are several clouds
                values = values[torch.arange(opaque_size(values.shape[0] - 1) + 1, device=values.device)]
            require((values[0] == 0) & (values.diff() >= 0).all(), _CUMULATIVE)
            packing = cls.unchecked(values, None)
        else:
            packing = cls(bounds)._placed_like(bounds)
        if total is not None and not packing.covers(total):
            raise ValueError(f"bounds must end at the number of rows, {total}; got {packing.total}")
        return packing

    @classmethod
    def unchecked(cls, bounds: Tensor, total: int | None) -> Self:
        """From bounds that the caller has computed and knows to be right. They are neither read nor copied.

        Args:
            bounds: (clouds + 1,) int64 on any device, rising from 0 to `total`.
            total: the number of rows. None takes it from the first tensor that the packing is used with.
        """
        packing = cls.__new__(cls)
        packing._hold(bounds, total)
        return packing

    @classmethod
    def from_offset(cls, ends: Integers) -> Self:
        """From Pointcept's `offset`, the end of each cloud.

        Args:
            ends: (clouds,), such as [3, 8] for clouds of 3 and 5 points.
        """
        values = _read_integers("offset", ends)
        bounds = torch.nn.functional.pad(values, (1, 0))
        if not len(values) or (bounds.diff() < 0).any():
            raise ValueError(
                "offset must hold the cumulative end of each cloud and never decrease, such as [3, 8] for clouds of "
                f"3 and 5 points; got {_preview(values)}. If these are lengths, use Packing.from_lengths"
            )
        return cls(bounds)._placed_like(ends)

    @classmethod
    def from_lengths(cls, lengths: Integers) -> Self:
        """From the number of points in each cloud.

        Args:
            lengths: (clouds,), such as [3, 5].
        """
        values = _read_integers("lengths", lengths)
        if not len(values) or (values < 0).any():
            raise ValueError(f"lengths must hold one count of 0 or more for each cloud; got {_preview(values)}")
        return cls.from_offset(values.cumsum(0))._placed_like(lengths)

    @classmethod
    def from_batch(cls, batch: Integers, clouds: int = 1) -> Self:
        """From PyTorch Geometric's `batch`, the cloud of each point: [0, 0, 0, 1, 1, 1, 1, 1].

        Args:
            batch: (total,), sorted.
            clouds: the least number of clouds, for a batch whose last clouds are empty.
        """
        values = _read_integers("batch", batch)
        if (values[:1] < 0).any() or (values.diff() < 0).any():
            raise ValueError(
                "batch must hold each point's cloud, counted from 0 and sorted, such as [0, 0, 1, 1, 1]; "
                f"got {_preview(values)}. Reorder the points by batch.argsort(stable=True)"
            )
        return cls.from_lengths(values.bincount(minlength=clouds))._placed_like(batch)

    @property
    def bounds(self) -> Tensor:
        """(clouds + 1,) int64 on the CPU. If the packing was built without waiting for the GPU, this waits once."""
        return self.bounds_on(torch.device("cpu"))

    @property
    def total(self) -> int:
        """The number of rows."""
        return int(self._bounds[-1]) if self._total is None else self._total

    @property
    def clouds(self) -> int:
        """The number of clouds, empty ones included."""
        return self._bounds.shape[0] - 1

    @property
    def lengths(self) -> Tensor:
        """(clouds,) int64 on the CPU."""
        return self.bounds.diff()

    @property
    def is_known(self) -> bool:
        """Whether Python can read the lengths without waiting for a GPU or breaking a traced graph."""
        return is_free_to_read(self._bounds)

    def covers(self, rows: int) -> bool:
        """Whether the clouds add up to so many rows. If the total is not known yet, this asserts it on the device.

        Args:
            rows: the length of a packed tensor.
        """
        if self._total is None:
            require(self._bounds[-1] == rows, "the bounds of a Packing must end at the number of packed rows")
            self._total = rows
        return self._total == rows

    def bounds_on(self, device: torch.device) -> Tensor:
        """`bounds` on a device, copied there once.

        Args:
            device: where they are needed.
        """
        if device == self._bounds.device:
            return self._bounds
        if device in self._copies:
            return self._copies[device]
        with torch.inference_mode(False):
            copy = self._bounds.to(device)
        if not torch.compiler.is_compiling():
            self._copies[device] = copy
        return copy

    def batch_on(self, device: torch.device) -> Tensor:
        """(total,) int64: the cloud of each row.

        Args:
            device: of the result.
        """
        return find_spans(torch.arange(self.total, device=device), self.bounds_on(device)[1:])

    def __repr__(self) -> str:
        return f"Packing(lengths={_preview(self.lengths)})"

    def _hold(self, bounds: Tensor, total: int | None) -> None:
        self._bounds, self._total = bounds, total
        self._copies: dict[torch.device, Tensor] = {}

    def _placed_like(self, source: Integers) -> Self:
        # Copying now keeps the transfer out of a later CUDA graph capture.
        if isinstance(source, Tensor):
            self.bounds_on(source.device)
        return self


def packing_of_rows(x: Tensor, packing: Packing | None) -> Packing:
    """Where each cloud lies once dense clouds, (batch, points, ...), are flattened. A given packing is kept."""
    if packing is not None:
        return packing
    return Packing.unchecked(torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1], x.shape[0] * x.shape[1])


def holds_integers(tensor: Tensor) -> bool:
    """Whether its dtype is a signed or an unsigned integer."""
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _read_integers(name: str, values: Integers, device: torch.device | str = "cpu") -> Tensor:
    tensor = torch.as_tensor(values, device=device)
    if tensor.numel() and not holds_integers(tensor):
        raise TypeError(f"{name} must hold integers; got {tensor.dtype}")
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one axis; got shape {tuple(tensor.shape)}")
    if torch.compiler.is_compiling():
        return tensor.to(torch.int64).contiguous()
    with torch.inference_mode(False):  # the copy may later be saved for a backward pass
        return tensor.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def _preview(values: Tensor) -> str:
    shown = [str(value) for value in values[:12].tolist()]
    return f"[{', '.join(shown + ['...'] * (len(values) > 12))}]"
