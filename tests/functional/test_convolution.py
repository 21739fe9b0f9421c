import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import Packing, nn, use_backend
from pointattn import functional as F
from tests.parity import Problem, assert_parity
from tests.support import DEVICE, DTYPES


def voxels(*rows, extent=6):
    """Coordinates around the origin. Some repeat."""
    return torch.randint(extent, (*rows, 3), device=DEVICE) - extent // 2


def convolution(grid, inputs=5, outputs=7, size=3, packing=None, bias=True):
    table = F.neighbor_table(grid, size, packing)

    def function(x, k, v=None):
        return {"out": F.submanifold_conv(x, k, table, v)}

    tensors = {"x": torch.randn(*grid.shape[:-1], inputs), "k": torch.randn(outputs, *table.kernel_size, inputs)}
    return Problem(function, tensors | ({"v": torch.randn(outputs)} if bias else {}))


def looked_up(clouds, size, dilation):
    """The neighbours by their definition."""
    points = [(cloud, *voxel) for cloud, grid in enumerate(clouds) for voxel in grid]
    first = {point: row for row, point in reversed(list(enumerate(points)))}
    axes = [range(-(length // 2) * dilation, length // 2 * dilation + 1, dilation) for length in size]
    return [
        [first.get((c, x + i, y + j, z + k), -1) if i or j or k else row for i, j, k in itertools.product(*axes)]
        for row, (c, x, y, z) in enumerate(points)
    ]


def test_the_table_holds_the_first_point_of_each_neighbouring_voxel(backend):
    cloud = st.lists(st.tuples(*[st.integers(-2, 2)] * 3), max_size=40)
    sizes = st.sampled_from([(1, 1, 1), (3, 3, 3), (1, 5, 3), (3, 1, 1)])

    @given(st.lists(cloud, min_size=1, max_size=3), sizes, st.integers(1, 2), st.sampled_from([0, -(2**40)]))
    def check(clouds, size, dilation, origin):
        grid = torch.tensor([voxel for cloud in clouds for voxel in cloud], dtype=torch.int64).view(-1, 3) + origin
        packing = Packing.from_lengths([len(cloud) for cloud in clouds])
        table = F.neighbor_table(grid.to(DEVICE), size, packing, dilation=dilation)
        assert table.neighbors().tolist() == looked_up(clouds, size, dilation)

    check()


@pytest.mark.parametrize("size", [1, 3, 5, (3, 1, 5)])
def test_the_reference_is_a_dense_convolution_read_at_the_occupied_voxels(size):
    cells = torch.stack([torch.randperm(6**3)[:70] for _ in range(2)])
    grid = torch.stack(torch.unravel_index(cells, (6, 6, 6)), -1)
    layer, x = nn.SubmanifoldConv3d(3, 4, size).double(), torch.randn(2, 70, 3, dtype=torch.float64)
    volume, occupied = x.new_zeros(2, 6, 6, 6, 3), (torch.arange(2)[:, None], *grid.unbind(-1))
    volume[occupied] = x
    dense = torch.conv3d(volume.movedim(-1, 1), layer.weight.movedim(-1, 1), layer.bias, padding="same")
    with use_backend("reference"):
        torch.testing.assert_close(layer(x, grid), dense.movedim(1, -1)[occupied])


@pytest.mark.parametrize("dtype", DTYPES)
def test_parity(backend, dtype):
    assert_parity(convolution(voxels(2, 70), 32, 48), dtype)
