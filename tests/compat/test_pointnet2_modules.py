import torch

from pointattn.compat.pointnet2_ops import pointnet2_modules as modules
from tests.geometry import on_x
from tests.support import DEVICE


def passing_on(module):
    """Makes every convolution the identity."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.dirac_(layer.weight)
            torch.nn.init.zeros_(layer.bias)
    return module.to(DEVICE)


def test_checkpoints_have_the_keys_of_the_original():
    assert {name: x.shape[:2] for name, x in modules.PointnetSAModule([1, 5, 6]).named_parameters()} == {
        "mlps.0.0.weight": (5, 4), "mlps.0.1.weight": (5,), "mlps.0.1.bias": (5,),
        "mlps.0.3.weight": (6, 5), "mlps.0.4.weight": (6,), "mlps.0.4.bias": (6,),
    }  # fmt: skip
    assert list(modules.PointnetFPModule([1, 2, 3], bn=False).state_dict())[::2] == ["mlp.0.weight", "mlp.2.weight"]


def test_set_abstraction_pools_each_scale():
    xyz, features = on_x(0, 1, 3, 8), torch.tensor([[[1.0, 2, 9, 4]]], device=DEVICE)
    layer = passing_on(modules.PointnetSAModuleMSG(2, [2, 6], [3, 3], [[1, 4], [1, 4]], bn=False))
    centres, pooled = layer(xyz, features)
    assert torch.equal(centres, on_x(0, 8))
    assert pooled[0, [0, 3, 4, 7]].tolist() == [[1, 0], [2, 4], [3, 0], [9, 9]]
    centres, pooled = passing_on(modules.PointnetSAModule([1, 4], bn=False))(xyz, features)
    assert (centres, pooled.flatten().tolist()) == (None, [8, 0, 0, 9])


def test_propagation_puts_the_interpolated_features_first():
    layer, known = passing_on(modules.PointnetFPModule([2, 2], bn=False)), torch.tensor([[[4.0, 8]]], device=DEVICE)
    own = torch.full((1, 1, 1), 7.0, device=DEVICE)
    assert layer(on_x(1), on_x(0, 4), own, known).flatten().tolist() == [5, 7]
    assert layer(on_x(1), None, own, known[..., :1]).flatten().tolist() == [4, 7]
