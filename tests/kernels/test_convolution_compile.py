"""What the compiler makes of the convolution's GPU kernels. As a script, it prints that for a compute capability."""

import json
import os
import sys

import pytest
import torch

from pointattn import functional as F
from pointattn import nn, use_backend
from tests.support import run_python

pytest.importorskip("triton")

from pointattn.kernels.gpu import device, offline

EVERYTHING = bool(os.environ.get("POINTATTN_COMPILE_ALL"))
LAYERS = [(torch.bfloat16, 256, 256, 3)]
if EVERYTHING:
    SHAPES = [(6, 32, 5), (32, 32, 3), (64, 64, 3), (252, 252, 3), (512, 512, 3)]
    LAYERS = [(dtype, *shape) for dtype in (torch.bfloat16, torch.float32) for shape in SHAPES]


def compile_for(capability):
    with offline.compiling_for(capability) as kernels, use_backend("triton"):
        counts = []
        for points in (20_000, 20_001):
            for dtype, inputs, outputs, size in LAYERS:
                x = torch.empty(1, points, inputs, dtype=dtype, requires_grad=True)
                with use_backend("torch"):
                    table = F.neighbor_table(torch.zeros(1, points, 3, dtype=torch.int32), size)
                out = nn.SubmanifoldConv3d(inputs, outputs, size).to(dtype)(x, table)
                out.backward(torch.empty_like(out))
            counts.append(len({kernel.hash for kernel in kernels}))
        F.neighbor_table(torch.zeros(1, 2, 3, dtype=torch.int32), 3)
    unique = {kernel.hash: kernel for kernel in kernels}.values()
    return counts, [(kernel.name, offline.is_serialised(kernel), *offline.footprint(kernel)) for kernel in unique]


@pytest.mark.parametrize("capability", device.SHARED_BYTES if EVERYTHING else [90])
def test_kernels_compile_once_and_fit(capability):
    counts, kernels = json.loads(run_python("-m", "tests.kernels.test_convolution_compile", str(capability)))
    assert counts[0] == counts[1]
    assert len({name for name, *_ in kernels}) == 4
    for name, is_serialised, shared_bytes, _, spilled_bytes in kernels:
        assert not is_serialised, name
        assert shared_bytes <= device.SHARED_BYTES[capability], name
        assert spilled_bytes <= 64, name


if __name__ == "__main__":
    print(json.dumps(compile_for(int(sys.argv[1]))))
