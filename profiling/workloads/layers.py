"""The drop-in layers, against their formulas on the same weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from pointattn import Packing, compat
from pointattn import functional as F
from pointattn.profiling.workload import Contender, Inputs, Sweep, Workload, doublings, formula, ours
from pointattn.profiling.workloads import formulas, operators
from pointattn.profiling.workloads.modules import call_module, split_heads
from pointattn.profiling.workloads.rivals import WITH_FLASHSLICE, use_flashslice_tensor_cores

_SHARED_PLANES = 8


def _pct_inputs(make: Inputs) -> list[Any]:
    case = make.case
    return [compat.SA_Layer(case.width), make.random(case.batch, case.width, case.points)]


def _pct(layer: Any, x: Tensor) -> Tensor:
    q = _convolve(layer.q_conv, x)  # k has the same weights
    assignment = (q.mT @ q).softmax(-1)
    pooled = formulas.pool(assignment[:, None], _convolve(layer.v_conv, x).mT[:, :, None], eps=1e-9).squeeze(2).mT
    return x + layer.after_norm(_convolve(layer.trans_conv, x - pooled)).relu()


def _convolve(layer: Any, x: Tensor) -> Tensor:
    """As a matrix product, since cuDNN would round float32 to TF32."""
    out = layer.weight.squeeze(2).expand(len(x), -1, -1) @ x
    return out if layer.bias is None else out + layer.bias[:, None].to(out.dtype)


def _xca_inputs(make: Inputs) -> list[Any]:
    channels = make.case.heads * make.case.width
    return [compat.XCA(channels, make.case.heads, qkv_bias=True), make.per_point(channels)]


def _xca(layer: Any, x: Tensor) -> Tensor:
    q, k, v = split_heads(layer.qkv(x), len(layer.temperature), 3)
    return layer.proj(formulas.channel_attention(q, k, v, layer.temperature, unit_norm=True).flatten(-2))


def _transolver_inputs(make: Inputs) -> list[Any]:
    case = make.case
    layer = compat.Physics_Attention_Irregular_Mesh(case.heads * case.width, case.heads, case.width, 0.0, case.queries)
    return [layer, make.per_point(case.heads * case.width)]


def _transolver(layer: Any, x: Tensor) -> Tensor:
    k, v = (
        project(x).unflatten(-1, (layer.temperature.numel(), -1))
        for project in (layer.in_project_x, layer.in_project_fx)
    )
    assignment = (layer.in_project_slice(k.transpose(1, 2)) / layer.temperature).softmax(-1)
    slices = formulas.pool(assignment, v, eps=1e-5)
    refined = formulas.attention(layer.to_q(slices), layer.to_k(slices), layer.to_v(slices))
    return layer.to_out(formulas.mix(assignment, refined).flatten(-2))


def _as_flashslice(inputs: Sequence[Any]) -> list[Any]:
    from flashslice.layers.physics_attention import Physics_Attention_Irregular_Mesh

    layer, x = inputs
    use_flashslice_tensor_cores(x.dtype)
    slices, width = layer.in_project_slice.weight.shape
    fused = Physics_Attention_Irregular_Mesh(
        x.shape[-1], x.shape[-1] // width, width, 0.0, slices, use_fused_slice=True
    )
    fused.load_state_dict(layer.state_dict())
    return [fused, x]


def _point_transformer_inputs(make: Inputs) -> list[Any]:
    case, packing = make.case, Packing.from_lengths(make.lengths)
    layer = compat.PointTransformerLayer(case.width, case.width, _SHARED_PLANES, case.neighbors)
    offset = packing.bounds_on(make.device)[1:].int()
    return [layer, make.xyz().flatten(0, 1), make.random(packing.total, case.width), offset, packing]


def _point_transformer(layer: Any, xyz: Tensor, x: Tensor, offset: Tensor, packing: Packing) -> Tensor:
    """It gets our neighbour search, where the original has a CUDA extension's."""
    index = F.knn(xyz, xyz, layer.nsample, packing=packing).index.flatten()

    def grouped(rows: Tensor) -> Tensor:
        return rows.index_select(0, index).unflatten(0, (len(rows), -1))

    def by_pair(steps: Any, pairs: Tensor) -> Tensor:
        rows = pairs.flatten(0, 1)
        for step in steps:
            rows = step(rows)
        return rows.unflatten(0, pairs.shape[:2])

    position = by_pair(layer.linear_p, grouped(xyz) - xyz[:, None])
    weight = by_pair(layer.linear_w, grouped(layer.linear_k(x)) - layer.linear_q(x)[:, None] + position).softmax(1)
    values = (grouped(layer.linear_v(x)) + position).unflatten(-1, (_SHARED_PLANES, -1))
    return (values * weight[:, :, None].to(values.dtype)).sum(1).flatten(1)


_layer = partial(Workload, autocast=True)

LAYERS = {
    "pct": _layer(
        "PCT's SA_Layer",
        _pct_inputs,
        ours(call_module) | formula(_pct),
        Sweep(doublings(8, 11), batch=1, width=128),
        Sweep(doublings(8, 13), batch=16, width=256),
        quadratic=True,
    ),
    "xca": _layer(
        "timm's XCA", _xca_inputs, ours(call_module) | formula(_xca), operators.CHANNELS_CPU, operators.CHANNELS_GPU
    ),
    "transolver": _layer(
        "Transolver's physics attention",
        _transolver_inputs,
        ours(call_module)
        | formula(_transolver)
        | {"flashslice": Contender(lambda layer, x: layer(x)[0], _as_flashslice, applies=WITH_FLASHSLICE)},
        operators.TOKENS_CPU._replace(heads=2),
        operators.TOKENS_GPU._replace(batch=1, heads=8, queries=64, width=32),
    ),
    "point-transformer": _layer(
        "PointTransformerLayer",
        _point_transformer_inputs,
        ours(lambda layer, xyz, x, offset, packing: layer([xyz, x, offset])) | formula(_point_transformer),
        Sweep(doublings(9, 13, 2), batch=1, width=32, neighbors=16),
        Sweep(doublings(12, 18, 2), batch=1, width=64, neighbors=16),
    ),
}
