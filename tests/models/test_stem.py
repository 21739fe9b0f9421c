import torch

from pointattn.models.heads import WideMaxPooling
from pointattn.models.stem import Stem, describe_neighborhoods
from pointattn.nn.blocks.fixed_point import shuffled_order
from tests.nn.blocks.support import assert_same_values_and_gradients
from tests.support import DEVICE


def test_shape_values_match_an_eigen_decomposition():
    turn = torch.linalg.qr(torch.randn(20, 3, 3)).Q
    offsets = (torch.randn(20, 50, 3) * torch.tensor([1, 1, 0.05])) @ turn
    radius, shape = describe_neighborhoods(7 * offsets, torch.ones(20, 50, dtype=torch.bool))
    torch.testing.assert_close(radius[:, 0], 7 * offsets.square().sum(dim=-1).mean(dim=-1).sqrt())
    centred = (offsets - offsets.mean(dim=1, keepdim=True)) * 7 / radius[..., None]
    values, vectors = torch.linalg.eigh(centred.mT @ centred / 50)
    x, y, z = vectors[..., 0].T
    normal = torch.stack([x * x, y * y, z * z, y * z, z * x, x * y], dim=-1)
    torch.testing.assert_close(shape[:, 3:9] / 3, normal, atol=0.02, rtol=0)
    torch.testing.assert_close(shape[:, 10] / 8, (values[:, 0] + 1e-4).sqrt(), atol=0, rtol=0.02)


def test_a_point_sees_most_of_the_width_of_a_block():
    xyz = (torch.rand(1, 4096, 3, device=DEVICE) - 0.5) * torch.tensor([1, 1, 0], device=DEVICE)
    x = torch.randn(1, 4096, 2, device=DEVICE, requires_grad=True)
    corner = xyz[0].sum(dim=-1).argmin()
    Stem(2, 16, neighbors=12, levels=3).to(DEVICE).eval()(x, xyz)[0, corner].sum().backward()
    seen = xyz[0, x.grad[0].abs().sum(dim=-1) > 0]
    assert (seen - xyz[0, corner]).norm(dim=-1).max() > 0.6


def test_a_prefix_of_the_shuffle_covers_a_scanned_grid_evenly():
    xyz = torch.cartesian_prod(torch.arange(64.0), torch.arange(64.0), torch.zeros(1))
    order = shuffled_order((xyz - xyz.mean(dim=0))[None])[0]
    assert torch.equal(order.sort().values, torch.arange(4096))
    cells = (xyz[order[:820], :2] // 8).long()
    counts = (8 * cells[:, 0] + cells[:, 1]).bincount(minlength=64)
    assert 5 <= counts.min() <= counts.max() <= 21  # around 12.8


def test_wide_pooling_is_a_linear_layer_and_a_maximum():
    x, pool = torch.randn(2, 30, 5, device=DEVICE, requires_grad=True), WideMaxPooling(5, 12).to(DEVICE)
    assert_same_values_and_gradients(pool(x), (x @ pool.weight.T).amax(dim=1), x, pool.weight)
