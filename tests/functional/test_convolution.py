import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn import Packing, nn, use_backend
from pointattn import functional as F
from tests.convolution import convolution, voxels
from tests.parity import assert_parity
from tests.support import DEVICE, DTYPES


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


@pytest.mark.parametrize(
    ("size", "inputs", "outputs", "points"),
    [(1, 7, 3, 40), (5, 6, 17, 50), ((1, 3, 1), 70, 133, 150), ((1, 1, 3), 1, 1, 700), (3, 2, 5, 1)],
)
def test_parity_for_any_kernel_and_width(backend, size, inputs, outputs, points):
    assert_parity(convolution(voxels(1, points), inputs, outputs, size, bias=False))


def test_parity_of_a_pack_with_empty_clouds_and_strided_arguments(backend):
    problem = convolution(voxels(90), size=(3, 3, 1), packing=Packing.from_lengths([0, 61, 1, 0, 28]))

    def function(**inputs):
        return problem.function(**{name: torch.stack([x, x], -1)[..., 0] for name, x in inputs.items()})

    assert_parity(problem._replace(function=function))


def test_no_points(backend):
    results = convolution(voxels(2, 0)).to(torch.float32).run()
    assert results["out"].shape == (2, 0, 7)
    assert not results["dk"].any()


def test_a_nan_reaches_only_what_reads_it(backend):
    grid = torch.tensor([[[0, 0, 0], [0, 0, 1], [0, 0, 2], [5, 5, 5]]], device=DEVICE)
    problem = convolution(grid).to(torch.float32)
    problem.inputs["x"][0, 0] = torch.nan
    results = problem.run()
    assert results["out"].isnan().any(-1).tolist() == [[True, True, False, False]]
    assert results["dk"].isnan().any((0, 4)).nonzero().tolist() == [[1, 1, 0], [1, 1, 1]]


def test_second_derivatives(backend):
    problem = convolution(voxels(1, 30, extent=3), size=(1, 3, 1))

    def function(**inputs):
        out = problem.function(**inputs)["out"]
        gradients = torch.autograd.grad(out.square().sum(), list(inputs.values()), create_graph=True)
        return {f"slope of {name}": gradient / 100 for name, gradient in zip(inputs, gradients, strict=True)}

    assert_parity(problem._replace(function=function), input_size=100)


def test_a_damaged_table_reads_nothing_outside_the_features(backend):
    """The fallback raises, as indexing does. The kernels take the entry for an empty slot."""
    if backend == "torch":
        pytest.skip("on a GPU, PyTorch's own check of an index ends the process")
    table = F.neighbor_table(voxels(1, 40), (1, 1, 3))
    x, weight = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in [(1, 40, 4), (4, 1, 1, 3, 4)])

    def run(entry):
        damaged = table._replace(sources=table.sources.clone(), next_duplicate=torch.full_like(table.order, entry))
        damaged.sources[..., ::3] = entry
        out = F.submanifold_conv(x, weight, damaged)
        return out, torch.autograd.grad(out.sum(), [x, weight])

    for entry in (40, 2**31 - 1, -(2**31)):
        torch.testing.assert_close(run(entry), run(-1), rtol=0, atol=0)


def test_voxels_that_lie_far_apart(backend):
    """Their keys leave no room for a row number, which the CPU's quick sort needs."""
    far = 2**20 - 3
    clouds = [[(far, far, far), (0, 0, 0), (far, far, far - 1), (0, 1, 0), (far, far, far)] * 4]
    table = F.neighbor_table(torch.tensor(clouds, device=DEVICE), 3)
    assert table.neighbors().tolist() == looked_up(clouds, (3, 3, 3), 1)


@pytest.mark.parametrize("packed", [False, True])
def test_a_layer_compiles_once_for_all_sizes(packed):
    layer = nn.SubmanifoldConv3d(4, 6).to(DEVICE)
    compiled = torch.compile(lambda *inputs: layer(*inputs), backend="aot_eager", fullgraph=True, dynamic=True)
    for points, stance in ((20, "default"), (31, "fail_on_recompile")):
        rows, packing = ((points,), Packing.from_lengths([7, points - 7])) if packed else ((2, points), None)
        x, grid = torch.randn(*rows, 4, device=DEVICE, requires_grad=True), voxels(*rows)
        with torch.compiler.set_stance(stance):
            outputs = compiled(x, grid, packing), layer(x, grid, packing)
        torch.testing.assert_close(
            *((out, torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])) for out in outputs)
        )


def test_autocast_narrows_the_features_and_keeps_float32_parameters():
    layer, x, grid = nn.SubmanifoldConv3d(4, 6).to(DEVICE), torch.randn(1, 20, 4, device=DEVICE), voxels(1, 20)
    with torch.autocast(DEVICE.type, torch.float16):
        out = layer(x, grid)
    out.sum().backward()
    assert (out.dtype, layer.weight.grad.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close(out.float(), layer(x, grid), atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w, grid, table: F.neighbor_table(grid.float(), 3), TypeError, "must hold integers"),
        (lambda x, w, grid, table: F.neighbor_table(grid, 2), ValueError, "must be odd"),
        (lambda x, w, grid, table: F.neighbor_table(grid, 3, dilation=0), ValueError, "1 or more"),
        (lambda x, w, grid, table: F.neighbor_table(grid.cpu() << 40, 3), ValueError, "spans too many voxels"),
        (lambda x, w, grid, table: F.submanifold_conv(x, w, grid), TypeError, "must be a NeighborTable"),
        (lambda x, w, grid, table: F.submanifold_conv(x[:, 1:], w, table), ValueError, "a row for each point"),
        (lambda x, w, grid, table: F.submanifold_conv(x, w[:, 1:], table), ValueError, "weight, for this table"),
        (
            lambda x, w, grid, table: F.submanifold_conv(x, w, table._replace(order=table.order[1:])),
            ValueError,
            "as neighbor_table returned it",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    x, weight, grid = torch.randn(1, 9, 2, device=DEVICE), torch.randn(4, 3, 3, 3, 2, device=DEVICE), voxels(1, 9)
    with use_backend("torch"), pytest.raises(error, match=message):
        call(x, weight, grid, F.neighbor_table(grid, 3))
