import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from pointattn import Packing
from pointattn import functional as F
from tests.geometry import lattice
from tests.support import DEVICE


def network(features, xyz, packing=None, count=4):
    centres = F.group(xyz, F.farthest_point_sample(xyz, count, packing=packing))
    near = F.neighbor_max(features, F.knn(xyz, centres, 3, packing=packing).index)
    pooled = near + F.neighbor_max(features, F.ball_query(xyz, centres, 0.5, 3, packing=packing))
    return F.interpolate(pooled, centres, xyz, query_packing=packing)


@pytest.mark.parametrize("is_packed", [False, True])
def test_one_graph_serves_every_size(is_packed):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(network, backend=counter, fullgraph=True, dynamic=True)
    for points in (20, 31, 1500):
        features, xyz, packing = torch.randn(2, points, 5, device=DEVICE), lattice(2, points), None
        if is_packed:
            features, xyz = features.flatten(0, 1), xyz.flatten(0, 1).double()
            packing = Packing.from_lengths([points - 7, points + 7])
        features.requires_grad_()
        steps = [call(features, xyz, packing, points // 5) for call in (compiled, network)]
        torch.testing.assert_close(*((out, torch.autograd.grad(out.square().sum(), features)) for out in steps))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "name", ["farthest_point_sample", "knn", "ball_query", "neighbor_max", "neighbor_sum", "neighbor_spread"]
)
def test_opcheck(name):
    xyz, bounds = lattice(12), torch.tensor([0, 5, 12])
    features, weight = (torch.randn(2, 6, width, device=DEVICE, requires_grad=True) for width in (4, 3))
    index = torch.randint(-1, 6, (2, 6, 3), device=DEVICE)
    arguments = {
        "farthest_point_sample": (xyz, bounds.to(DEVICE), None, bounds, None, 3, 0),
        "knn": (xyz, lattice(2, 4), bounds.to(DEVICE), None, 3),
        "ball_query": (xyz, lattice(2, 4), bounds.to(DEVICE), None, 3, 0.5),
        "neighbor_max": (features, index, True),
        "neighbor_sum": (features, index, weight),
        "neighbor_spread": (features.detach(), index, None, weight.detach(), 6),
    }
    torch.library.opcheck(getattr(torch.ops.pointattn, name), (*arguments[name], "auto"))


def test_gradients_under_vmap(backend):
    inputs = [torch.randn(2, 1, 9, width, device=DEVICE, requires_grad=True) for width in (5, 3)]

    def loss(features, xyz):
        return network(features, xyz).square().sum()

    expected = torch.autograd.grad(sum(map(loss, *inputs)), inputs)
    torch.testing.assert_close(torch.autograd.grad(torch.vmap(loss)(*inputs).sum(), inputs), expected)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss, argnums=(0, 1)))(*inputs), expected)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("points", [500, 20_000])
def test_captures_into_a_cuda_graph(points):
    features, xyz = torch.randn(2, points, 16, device=DEVICE), lattice(2, points)
    network(features, xyz)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = network(features, xyz)
    xyz.copy_(lattice(2, points))
    graph.replay()
    assert torch.equal(out, network(features, xyz))
