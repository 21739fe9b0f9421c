"""Inputs at which a dtype's range or rounding would show."""

import pytest
import torch

from pointattn import functional as F
from pointattn import use_backend
from tests import parity
from tests.attention import MIXES, SMALL, every_operator, randn
from tests.parity import OPERATORS, Sizes, assert_parity, largest
from tests.support import DEVICE


def test_float32_is_not_run_as_tf32(backend):
    q, v = torch.zeros(1, 40, 1, 16, device=DEVICE), torch.full((1, 40, 1, 16), 1 + 2**-12, device=DEVICE)
    k = randn(1, 40, 1, 16)
    for out in (F.supertoken_pool(q, k, v, eps=0)[0], *(mix(q, k, v) for mix in MIXES.values())):
        torch.testing.assert_close(out, v, atol=1e-6, rtol=0)


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "ieee"


@pytest.mark.usefixtures("tf32")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("name", ["point", "channel", "soft pooling", "hard pooling"])
def test_tf32_rounds_to_the_nearest(backend, name):
    zeros = torch.zeros(1, 32, 1, 16, device=DEVICE)
    # Three quarters of the way from 1 to the next number in TF32.
    assert MIXES[name](zeros, zeros, zeros + 1 + 3 * 2**-12).unique().tolist() == [1 + 2**-10]


@every_operator
@pytest.mark.parametrize(("values", "upstream"), [(1e-15, 1), (1e15, 1), (1, 1e-15), (1, 1e15), ((1, 1e6), 1)])
def test_float32_range(backend, operator, values, upstream):
    problem = OPERATORS[operator](SMALL)
    factor = torch.tensor(values).view(-1, 1, 1, 1)
    problem = problem.with_inputs(**{name: problem.inputs[name] * factor for name in {"v", "z"} & set(problem.inputs)})
    results = problem.to(torch.float32).run(upstream)
    with use_backend("reference"):
        exact = problem.to(torch.float32).to(torch.float64).run(upstream)
    for name in results.keys() - {"dw", "dscale"}:  # those sum over the clouds
        for cloud in range(2):
            assert largest(results[name][cloud] - exact[name][cloud]) <= 1e-5 * largest(exact[name][cloud]), name


@pytest.mark.parametrize("operator", ["point", "point with biases", "soft pooling", "offset"])
@pytest.mark.parametrize("size", [300, 1e5])
def test_huge_float32_scores_get_the_same_weights_in_every_pass(backend, operator, size):
    if backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("NumPy rounds a product by its shape, which tensor cores do not")
    problem = OPERATORS[operator](Sizes(points=128, queries=128, clouds=1, heads=1, dim=32))
    scaled = {name: size * x for name, x in problem.inputs.items() if name in ("q", "k", "tokens")}
    problem = problem.with_inputs(**scaled).to(torch.float32)
    results = problem.run()
    with use_backend("reference"):
        expected = problem.run()
    for name in results.keys() & {"out", "pooled", "spread", "dv", "dz"}:
        torch.testing.assert_close(results[name], expected[name], msg=name)


@pytest.mark.parametrize("unit_norm", [False, True])
def test_float16_channel_sums_do_not_overflow(backend, unit_norm):
    ones = torch.ones(1, 70_000, 1, 8, dtype=torch.float16, device=DEVICE)
    assert F.channel_attention(ones, ones, ones, unit_norm=unit_norm).eq(1).all()


def test_the_reference_keeps_channel_sums_out_of_autocast():
    ones = torch.ones(1, 70_000, 1, 8, device=DEVICE)
    with use_backend("reference"), torch.autocast(DEVICE.type, torch.float16):
        assert F.channel_attention(ones, ones, ones).eq(1).all()


@pytest.mark.parametrize("name", ["point", "weighted, sum", "soft pooling", "hard pooling"])
def test_float16_sums_over_the_points_do_not_overflow(backend, name):
    zeros = torch.zeros(1, 700, 1, 8, dtype=torch.float16, device=DEVICE)
    assert MIXES[name](zeros[:, :2], zeros, zeros + 1000).eq(1000).all()


def test_float16_channel_gradients_do_not_underflow(backend):
    problem = parity.channel(Sizes(points=50, clouds=1, heads=1), unit_norm=True)
    problem = problem.with_inputs(q=problem.inputs["q"] * 2000, k=problem.inputs["k"] * 2000)
    assert_parity(problem, torch.float16, input_size=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("score", "expected"), [(-15, 0.9984), (-21, 0.6026), (-200, 0)])
