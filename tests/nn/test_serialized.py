import copy
from unittest import mock

import pytest
import torch

from pointattn import Packing, nn
from pointattn import functional as F
from tests.support import DEVICE

positions = pytest.mark.parametrize("options", [{}, {"rotary": True}, {"position_bias": True}], ids=str)


def layer_and_input(*rows, **options):
    layer = nn.SerializedAttention(12, 2, 8, "hilbert", **options).to(DEVICE)
    return layer, torch.randn(*rows, 12, device=DEVICE), torch.randint(9, (*rows, 3), device=DEVICE)


@positions
def test_is_patch_attention_between_linear_layers(options):
    layer, x, grid = layer_and_input(2, 21, **options)
    layer(x, grid)
    q, k, v = (y.unflatten(-1, (2, 6)) for y in (layer.eval().q(x), *layer.kv(x).chunk(2, -1)))
    if layer.rotary:
        q, k = F.rotary(q, grid), F.rotary(k, grid)
    position = layer.position_bias and layer.position_bias(grid.float())
    expected = F.patch_attention(q, k, v, F.serialize(grid, "hilbert"), 8, position=position)
    torch.testing.assert_close(layer(x, grid), layer.projection(expected.flatten(-2)))


@positions
def test_each_cloud_of_a_pack_gets_what_it_gets_alone_wherever_it_lies(options):
    lengths = [21, 0, 3, 16]
    layer, x, grid = layer_and_input(40, **options)
    alone = [layer.eval()(a[None], b[None])[0] for a, b in zip(x.split(lengths), grid.split(lengths), strict=True)]
    for moved in (grid + 10**8, grid.double() + 6.8e6):
        torch.testing.assert_close(layer(x, moved, Packing.from_lengths(lengths)), torch.cat(alone))


def test_the_bias_learns_the_same_whether_or_not_the_host_knows_the_lengths():
    layer, x, grid = layer_and_input(40, position_bias=True)
    torch.nn.init.normal_(layer.position_bias.norm.bias)  # at 0, a point's offset from itself lies on the ReLU's kink
    results = []
    for is_known, twin in ((True, copy.deepcopy(layer)), (False, layer)):
        with mock.patch.object(Packing, "is_known", is_known):
            out = twin(x, grid, Packing.from_lengths([21, 3, 16]))
        results.append([out, *twin.buffers(), *torch.autograd.grad(out.sin().sum(), [*twin.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"curve": "x"}, "curve must be one of"), ({"patch_size": 0}, "1 or more"), ({"rotary": True}, "at least 6")],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        nn.SerializedAttention(8, 2, **options)
