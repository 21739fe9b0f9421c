"""The real compiler, which unlike `aot_eager` holds the ops to the strides and dtypes that they declare."""

import shutil

import pytest
import torch

from tests.layers import LAYERS, Chain
from tests.support import DEVICE


@pytest.mark.skipif(DEVICE.type == "cpu" and not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_one_graph_trains_on_clouds_of_any_size():
    pooling, mixing = LAYERS["SupertokenAttention, hard"], LAYERS["XCA"]
    layers = Chain(lambda first, second, x: second(x + first(x)), pooling.build(), mixing.build())

    def step(run, inputs):
        out = run(*inputs)
        return out, torch.autograd.grad(out.square().sum(), layers.parameters())

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for points, stance in [(11, "default"), (23, "fail_on_recompile")]:
        inputs = pooling.inputs(batch=5, points=points)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, inputs), step(layers, inputs), rtol=1e-4, atol=1e-5)
