import pytest
import torch
from torch.nn.functional import cosine_similarity, elu, normalize
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, nn, use_backend
from tests.nn.variants.support import (
    assert_matches,
    assert_trains_under_autocast,
    compiled,
    leaf,
    trained,
    vector_attention,
)

DIM, POINTS = 16, 19


def attention(q, k, v, heads=1):
    parts = zip(q.chunk(heads, 2), k.chunk(heads, 2), v.chunk(heads, 2), strict=True)
    return torch.cat([(q @ k.mT / q.shape[2] ** 0.5).softmax(2) @ v for q, k, v in parts], 2)


def input_residual(layer, x):
    return x + attention(*layer.qkv(x).chunk(3, 2), heads=2)


def value_residual(layer, x):
    q, k, v = layer.qkv(x).chunk(3, 2)
    return v + layer.merge(attention(q, k, v))


def offset(layer, x):
    weights = (layer.qk(x) @ layer.qk(x).mT).softmax(2)
    return x + layer.merge(x - weights.mT @ layer.v(x) / (1e-9 + weights.sum(1)[..., None]))


def relation(layer, x):
    weights = cosine_similarity(layer.q(x)[:, :, None], layer.k(x)[:, None], dim=3).softmax(2)
    return layer.projection(x - weights / (1e-9 + weights.sum(1, keepdim=True)) @ layer.v(x)).relu()


def vector(layer, x, xyz):
    lengths = [x.shape[1]] * len(x)
    return vector_attention(layer, x.flatten(0, 1), xyz.flatten(0, 1), lengths, "masked").unflatten(0, x.shape[:2])


def self_correlation(layer, x):
    return layer.projection(attention(x, x, x))


def shifted_heads(layer, x):
    windows = [[part[..., start : start + 4] for part in layer.qkv(x).chunk(3, 2)] for start in range(0, 14, 2)]
    return layer.projection(torch.cat([attention(*window) for window in windows], 2))


def group_shuffle(layer, x):
    u = x @ torch.block_diag(*layer.weight).T
    dealt = [group * 8 + place for place in range(8) for group in range(2)]
    return layer.norm((x + attention(u, u, elu(u), heads=2)[..., dealt]).mT).mT


def point_and_channel(layer, x):
    heads = zip(*(part.chunk(2, 2) for part in layer.channel.qkv(x).chunk(3, 2)), layer.channel.scale, strict=True)
    mixed = [v @ (scale * normalize(k, dim=1).mT @ normalize(q, dim=1)).softmax(1) for q, k, v, scale in heads]
    by_point = attention(*layer.point.qkv(x).chunk(3, 2), heads=2)
    return layer.point.projection(by_point) + layer.channel.projection(torch.cat(mixed, 2))


def channel_affinity(layer, x):
    q, k = (weight @ x for weight in layer.qk.weight.chunk(2))
    return x + layer.alpha * layer.v(x) @ (-k.mT @ q).softmax(1)


def coordinate_channel(layer, x, xyz):
    pairs = zip(layer.q(xyz - xyz.mean(1, keepdim=True)).split(3, 2), layer.k(x).split(3, 2), strict=True)
    return layer.projection(torch.stack([((q * k).softmax(2) * layer.v(k)).amax(2) for q, k in pairs], 2))


VARIANTS = {
    input_residual: lambda: nn.InputResidualAttention(DIM, heads=2),
    value_residual: lambda: nn.ValueResidualAttention(DIM),
    offset: lambda: nn.OffsetAttention(DIM),
    relation: lambda: nn.RelationAttention(DIM),
    vector: lambda: nn.VectorAttention(DIM, 24, neighbors=5),
    self_correlation: lambda: nn.SelfCorrelation(DIM),
    shifted_heads: lambda: nn.ShiftedHeadAttention(DIM),
    group_shuffle: lambda: nn.GroupShuffleAttention(DIM, groups=2),
    point_and_channel: lambda: nn.PointAndChannelAttention(DIM, heads=2),
    channel_affinity: lambda: nn.ChannelAffinityAttention(DIM, POINTS),
    coordinate_channel: lambda: nn.CoordinateChannelAttention(DIM, candidates=3),
}
every_variant = pytest.mark.parametrize("formula", VARIANTS)


