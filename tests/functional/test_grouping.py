import pytest
import torch

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests.geometry import assert_matches_reference, lattice, on_x
from tests.support import DEVICE, DTYPES, far_apart_rows

pytestmark = pytest.mark.parametrize("path", ["torch", "torch-accelerator", "numba", "triton"], indirect=True)


def with_gradients(call, upstream, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = call(*inputs)
    return out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype).expand_as(out))


def small_integers(*shape):
    """They tie often, and their sums are exact in any order."""
    return torch.randint(-2, 3, shape, device=DEVICE).float()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("points", "k", "channels"), [(1, 1, 3), (65, 5, 18), (17, 12, 130)])
def test_neighbor_max_matches_the_reference_through_ties(path, dtype, points, k, channels):
    features, upstream = small_integers(2, points, channels).to(dtype), small_integers(2, 19, channels)
    index = torch.randint(-1, points, (2, 19, k), device=DEVICE)
    index[1, 3] = -1
    assert_matches_reference(
        lambda: with_gradients(lambda x: F.neighbor_max(x, index), upstream, features), atol=0, rtol=0
    )


def test_neighbor_max_of_more_slots_than_a_byte_counts(path):
    features = torch.arange(300.0, device=DEVICE)[:, None].requires_grad_()
    F.neighbor_max(features, torch.arange(300, device=DEVICE)[None]).sum().backward()
    assert features.grad.flatten().tolist() == [0] * 299 + [1]


def test_neighbor_max_of_what_is_not_finite(path):
    features = torch.tensor([[1], [torch.nan], [-torch.inf], [torch.inf]], device=DEVICE)
    index = torch.tensor([[0, 1, 3], [-1, 2, -1], [-1, -1, -1], [2, 3, 0], [-1, 0, 2]], device=DEVICE)
    upstream = torch.tensor([[1], [2], [torch.nan], [4], [8]], device=DEVICE)
    out, grad = assert_matches_reference(lambda: with_gradients(lambda x: F.neighbor_max(x, index), upstream, features))
    assert out[1:].flatten().tolist() == [-torch.inf, 0, torch.inf, 1]
    assert out[0].isnan()
    assert grad.flatten().tolist() == [8, 1, 2, 4]


def test_strides(path):
    features = small_integers(2, 20, 30)[:, 3:11].mT
    index = torch.randint(-1, 30, (1, 4, 9), device=DEVICE, dtype=torch.int32).mT.expand(2, -1, -1)
    for upstream in (torch.ones((), device=DEVICE), small_integers(8, 9, 2).permute(2, 1, 0)):
        assert_matches_reference(lambda g=upstream: with_gradients(lambda x: F.neighbor_max(x, index), g, features))


def test_offsets_beyond_32_bits(path):
    wide = far_apart_rows(2049, 16)
    wide[:] = small_integers(2049, 16)
    index = torch.tensor([[0, 2048], [2047, 2048]], device=DEVICE)
    assert torch.equal(F.neighbor_max(wide, index), wide[index].amax(1))

    def step(x):
        return with_gradients(lambda x: F.neighbor_max(x, order) + F.interpolate(x, xyz, xyz + 0.1), x, x)

    far, xyz, order = wide[None, ::64], lattice(1, 33), torch.randint(33, (1, 33, 4), device=DEVICE)
    torch.testing.assert_close(step(far), step(far.contiguous()))


def test_more_clouds_than_a_grid_axis_holds(path):
    if path == "triton" and DEVICE.type == "cpu":
        pytest.skip("the interpreter has no grid limit, and would take hours")
    features, xyz = small_integers(66_000, 4, 2), lattice(66_000, 4)
    index = torch.randint(4, (66_000, 4, 2), device=DEVICE)

    def last_two(first):
        x, near, points = features[first:], index[first:], xyz[first:]
        results = with_gradients(lambda x: F.neighbor_max(x, near) + F.interpolate(x, points, points + 0.1), x, x)
        return [y[-2:] for y in results]

    torch.testing.assert_close(last_two(0), last_two(-2))


@pytest.mark.parametrize("size", [1e-15, 1, 1e15])
def test_interpolation_at_survey_coordinates_and_any_size_of_features(path, size):
    features, xyz, queries = torch.randn(1, 20, 4, device=DEVICE), lattice(1, 20), lattice(1, 9, side=64)
    far = F.interpolate(size * features, xyz.double() + 4841948, queries.double() + 4841948)
    torch.testing.assert_close(far / size, F.interpolate(features, xyz, queries))


def test_interpolation_weights(path):
    features = torch.tensor([[[9.0], [18], [27], [1e6]]], device=DEVICE)
    out = F.interpolate(features, on_x(-1, 2, 2, 50), on_x(0, -1, torch.nan))
    assert out.flatten().tolist() == pytest.approx([(9 + 18 / 4 + 27 / 4) / 1.5, 9, 0])
    assert F.interpolate(features[:, :1], on_x(1), on_x(1e4)).item() == 9


