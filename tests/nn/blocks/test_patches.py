import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import nn
from tests.support import DEVICE


@given(st.integers(3, 50), st.integers(0, 2))
def test_patches_hold_equal_counts_along_the_longest_axis(points, axis):
    torch.manual_seed(points)
    xyz = torch.rand(1, points, 3, device=DEVICE)
    xyz[0, :, axis] = 2 * torch.randperm(points)
    patch = nn.PatchAttention(3, hidden=4).to(DEVICE)(xyz, xyz).patch[0]
    counts = patch.bincount(minlength=3)
    assert counts.max() - counts.min() <= 1
    assert (patch[xyz[0, :, axis].argsort()].diff() >= 0).all()


def test_each_point_is_scaled_by_the_weights_of_its_patch():
    x, xyz = torch.randn(2, 31, 5, device=DEVICE), torch.randn(2, 31, 3, device=DEVICE)
    block = nn.PatchAttention(5).to(DEVICE).eval()
    found = block(x, xyz)
    out = nn.PatchWeighting()(x, found)
    for cloud in range(2):
        for patch in range(3):
            rows = found.patch[cloud] == patch
            embedded = block.embed(x[cloud, rows])
            gate = block.spatial(torch.stack([embedded.mean(dim=1), embedded.amax(dim=1)], dim=1)).sigmoid()
            torch.testing.assert_close(out[cloud, rows], x[cloud, rows] * block.channel((gate * embedded).mean(dim=0)))


def test_float16_means_over_large_patches_stay_right():
    xyz = torch.randn(1, 240_000, 3, device=DEVICE)
    block = nn.PatchAttention(3, hidden=4).to(DEVICE).eval()
    expected = block(xyz + 30, xyz).weights
    with torch.autocast(DEVICE.type, torch.float16):
        torch.testing.assert_close(block(xyz + 30, xyz).weights.float(), expected, atol=2e-3, rtol=0)


def test_auto_pooling_gates_the_maximum():
    x, block = torch.rand(2, 20, 8, device=DEVICE), nn.AutoPooling(8).to(DEVICE)
    torch.testing.assert_close(block(x) / x.amax(dim=1), block.gate(x.amax(dim=1)))
    assert ((block(x) > 0) & (block(x) < x.amax(dim=1))).all()
