"""Point Transformer's vector attention. An edge joins a point to one of its neighbours."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from pointattn import functional as F
from pointattn.backend import current_backend
from pointattn.checks import are_plain, autocast_features, check_clouds, check_float, check_shape
from pointattn.nn.blocks.cloudwise import at_least
from pointattn.nn.blocks.edges import in_chunks
from pointattn.nn.blocks.layers import at_least_float32, check_positive, normalize_rows
from pointattn.ops.grouping import NEIGHBOR_SUM
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.segments import take_rows
from pointattn.torch_internals import is_certain

# Below this many elements the edges stay in a CPU's cache, or cost a GPU less than the launches that would avoid them.
_CPU_SMALL, _GPU_SMALL = 2**21, 2**24


class VectorAttention(nn.Module):
    """Point Transformer (PT): each point weighs its nearest neighbours channel by channel.

    With `d = linear_p(p_j - p_i)` and `w = softmax_j(linear_w(k_j - q_i + d))`, the result is `sum_j w (v_j + d)`.
    Large inputs keep no (points, neighbours, channels) tensor for the backward pass.

    Args:
        dim: the number of channels of the input.
        out_dim: the number of channels of the result, which is `dim` by default.
        share: how many channels share a weight. Channel c takes weight `c mod (out_dim / share)`.
        neighbors: the number of neighbours, the point itself included. In a smaller cloud the spare slots get no
            weight, and count as the point itself in the statistics of the BatchNorms.
    """

    def __init__(self, dim: int, out_dim: int | None = None, share: int = 8, neighbors: int = 16) -> None:
        super().__init__()
        out_dim = dim if out_dim is None else out_dim
        check_positive(dim=dim, out_dim=out_dim, share=share, neighbors=neighbors)
        if out_dim % share:
            raise ValueError(f"the {out_dim} output channels must be a multiple of the {share} that share a weight")
        self.dim, self.neighbors, weights = dim, neighbors, out_dim // share
        self.linear_q, self.linear_k, self.linear_v = (nn.Linear(dim, out_dim) for _ in range(3))
        self.linear_p = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Linear(3, out_dim))
        self.linear_w = nn.Sequential(
            *(nn.BatchNorm1d(out_dim), nn.ReLU(inplace=True), nn.Linear(out_dim, weights)),
            *(nn.BatchNorm1d(weights), nn.ReLU(inplace=True), nn.Linear(weights, weights)),
        )

    def forward(self, x: Tensor, xyz: Tensor, packing: Packing | None = None) -> Tensor:
        """Let every point attend to its nearest neighbours.

        Args:
            x: the features, (batch, points, dim), or packed (total, dim).
            xyz: the coordinates, (batch, points, 3), or packed (total, 3).
            packing: where each cloud lies among packed points.

        Returns:
            (batch, points, out_dim), or packed (total, out_dim).
        """
        check_clouds("x", x, packing, self.dim)
        self._check_coordinates(xyz, x)
        found = F.knn(xyz.detach(), xyz.detach(), self.neighbors, packing=packing).index
        rows = torch.arange(math.prod(x.shape[:-1]), device=x.device).view(*x.shape[:-1], 1)
        missing = found < 0
        index = torch.where(missing, rows, found + rows[:, :1] if packing is None else found).flatten(0, -2)
        out = self._attend(x.flatten(0, -2), xyz.flatten(0, -2), index, masked=missing.flatten(0, -2))
        return out.unflatten(0, x.shape[:-1])

    def _check_coordinates(self, xyz: Tensor, x: Tensor) -> None:
        check_shape("xyz", xyz, (*x.shape[:-1], 3))
        check_float("xyz", xyz, x.device)

    def _attend(
        self, x: Tensor, xyz: Tensor, index: Tensor, masked: Tensor | None = None, blank: Tensor | None = None
    ) -> Tensor:
        """On packed rows. `masked` edges get no weight, and `blank` edges have a key, value and offset of 0."""
        (x,) = autocast_features(x=x)
        q, k, v = apply_linear(self.linear_q, x), apply_linear(self.linear_k, x), apply_linear(self.linear_v, x)
        xyz = at_least_float32(xyz)
        offsets = (take_rows(xyz, index) - xyz[:, None]).to(q.dtype)
        if blank is not None:
            k, v, index = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1)), index.masked_fill(blank, x.shape[0])
            offsets = offsets.masked_fill(blank[..., None], 0)
        sequences: Any = self.linear_p, self.linear_w
        (*embed, widen), (norm, rectify, narrow, *finish) = sequences
        hidden = _on_edges(embed, offsets)

        def weights_of(logits: Tensor) -> Tensor:
            logits = _on_edges(finish, logits)
            return (logits if masked is None else logits.masked_fill(masked[..., None], -torch.inf)).softmax(1)

        keeps_edges = is_certain(index.numel() * q.shape[1] <= _small_size(q)) or current_backend() == "reference"
        if keeps_edges or not are_plain(widen, norm, rectify, narrow):
            position = widen(hidden)
            # Subtracting q would negate every edge's gradient.
            logits = _on_edges([norm, rectify, narrow], (take_rows(k, index) + position).add_(-q[:, None]))
            return _weighted_sum(take_rows(v, index) + position, weights_of(logits))

        with torch.autocast(x.device.type, enabled=False):
            k, centre, position_weight = _normalised_terms(norm, widen, k, q, hidden, index)
        narrowing = narrow.weight, narrow.bias  # by the time of backward, functional_call has swapped them back

        def logits_of(keys: Tensor, centre: Tensor, hidden: Tensor) -> Tensor:
            return linear(linear(hidden, position_weight).add_(keys).add_(centre[:, None]).relu_(), *narrowing)

        weights = weights_of(_in_chunks(logits_of, k, index, centre, hidden)).to(v.dtype)
        # `widen` is linear and the weights sum to 1, so it runs once for each point, on the averaged hidden units.
        by_weight = widen.weight.unflatten(0, (-1, weights.shape[2]))
        position = torch.einsum("pwh,swh->psw", weights.mT @ hidden, by_weight).flatten(1)
        return _in_chunks(_weighted_sum, v, index, weights) + position + widen.bias.to(v.dtype)


def _small_size(features: Tensor) -> int:
    return _CPU_SMALL if features.is_cpu else _GPU_SMALL


def _on_edges(layers: list[nn.Module], edges: Tensor) -> Tensor:
    rows = edges.flatten(0, 1)
    for layer in layers:
        rows = normalize_rows(layer, rows) if isinstance(layer, nn.BatchNorm1d) else layer(rows)
    return rows.unflatten(0, edges.shape[:2])


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    """(points, neighbours, channels) by (points, neighbours, fewer channels), which repeat."""
    shared = values.unflatten(2, (-1, weights.shape[2]))
    return (shared * weights.to(values.dtype).unsqueeze(2)).sum(1, dtype=values.dtype).flatten(1)


def _in_chunks(function: Callable[..., Tensor], table: Tensor, index: Tensor, *per_point: Tensor) -> Tensor:
    """`function(table[index], *per_point)`, with the edges formed again in backward."""

    def on_chunk(table: Tensor, index: Tensor, *per_point: Tensor) -> Tensor:
        return function(take_rows(table, index), *per_point)

    return in_chunks(on_chunk, table, index, *per_point, elements=_small_size(table))


def _normalised_terms(
    norm: nn.BatchNorm1d, widen: nn.Linear, k: Tensor, q: Tensor, hidden: Tensor, index: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Terms a, b and W for which `a_j + b_i + W hidden_ij` is `norm(k_j - q_i + widen(hidden_ij))`."""
    dtype = q.dtype
    k, q, weight, bias = (at_least_float32(tensor) for tensor in (k, q, widen.weight, widen.bias))
    mean, variance = norm.running_mean, norm.running_var
    if norm.training or mean is None or variance is None:
        mean, variance = _edge_statistics(k, q, weight, at_least_float32(hidden), index)
        mean = mean + bias
        with torch.no_grad():  # two rows with the same mean and unbiased variance let `norm` track them itself
            deviation = (variance * (index.numel() / at_least(index.numel() - 1, 1) / 2)).sqrt()
            norm(torch.stack([mean - deviation, mean + deviation]).to(norm.weight.dtype))
    gain = norm.weight * (variance.to(k.dtype) + norm.eps).rsqrt()
    shift = torch.addcmul(norm.bias, bias - mean, gain)
    return (k * gain).to(dtype), torch.addcmul(shift, q, -gain).to(dtype), (weight * gain[:, None]).to(dtype)


