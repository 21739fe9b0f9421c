"""The attention modules, against the same weights in plain PyTorch. They have `heads * width` channels."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from pointattn import nn
from pointattn.profiling.workload import Inputs, Workload, formula, ours
from pointattn.profiling.workloads import formulas, operators
from pointattn.profiling.workloads.rivals import Run, attention_rivals


def call_module(module: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
    return module(*inputs, **options)


def split_heads(projected: Tensor, heads: int, parts: int) -> tuple[Tensor, ...]:
    return projected.unflatten(-1, (parts, heads, -1)).unbind(-3)


def _module_and_features(kind: Callable[..., Any], make: Inputs, **options: Any) -> list[Any]:
    channels = make.case.heads * make.case.width
    return [kind(channels, make.case.heads, **options), make.per_point(channels)]


def _wca_inputs(make: Inputs) -> list[Any]:
    module, x = _module_and_features(nn.WeightedCrossAttention, make)
    return [module, make.per_token(module.dim), x, make.keep()]


def _point_layer(attend: Run) -> Run:
    def run(module: nn.PointAttention, x: Tensor, xyz: Tensor | None = None) -> Tensor:
        # The rivals get the closed-form BatchNorm too: over all pairs it would cost more than the attention.
        position = () if module.position_bias is None else module.position_bias(xyz)
        return module.projection(attend(*split_heads(module.qkv(x), module.heads, 3), *position).flatten(-2))

    return run


_plain_point_layer = _point_layer(formulas.attention)


def _channel_layer(module: nn.ChannelAttention, x: Tensor) -> Tensor:
    q, k, v = split_heads(module.qkv(x), module.heads, 3)
    assert module.scale is not None
    out = formulas.channel_attention(q, k, v, module.scale[:, None, None], unit_norm=True)
    return module.projection(out.flatten(-2))


def _supertoken_layer(module: nn.SupertokenAttention, x: Tensor) -> Tensor:
    k, v = split_heads(module.kv(x), module.heads, 2)
    assignment = formulas.assign(module.supertokens[None], k, module.hard)
    pooled = formulas.pool(assignment, v, module.hard)
    refined = pooled + _plain_point_layer(module.among_tokens, pooled.flatten(-2)).view_as(pooled)
    return module.projection(formulas.mix(assignment, refined).flatten(-2))


def _wca_layer(module: nn.WeightedCrossAttention, tokens: Tensor, x: Tensor, keep: Tensor) -> Tensor:
    (q,), (k, v) = split_heads(module.q(tokens), module.heads, 1), split_heads(module.kv(x), module.heads, 2)
    return module.projection(formulas.weighted_cross_attention(q, k, v, keep).flatten(-2))


_module = partial(Workload, autocast=True, packs=True)
_among_points = partial(_module, cpu=operators.ALL_PAIRS_CPU, gpu=operators.ALL_PAIRS_GPU, quadratic=True)
_with_tokens = partial(
    _module,
    cpu=operators.TOKENS_CPU._replace(heads=2),
    gpu=operators.TOKENS_GPU._replace(batch=1, heads=8, queries=64, width=32),
)

MODULES = {
    "point-module": _among_points(
        "nn.PointAttention",
        partial(_module_and_features, nn.PointAttention),
        ours(call_module) | attention_rivals(bias=False, around=_point_layer, arrange=list),
    ),
    "point-bias-module": _among_points(
        "nn.PointAttention with position bias",
        lambda make: [*_module_and_features(nn.PointAttention, make, position_bias=True), make.xyz()],
        ours(call_module) | attention_rivals(bias=True, around=_point_layer, arrange=list),
        packs=False,  # cloud by cloud, the rivals' BatchNorm would have other statistics
    ),
    "channel-module": _module(
        "nn.ChannelAttention",
        partial(_module_and_features, nn.ChannelAttention),
        ours(call_module) | formula(_channel_layer),
        operators.CHANNELS_CPU,
        operators.CHANNELS_GPU,
    ),
    "supertoken-module": _with_tokens(
        "nn.SupertokenAttention",
        lambda make: _module_and_features(nn.SupertokenAttention, make, tokens=make.case.queries),
        ours(call_module) | formula(_supertoken_layer),
    ),
    "wca-module": _with_tokens(
        "nn.WeightedCrossAttention", _wca_inputs, ours(call_module) | formula(_wca_layer), per_point=False
    ),
}
