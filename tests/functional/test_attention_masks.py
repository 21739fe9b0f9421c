"""Keys and tokens that get no weight: masked, unused, outscored, or a tile's padding."""

import pytest
import torch

from pointattn import functional as F
from tests import parity
from tests.attention import SMALL, every_operator, randn
from tests.parity import OPERATORS, Sizes, assert_parity, largest
from tests.support import DEVICE, DTYPES


@pytest.mark.parametrize("points", [9, 1100], ids=["whole", "split"])
def test_a_cloud_with_every_key_masked_gives_zeros(backend, points):
    problem = parity.point(SMALL._replace(points=points), position=True, key_bias="shared")
    problem.inputs["bias"][0] = -torch.inf
    results = assert_parity(problem)
    for name in ("out", "dq", "dk", "dv", "du", "dt", "dbias"):
        assert not results[name][0].any(), name
        assert results[name][1].any(), name


@pytest.mark.parametrize("normalize", ["softmax", "sum"])
def test_all_decision_scores_zero(backend, normalize):
    problem = parity.weighted(SMALL, normalize, position=False)
    problem.inputs["keep"].zero_()
    out = assert_parity(problem)["out"]
    torch.testing.assert_close(out.cpu(), problem.inputs["v"].mean(1, keepdim=True).expand_as(out))


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("tokens", [6, 140])
def test_a_supertoken_that_nobody_picks(backend, hard, tokens):
    problem = parity.pooling(SMALL._replace(queries=tokens), hard)
    problem.inputs["bias"][:, 0] = -torch.inf
    results = assert_parity(problem)
    assert not results["pooled"][:, 0].any()
    assert not results["mass"][:, 0].any()


@pytest.mark.parametrize("unmasked", [299, 0])
def test_masked_leading_or_trailing_tiles(backend, unmasked):
    q, k, v = randn(1, 3, 1, 16), randn(1, 300, 1, 16), randn(1, 300, 1, 16)
    bias = torch.full((1, 300), -torch.inf, device=DEVICE)
    bias[0, unmasked] = 0
    torch.testing.assert_close(F.point_attention(q, k, v, key_bias=bias), v[:, [unmasked] * 3])


@pytest.mark.parametrize("operator", ["point with biases", "soft pooling", "hard pooling"])
@pytest.mark.parametrize("masked", [slice(298), slice(2, 300)], ids=["leading", "trailing"])
def test_gradients_through_masked_tiles(backend, operator, masked):
    many = "points" if operator.startswith("point") else "queries"
    problem = OPERATORS[operator](SMALL._replace(clouds=1, **{many: 300}))
    problem.inputs["bias"][:, masked] = -torch.inf
    assert_parity(problem)


@pytest.mark.parametrize("tokens", [6, 140])
def test_a_mass_whose_inverse_overflows_pools_to_zero(backend, tokens):
    bias = torch.zeros(tokens, 1, device=DEVICE)
    bias[0] = -95
    z, k = randn(tokens, 1, 16).requires_grad_(), 0.01 * randn(1, 20, 1, 16)
    pooled, _ = F.supertoken_pool(z, k, k, token_bias=bias, eps=0)
    assert not pooled[:, 0].any()
    assert torch.autograd.grad(pooled.sum(), z)[0].isfinite().all()


def test_huge_values_behind_a_mask_cost_no_accuracy(backend):
    problem = parity.point(SMALL, key_bias="shared")
    problem.inputs["bias"][:, 10:] = -torch.inf
    problem.inputs["k"][:, 10:] = problem.inputs["v"][:, 10:] = 1e15
    assert_parity(problem, input_size=8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_key_with_a_very_low_score(backend, dtype):
    problem = parity.point(Sizes(points=1, queries=3, clouds=1, heads=1))
    problem.inputs["q"].fill_(5)
    problem.inputs["k"].fill_(-5)
    results = problem.to(dtype).run()
    torch.testing.assert_close(results["out"].cpu(), problem.inputs["v"].to(dtype).expand(1, 3, 1, 16))
    assert max(largest(results["dq"]), largest(results["dk"])) < 1e-4


@every_operator
def test_padding_does_not_outscore_very_low_scores(backend, operator):
    problem = OPERATORS[operator](Sizes(points=3, queries=3, clouds=1, heads=1))
    problem.inputs["tokens" if "pooling" in operator else "q"].fill_(5)
    problem.inputs["k"].fill_(-5)
    assert_parity(problem, input_size=100)  # the scores are -100, and carry roundings of that size
    for dtype in (torch.bfloat16, torch.float16):
        assert all(result.isfinite().all() for result in problem.to(dtype).run().values())


@pytest.mark.parametrize("constant", [-200.0, 200.0])
def test_a_constant_key_bias_changes_nothing(backend, constant):
    problem = parity.point(SMALL._replace(points=65), key_bias="shared")
    plain = problem.with_inputs(bias=torch.zeros(2, 65)).to(torch.float32).run()
    shifted = problem.with_inputs(bias=torch.full((2, 65), constant)).to(torch.float32).run()
    torch.testing.assert_close(shifted, plain, atol=200 * torch.finfo().eps, rtol=0)


def test_a_finite_mask_on_every_key_keeps_the_weights_normalised(backend):
    problem = parity.point(SMALL, key_bias="shared").with_inputs(bias=torch.full((2, 20), -1e9))
    ones = problem.with_inputs(bias=torch.zeros(2, 20), q=torch.zeros(2, 6, 1, 16))
    torch.testing.assert_close(problem.to(torch.float32).run()["dv"], ones.to(torch.float32).run()["dv"])


def test_unused_keys_of_a_pack_get_zero_gradients(backend):
    results = assert_parity(parity.point(Sizes(points=[3, 5, 0, 1], queries=[0, 5, 0, 1]), position=True))
    assert not any(results[name][:3].any() for name in ("dk", "dv", "dt"))
