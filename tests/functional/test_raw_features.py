"""Raw intensities through a linear layer give scores of up to a billion, and a softmax that is one-hot."""

import pytest
import torch

from pointattn import use_backend
from tests.attention import MIXES, every_mix
from tests.parity import Problem, largest


def on_raw_features(name, top, dtype=torch.float32):
    raw = top * torch.rand(1, 100, 1, 4)
    inputs = {feature: torch.nn.Linear(4, 32)(raw).detach() for feature in "qkv"}
    queries = 100 if name in ("channel", "offset") else 32
    return Problem(lambda q, k, v: {"out": MIXES[name](q[:, :queries], k, v)}, inputs).to(dtype)


@every_mix
@pytest.mark.parametrize("backend_name", ["auto", "torch", "reference"])
@pytest.mark.parametrize("top", [4095, 65_535])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_result_is_finite(name, backend_name, top, dtype):
    with use_backend(backend_name):
        results = on_raw_features(name, top, dtype).run()
    assert [key for key, result in results.items() if not result.isfinite().all()] == []


@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
@pytest.mark.parametrize("name", ["point", "soft pooling"])
def test_a_one_hot_softmax_gives_its_scores_no_gradient(backend, name):
    results = on_raw_features(name, 65_535).run()
    assert largest(results["dq"]) == largest(results["dk"]) == 0