@pytest.mark.parametrize("layout", ["dense", "packed", "dense queries", "packed queries"])
def test_interpolation_and_its_gradients_match_the_reference(path, layout):
    inputs = [
        torch.randn(3, 10, 20, device=DEVICE),
        torch.rand(3, 10, 3, device=DEVICE),
        torch.rand(3, 5, 3, device=DEVICE),
    ]
    packings = {}
    if layout in ("packed", "dense queries"):
        inputs[:2], packings["packing"] = [x.flatten(0, 1) for x in inputs[:2]], Packing.from_lengths([2, 0, 28])
    if layout in ("packed", "packed queries"):
        inputs[2], packings["query_packing"] = inputs[2].flatten(0, 1), Packing.from_lengths([4, 1, 10])
    upstream = torch.randn(*inputs[2].shape[:-1], 20, device=DEVICE)

    def step(dtype):
        return with_gradients(lambda *x: F.interpolate(*x, **packings), upstream, *(x.to(dtype) for x in inputs))

    with use_backend("reference"):
        exact, plain = step(torch.float64), step(torch.float32)
    for actual, expected, rounded in zip(step(torch.float32), exact, plain, strict=True):
        assert (actual - expected).abs().max() <= 2 * (rounded - expected).abs().max() + 5e-7 * expected.abs().max()


def test_a_nan_stays_in_its_cloud_and_runs_repeat(path):
    features, xyz, upstream = torch.randn(2, 12, 4, device=DEVICE), lattice(2, 12), torch.randn(2, 12, 4, device=DEVICE)
    index = torch.randint(-1, 3, (2, 12, 4), device=DEVICE)

    def step():
        return with_gradients(lambda x: F.neighbor_max(x, index) + F.interpolate(x, xyz, xyz + 0.1), upstream, features)

    clean = step()
    features[0] = upstream[0] = xyz[0, 0] = torch.nan
    for actual, expected in zip(step(), clean, strict=True):
        assert actual[0].isnan().any()
        assert torch.equal(actual[1], expected[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_narrows_features_and_not_coordinates(path, dtype):
    xyz, features = 100 + torch.rand(1, 20, 3, device=DEVICE), torch.randn(1, 20, 4, device=DEVICE)

    def geometry():
        return *F.knn(xyz, xyz, 3), F.ball_query(xyz, xyz, 0.5, 3), F.farthest_point_sample(xyz, 5)

    with torch.autocast(DEVICE.type, dtype):
        inside = geometry()
        assert F.neighbor_max(features, inside[0]).dtype == dtype
        torch.testing.assert_close(F.interpolate(features, xyz, xyz), features.to(dtype))
        assert F.group(xyz, inside[0]).dtype == torch.float32
    torch.testing.assert_close(inside, geometry(), atol=0, rtol=0)


@pytest.mark.parametrize("wrong", [5, -2])
def test_an_index_out_of_range_never_passes(path, wrong):
    features, index = torch.ones(2, 5, 1, device=DEVICE), torch.tensor([[[0, wrong]], [[0, 1]]], device=DEVICE)
    if path == "triton":
        assert F.neighbor_max(features, index).isnan().flatten().tolist() == [True, False]
    elif DEVICE.type == "cuda":
        pytest.skip("PyTorch's assertion would leave the GPU unusable")
    else:
        for call in (F.neighbor_max, F.group):
            with pytest.raises(IndexError):
                call(features, index)


def test_a_gradient_without_its_winners_is_refused(path):
    features = torch.ones(1, 5, 2, device=DEVICE, requires_grad=True)
    index = torch.zeros(1, 3, 2, dtype=torch.int64, device=DEVICE)
    out, _ = torch.ops.pointattn.neighbor_max(features, index, False, path.split("-")[0])
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


def test_group(path):
    labels = torch.tensor([[[1], [2]], [[3], [4]]], device=DEVICE)
    index = torch.tensor([[1, -1, 0], [-1, 0, 0]], device=DEVICE)
    assert F.group(labels, index)[..., 0].tolist() == [[2, 0, 1], [0, 3, 3]]
    assert F.group(labels.flatten(0, 1), index)[..., 0].tolist() == [[2, 0, 1], [0, 1, 1]]
    _, grad = with_gradients(lambda x: F.group(x, index), torch.ones((), device=DEVICE), labels.float())
    assert grad.flatten().tolist() == [1, 1, 2, 0]
    with pytest.raises(TypeError, match="int64 or int32"):
        F.group(labels, index.float())
    with pytest.raises(ValueError, match="as many clouds"):
        F.group(labels, index[:1])
