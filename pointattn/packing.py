"""Clouds of different sizes, stored one after another along one axis."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

Integers = Tensor | Sequence[int]


class Packing:
    """Where each cloud lies in a packed tensor. Build it once per batch, with one of the `from_` constructors.

    Building reads the numbers on the host, to validate them. Using it afterwards never waits for the GPU.

    Attributes:
        bounds: (clouds + 1,) int64 on the CPU. Cloud c is rows `bounds[c]` to `bounds[c + 1]`.
        total: the number of rows.
    """

    def __init__(self, bounds: Integers) -> None:
        self.bounds = _read_integers("bounds", bounds)
        if len(self.bounds) < 2 or self.bounds[0] != 0 or (self.bounds.diff() < 0).any():
            raise ValueError(
                "bounds must be cumulative boundaries that start at 0 and never decrease, such as [0, 3, 8] for "
                f"clouds of 3 and 5 points; got {_preview(self.bounds)}"
            )
        self.total = int(self.bounds[-1])
        self._copies: dict[torch.device, Tensor] = {}

    @classmethod
    def from_cu_seqlens(cls, bounds: Integers) -> Self:
        """From FlashAttention's `cu_seqlens` or PyG's `ptr`: [0, 3, 8] for clouds of 3 and 5 points."""
        return cls(bounds)._placed_like(bounds)

    @classmethod
    def from_offset(cls, ends: Integers) -> Self:
        """From Pointcept's `offset`, the end of each cloud: [3, 8] for clouds of 3 and 5 points."""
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
        """From the number of points in each cloud: [3, 5]."""
        values = _read_integers("lengths", lengths)
        if not len(values) or (values < 0).any():
            raise ValueError(f"lengths must hold one count of 0 or more for each cloud; got {_preview(values)}")
        return cls.from_offset(values.cumsum(0))._placed_like(lengths)

    @classmethod
    def from_batch(cls, batch: Integers, clouds: int = 1) -> Self:
        """From PyG's `batch`, the cloud of each point: [0, 0, 0, 1, 1, 1, 1, 1].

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
    def clouds(self) -> int:
        """The number of clouds, empty ones included."""
        return self.bounds.shape[0] - 1

    @property
    def lengths(self) -> Tensor:
        """(clouds,) int64 on the CPU."""
        return self.bounds.diff()

    def bounds_on(self, device: torch.device) -> Tensor:
        """`bounds` on a device, copied there once."""
        if device.type == "cpu":
            return self.bounds
        if device in self._copies:
            return self._copies[device]
        with torch.inference_mode(False):
            copy = self.bounds.to(device)
        if not torch.compiler.is_compiling():
            self._copies[device] = copy
        return copy

    def batch_on(self, device: torch.device) -> Tensor:
        """(total,) int64: the cloud of each row."""
        return torch.bucketize(torch.arange(self.total, device=device), self.bounds_on(device)[1:], right=True)

    def __repr__(self) -> str:
        return f"Packing(lengths={_preview(self.lengths)})"

    def _placed_like(self, source: Integers) -> Self:
        # Copying now keeps the transfer out of a later CUDA graph capture.
        if isinstance(source, Tensor):
            self.bounds_on(source.device)
        return self


def _read_integers(name: str, values: Integers) -> Tensor:
    tensor = torch.as_tensor(values, device="cpu")
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise TypeError(f"{name} must hold integers; got {tensor.dtype}")
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one axis; got shape {tuple(tensor.shape)}")
    with torch.inference_mode(False):  # the copy may later be saved for a backward pass
        return tensor.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def _preview(values: Tensor) -> str:
    shown = [str(value) for value in values[:12].tolist()]
    return f"[{', '.join(shown + ['...'] * (len(values) > 12))}]"
