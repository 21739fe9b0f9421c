import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import functional as F
from pointattn import nn
from pointattn.nn.blocks import local
from tests.nn.blocks.support import assert_same_values_and_gradients, saved_bytes
from tests.support import DEVICE


def cloud(points, dim, batch=2):
    options = {"device": DEVICE, "dtype": torch.float64}
    return torch.randn(batch, points, dim, **options).requires_grad_(), torch.rand(batch, points, 3, **options)


def edge_formula(layer, x, xyz, neighbors, centres):
    """Lu 3.1 and 3.2 as printed, with every edge formed."""
    clouds = torch.arange(len(x), device=DEVICE)[:, None]
    ends, starts = (clouds[..., None], neighbors), (clouds[..., None], centres[..., None].expand_as(neighbors))
    edges = (xyz[ends] - xyz[starts]) @ layer.offset
    if layer.centre is None:
        edges = edges + layer.neighbor(x[ends])
    else:
        edges = edges + layer.neighbor(x[ends] - x[starts]) + layer.centre(x[starts])
    for deeper in layer.deeper:
        edges = deeper(edges.relu())
    return layer.norm(edges.masked_fill(neighbors[..., None] < 0, -torch.inf).max(dim=2).values).relu()


@given(st.integers(5, 40), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_edge_convolution_matches_the_formula(points, k, layers, relative):
    torch.manual_seed(points)
    x, xyz = cloud(points, 4)
    layer = nn.EdgeConvolution(4, 7, layers, relative).to(x)
    centres = F.farthest_point_sample(xyz, 5)
    neighbors = F.ball_query(xyz, xyz.take_along_dim(centres[..., None], 1), 0.5, k)
    arguments = (x, xyz, neighbors, centres)
    assert_same_values_and_gradients(layer(*arguments), edge_formula(layer, *arguments), x, *layer.parameters())


def test_a_deep_mlp_starts_with_about_the_spread_of_one_layer():
    x, xyz = cloud(200, 32)
    neighbors, variances = F.knn(xyz, xyz, 8)[0], []
    for layers in (1, 3):
        layer = nn.EdgeConvolution(32, 64, layers).to(x)
        layer.norm.norm.momentum = 1
        layer(x, xyz, neighbors)
        variances.append(layer.norm.norm.running_var.median())
    assert 0.25 < variances[1] / variances[0] < 4


def test_chunks_of_edges_change_nothing(monkeypatch):
    x, xyz = cloud(50, 4)
    layer, neighbors = nn.EdgeConvolution(4, 8, layers=3).to(x), F.knn(xyz, xyz, 6)[0]
    whole = layer(x, xyz, neighbors)
    for size in ("_CPU_CHUNK", "_GPU_CHUNK"):
        monkeypatch.setattr(local, size, 700)
    assert_same_values_and_gradients(layer(x, xyz, neighbors), whole, x, *layer.parameters())


@pytest.mark.parametrize("layers", [1, 3])
def test_no_edge_features_are_kept_for_backward(layers):
    x, xyz = cloud(200, 32)
    layer = nn.EdgeConvolution(32, 32, layers).to(x)
    few, many = (saved_bytes(layer, x, xyz, F.knn(xyz, xyz, k)[0]) for k in (4, 64))
    assert many - few <= 2 * 200 * 60 * 8  # the longer index, and nothing else


def test_autocast_keeps_offsets_far_from_the_origin():
    x, xyz = (tensor.detach().float() for tensor in cloud(100, 4))
    layer, neighbors = nn.EdgeConvolution(4, 16).to(DEVICE).eval(), F.knn(xyz, xyz, 8)[0]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        far = layer(x, xyz + 500, neighbors)
    assert far.dtype == torch.bfloat16
    torch.testing.assert_close(far.float(), layer(x, xyz, neighbors), atol=0.05, rtol=0)


def test_local_aggregation_joins_its_balls_around_farthest_points():
    x, xyz = cloud(61, 4)
    block = nn.LocalFeatureAggregation(4, (3, 5), (0.3, 0.6), (4, 16)).to(x)
    centres = F.farthest_point_sample(xyz, 16)
    queries = xyz.take_along_dim(centres[..., None], 1)
    balls = [
        edge_formula(ball, x, xyz / radius, F.ball_query(xyz, queries, radius, k), centres)
        for ball, radius, k in zip(block.balls, (0.3, 0.6), (4, 16), strict=True)
    ]
    out, out_xyz = block(x, xyz)
    assert torch.equal(out_xyz, queries)
    assert_same_values_and_gradients(out, torch.cat(balls, dim=-1), x, *block.parameters())


def test_local_aggregation_takes_survey_coordinates():
    x, xyz = cloud(61, 4)
    block = nn.LocalFeatureAggregation(4, (8,), (0.4,), (8,)).to(DEVICE)
    torch.testing.assert_close(block(x.float(), xyz + 4841948)[0], block(x.float(), xyz)[0], atol=1e-4, rtol=0)


def test_random_sampling_varies_only_in_training():
    x, xyz = cloud(64, 4)
    block = nn.LocalFeatureAggregation(4, (8,), (0.4,), (8,), sampling="random").to(x)
    first, second = (block(x, xyz)[1] for _ in range(2))
    assert not torch.equal(first, second)
    assert len(first[0].unique(dim=0)) == 16
    assert torch.equal(block.eval()(x, xyz)[1], xyz[:, ::4])


def test_propagation_is_an_lbr_of_the_joined_features():
    (coarse, coarse_xyz), (fine, fine_xyz) = cloud(9, 6), cloud(30, 4)
    block = nn.FeaturePropagation(6, 4, 5).to(fine)
    joined = torch.cat([F.interpolate(coarse, coarse_xyz, fine_xyz), fine], dim=-1)
    expected = block.fine.norm(joined @ torch.cat([block.coarse.weight, block.fine.linear.weight], dim=1).T).relu()
    assert_same_values_and_gradients(block(coarse, coarse_xyz, fine, fine_xyz), expected, coarse, fine)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"radii": (0.1,)}, "one value per ball"), ({"sampling": "fps"}, "farthest"), ({"radii": (0, 1, 2)}, "radii")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.LocalFeatureAggregation(4, **options)


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("layers", [1, 3])
def test_edges_keep_the_offsets_of_survey_coordinates(layers):
    x, xyz = cloud(100, 4)
    layer, neighbors = nn.EdgeConvolution(4, 16, layers).to(DEVICE).eval(), F.knn(xyz, xyz, 8)[0]
    torch.testing.assert_close(layer(x.float(), xyz + 4841948, neighbors), layer(x.float(), xyz.float(), neighbors))


@pytest.mark.parametrize(("wrong", "name"), [(1, "xyz"), (2, "neighbors")])
def test_edges_refuse_what_would_broadcast(wrong, name):
    x, xyz = cloud(20, 4)
    arguments = [x, xyz, F.knn(xyz, xyz, 3)[0]]
    arguments[wrong] = arguments[wrong][:, :1]
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        nn.EdgeConvolution(4, 8).to(x)(*arguments)


def test_far_padding_costs_local_aggregation_no_precision():
    block = nn.LocalFeatureAggregation(4, (8,), (0.3,), (4,), layers=1).to(DEVICE).eval()
    x, xyz = torch.randn(1, 80, 4, device=DEVICE), torch.rand(1, 80, 3, dtype=torch.float64, device=DEVICE) + 4841948
    xyz[:, 40:] = 0
    features, centres = block(x, xyz)
    exact_features, exact_centres = block.double()(x.double(), xyz)
    assert torch.equal(centres, exact_centres)
    torch.testing.assert_close(features, exact_features.float())