def _edge_statistics(k: Tensor, q: Tensor, weight: Tensor, hidden: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of `k_j - q_i + weight hidden_ij` over the edges, from sums over the points."""
    edges, hidden_mean = index.numel(), hidden.mean((0, 1))
    hidden = hidden - hidden_mean
    # For each key: the summed hidden units of the edges that read it, and their number.
    ends, counted = index.flatten(), pad(hidden, (0, 1), value=1.0).flatten(0, 1)
    incoming = k.new_zeros(k.shape[0], counted.shape[1])
    # Each is the one that adds in a fixed order on that device.
    incoming = incoming.index_add(0, ends, counted) if k.is_cpu else incoming.index_put((ends,), counted, True)
    incoming, uses = incoming[:, :-1], incoming[:, -1].detach()
    key_mean, query_mean = uses @ k / edges, q.mean(0)
    k, q, rows = k - key_mean, q - query_mean, hidden.flatten(0, 1)
    key_sums = NEIGHBOR_SUM(k[None], index[None], k.new_ones(1, *index.shape), current_backend())[0]
    squares = uses @ k.square() + (q * (index.shape[1] * q - 2 * key_sums)).sum(0)
    with_hidden = 2 * (k.mT @ incoming - q.mT @ hidden.sum(1)) + weight @ (rows.mT @ rows)
    variance = (squares + (weight * with_hidden).sum(1)) / edges
    return key_mean - query_mean + linear(hidden_mean, weight), variance.clamp(min=0)
