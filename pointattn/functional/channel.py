"""Channel-wise attention: on its own, and between two linear layers."""

import functools

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from pointattn.backend import current_backend
from pointattn.channel_mixing import channel_logits
from pointattn.checks import are_plain, autocast_features, check_clouds, check_shape
from pointattn.functional import arguments
from pointattn.functional.arguments import batched, unbatched
from pointattn.functional.parts import shared_dropout
from pointattn.interfaces import ChannelScores
from pointattn.ops.channel import attend, gram, matmul, mix
from pointattn.ops.collectives import check_agreement, sum_over
from pointattn.ops.linear import apply_linear
from pointattn.packing import Packing
from pointattn.reference import channel as reference
from pointattn.reference.per_cloud import by_cloud, join
from pointattn.scores import sum_dtype
from pointattn.torch_internals import is_certain

# The Gram form trades three products over the points for three of channels x channels in every cloud, in float32
# and in more launches. It needs clouds this many times longer than wide, and this many elements in all.
_GRAM_MIN_ASPECT = 4
_GRAM_MIN_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 24}
_CENTRE_SAMPLES = 16


def channel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | Tensor | None = None,
    unit_norm: bool = False,
    dropout: float = 0.0,
    packing: Packing | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute `v softmax(scale * k^T q)`, which mixes each head's channels by how they correlate over the cloud.

    Args:
        q: the queries, (batch, points, heads, dim), or packed (total, heads, dim).
        k: the keys, shaped like q.
        v: the values, shaped like q.
        scale: the factor of the correlations: a number, or a tensor (heads,) that may be learned. It is
            `dim ** -0.5` by default.
        unit_norm: whether to first scale each channel of q and k to unit length over the cloud, so that the softmax
            does not sharpen as the cloud grows.
        dropout: the probability of dropping each mixing weight. Pass 0 in evaluation.
        packing: where each cloud lies among packed points.
        group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
            process passes its own points, and gets their results.

    Returns:
        A tensor shaped like v.
    """
    clouds = arguments.check_heads("q", q, packing)
    check_shape("k", k, q.shape)
    check_shape("v", v, q.shape)
    q, k, v = (batched(x, packing) for x in autocast_features(q=q, k=k, v=v))
    heads, dim = q.shape[2:]
    scale, bounds, backend = _read_scale(scale, q, heads, dim), arguments.bounds_of(packing, q), current_backend()
    _check_dropout(dropout)
    if group is not None:
        moments = gram(q, k, 2 if unit_norm else 0, bounds, backend)
        mixing = _mixing_weights(moments, scale, unit_norm, dropout, group)
        return unbatched(mix(v, mixing.mT, None, bounds, backend), packing)
    if backend == "reference":
        formula = functools.partial(reference.channel_attention, scale=scale, unit_norm=unit_norm, dropout=dropout)
        return unbatched(join(by_cloud(formula, (q, bounds), (k, bounds), (v, bounds)), bounds), packing)
    head_scale, factors = None, None
    if isinstance(scale, Tensor):
        head_scale, scale = scale.flatten().expand(heads), 1.0
    if dropout:
        factors = functional.dropout(q.new_ones((clouds, heads, dim, dim), dtype=sum_dtype(q)), dropout)
    scores = ChannelScores(q, k, head_scale, factors, bounds, scale, bool(unit_norm))
    return unbatched(attend(v, backend, *scores)[0], packing)


def projected_channel_attention(
    x: Tensor,
    qkv: torch.nn.Linear,
    projection: torch.nn.Linear,
    heads: int,
    *,
    scale: float | Tensor | None = None,
    unit_norm: bool = False,
    dropout: float = 0.0,
    packing: Packing | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Compute `projection(channel_attention(*qkv(x)))`. The points of a large cloud are never projected to q, k and v.

    Args:
        x: the features, (batch, points, channels), or packed (total, channels).
        qkv: a layer from channels to 3 * channels, whose output is laid out as (3, heads, dim).
        projection: a layer from channels to channels.
        heads: the number of heads that share the channels.
        scale: the factor of the correlations: a number, or a tensor (heads,) that may be learned. It is
            `dim ** -0.5` by default.
        unit_norm: whether to first scale each channel of q and k to unit length over the cloud, so that the softmax
            does not sharpen as the cloud grows.
        dropout: the probability of dropping each mixing weight. Pass 0 in evaluation.
        packing: where each cloud lies among packed points.
        group: the processes that each hold a part of every cloud, or None if the clouds are whole. Every
            process passes its own points, and gets their results.

    Returns:
        A tensor shaped like x.
    """
    clouds = check_clouds("x", x, packing, qkv.in_features)
    if not _gram_form_pays(x, clouds, qkv, projection):
        q, k, v = apply_linear(qkv, x).unflatten(-1, (3, heads, -1)).unbind(-3)
        mixed = channel_attention(
            q, k, v, scale=scale, unit_norm=unit_norm, dropout=dropout, packing=packing, group=group
        )
        return apply_linear(projection, mixed.flatten(-2))

    _check_dropout(dropout)
    x = batched(autocast_features(x=x)[0], packing)
    channels, dtype = x.shape[2], sum_dtype(x)
    bounds, backend = arguments.bounds_of(packing, x), current_backend()
    # The processes of a group may take different forms. Both exchange the same sums, and both read the scale and qkv
    # before that and the projection after it, so that DistributedDataParallel's messages also keep one order.
    scale = _read_scale(scale, x, heads, channels // heads)
    # With a column of ones joined to x, a layer is one matrix with its bias as the last column, and
    # q^T k = Wq (x^T x) Wk^T.
    weight = qkv.weight.to(dtype).expand(clouds, -1, -1)
    bias = weight.new_zeros(3 * channels) if qkv.bias is None else qkv.bias.to(dtype)
    bias = bias.view(1, -1, 1).expand(clouds, -1, -1)
    if x.itemsize > 2:  # products of 16-bit numbers are exact in float32, and need no centring
        x, centre = _centred(x, packing)
        bias = bias + matmul(weight, centre.unsqueeze(2))
    x = x.unsqueeze(2)
    to_qk, to_v = torch.cat([weight, bias], dim=2).split((2 * channels, channels), dim=1)
    products, sums = gram(x, None, 1, bounds, backend).squeeze(1).split((channels + 1, 1), dim=1)
    points = sums.new_full((clouds,), x.shape[1]) if bounds is None else bounds.diff().to(dtype)
    moments = torch.cat([products, torch.cat([sums.mT, points.view(-1, 1, 1)], dim=1)], dim=2)

    correlations, to_qk = (y.unflatten(1, (2, heads, -1)) for y in (matmul(to_qk, moments), to_qk))
    affinity = matmul(correlations[:, 0], to_qk[:, 1].mT)
    if unit_norm:
        affinity = torch.cat([affinity, (correlations * to_qk).sum(-1).transpose(1, 2)], dim=2)
    mixing = _mixing_weights(affinity, scale, unit_norm, dropout, group)
    to_mixed = matmul(mixing, to_v.unflatten(1, (heads, -1))).flatten(1, 2)
    to_output = matmul(to_mixed.mT, projection.weight.to(dtype).mT.expand(clouds, -1, -1))
    matrix, shift = to_output.split((channels, 1), dim=1)
    if projection.bias is not None:
        shift = shift + projection.bias.to(dtype)
    return unbatched(mix(x, matrix.unsqueeze(1), shift, bounds, backend).squeeze(2), packing)


def _mixing_weights(
    moments: Tensor, scale: float | Tensor, unit_norm: bool, dropout: float, group: ProcessGroup | None
) -> Tensor:
    """(clouds, heads, target, source), from `q^T k` and, with `unit_norm`, two more rows of squared lengths."""
    if group is not None:
        check_agreement(moments, group)
        moments = sum_over(moments, group)
    logits = channel_logits(moments[:, :, :-2], moments[:, :, -2:]) if unit_norm else moments
    return shared_dropout((logits * scale).softmax(dim=-1), dropout, group)


def _gram_form_pays(x: Tensor, clouds: int, qkv: torch.nn.Linear, projection: torch.nn.Linear) -> bool:
    channels = x.shape[-1]
    elements, least = x.numel(), _GRAM_MIN_ELEMENTS.get(x.device.type) or 1
    is_small = is_certain((elements < _GRAM_MIN_ASPECT * clouds * channels**2) | (elements < least))
    if is_small or current_backend() == "reference" or not are_plain(qkv, projection):
        return False
    return qkv.weight.shape == (3 * channels, channels) and projection.weight.shape == (channels, channels)


def _centred(x: Tensor, packing: Packing | None) -> tuple[Tensor, Tensor]:
    """Subtracts a rough mean from each cloud, so that x^T x loses no digits. Returns the result and those means."""
    samples = torch.arange(_CENTRE_SAMPLES, device=x.device)
    if packing is None:
        centre = x.detach()[:, samples * x.shape[1] // _CENTRE_SAMPLES].mean(1)
        return x - centre[:, None], centre
    bounds = packing.bounds_on(x.device)[:, None]
    lengths = bounds.diff(dim=0)
    rows = (bounds[:-1] + samples * lengths // _CENTRE_SAMPLES).clamp(max=x.shape[1] - 1)
    centre = torch.where(lengths > 0, x.detach()[0, rows].mean(1), 0)
    return x - centre[packing.batch_on(x.device)], centre


def _read_scale(scale: float | Tensor | None, features: Tensor, heads: int, dim: int) -> float | Tensor:
    if isinstance(scale, Tensor):
        return arguments.read_term("scale", scale, features, (heads,), ()).reshape(-1, 1, 1)
    return arguments.read_scale(scale, dim)


def _check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be a probability, from 0 to 1; got {dropout}")
