import copy

import pytest
import torch

from pointattn import Packing, nn, use_backend
from pointattn import functional as F
from pointattn.functional import channel
from tests.parity import largest
from tests.support import DEVICE

LENGTHS = [40, 70]


def point(module, x, xyz, packing):
    return module(x, xyz, packing)


def plain(module, x, xyz, packing):
    return module(x, packing)


def cross(module, x, xyz, packing):
    tokens, token_xyz = (y[:, :5] if packing is None else torch.stack([y[:5], y[40:45]]) for y in (x, xyz))
    return module(tokens, x, x[..., 0].sigmoid(), token_xyz, xyz, packing)


MODULES = {
    "point": (lambda: nn.PointAttention(8, 2, position_bias=True), point),
    "channel": (lambda: nn.ChannelAttention(8, 2), plain),
    "channel, raw": (lambda: nn.ChannelAttention(8, 1, unit_norm=False), plain),
    "supertoken": (lambda: nn.SupertokenAttention(8, 2, 5), plain),
    "supertoken, one hard head": (lambda: nn.SupertokenAttention(8, 1, 5, hard=True), plain),
    "weighted": (lambda: nn.WeightedCrossAttention(8, 2, position_bias=True), cross),
}


@pytest.fixture
def gram_form(monkeypatch):
    monkeypatch.setattr(channel, "_GRAM_MIN_ELEMENTS", {})


def step(module, call, x, xyz, packing):
    x = x.detach().requires_grad_()
    out = call(module, x, xyz, packing)
    return [out, *torch.autograd.grad(out.sin().sum(), [x, *module.parameters()])]


def assert_matches_reference(name, packed, x_offset=0.0):
    build, call = MODULES[name]
    module, packing = build().to(DEVICE), Packing.from_lengths(LENGTHS) if packed else None
    with torch.no_grad():
        for parameter in module.parameters():  # this also moves the pairs (i, i) off the kink of the position bias
            parameter += 0.1 * torch.randn_like(parameter)
        if x_offset:
            module.qkv.bias -= module.qkv.weight.sum(1) * x_offset
    x, xyz = (torch.randn(*((sum(LENGTHS),) if packed else (2, 50)), width, device=DEVICE) for width in (8, 3))
    x += x_offset
    results = step(module, call, x, xyz, packing)
    with use_backend("reference"):
        exact = step(copy.deepcopy(module).double(), call, x.double(), xyz.double(), packing)
    for result, expected in zip(results, exact, strict=True):
        assert largest(expected) > 1e-4
        assert largest(result - expected) < 2e-5 * (1 + x_offset) * largest(expected)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("packed", [False, True])
def test_outputs_and_every_gradient(backend, name, packed):
    assert_matches_reference(name, packed)


@pytest.mark.parametrize("name", ["channel", "channel, raw"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("x_offset", [0.0, 1000.0])
def test_the_gram_form(backend, gram_form, monkeypatch, name, packed, x_offset):
    calls = []
    monkeypatch.setattr(channel, "_centred", lambda *a, centre=channel._centred: calls.append(1) or centre(*a))
    assert_matches_reference(name, packed, x_offset)
    assert len(calls) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gram_form_is_no_less_accurate_under_autocast(backend, gram_form, dtype):
    module, x = nn.ChannelAttention(16, 2).to(DEVICE), torch.randn(2, 300, 16, device=DEVICE).relu()
    with use_backend("reference"):
        exact = step(copy.deepcopy(module).double(), plain, x.double(), None, None)
        with torch.autocast(DEVICE.type, dtype):
            projected = step(module, plain, x, None, None)
    with torch.autocast(DEVICE.type, dtype):
        results = step(module, plain, x, None, None)
    assert results[0].dtype == dtype
    for result, rival, expected in zip(results, projected, exact, strict=True):
        assert largest(result - expected) <= 2 * largest(rival - expected) + torch.finfo(dtype).eps * largest(expected)


def test_the_gram_form_keeps_its_sums_in_float32_when_compiled_under_autocast(gram_form):
    module, x = nn.ChannelAttention(16, 2).to(DEVICE), torch.randn(1, 70_000, 16, device=DEVICE) + 1
    gradients = []
    for layer in (module, torch.compile(module, backend="aot_eager", fullgraph=True)):
        with torch.autocast(DEVICE.type, torch.float16):
            out = layer(x)
        gradients.append(torch.autograd.grad(out.float().mean(1).sum(), list(module.parameters())))
    torch.testing.assert_close(*gradients)


def test_hooks_on_the_projections_still_run(gram_form):
    module = nn.ChannelAttention(8, 2).to(DEVICE)
    module.projection.register_forward_hook(lambda *_: torch.ones(()))
    assert module(torch.randn(1, 200, 8, device=DEVICE)) == 1


@pytest.mark.parametrize("hard", [False, True])
def test_one_head_equals_projecting_the_points(hard):
    module, x = nn.SupertokenAttention(8, 1, 5, hard).to(DEVICE), torch.randn(2, 30, 8, device=DEVICE)

    def unfolded(module, x, *_):
        pooled, assignment = F.supertoken_pool(module.supertokens, *module.kv(x)[:, :, None].chunk(2, -1), hard=hard)
        return module.projection(F.supertoken_unpool(assignment, module._refine(pooled)).flatten(2))

    torch.testing.assert_close(*(step(module, call, x, None, None) for call in (plain, unfolded)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("how", ["autocast", "bfloat16 weights"])
def test_16_bits_with_float32_coordinates(name, how):
    build, call = MODULES[name]
    module, x, xyz = build().to(DEVICE), torch.randn(2, 20, 8, device=DEVICE), torch.randn(2, 20, 3, device=DEVICE)
    if how != "autocast":
        module, x = module.bfloat16(), x.bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=how == "autocast"):
        results = step(module, call, x, xyz, None)
    assert results[0].dtype == torch.bfloat16
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("out_dim", [16, 512])
def test_a_projection_of_another_width_after_a_large_cloud(out_dim):
    layer, x = nn.ChannelAttention(32, 2).to(DEVICE), torch.randn(1, 8192, 32, device=DEVICE)
    layer.projection = torch.nn.Linear(32, out_dim, device=DEVICE)
    with use_backend("reference"):
        expected = layer(x)
    torch.testing.assert_close(layer(x), expected)
