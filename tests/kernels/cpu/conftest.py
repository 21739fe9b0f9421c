import pytest
import torch

from pointattn import use_backend


@pytest.fixture(autouse=True)
def _numba():
    if torch.cuda.is_available():
        pytest.skip("the tests' tensors are on the GPU; set CUDA_VISIBLE_DEVICES= to test the CPU kernels")
    with use_backend("numba"):
        yield


@pytest.fixture
def set_threads(monkeypatch):
    """Sets the kernels' threads alone, and lets even the least work use them all."""
    monkeypatch.setattr("pointattn.kernels.cpu.launch._WORK_PER_THREAD", 1)
    return lambda count: monkeypatch.setattr("pointattn.kernels.cpu.threads.available", lambda: count)
