"""`torch.export` leaves the number of points free."""

import io

import pytest
import torch
from torch.export import Dim, export

from pointattn import Packing, nn
from pointattn import functional as F
from tests.layers import EXPORTS_ALL, LAYERS, OTHER_SIZES, Chain, exported
from tests.models.tiny import VARIANTS, tiny
from tests.support import DEVICE


def test_every_module_is_listed():
    listed = {type(module) for layer in LAYERS.values() for module in layer.create().modules()}
    modules = [kind for name in nn.__all__ if issubclass(kind := getattr(nn, name), torch.nn.Module)]
    assert [kind for kind in modules if kind not in listed] == []


@pytest.mark.parametrize(
    "name", exported("ChannelAttention", "PointTransformerLayer", "down and up", "voxels and back")
)
def test_a_layer_takes_other_sizes(name):
    case = LAYERS[name]
    layer = case.build().eval()
    program = export(layer, case.inputs(), dynamic_shapes=case.free_axes(layer)).module()
    for sizes in OTHER_SIZES:
        inputs = case.inputs(**sizes)
        torch.testing.assert_close(program(*inputs), layer(*inputs))


@pytest.mark.parametrize("variant", VARIANTS if EXPORTS_ALL else ["sca"])
def test_a_network_takes_any_number_of_points(variant):
    net = tiny(variant).eval()
    program = export(net, (torch.rand(2, 99, 3, device=DEVICE),), dynamic_shapes=({0: Dim("B"), 1: Dim("N")},)).module()
    for shape in [(1, 1, 3), (3, 5, 3), (1, 300, 3)]:
        xyz = torch.rand(shape, device=DEVICE)
        torch.testing.assert_close(program(xyz), net(xyz))


@pytest.mark.parametrize("variant", VARIANTS if EXPORTS_ALL else ["3dlst"])
def test_a_network_takes_any_pack(variant):
    def call(net, xyz, bounds):
        return net(xyz, packing=Packing.from_cu_seqlens(bounds))

    def pack(*bounds):
        return torch.rand(bounds[-1], 3, device=DEVICE), torch.tensor(bounds, device=DEVICE)

    net = Chain(call, tiny(variant, attention=EXPORTS_ALL)).eval()
    program = export(net, pack(0, 50, 99), dynamic_shapes=(({0: Dim("T")}, {0: Dim("clouds")}),)).module()
    for xyz, bounds in (pack(0, 70), pack(0, 1, 120, 127)):
        torch.testing.assert_close(program(xyz, bounds), net(xyz, bounds))
    with pytest.raises(RuntimeError, match="must end at the number of packed rows"):
        program(xyz[1:], bounds)


def test_queries_and_points_may_each_have_a_pack_of_any_number_of_clouds():
    def call(layer, tokens, x, token_bounds, bounds):
        packings = {"query_packing": Packing.from_cu_seqlens(token_bounds), "packing": Packing.from_cu_seqlens(bounds)}
        return F.point_attention(layer(tokens), x, x, **packings)

    def packs(*sides):
        features = [torch.randn(bounds[-1], 2, 8, device=DEVICE) for bounds in sides]
        return *features, *(torch.tensor(bounds, device=DEVICE) for bounds in sides)

    model, clouds = Chain(call, torch.nn.Identity()), {0: Dim("clouds")}
    free = (({0: Dim("S")}, {0: Dim("T")}, clouds, clouds),)
    program = export(model, packs([0, 2, 5], [0, 9, 20]), dynamic_shapes=free).module()
    inputs = packs([0, 4], [0, 30])
    torch.testing.assert_close(program(*inputs), model(*inputs))


def test_a_saved_program_checks_sizes_and_has_gradients():
    layer = Chain(
        lambda select, attend, x: attend(select(x, 5).tokens), nn.TokenSparsification(8), nn.PointAttention(8, 2)
    )
    layer, x, file = layer.to(DEVICE).eval(), torch.randn(2, 9, 8, device=DEVICE), io.BytesIO()
    torch.export.save(export(layer, (x,), dynamic_shapes=(({1: Dim("N")},),)), file)
    program, x = torch.export.load(file).module(), torch.randn(2, 20, 8, device=DEVICE, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (program, layer)))
    with pytest.raises(RuntimeError, match="count must be from 1 to the size of the smallest cloud"):
        program(x[:, :4])
