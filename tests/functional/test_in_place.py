"""Callers may add to any result in place, also before the backward pass."""

import shutil

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, compat, nn
from pointattn import functional as F
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE

every_operator = pytest.mark.parametrize("operator", OPERATORS)
TINY = Sizes(points=9, queries=4, clouds=1, heads=1, dim=4)


def with_additions(problem, in_place):
    def function(**inputs):
        return {name: (y.add_(1) if in_place else y + 1).sin() for name, y in problem.function(**inputs).items()}

    return problem._replace(function=function)


@every_operator
@pytest.mark.parametrize(
    ("sizes", "dtype"), [(TINY, torch.float32), (TINY._replace(points=[4, 5], heads=2), torch.float16)], ids=str
)
def test_the_results_of_an_operator(backend, operator, sizes, dtype):
    problem = OPERATORS[operator](sizes).to(dtype)
    torch.testing.assert_close(with_additions(problem, True).run(), with_additions(problem, False).run())


@pytest.mark.parametrize("operator", ["weighted, sum", "soft pooling"])
@pytest.mark.parametrize("way", ["checkpoint", "compile", "func"])
def test_under_the_rest_of_pytorch(operator, way):
    problem = OPERATORS[operator](TINY).to(torch.float32)
    k = problem.inputs["k"].requires_grad_()

    def loss(k, problem=problem, in_place=True):
        return sum(y.sum() for y in with_additions(problem, in_place).function(**problem.inputs | {"k": k}).values())

    if way == "func":
        gradient = torch.func.grad(loss)(k)
    elif way == "checkpoint":
        (gradient,) = torch.autograd.grad(checkpoint(loss, k, use_reentrant=False), k)
    else:
        torch.compiler.reset()
        compiled = torch.compile(problem.function, fullgraph=True, backend="aot_eager")
        (gradient,) = torch.autograd.grad(loss(k, problem._replace(function=compiled)), k)
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(k, in_place=False), k)[0])


@pytest.mark.skipif(DEVICE.type == "cpu" and not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_inductor_does_not_return_the_tensor_that_it_saves():
    def attend(x):
        return F.point_attention(*[x.unsqueeze(2)] * 3).squeeze(2)

    x = torch.randn(1, 9, 4, device=DEVICE, requires_grad=True)
    torch.compiler.reset()
    results = torch.compile(attend, fullgraph=True)(x).add_(x), attend(x) + x
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


def on(layer, call=lambda layer, x, xyz, packing: layer(x, packing=packing)):
    return lambda *inputs: call(layer.to(DEVICE), *inputs)


def with_coordinates(layer, x, xyz, packing):
    return layer(x, xyz, packing=packing)


def tokens_and_back(x, xyz, packing):
    tokens, assignment = nn.SupertokenOptimization(8, 3).to(DEVICE)(x, packing)
    tokens += 1
    return nn.SupertokenUpsampling(8).to(DEVICE)(x, tokens, assignment)


def selection_and_back(x, xyz, packing):
    selection = nn.TokenSparsification(8).to(DEVICE)(x, 3, packing)
    tokens, wca_map = nn.TokenAggregation(8).to(DEVICE)(selection, x, xyz, packing)
    tokens += 1
    return nn.TokenReconstruction()(x, tokens, wca_map)


def neighbours(xyz, packing):
    return F.knn(xyz, xyz, 3, packing=packing)


# Each takes features, coordinates and a packing or None.
CALLS = {
    "point": lambda heads: on(nn.PointAttention(8, heads)),
    "channel": lambda heads: on(nn.ChannelAttention(8, heads)),
    "soft supertokens": lambda heads: on(nn.SupertokenAttention(8, heads, 3)),
    "hard supertokens": lambda heads: on(nn.SupertokenAttention(8, heads, 3, hard=True)),
    "weighted": lambda heads: on(
        nn.WeightedCrossAttention(8, heads), lambda layer, x, xyz, packing: layer(x, x, x[..., 0], packing=packing)
    ),
    "global block": lambda heads: on(nn.GlobalFeatureLearning(8, heads), with_coordinates),
    "input residual": lambda heads: on(nn.InputResidualAttention(8, heads)),
    "value residual": lambda heads: on(nn.ValueResidualAttention(8, heads)),
    "group shuffle": lambda heads: on(nn.GroupShuffleAttention(8, heads)),
    "point and channel": lambda heads: on(nn.PointAndChannelAttention(8, heads)),
    "offset": lambda _: on(nn.OffsetAttention(8)),
    "relation": lambda _: on(nn.RelationAttention(8)),
    "self-correlation": lambda _: on(nn.SelfCorrelation(8)),
    "shifted heads": lambda _: on(nn.ShiftedHeadAttention(8)),
    "vector": lambda _: on(nn.VectorAttention(8, neighbors=3), with_coordinates),
    "coordinate channel": lambda _: on(nn.CoordinateChannelAttention(8), with_coordinates),
    "3DLST's blocks": lambda _: tokens_and_back,
    "DTA-Former's blocks": lambda _: selection_and_back,
    "distances": lambda _: lambda x, xyz, packing: neighbours(xyz, packing).distance,
    "group": lambda _: lambda x, xyz, packing: F.group(x, neighbours(xyz, packing).index),
    "neighbor_max": lambda _: lambda x, xyz, packing: F.neighbor_max(x, neighbours(xyz, packing).index),
    "interpolate": lambda _: lambda x, xyz, packing: F.interpolate(x, xyz, xyz + 0.1, packing=packing),
}
DENSE_CALLS = {
    "affinity": lambda _: on(nn.ChannelAffinityAttention(8, 10), lambda layer, x, *_: layer(x)),
    "pct": lambda _: on(compat.SA_Layer(8), lambda layer, x, *_: layer(x.mT)),
    "xca": lambda heads: on(compat.XCA(8, heads), lambda layer, x, *_: layer(x)),
    "transolver": lambda heads: on(compat.Physics_Attention_Irregular_Mesh(8, heads), lambda layer, x, *_: layer(x)),
    "point transformer": lambda _: on(
        compat.PointTransformerLayer(8, 8), lambda layer, x, xyz, _: layer([xyz[0], x[0], torch.tensor([10])])
    ),
    "query and group": lambda _: lambda x, xyz, _: compat.pointnet2_utils.QueryAndGroup(1, 3)(xyz, xyz, x.mT),
}


@pytest.mark.parametrize(
    ("name", "is_packed"), [*((name, False) for name in CALLS | DENSE_CALLS), *((name, True) for name in CALLS)]
)
@pytest.mark.parametrize(("heads", "is_large"), [(1, False), (2, False), (1, True)])
def test_the_result_of_a_layer(name, is_packed, heads, is_large, request, monkeypatch):
    if is_large:
        request.getfixturevalue("nothing_is_small")
        monkeypatch.setattr("pointattn.functional.channel._gram_form_pays", lambda *_: True)
    call, packing = (CALLS | DENSE_CALLS)[name](heads), Packing.from_lengths([8, 12]) if is_packed else None
    inputs = [torch.randn(*(20,) if is_packed else (2, 10), width, device=DEVICE).requires_grad_() for width in (8, 3)]
    gradients = []
    for add in (torch.add, torch.Tensor.add_):
        torch.manual_seed(0)
        loss = add(call(*inputs, packing), 1).square().sum()
        gradients.append(torch.autograd.grad(loss, inputs, allow_unused=True))
    torch.testing.assert_close(*gradients)
