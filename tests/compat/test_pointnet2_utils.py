import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn.compat import pointnet2_utils as utils
from tests.nn.blocks.support import assert_same_values_and_gradients
from tests.nn.variants.support import compiled, leaf
from tests.support import DEVICE


def line(*x):
    return torch.tensor([[[value, 0.0, 0.0] for value in x]], device=DEVICE)


def picked(features, idx):
    return torch.stack([cloud[:, index.long()] for cloud, index in zip(features, idx, strict=True)])


@pytest.mark.parametrize("unit", [1, 0.001])
def test_sampling_does_not_skip_the_origin(unit):
    index = utils.furthest_point_sample(unit * line(1, 0, 0.9, 0.5), 3)
    assert (index.tolist(), index.dtype) == ([[0, 1, 3]], torch.int32)


def test_balls_are_padded_with_their_first_point():
    index = utils.ball_query(1.0, 3, line(5, 0.9, 0.1, 5.2, 5.3, 5.4), line(0, 5, 20))
    assert (index.tolist(), index.dtype) == ([[[1, 2, 1], [0, 3, 4], [0, 0, 0]]], torch.int32)


def test_three_nn_gives_distances_then_indices():
    distance, index = utils.three_nn(line(0).requires_grad_(), line(7, 2, -3, 9))
    assert (distance.tolist(), index.tolist(), index.dtype) == ([[[2, 3, 7]]], [[[1, 2, 0]]], torch.int32)
    assert not distance.requires_grad
    distance, index = utils.three_nn(line(0), line(7, 2))
    assert (distance.tolist(), index.tolist()) == ([[[2, 7, torch.inf]]], [[[1, 0, 0]]])


@given(*[st.integers(1, 6)] * 4)
def test_gathering_grouping_and_interpolation(batch, channels, points, queries):
    torch.manual_seed(0)
    features, weight = leaf(batch, channels, points), leaf(batch, queries, 3)
    idx = torch.randint(points, (batch, queries, 3), dtype=torch.int32, device=DEVICE)
    for out, expected, *more in [
        (utils.gather_operation(features, idx[..., 0]), picked(features, idx[..., 0])),
        (utils.grouping_operation(features, idx), picked(features, idx)),
        (utils.three_interpolate(features, idx, weight), (picked(features, idx) * weight[:, None]).sum(3), weight),
    ]:
        assert out.is_contiguous()
        assert_same_values_and_gradients(out, expected, features, *more)


def test_query_and_group():
    xyz, features = leaf(2, 30, 3), leaf(2, 4, 30, dtype=torch.float32)
    centres = xyz[:, :5]
    idx = utils.ball_query(1.0, 6, xyz, centres)
    offsets, grouped = picked(xyz.mT, idx) - centres.mT[..., None], picked(features, idx)
    joined = torch.cat([offsets.float(), grouped], 1)
    assert torch.equal(utils.QueryAndGroup(1.0, 6)(xyz, centres), offsets)
    assert torch.equal(utils.QueryAndGroup(1.0, 6, use_xyz=False)(xyz, centres, features), grouped)
    assert_same_values_and_gradients(compiled(utils.QueryAndGroup(1.0, 6), xyz, centres, features), joined, features)


def test_group_all():
    xyz, features = leaf(2, 7, 3), leaf(2, 4, 7)
    assert torch.equal(utils.GroupAll()(xyz, None, features), torch.cat([xyz.mT, features], 1)[:, :, None])
    assert torch.equal(utils.GroupAll(use_xyz=False)(xyz, None, features), features[:, :, None])
    assert torch.equal(utils.GroupAll()(xyz, None), xyz.mT[:, :, None])


def test_bad_input_is_named():
    xyz, features = torch.randn(1, 5, 3), torch.randn(1, 4, 5)
    for fails, error, message in [
        (lambda: utils.furthest_point_sample(xyz, 6), ValueError, "only 5 points"),
        (lambda: utils.gather_operation(features, torch.zeros(1, 2)), TypeError, "int32"),
        (lambda: utils.gather_operation(features, torch.tensor([[5]])), IndexError, "5 points"),
        (lambda: utils.grouping_operation(features, torch.tensor([[[0, -1]]])), IndexError, "from 0.*got -1"),
        (lambda: utils.three_interpolate(features, torch.tensor([[[0, 1, -1]]]), xyz[:, :1]), IndexError, "got -1"),
        (lambda: utils.QueryAndGroup(1.0, 2, use_xyz=False)(xyz, xyz), ValueError, "features must be given"),
        (lambda: utils.QueryAndGroup(1.0, 2)(xyz, xyz, features.mT), ValueError, r"\(1, channels, 5\)"),
    ]:
        with pytest.raises(error, match=message):
            fails()
