"""Per-point layers and small helpers that the blocks and networks share. Channels come last throughout."""

import torch
from torch import Tensor, nn

from pointattn.ops.linear import apply_linear
from pointattn.scores import sum_dtype
from pointattn.segments import take_rows

# torch's BatchNorm keeps five digits up to this many rows on a CPU. Narrow rows are cheap to transpose before that.
_MANY_ROWS, _MANY_ROWS_PER_CHANNEL = 2**16, 2**10


class PointBatchNorm(nn.Module):
    """BatchNorm over every axis but the last, with no change of layout.

    Args:
        dim: the number of channels, which are the last axis.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        # Held, not inherited from, so that SyncBatchNorm's conversion keeps the reshaping.
        self.norm = nn.BatchNorm1d(dim)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise each channel.

        Args:
            x: the features, (..., dim).

        Returns:
            A tensor shaped like x.
        """
        return self.rows(x).view(x.shape)

    def rectified(self, x: Tensor) -> Tensor:
        """Compute `relu(self(x))` without a second buffer.

        Args:
            x: the features, (..., dim).

        Returns:
            A tensor shaped like x.
        """
        return self.rows(x).relu_().view(x.shape)

    def rows(self, x: Tensor) -> Tensor:
        """Normalise each channel, and flatten the other axes.

        Args:
            x: the features, (..., dim).

        Returns:
            (rows, dim).
        """
        rows, norm = x.reshape(-1, x.shape[-1]), self.norm
        # A single row, such as a classifier's last batch of one cloud, has no statistics of its own.
        if norm.training and rows.shape[0] == 1:
            mean, variance = (statistic.clone() for statistic in norm.buffers() if statistic.ndim)
            return nn.functional.batch_norm(rows, mean, variance, norm.weight, norm.bias, eps=norm.eps)
        return normalize_rows(norm, rows)


class LinearNormReLU(nn.Module):
    """A linear layer, BatchNorm and ReLU on each point, which the theses call LBR.

    Args:
        in_dim: the number of channels of the input.
        out_dim: the number of channels of the result.
    """

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_dim, out_dim, bias=False)
        self.norm = PointBatchNorm(out_dim)

    def forward(self, x: Tensor, joined: Tensor | None = None) -> Tensor:
        """Transform each point.

        Args:
            x: the features, (..., in_dim).
            joined: a term that is added before the BatchNorm, and broadcasts to (..., out_dim). It lets a caller
                project further inputs where they have fewer rows, in place of concatenating them to x.

        Returns:
            (..., out_dim).
        """
        x = apply_linear(self.linear, x)
        return self.norm.rectified(x if joined is None else x + joined)


def normalize_rows(norm: nn.BatchNorm1d, rows: Tensor) -> Tensor:
    """`norm(rows)` for (rows, channels). A CPU adds such rows one by one in float32, so many go channels first."""
    is_summed_by_row = norm.training and rows.is_cpu and not torch.compiler.is_compiling()
    if is_summed_by_row and len(rows) > min(_MANY_ROWS, _MANY_ROWS_PER_CHANNEL * rows.shape[1]):
        return norm(rows.mT.contiguous().unsqueeze(0)).squeeze(0).mT.contiguous()
    return norm(rows)


def project_coordinates(xyz: Tensor, matrix: Tensor) -> Tensor:
    """`xyz @ matrix`, for (..., 3) and (3, channels), with no matrix product that autocast or TF32 would round."""
    x, y, z = xyz.unsqueeze(-1).unbind(-2)
    return (x * matrix[0]).addcmul(y, matrix[1]).addcmul(z, matrix[2])


def take_points(x: Tensor, index: Tensor) -> Tensor:
    """Rows of (batch, points, dim) at (batch, count), or rows of packed (total, dim) at an index of any shape."""
    if x.ndim == 2:
        return take_rows(x, index)
    if x.is_cpu and not torch.is_grad_enabled() and not torch.compiler.is_compiling():  # whole rows copy faster
        return take_rows(x.flatten(0, 1), index + x.shape[1] * torch.arange(x.shape[0], device=x.device)[:, None])
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[-1]))


def at_least_float32(x: Tensor) -> Tensor:
    """Widens 16-bit floats, and leaves float32 and float64 as they are."""
    return x.to(sum_dtype(x))


def check_positive(**values: float) -> None:
    """Require sizes above zero."""
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive; got {value!r}")
