"""Packed clouds as a few dense batches. The padding is NaN, which geometry never prefers to a real point."""

from collections.abc import Iterator

import torch
from torch import Tensor


class Padded:
    """Some clouds of a dense or packed tensor, as (clouds, longest, ...)."""

    def __init__(self, tensor: Tensor, bounds: Tensor | None, clouds: Tensor | None) -> None:
        self.clouds = slice(None) if clouds is None else clouds
        self.rows: Tensor | None = None
        self.first: Tensor | int = 0
        self.length = tensor.shape[1] if bounds is None else int(bounds.diff()[self.clouds].max())
        if bounds is not None:
            self.first = bounds[:-1][self.clouds, None]
            self.rows = self.first + torch.arange(self.length, device=bounds.device)
            self.real = self.rows < bounds[1:][self.clouds, None]

    def read(self, xyz: Tensor) -> Tensor:
        """(clouds, longest, dims)."""
        if self.rows is None:
            return xyz[self.clouds]
        return xyz[self.rows.clamp(max=len(xyz) - 1)].masked_fill_(~self.real[..., None], torch.nan)

    def write(self, target: Tensor, values: Tensor) -> None:
        """Store (clouds, longest, ...) values, without their padding."""
        if self.rows is None:
            target[self.clouds] = values
        else:
            target[self.rows[self.real]] = values[self.real]

    def renumbered(self, index: Tensor) -> Tensor:
        """(clouds, ...) indices within each cloud, as indices of the points axis."""
        if self.rows is None:
            return index
        return torch.where(index.flatten(1) < 0, -1, index.flatten(1) + self.first).view_as(index)


def padded_batches(*tensors: tuple[Tensor, Tensor | None]) -> Iterator[list[Padded]]:
    """For tensors given with their bounds, the groups of clouds whose lengths are within a factor of two."""
    sizes = [torch.frexp(bounds.diff().float()).exponent for _, bounds in tensors if bounds is not None]
    groups: list[Tensor | None] = [None]
    if sizes:
        kinds, kind = torch.stack(sizes, dim=1).unique(dim=0, return_inverse=True)
        groups = [(kind == number).nonzero()[:, 0] for number in range(len(kinds))]
    for clouds in groups:
        yield [Padded(tensor, bounds, clouds) for tensor, bounds in tensors]
