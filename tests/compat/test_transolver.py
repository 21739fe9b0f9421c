"""What Transolver's layers add to the checks of every drop-in layer in test_layers.py: packs, grids and export."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim, export

from pointattn import Packing, compat, use_backend
from tests.compat.formulas import physics_attention, transolver
from tests.nn.variants.support import assert_matches, assert_trains_under_autocast, compiled, leaf, trained
from tests.support import DEVICE

MESHES = [(3, 5), (2, 4, 3)]
every_mesh = pytest.mark.parametrize("size", MESHES, ids=["2D", "3D"])


def irregular(dtype=torch.float64):
    return trained(compat.Physics_Attention_Irregular_Mesh(6, 3, 4, slice_num=5), dtype)


def structured(size, kernel=3, dtype=torch.float64):
    layer = getattr(compat, f"Physics_Attention_Structured_Mesh_{len(size)}D")(6, 3, 4, 0.0, 5, *size, kernel)
    return trained(layer, dtype), leaf(2, torch.Size(size).numel(), 6, dtype=dtype)


def on_mesh(size):
    """The structured layers' formula, with each convolution written as a sum over pairs of points."""
    cells = torch.tensor(list(itertools.product(*map(range, size))), device=DEVICE)

    def convolve(convolution, x):
        kernel = convolution.kernel_size[0]
        taps = cells[None] - cells[:, None] + kernel // 2
        is_near = ((taps >= 0) & (taps < kernel)).all(2)
        weights = convolution.weight[:, :, *taps.clamp(0, kernel - 1).unbind(2)] * is_near
        return torch.einsum("oinm,bmi->bno", weights, x) + convolution.bias

    def formula(layer, x):
        keys, values = convolve(layer.in_project_x, x), convolve(layer.in_project_fx, x)
        return physics_attention(layer, keys, values, layer.temperature.clamp(0.1, 5))

    return formula


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.booleans())
def test_each_mesh_of_a_pack_gets_what_it_would_get_alone(lengths, is_hooked):
    torch.manual_seed(0)
    layer = irregular()
    if is_hooked:
        layer.in_project_slice.register_forward_hook(lambda module, inputs, out: out.cumsum(1))  # across the heads
    packing, x = Packing.from_lengths(lengths), leaf(sum(lengths), 6)

    def one_by_one(layer, x):
        return torch.cat([layer(mesh[None])[0] for mesh in x.split(lengths)])

    assert_matches(layer, one_by_one, x, call=lambda layer, x: layer(x, packing))


def test_a_slice_projection_without_a_bias():
    layer = irregular()
    layer.in_project_slice.bias = None
    assert_matches(layer, transolver, leaf(2, 7, 6))


@every_mesh
@pytest.mark.parametrize("kernel", [1, 3, 5])
def test_structured_layers_match_their_formula(size, kernel):
    layer, x = structured(size, kernel)
    layer.temperature.data.view(-1).copy_(torch.tensor([0.01, 0.7, 9.0]))  # below, inside and above the clamp
    assert_matches(layer, on_mesh(size), x)


@every_mesh
def test_structured_layers_on_the_kernels_and_under_autocast(size):
    layer, x = structured(size, dtype=torch.float32)
    assert_matches(layer, on_mesh(size), x, rtol=1e-4, atol=1e-4)
    with use_backend("torch"):
        assert_trains_under_autocast(layer, x)


def test_a_structured_layer_compiles_whole():
    layer, x = structured(MESHES[0])
    assert_matches(layer, on_mesh(MESHES[0]), x, call=compiled)


@every_mesh
def test_a_mesh_of_another_size(size):
    (layer, x), other = structured(size), size[::-1]
    assert_matches(layer, on_mesh(other), x, call=lambda layer, x: layer(x.unflatten(1, other)).flatten(1, -2))
    for axis, length in zip("HWD", other, strict=False):
        setattr(layer, axis, length)
    assert_matches(layer, on_mesh(other), x)


@every_mesh
def test_structured_state_dicts_have_the_originals_keys_and_shapes(size):
    expected = {name: tensor.shape for name, tensor in irregular().state_dict().items()}
    expected |= {f"in_project_{name}.weight": (12, 6, *[3] * len(size)) for name in ("x", "fx")}
    assert {name: tensor.shape for name, tensor in structured(size)[0].state_dict().items()} == expected


@pytest.mark.parametrize("size", [(7,), *MESHES], ids=["irregular", "2D", "3D"])
def test_export_leaves_the_batch_and_the_mesh_free(size):
    layer = (irregular() if len(size) == 1 else structured(size)[0]).eval()
    free = {axis: Dim(f"axis{axis}") for axis in range(len(size) + 1)}
    program = export(layer, (leaf(2, *size, 6),), dynamic_shapes=(free,)).module()
    x = leaf(3, *(length + 4 for length in size), 6)
    torch.testing.assert_close(program(x), layer(x))


@pytest.mark.parametrize("size", [(7,), *MESHES], ids=["irregular", "2D", "3D"])
def test_second_derivatives(size):
    (layer, x), formula = (
        ((irregular(), leaf(2, 7, 6)), transolver) if len(size) == 1 else (structured(size), on_mesh(size))
    )

    def with_slope(function):
        def run(layer, x):
            out = function(layer, x)
            return out + torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0]

        return run

    with use_backend("reference"):
        assert_matches(layer, with_slope(formula), x, call=with_slope(lambda layer, x: layer(x)))


def test_bad_input_is_named():
    layer, x = structured((3, 5))
    for fails, message in [
        (lambda: layer(x[:, :14]), r"14 points, but the layer's mesh has 3 x 5.*\(batch, H, W, 6\)"),
        (lambda: layer(x[0]), r"\(batch, points, 6\) or \(batch, H, W, 6\)"),
        (lambda: structured((3, 5), kernel=2), "kernel must be positive and odd"),
        (lambda: structured((3, 5, 0)), "D must be"),
        (lambda: irregular()(x[0]), "come with a Packing"),
        (lambda: irregular()(x[0], Packing.from_lengths([4, 4])), "15 rows, but its packing covers 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            fails()
