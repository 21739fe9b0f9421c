import importlib.util
import math
import multiprocessing
import os
import sys

import pytest
import torch
from hypothesis import settings

from tests import interpreter

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if importlib.util.find_spec("triton"):
        interpreter.install()
if importlib.util.find_spec("triton"):
    # A replay would hide the changes that tests make to tiles and thresholds. Its own tests turn it on.
    importlib.import_module("pointattn.kernels.gpu.replay").CALLS_BEFORE_RECORDING = math.inf
# NVIDIA's containers turn TF32 on with this variable, which the tests' own subprocesses would inherit.
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
torch.set_float32_matmul_precision("highest")
# On a GPU the formulas' convolutions would otherwise be the less exact side of a comparison.
torch.backends.cudnn.allow_tf32 = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_buffers():
    """Fresh buffers hold NaN (or the largest integer), so that an element that nobody wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def nothing_is_small(monkeypatch):
    """Vector attention treats a test's few points as it would a large cloud."""
    monkeypatch.setattr("pointattn.nn.variants.vector._CPU_SMALL", 0)
    monkeypatch.setattr("pointattn.nn.variants.vector._GPU_SMALL", 0)


@pytest.fixture
def installed(monkeypatch):
    """The names that `compat.install()` returns. It is undone after the test."""
    from pointattn.compat.importer import PACKAGES, install

    process = multiprocessing.current_process()
    monkeypatch.setattr(process, "_config", dict(process._config))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = set(sys.modules)
    yield install()
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in PACKAGES:
            del sys.modules[name]


@pytest.fixture(params=["torch", "numba", "triton"])
def backend(request, poisoned_buffers):
    """Runs the test on the fallback and on both kinds of kernel. Without a GPU, Triton's are interpreted."""
    from pointattn import use_backend

    if request.param == "triton":
        pytest.importorskip("triton")
    if request.param == "numba" and torch.cuda.is_available():
        pytest.skip("the tests' tensors are on the GPU; set CUDA_VISIBLE_DEVICES= to test the CPU kernels")
    with use_backend(request.param):
        yield request.param
