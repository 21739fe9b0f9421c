"""ONNX files leave the number of points free, and ONNX Runtime gives the kernels' results."""

import onnxruntime
import pytest
import torch
from torch.export import Dim

from pointattn import Packing, compat, nn
from pointattn import functional as F
from tests.layers import EXPORTS_ALL, LAYERS, OTHER_SIZES, Chain, exported
from tests.models.tiny import VARIANTS, tiny

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", exported("XCA", "voxels and back", "PointTransformerLayer"))
def test_a_layer_takes_other_sizes(name):
    case = LAYERS[name]
    layer = case.build().eval()
    program = torch.onnx.export(layer, case.inputs(), dynamic_shapes=case.free_axes(layer), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for sizes in OTHER_SIZES:
        inputs = case.inputs(**sizes)
        arrays = {declared.name: x.cpu().numpy() for declared, x in zip(session.get_inputs(), inputs, strict=True)}
        torch.testing.assert_close(torch.from_numpy(session.run(None, arrays)[0]), layer(*inputs).cpu())


@pytest.mark.skipif(not EXPORTS_ALL, reason="a network takes half a minute; set POINTATTN_EXPORT_ALL=1")
@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if variant != "ptv3"])
def test_a_network_takes_other_sizes(variant):
    net, free = tiny(variant).cpu().eval(), ({0: Dim("batch"), 1: Dim("N")},)
    program = torch.onnx.export(net, (torch.rand(2, 99, 3),), dynamic_shapes=free, verbose=False)
    for xyz in (torch.rand(1, 3, 3), torch.rand(5, 300, 3)):
        torch.testing.assert_close(program(xyz)[0], net(xyz))


def test_an_earlier_export_with_fixed_sizes_fixes_none_in_a_later_one():
    sampler, example = Chain(lambda xyz: F.farthest_point_sample(xyz, 8)).eval(), (torch.rand(2, 99, 3),)
    torch.onnx.export(sampler, example, verbose=False)
    program = torch.onnx.export(sampler, example, dynamic_shapes=(({0: Dim("batch"), 1: Dim("N")},),), verbose=False)
    xyz = torch.rand(3, 40, 3)
    assert program(xyz)[0].equal(sampler(xyz))


def test_tiny_constants_survive_the_optimiser():
    def call(x):
        heads = x.unsqueeze(2)
        # Each point is its own neighbour at distance 0, and the first point's column of weights sums to 2e-10.
        return F.interpolate(x, x, x) + F.offset_attention(torch.ones_like(heads), heads, heads).squeeze(2)

    x = torch.tensor([[[-23.0, 0, 0], [0, 0, 0]]])
    torch.testing.assert_close(torch.onnx.export(Chain(call).eval(), (x,), verbose=False)(x)[0], call(x))


@pytest.mark.parametrize(
    ("create", "shape", "message"),
    [
        (lambda: nn.ChannelAffinityAttention(8, 12), (2, 12, 8), "has weights for each of its 12 points"),
        (lambda: compat.Physics_Attention_Structured_Mesh_2D(8, H=3, W=4), (2, 12, 8), r"pass x as \(batch, H, W, 8\)"),
        (lambda: in_a_pack(Packing.from_lengths([5, 7])), (12, 8), "Export with a dense batch"),
    ],
)
def test_what_would_fix_the_number_of_points_is_refused(create, shape, message):
    layer = Chain(lambda layer, x: layer(x), create()).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(layer, (torch.randn(shape),), dynamic_shapes=(({len(shape) - 2: Dim("N")},),), verbose=False)


def in_a_pack(packing):
    return Chain(lambda layer, x: layer(x, packing), nn.SelfCorrelation(8))
