import torch

from pointattn import nn
from tests.support import DEVICE


def test_batch_norm_matches_the_channels_first_layer():
    x = torch.randn(3, 17, 5, device=DEVICE)
    ours, theirs = nn.PointBatchNorm(5).to(DEVICE), torch.nn.BatchNorm1d(5).to(DEVICE)
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x.mT).mT)


def test_one_row_trains_on_the_running_statistics():
    layer = nn.LinearNormReLU(4, 6).to(DEVICE)
    layer(torch.randn(8, 4, device=DEVICE))
    row = torch.randn(1, 4, device=DEVICE)
    expected = layer.eval()(row.expand(2, 4))[:1]
    out = layer.train()(row)
    torch.testing.assert_close(out, expected)
    (out.sum() + layer(torch.randn(8, 4, device=DEVICE)).sum()).backward()
    assert layer.linear.weight.grad.abs().sum() > 0


def test_survives_conversion_to_sync_batch_norm():
    layer, x = nn.LinearNormReLU(4, 6).to(DEVICE).eval(), torch.randn(2, 9, 4, device=DEVICE)
    expected = layer(x)
    torch.testing.assert_close(torch.nn.SyncBatchNorm.convert_sync_batchnorm(layer)(x), expected)
