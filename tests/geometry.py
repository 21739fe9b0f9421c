"""What the geometry tests share."""

import contextlib
from unittest import mock

import pytest
import torch

from pointattn import use_backend
from tests.support import DEVICE

# Each backend changes its method with the size of a cloud. These settings bring every method down to small ones,
# except those of the CPU kernels, which are fast enough to be tested on large clouds.
PATHS = {
    "reference": {},
    "torch": {},
    "torch-accelerator": {"torch.Tensor.is_cpu": False, "pointattn.fallback.host.can_help": lambda xyz: False},
    "torch-host": {
        "pointattn.fallback.host.can_help": lambda xyz: True,
        "pointattn.fallback.search._DEVICE_POINTS": 0,
        "pointattn.fallback.sampling._DEVICE_SAMPLES": 0,
    },
    "numba": {},
    "triton": {},
    "triton-indexed": {
        "pointattn.kernels.gpu.search._KNN_SCAN_POINTS": 0,
        "pointattn.kernels.gpu.search._BALL_SCAN_POINTS": 0,
        "pointattn.kernels.gpu.sampling._WARPS": {},
        "pointattn.kernels.gpu.sampling._CELL_BLOCK": 64,
    },
}
FAST_PATHS = [name for name in PATHS if name != "reference"]


@contextlib.contextmanager
def on_path(name):
    backend = name.split("-")[0]
    if backend == "triton":
        pytest.importorskip("triton")
    if backend == "numba" and DEVICE.type != "cpu":
        pytest.skip("the tests' tensors are on the GPU; set CUDA_VISIBLE_DEVICES= to test the CPU kernels")
    with contextlib.ExitStack() as stack, use_backend(backend):
        for target, value in PATHS[name].items():
            stack.enter_context(mock.patch(target, value))
        yield


def assert_matches_reference(call, **tolerances):
    actual = call()
    with use_backend("reference"):
        torch.testing.assert_close(actual, call(), equal_nan=True, **tolerances)
    return actual


def on_x(*values, dtype=torch.float32):
    """One cloud on the x axis."""
    return torch.nn.functional.pad(torch.tensor(values, dtype=dtype, device=DEVICE)[None, :, None], (0, 2))


def lattice(*shape, side=16, dims=3):
    """Points whose distances are exact in float32, with many ties and copies, so that backends must agree fully."""
    return torch.randint(side, (*shape, dims), device=DEVICE) / side
