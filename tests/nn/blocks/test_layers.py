import torch

from pointattn import nn
from tests.support import DEVICE


def test_batch_norm_matches_the_channels_first_layer():
    x = torch.randn(3, 17, 5, device=DEVICE)
    ours, theirs = nn.PointBatchNorm(5).to(DEVICE), torch.nn.BatchNorm1d(5).to(DEVICE)
    for training in (True, False):
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x.mT).mT)


def test_batch_norm_keeps_its_digits_over_a_million_points():
    x = (torch.randn(4, 2**18, 4, device=DEVICE) + 3).requires_grad_()
    upstream, norm = torch.randn_like(x) + 1, nn.PointBatchNorm(4).to(DEVICE)
    exact = (x.double() - x.double().mean((0, 1))) / (x.double().var((0, 1), correction=0) + 1e-5).sqrt()
    results = [(out.float(), *torch.autograd.grad(out, x, upstream.to(out.dtype))) for out in (norm(x), exact)]
    torch.testing.assert_close(*results)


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