def build(formula, *rows, dtype=torch.float64):
    widths = (DIM, 3) if formula in (vector, coordinate_channel) else (DIM,)
    return trained(VARIANTS[formula](), dtype), *(leaf(*rows, width, dtype=dtype) for width in widths)


@every_variant
def test_matches_its_formula(formula):
    layer, *inputs = build(formula, 2, POINTS)
    assert_matches(layer, formula, *inputs)


def test_vector_attention_matches_its_formula_without_keeping_the_edges(nothing_is_small):
    layer, *inputs = build(vector, 2, POINTS)
    assert_matches(layer, vector, *inputs)


def test_a_small_checkpointed_layer_obeys_the_named_backend():
    with use_backend("triton"), pytest.raises(RuntimeError, match="do not take float64"):
        checkpoint(*build(offset, 2, POINTS), use_reentrant=False)


@pytest.mark.parametrize("formula", [relation, shifted_heads, group_shuffle])
def test_overlapping_and_narrow_heads_run_on_every_backend(formula, backend):
    layer, x = build(formula, 1, POINTS, dtype=torch.float32)
    assert_matches(layer, formula, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("formula", [formula for formula in VARIANTS if formula is not channel_affinity])
def test_packed_clouds_are_as_if_alone(formula, nothing_is_small):
    lengths = [9, 0, 3, 7]
    layer, *inputs = build(formula, sum(lengths))

    def each_alone(layer, *inputs):
        clouds = zip(*(x[None].split(lengths, 1) for x in inputs), strict=True)
        return torch.cat([formula(layer, *cloud)[0] for cloud in clouds if cloud[0].numel()])

    packing = Packing.from_lengths(lengths)
    with use_backend("torch"):
        assert_matches(layer.eval(), each_alone, *inputs, call=lambda layer, *inputs: layer(*inputs, packing=packing))


@every_variant
def test_autocast(formula, nothing_is_small):
    with use_backend("torch"):
        assert_trains_under_autocast(*build(formula, 2, POINTS, dtype=torch.float32))


@pytest.mark.parametrize("formula", [relation, shifted_heads, group_shuffle, coordinate_channel])
def test_packed_calls_compile_whole(formula):
    layer, *inputs = build(formula, POINTS)
    packing = Packing.from_lengths([12, 7])
    torch.testing.assert_close(compiled(layer, *inputs, packing), layer(*inputs, packing))


@pytest.mark.parametrize("formula", [vector, coordinate_channel])
def test_survey_coordinates_change_nothing(formula):
    layer, x, xyz = build(formula, 2, POINTS, dtype=torch.float32)
    torch.testing.assert_close(layer(x, xyz.double() + 4841948), layer(x, xyz))


def test_values_wider_than_the_kernels_are_split():
    with use_backend("torch"):
        assert_matches(trained(nn.OffsetAttention(260)), offset, leaf(1, 5, 260) / 4)


def test_group_shuffle_takes_empty_clouds():
    assert nn.GroupShuffleAttention(16, 2)(torch.zeros(2, 0, 16)).shape == (2, 0, 16)


def test_channel_affinity_starts_as_the_identity():
    x = torch.randn(2, POINTS, DIM)
    assert torch.equal(nn.ChannelAffinityAttention(DIM, POINTS)(x), x)


@every_variant
def test_a_wrong_width_is_named(formula):
    layer, x, *rest = build(formula, 2, POINTS)
    with pytest.raises(ValueError, match=r"x must have shape .*16\); got \(2, 19, 15\)"):
        layer(x[..., 1:], *rest)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.InputResidualAttention(16, 3), "multiple of 3"),
        (lambda: nn.ShiftedHeadAttention(12), "multiple of 8"),
        (lambda: nn.GroupShuffleAttention(16, 5), "groups"),
        (lambda: nn.OffsetAttention(3), "at least 4"),
        (lambda: nn.VectorAttention(12), "multiple of the 8"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
