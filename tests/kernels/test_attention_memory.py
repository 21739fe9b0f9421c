"""What a training step allocates on the kernels' path, at full size. Meta tensors stand in for an H100's."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pointattn import Position, use_backend
from pointattn import functional as F

device = pytest.importorskip("pointattn.kernels.gpu.device")


class PeakBytes(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.live, self.peak = {id(x.untyped_storage()): 0 for x in inputs}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def reconstructed(q, k, v, keep, position):
    tokens, wca_map = F.weighted_cross_attention(q, k, v, keep, position=position)
    return F.reconstruct_tokens(wca_map, tokens)


STEPS = {
    "point": lambda q, k, v, *_: F.point_attention(q, k, v),
    "point-bias": lambda q, k, v, _, position: F.point_attention(q, k, v, position=position),
    "wca": reconstructed,
    "pool-soft": lambda q, k, v, *_: F.supertoken_pool(q, k, v)[0],
    "pool-hard": lambda q, k, v, *_: F.supertoken_pool(q, k, v, hard=True)[0],
    "channel": lambda q, k, v, *_: F.channel_attention(q, k, v, unit_norm=True),
}
# Clouds, heads, queries, points and width.
SELF = [(16, 8, 1024, 1024, 40), (8, 4, 4096, 4096, 64), (1, 8, 524_288, 524_288, 32), (16, 4, 256, 256, 16)]
CROSS = [(16, 1, 1024, 4096, 128), (16, 1, 256, 4096, 128), (1, 4, 256, 262_144, 64), (1, 8, 64, 524_288, 32)]
CROSS += [(4, 4, 2048, 4096, 32), (1, 1, 500, 3000, 18), (2, 2, 32, 1000, 48)]
CASES = [(name, shape) for name in STEPS for shape in SELF + CROSS * (name != "channel")]


@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_scratch_is_at_most_twice_the_inputs(monkeypatch, name, shape, dtype):
    launches = []
    monkeypatch.setattr(device, "launch", lambda kernel, *_, **__: launches.append(kernel))
    monkeypatch.setattr(device, "card", lambda _: device.Card(capability=90, processors=132))
    monkeypatch.setattr("pointattn.backend.triton_obstacle", lambda *_: None)
    monkeypatch.setattr("pointattn.ops.operator.is_intercepted", lambda _: False)
    clouds, heads, queries, points, width = shape
    with torch.device("meta"):
        features = [torch.empty(clouds, rows, heads, width, dtype=dtype) for rows in (queries, points, points)]
        terms = [torch.empty(size) for size in [(clouds, points), (clouds, queries, 3), (clouds, points, 3), (3,)]]
    inputs = [x.requires_grad_() for x in features + terms]
    with use_backend("triton"), PeakBytes(inputs) as memory:
        out = STEPS[name](*features, terms[0], Position(*terms[1:]))
        gradients = torch.autograd.grad(out, inputs, torch.empty_like(out), allow_unused=True)
    input_bytes = sum(gradient.nbytes for gradient in gradients if gradient is not None)
    scratch = memory.peak - input_bytes - 2 * out.nbytes
    print(f"{len(launches)} launches, scratch {scratch / input_bytes:.2f}")
    assert 0 <= scratch <= 2 * input_bytes
