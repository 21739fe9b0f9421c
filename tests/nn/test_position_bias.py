import copy

import pytest
import torch

from pointattn import Packing, Position, nn
from pointattn.reference.attention import position_bias
from tests.support import DEVICE

LAYOUTS = {
    "self": (7, None),
    "cross": (7, 4),
    "packed": ([5, 0, 9], None),
    "packed cross": ([5, 2, 9], [3, 0, 1]),
    "dense queries on packed points": ([5, 2, 9], 4),
}


def coordinates(lengths):
    """A tensor that needs a gradient, and its packing."""
    packing = Packing.from_lengths(lengths) if isinstance(lengths, list) else None
    rows = (packing.total,) if packing else (3, lengths)
    return (torch.randn(*rows, 3, dtype=torch.float64, device=DEVICE) + 2).requires_grad_(), packing


def clouds(tensor, packing):
    return tensor.split(packing.lengths.tolist()) if packing else tensor.unbind()


@pytest.mark.filterwarnings("ignore:pointattn is using")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("momentum", [0.1, None])
def test_equals_the_layer_over_all_pairs(layout, momentum):
    module = nn.PositionBias(4).to(DEVICE, torch.float64)
    module.norm.momentum = momentum
    torch.nn.init.normal_(module.norm.weight)
    torch.nn.init.normal_(module.norm.bias)
    twin = copy.deepcopy(module)
    for is_training in (True, True, False):
        points, queries = LAYOUTS[layout]
        xyz, packing = coordinates(points)
        query_xyz, query_packing = (xyz, packing) if queries is None else coordinates(queries)

        u, t, w = module.train(is_training)(xyz, None if queries is None else query_xyz, packing, query_packing)
        pairs = zip(clouds(u, query_packing), clouds(t, packing), strict=True)
        actual = torch.cat([position_bias(Position(a[None], b[None], w)).flatten() for a, b in pairs])
        pairs = zip(clouds(query_xyz, query_packing), clouds(xyz, packing), strict=True)
        offsets = torch.cat([(a[:, None] - b).flatten(0, 1) for a, b in pairs])
        expected = twin.score(twin.train(is_training).norm(twin.embed(offsets)).relu())[:, 0]

        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(module.state_dict(), twin.state_dict())
        seed = torch.randn_like(expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual, [xyz, query_xyz, *module.parameters()], seed),
            torch.autograd.grad(expected, [xyz, query_xyz, *twin.parameters()], seed),
        )


@pytest.mark.parametrize("lengths", [7, [5, 9]], ids=str)
def test_survey_coordinates_give_the_bias_of_the_centred_cloud(backend, lengths):
    module, (xyz, packing) = nn.PositionBias().to(DEVICE), coordinates(lengths)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        far = module(xyz + 4841948, packing=packing)
    assert {factor.dtype for factor in far} == {torch.float32}
    torch.testing.assert_close(far, module(xyz.float(), packing=packing))


def test_a_batch_without_pairs_leaves_the_statistics_alone():
    module = nn.PositionBias().to(DEVICE)
    module(torch.zeros(2, 0, 3, device=DEVICE))
    assert module.norm.running_var.eq(1).all()


def test_half_precision_keeps_statistics_that_float16_cannot_hold():
    module, xyz = nn.PositionBias().to(DEVICE), 10_000 * torch.rand(2, 30, 3, device=DEVICE)
    module(xyz)
    assert module.norm.running_var.max() > torch.finfo(torch.float16).max
    halved = copy.deepcopy(module).half()
    torch.testing.assert_close(halved.eval()(xyz), module.eval()(xyz), atol=0.02, rtol=0.01)
    halved.train()(xyz)
    assert halved.norm.running_var.isfinite().all()
