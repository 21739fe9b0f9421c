import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

from pointattn import backend as choice
from pointattn import functional as F
from pointattn import use_backend
from tests.support import DEVICE, run_python

GPU = torch.device("cuda", 0)


def test_the_choice_nests_and_belongs_to_one_thread():
    seen = []
    with use_backend("torch"):
        with use_backend("reference"):
            thread = threading.Thread(target=lambda: seen.append(choice.current_backend()))
            thread.start()
            thread.join()
            seen.append(choice.current_backend())
        seen.append(choice.current_backend())
    assert [*seen, choice.current_backend()] == ["auto", "reference", "torch", "auto"]


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="auto, triton, numba, torch, reference; got 'cuda'"), use_backend("cuda"):
        pass


def test_without_triton_the_fallback_runs_and_warns_once():
    script = """
import sys, warnings
sys.modules["triton"] = None
import torch, pointattn
from pointattn import functional as F, models, nn
x = torch.ones(1, 4, 1, 8)
assert F.offset_attention(x, x, x).allclose(x)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        print(pointattn.backend.resolve_backend("auto", torch.device("cuda", 0), torch.float32)[0])
print(len(caught), caught[0].message)
try:
    with pointattn.use_backend("triton"):
        F.point_attention(x, x, x)
except RuntimeError as error:
    print(error)
"""
    first, second, warning, error = run_python("-c", script).splitlines()
    assert first == second == "torch"
    assert warning.startswith("1 pointattn is using its slower PyTorch fallback: Triton cannot be imported")
    assert error.startswith("the triton backend cannot run: Triton cannot be imported")


@pytest.mark.parametrize(("capability", "cause"), [(75, "sm_80 or newer"), (90, "Failed to find C compiler")])
def test_what_keeps_triton_from_starting_is_named(monkeypatch, capability, cause):
    device = pytest.importorskip("pointattn.kernels.gpu.device")

    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(device, "card", lambda _: device.Card(capability, 1))
    monkeypatch.setattr(device, "launch", launch)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(choice, "triton_obstacle", device.obstacle)
    choice._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match=cause):
        assert choice.resolve_backend("auto", GPU, torch.float32)[0] == "torch"
    with pytest.raises(RuntimeError, match=cause):
        choice.resolve_backend("triton", GPU, torch.float32)


@pytest.mark.parametrize(("capability", "expected"), [(75, "kernels.gpu"), (70, "kernels.gpu"), (61, "fallback")])
def test_geometry_runs_on_gpus_that_are_too_old_for_attention(monkeypatch, capability, expected):
    device = pytest.importorskip("pointattn.kernels.gpu.device")
    monkeypatch.setattr(device, "INTERPRETED", False)
    monkeypatch.setattr(device, "card", lambda _: device.Card(capability, 1))
    monkeypatch.setattr(device, "launch", lambda *_: None)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    monkeypatch.setattr(choice, "triton_obstacle", device.obstacle)
    tensor = SimpleNamespace(device=GPU, dtype=torch.float32, is_cuda=True)
    choice._warn_once.cache_clear()
    with warnings.catch_warnings(action="ignore" if expected == "fallback" else "error"):
        for family in ("sampling", "search", "grouping"):
            assert getattr(choice.implementation("auto", tensor), family).__name__ == f"pointattn.{expected}.{family}"
    with pytest.warns(RuntimeWarning, match="sm_80 or newer"):
        assert choice.implementation("auto", tensor).channel.__name__ == "pointattn.fallback.channel"
    with pytest.raises(RuntimeError, match="sm_80 or newer"):
        _ = choice.implementation("triton", tensor).attention


@pytest.mark.parametrize(
    ("dtype", "width", "cause"), [(torch.float64, 8, "float64"), (torch.float32, 300, "up to 256")]
)
def test_inputs_that_the_kernels_do_not_take_go_to_the_fallback(dtype, width, cause):
    x = torch.ones(1, 4, 1, width, dtype=dtype, device=DEVICE)
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(F.point_attention(x, x, x), x)
    with use_backend("triton"), pytest.raises(RuntimeError, match=cause):
        F.point_attention(x, x, x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    x = torch.randn(1, 40, 2, 16, device=GPU)
    with use_backend("triton"):
        torch.testing.assert_close(F.point_attention(*[x.to("cuda:1")] * 3).to(GPU), F.point_attention(x, x, x))
