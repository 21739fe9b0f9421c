import pytest
import torch

from pointattn import Packing, nn
from tests.support import DEVICE


@pytest.mark.parametrize(("point", "channel"), [(True, True), (True, False), (False, True)])
def test_is_the_input_plus_an_lbr_of_its_branches(point, channel):
    x, xyz = torch.randn(2, 20, 8, device=DEVICE), torch.randn(2, 20, 3, device=DEVICE)
    block = nn.GlobalFeatureLearning(8, 2, point_attention=point, channel_attention=channel).to(DEVICE)
    attended = (block.point(x, xyz) if point else 0) + (block.channel(x) if channel else 0)
    torch.testing.assert_close(block(x, xyz), x + block.merge(attended))


def test_packed_clouds_equal_each_alone():
    x, xyz = torch.randn(25, 8, device=DEVICE), torch.randn(25, 3, device=DEVICE)
    block = nn.GlobalFeatureLearning(8, 2).to(DEVICE).eval()
    alone = [block(x[None, rows], xyz[None, rows])[0] for rows in (slice(9), slice(9, 25))]
    torch.testing.assert_close(block(x, xyz, Packing.from_lengths([9, 16])), torch.cat(alone))


def test_feature_enhancement_needs_no_coordinates_and_mixes_the_tokens():
    tokens = torch.randn(1, 6, 8, device=DEVICE, requires_grad=True)
    nn.DeepFeatureEnhancement(8, 2).to(DEVICE).eval()(tokens)[0, 0].sum().backward()
    assert (tokens.grad.abs().sum(dim=-1) > 0).all()


def test_needs_a_branch():
    with pytest.raises(ValueError, match="both be False"):
        nn.GlobalFeatureLearning(8, 2, point_attention=False, channel_attention=False)
