"""The attention operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pointattn import Packing, Position
from pointattn import functional as F
from pointattn.profiling.trial import Case
from pointattn.profiling.workload import Inputs, Sweep, Workload, doublings, formula, ours
from pointattn.profiling.workloads import formulas
from pointattn.profiling.workloads.rivals import Run, attention_rivals, flashslice, heads_first, varlen, varlen_rivals

PATCH_SIZE = 1024
ALL_PAIRS_CPU = Sweep(doublings(8, 11), batch=1, heads=1, width=32)
ALL_PAIRS_GPU = Sweep(doublings(9, 15), batch=4, heads=4, width=64)
TOKENS_CPU = Sweep(doublings(9, 15, 2), batch=1, heads=1, queries=64, width=32)
TOKENS_GPU = Sweep(doublings(10, 20, 2), batch=4, heads=1, queries=256, width=128)
CHANNELS_CPU = Sweep(doublings(9, 15, 2), batch=1, heads=2, width=32)
CHANNELS_GPU = Sweep(doublings(10, 20, 2), batch=2, heads=8, width=32)


def products(count: int) -> Callable[[Case], float]:
    """The FLOPs of `count` products between a matrix of scores and features."""
    return lambda case: 2 * count * case.batch * case.heads * (case.queries or case.points) * case.points * case.width


def _qkv(make: Inputs) -> list[Any]:
    head = make.case.heads, make.case.width
    return [(make.per_token if make.case.queries else make.per_point)(*head), *(make.per_point(*head) for _ in "kv")]


def _position(make: Inputs) -> list[Tensor]:
    xyz, embed = make.xyz(), torch.randn(3, 3, device=make.device)
    query_xyz = make.sample_xyz(make.case.queries) if make.case.queries else xyz
    weight = torch.tensor([0.5, -0.7, 0.3], device=make.device)
    return [tensor.requires_grad_() for tensor in (query_xyz @ embed + 0.1, xyz @ embed, weight)]


def _attention(q: Tensor, k: Tensor, v: Tensor, *position: Tensor, packing: Packing | None = None) -> Tensor:
    return F.point_attention(q, k, v, position=Position(*position) if position else None, packing=packing)


def _patch_inputs(make: Inputs) -> list[Any]:
    return [*_qkv(make), Packing.from_lengths(torch.tensor(make.lengths, device=make.device))]


def _as_pack(attend: Run) -> Run:
    """Patches of one length, given as a pack, which is how Point Transformer V3 holds them."""
    return lambda q, k, v, packing: attend(*(x.flatten(0, 1) for x in (q, k, v)), packing=packing).unflatten(
        0, q.shape[:2]
    )


def _as_batch(attend: Run) -> Run:
    return lambda q, k, v, packing: attend(q, k, v)


def _serialized_inputs(make: Inputs) -> list[Any]:
    return [*_qkv(make), F.serialize(F.voxel_grid(make.xyz(), 2**-10), "hilbert")]


def _serialized(q: Tensor, k: Tensor, v: Tensor, order: Tensor) -> Tensor:
    return F.patch_attention(q, k, v, order, PATCH_SIZE)


def _in_patches(attend: Run) -> Run:
    """Gathers equal patches, of which the last overlaps the one before, and attends to them as a batch."""

    def run(q: Tensor, k: Tensor, v: Tensor, order: Tensor) -> Tensor:
        batch, points = order.shape
        size, clouds = min(points, PATCH_SIZE), torch.arange(batch, device=q.device)[:, None]
        whole = (points - 1) // size * size
        padded, rank = torch.cat([order[:, :whole], order[:, -size:]], 1), torch.arange(points, device=q.device)
        rows = (padded + clouds * points).flatten()
        out = attend(*(x.flatten(0, 1).index_select(0, rows).unflatten(0, (-1, size)) for x in (q, k, v)))
        places = torch.where(rank < whole, rank, rank + (whole + size - points)) + clouds * (whole + size)
        return out.flatten(0, 1).index_select(0, places.scatter(1, order, places).flatten()).view(v.shape)

    return run


def _wca(
    q: Tensor, k: Tensor, v: Tensor, keep: Tensor, *position: Tensor, normalize: str, packing: Packing | None = None
) -> Tensor:
    tokens, wca_map = F.weighted_cross_attention(q, k, v, keep, position=Position(*position), packing=packing)
    return F.reconstruct_tokens(wca_map, tokens, normalize=normalize)


def _channel(q: Tensor, k: Tensor, v: Tensor, scale: float, packing: Packing | None = None) -> Tensor:
    return F.channel_attention(q, k, v, scale=scale, packing=packing)


def _pool(tokens: Tensor, k: Tensor, v: Tensor, hard: bool, packing: Packing | None = None) -> Tensor:
    return F.supertoken_pool(tokens, k, v, hard=hard, packing=packing)[0]


def _unpool(tokens: Tensor, k: Tensor, v: Tensor, hard: bool = False, packing: Packing | None = None) -> Tensor:
    pooled, assignment = F.supertoken_pool(tokens, k, v, hard=hard, packing=packing)
    return F.supertoken_unpool(assignment, pooled)


def _offset(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None = None) -> Tensor:
    return F.offset_attention(q, k, v, scale=q.shape[-1] ** -0.5, packing=packing)


_dense = partial(formula, arrange=heads_first)
_among_points = partial(Workload, cpu=ALL_PAIRS_CPU, gpu=ALL_PAIRS_GPU, flops=products(2), quadratic=True, packs=True)
_with_tokens = partial(Workload, cpu=TOKENS_CPU, gpu=TOKENS_GPU, packs=True)


def _wca_workload(title: str, normalize: str) -> Workload:
    return _with_tokens(
        title,
        lambda make: [*_qkv(make), make.keep(), *_position(make)],
        ours(partial(_wca, normalize=normalize)) | _dense(partial(formulas.wca_then_reconstruct, normalize=normalize)),
        flops=products(3),
    )


def _pool_workload(title: str, hard: bool) -> Workload:
    contenders = ours(partial(_pool, hard=hard)) | _dense(partial(formulas.supertoken_pool, hard=hard))
    if not hard:
        contenders["flashslice"] = flashslice(unpool=False)
    return _with_tokens(title, _qkv, contenders, flops=products(2), per_point=False)


OPERATORS = {
    "point": _among_points(
        "Point-wise attention",
        _qkv,
        ours(_attention) | attention_rivals(bias=False) | varlen_rivals(varlen, packed=True),
    ),
    "patches": _among_points(
        "Attention within packed patches",
        _patch_inputs,
        ours(_as_pack(_attention))
        | varlen_rivals(_as_pack(varlen), packed=False)
        | attention_rivals(bias=False, around=_as_batch),
        cpu=Sweep(doublings(6, 10, 2), batch=16, heads=4, width=16),
        gpu=Sweep(doublings(6, 10, 2), batch=100, heads=4, width=16),
        packs=False,
    ),
    "serialized": Workload(
        "Patch attention along a space-filling curve",
        _serialized_inputs,
        ours(_serialized) | attention_rivals(bias=False, around=_in_patches, arrange=list),
        Sweep(doublings(11, 15, 2), batch=1, heads=2, width=16),
        Sweep(doublings(12, 18, 2), batch=4, heads=4, width=16),
        flops=lambda case: 4 * case.batch * case.heads * case.points * min(case.points, PATCH_SIZE) * case.width,
    ),
    "point-bias": _among_points(
        "Point-wise attention with position bias",
        lambda make: [*_qkv(make), *_position(make)],
        ours(_attention) | attention_rivals(bias=True),
    ),
    "cross": _with_tokens(
        "Few queries over many points",
        _qkv,
        ours(_attention) | attention_rivals(bias=False),
        flops=products(2),
        per_point=False,
    ),
    "cross-bias": _with_tokens(
        "Few queries over many points, with position bias",
        lambda make: [*_qkv(make), *_position(make)],
        ours(_attention) | attention_rivals(bias=True),
        flops=products(2),
        per_point=False,
    ),
    "wca": _wca_workload("Weighted cross-attention and reconstruction", "softmax"),
    "wca-sum": _wca_workload('Weighted cross-attention and "sum" reconstruction', "sum"),
    "channel": Workload(
        "Channel-wise attention",
        lambda make: [*_qkv(make), make.case.points**-0.5],
        ours(_channel) | _dense(formulas.channel_attention),
        CHANNELS_CPU,
        CHANNELS_GPU,
        flops=lambda case: 4 * case.batch * case.heads * case.points * case.width**2,
        packs=True,
    ),
    "pool-soft": _pool_workload("Soft supertoken pooling", hard=False),
    "pool-hard": _pool_workload("Hard supertoken pooling", hard=True),
    "unpool": _with_tokens(
        "Soft pooling and unpooling",
        _qkv,
        ours(_unpool) | _dense(formulas.pool_then_unpool) | {"flashslice": flashslice(unpool=True)},
        flops=products(3),
    ),
    "unpool-hard": _with_tokens(
        "Hard pooling and unpooling",
        _qkv,
        ours(partial(_unpool, hard=True)) | _dense(partial(formulas.pool_then_unpool, hard=True)),
        flops=products(3),
    ),
    "offset": _among_points("Offset attention", _qkv, ours(_offset) | _dense(formulas.offset_attention)),
}