def test_offset_attention_keeps_its_eps(backend, dtype, score, expected):
    ones = torch.ones(1, 2, 1, 1, dtype=dtype, device=DEVICE)
    k = torch.tensor([0, score]).to(ones).view(1, 2, 1, 1)
    tolerance = max(1e-4, torch.finfo(dtype).eps)
    assert F.offset_attention(ones, k, ones).flatten().tolist() == pytest.approx([1, expected], abs=tolerance)


def test_the_printed_reconstruction_keeps_what_tells_points_apart(backend):
    inputs = parity.weighted(Sizes(points=700, queries=8, clouds=1, heads=1), "softmax").inputs
    z = torch.randint(-8, 9, (1, 4, 1, 16)).float()
    problem = parity.weighted(SMALL, "softmax").with_inputs(**inputs | {"z": torch.cat([z, -z], dim=1)})
    single = problem.to(torch.float32)
    with use_backend("reference"):
        exact = problem.function(**single.to(torch.float64).inputs)["spread"]
    # The tokens' mean is exactly 0, so the whole result is the part that varies.
    assert largest(problem.function(**single.inputs)["spread"] - exact) < 1e-5 * largest(exact)


@every_operator
@pytest.mark.parametrize(
    ("kind", "dtype", "queries"),
    [("relu", torch.float32, 24), ("from 0 to 1", torch.float16, 70), ("projected", torch.bfloat16, 24)],
    ids=str,
)
def test_features_with_a_mean(backend, operator, kind, dtype, queries):
    problem = OPERATORS[operator](Sizes(points=100, queries=queries, clouds=1, heads=1, dim=32))
    assert_parity(parity.with_mean(problem, kind), dtype)


@pytest.mark.parametrize("name", ["weighted, sum", "weighted, softmax", "soft pooling"])
@pytest.mark.parametrize("kind", parity.MEANS)
def test_spreading_tokens_that_were_just_gathered(backend, name, kind):
    # Such tokens are averages over many points, so they hardly differ.
    inputs = Sizes(points=128, queries=32, clouds=1, heads=1, dim=32).attention_inputs(position=False)
    problem = parity.Problem(lambda q, k, v: {"out": MIXES[name](q, k, v)}, inputs)
    assert_parity(parity.with_mean(problem, kind), torch.bfloat16)


@pytest.mark.parametrize("name", ["point", "weighted, sum", "weighted, softmax", "soft pooling"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_raw_intensities_as_features_stay_finite(backend, name, dtype):
    raw = 65_535 * torch.rand(1, 64, 1, 4)
    inputs = {feature: torch.nn.Linear(4, 32)(raw).detach() for feature in "qkv"}
    results = parity.Problem(lambda q, k, v: {"out": MIXES[name](q[:, :32], k, v)}, inputs).to(dtype).run()
    assert [key for key, result in results.items() if not result.isfinite().all()] == []


@pytest.mark.parametrize("position", [False, True])
def test_huge_16_bit_scores_get_the_same_weights_in_every_pass(backend, position):
    # Every product is exact, and each query's largest score stands alone. So its key's value takes all its gradient.
    problem = parity.point(Sizes(points=16, queries=70, clouds=1, heads=1), position)
    k = 2.0**16 * torch.eye(16)[None, :, None]
    q = k[:, torch.arange(70) % 16] * (1 + torch.rand(1, 70, 1, 1))
    problem = problem.with_inputs(q=q, k=k).to(torch.bfloat16)
    with use_backend("reference"):
        exact = problem.to(torch.float64).run()
    torch.testing.assert_close(problem.run()["dv"], exact["dv"].bfloat16())


def test_positions_far_from_the_origin(backend):
    problem = parity.point(SMALL, position=True)
    assert_parity(problem.with_inputs(u=problem.inputs["u"] + 4096, t=problem.inputs["t"] + 4096), input_size=8)


@pytest.mark.parametrize("points", [64, 600], ids=["whole", "split"])
def test_rounding_the_output_does_not_reach_the_position_gradients(backend, points):
    problem = parity.point(Sizes(points, queries=8, clouds=1, heads=1), position=True)
    # An offset common to all values changes no score's gradient, but makes the output's rounding coarse.
    problem = problem.with_inputs(v=problem.inputs["v"] + 20, q=0 * problem.inputs["q"], w=torch.full((3,), 1e-6))
    problem = problem.to(torch.bfloat16)
    results = problem.run()
    with use_backend("reference"):
        exact = problem.to(torch.float64).run()
    for name in ("du", "dt", "dw"):
        assert largest(results[name] - exact[name]) < 0.02 * largest(exact[name]), name
