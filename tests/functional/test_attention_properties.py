"""What must hold for every attention operator at any shape."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.parity import OPERATORS, Sizes
from tests.support import DTYPES

every_operator = pytest.mark.parametrize("operator", OPERATORS)
few = settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
PER_POINT = {"k", "v", "t", "keep", "spread"}

shapes = st.builds(
    Sizes,
    points=st.lists(st.integers(2, 70), min_size=2, max_size=3),
    queries=st.integers(1, 9),
    clouds=st.just(1),
    heads=st.integers(1, 2),
    value_dim=st.none() | st.integers(1, 50),
    dim=st.integers(2, 50),
    hidden=st.integers(1, 4),
)


def outputs(problem):
    return problem.function(**problem.inputs)


def follows_points(operator, name):
    is_self_attention = operator.startswith(("offset", "channel")) and name in ("q", "out")
    return name in PER_POINT or is_self_attention or (operator.startswith("point") and name == "bias")


def one_cloud(operator, tensors, lengths, cloud):
    def pick(name, x):
        if follows_points(operator, name):
            return x.split(lengths)[cloud][None]
        return x if name in ("w", "scale") else x[cloud, None]

    return {name: pick(name, x) for name, x in tensors.items()}


@every_operator
@few
@given(sizes=shapes, dtype=st.sampled_from(DTYPES))
def test_a_pack_equals_its_clouds_one_by_one(backend, operator, sizes, dtype):
    packed = OPERATORS[operator](sizes).to(dtype)
    together = outputs(packed)
    for cloud, length in enumerate(sizes.points):
        alone = OPERATORS[operator](sizes._replace(points=length, clouds=1))
        alone = alone.with_inputs(**one_cloud(operator, packed.inputs, sizes.points, cloud))
        rounding = max(1e-5, 4 * torch.finfo(dtype).eps)
        expected = one_cloud(operator, together, sizes.points, cloud)
        torch.testing.assert_close(outputs(alone), expected, atol=rounding, rtol=rounding)


@every_operator
@few
@given(sizes=shapes)
def test_permuting_the_points_permutes_the_result(backend, operator, sizes):
    sizes = sizes._replace(points=sizes.points[0], clouds=1)
    problem, order = OPERATORS[operator](sizes).to(torch.float32), torch.randperm(sizes.points)

    def permuted(tensors):
        return {name: x[:, order] if follows_points(operator, name) else x for name, x in tensors.items()}

    actual = outputs(problem.with_inputs(**permuted(problem.inputs)))
    torch.testing.assert_close(actual, permuted(outputs(problem)), atol=2e-5, rtol=2e-5)


@every_operator
def test_nan_stays_in_its_cloud(backend, operator):
    lengths = [5, 20, 7]
    problem = OPERATORS[operator](Sizes(points=lengths, queries=4, heads=1)).to(torch.float32)
    clean = problem.run()
    for name in problem.inputs.keys() & PER_POINT:
        problem.inputs[name][[5, 24]] = torch.nan
    spoiled = problem.run()
    for name in clean.keys() - {"dw", "dscale"}:
        key = name.removeprefix("d")
        for cloud in (0, 2):
            pair = (one_cloud(operator, {key: results[name]}, lengths, cloud)[key] for results in (spoiled, clean))
            assert torch.equal(*pair), name
    assert any(result.isnan().any() for result in spoiled.values())


@every_operator
def test_results_repeat_bit_for_bit(backend, operator):
    sizes = Sizes(points=150 if operator == "offset" else 600, queries=5, clouds=1, heads=1)
    problem = OPERATORS[operator](sizes).to(torch.float32)
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(problem.run(), problem.run(), atol=0, rtol=0)


@every_operator
@pytest.mark.parametrize("backend", ["torch", "numba"], indirect=True)
def test_no_tensor_grows_with_queries_times_points(backend, operator, monkeypatch):
    monkeypatch.setattr("pointattn.ops.operator.is_intercepted", lambda _: False)  # to see inside the ops
    monkeypatch.setattr("pointattn.kernels.cpu.threads.available", lambda: 1)  # each thread has scratch of its own
    queries, sizes = 4096 if operator == "offset" else 2048, []  # offset attention is among the points

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.extend(x.nbytes // 4 for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    problem = OPERATORS[operator](Sizes(points=4096, queries=queries, clouds=1, heads=1)).to(torch.float32)
    with Watch():
        problem.run()
    assert 4096 * 16 <= max(sizes) <= 4096 * queries // 16
