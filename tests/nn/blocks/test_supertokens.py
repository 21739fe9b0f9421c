import pytest
import torch

from pointattn import Packing, nn
from tests.nn.blocks.support import assert_same_values_and_gradients
from tests.support import DEVICE


@pytest.mark.parametrize("hard", [False, True])
def test_pooling_and_upsampling_match_the_unfolded_formulas(hard):
    x = torch.randn(2, 40, 8, device=DEVICE, dtype=torch.float64, requires_grad=True)
    cluster, upsample = nn.SupertokenOptimization(8, 5, hard).to(x), nn.SupertokenUpsampling(8).to(x)
    points = cluster.norm(x)
    weights = (cluster.key(points) @ cluster.query(cluster.supertokens).T / 8**0.5).softmax(dim=-1)
    if hard:
        weights = torch.nn.functional.one_hot(weights.argmax(dim=-1), 5) + (weights - weights.detach())
    mass = weights.sum(dim=1)[..., None]
    tokens = cluster.supertokens + weights.mT @ cluster.value(points) / (
        torch.where(mass >= 1, mass, 1) if hard else mass + 1e-6
    )
    expected = x + upsample.second(upsample.norm(upsample.first(weights @ tokens)).relu())
    out = upsample(x, *cluster(x))
    assert_same_values_and_gradients(out, expected, x, *cluster.parameters(), *upsample.parameters())


@pytest.mark.parametrize("hard", [False, True])
def test_packed_clouds_equal_each_alone(hard):
    x = torch.randn(40, 8, device=DEVICE)
    cluster, upsample = (
        block.to(DEVICE).eval() for block in (nn.SupertokenOptimization(8, 5, hard), nn.SupertokenUpsampling(8))
    )
    alone = [upsample(cloud[None], *cluster(cloud[None]))[0] for cloud in x.split([13, 27])]
    torch.testing.assert_close(upsample(x, *cluster(x, Packing.from_lengths([13, 27]))), torch.cat(alone))


def test_a_shared_offset_does_not_starve_supertokens():
    x = torch.randn(1, 2000, 32, device=DEVICE) + 10
    _, assignment = nn.SupertokenOptimization(32, 16, hard=True).to(DEVICE)(x)
    assert len(assignment.index().unique()) == 16
