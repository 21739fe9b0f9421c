"""Apple's GPUs have no float64, and run the PyTorch fallback. Here a dispatch mode stands in for one."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pointattn import Packing, use_backend
from pointattn import functional as F
from tests.attention import every_operator
from tests.layers import LAYERS
from tests.models.tiny import VARIANTS, tiny
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE


class RefuseFloat64(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op)
        result = op(*args, **kwargs or {})
        if any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in tree_leaves((args, kwargs, result))):
            raise TypeError(f"{op} uses float64")
        return result


@pytest.fixture
def like_apple(monkeypatch):
    # A mode sees a registered op as one call. Without this, it would miss all that the fallback does inside.
    monkeypatch.setattr("pointattn.torch_internals.has_dispatch_mode", lambda: False)

    @contextmanager
    def enter():
        with use_backend("torch"), RefuseFloat64() as mode:
            yield
        assert mode.seen
        assert [op for op in mode.seen if op.namespace == "pointattn"] == []

    return enter


def step(out):
    sum(x.square().sum() for x in tree_leaves(out)).backward()


def test_the_mode_refuses_float64(like_apple):
    with pytest.raises(TypeError, match="uses float64"), like_apple():
        torch.ones(1).double()


@every_operator
@pytest.mark.parametrize("sizes", [Sizes(7, 3), Sizes([5, 0, 4], [2, 3, 0])], ids=["dense", "packed"])
def test_attention_functions(like_apple, operator, sizes):
    problem = OPERATORS[operator](sizes).to(torch.float32)
    with like_apple():
        step(problem.function(**{name: x.requires_grad_() for name, x in problem.inputs.items()}))


def test_geometry_of_packs(like_apple):
    xyz, packing = torch.randn(12, 3, device=DEVICE, requires_grad=True), Packing.from_lengths([5, 7])
    with like_apple():
        F.ball_query(xyz, xyz, 1.0, 3, packing=packing)
        F.farthest_point_sample(xyz, 3, packing=packing)
        step([F.chamfer_distance(xyz, xyz + 1, packing=packing), F.interpolate(xyz, xyz, xyz + 1, packing=packing)])


@pytest.mark.parametrize("name", LAYERS)
def test_layers(like_apple, nothing_is_small, monkeypatch, name):
    monkeypatch.setattr("pointattn.functional.channel._GRAM_MIN_ELEMENTS", {})
    layer, inputs = LAYERS[name].build(), LAYERS[name].inputs(points=32)
    with like_apple():
        step(layer(*(x.requires_grad_() for x in inputs)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_networks_train_on_packs(like_apple, variant):
    net, xyz = tiny(variant), torch.randn(40, 3, device=DEVICE)
    with like_apple():
        step(net(xyz, packing=Packing.from_lengths([9, 31])))


@pytest.mark.parametrize("variant", [variant for variant, (name, _) in VARIANTS.items() if variant in name])
def test_networks_lose_nothing_of_float32_survey_coordinates(like_apple, variant):
    net, near = tiny(variant).eval(), torch.randint(0, 60, (1, 64, 3), device=DEVICE) / 2
    far = near + torch.tensor([537_000, 4_841_948, 300], device=DEVICE)  # float32 holds these half metres exactly
    with like_apple():
        logits = net(far)
    torch.testing.assert_close(logits, net(near.double()))
