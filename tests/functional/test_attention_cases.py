"""Inputs of the kinds that have broken other attention kernels."""

import functools

import pytest
import torch

from pointattn import Packing, Position, use_backend
from pointattn import functional as F
from tests import parity
from tests.parity import OPERATORS, Sizes, assert_parity, largest
from tests.support import DEVICE, DTYPES, far_apart_rows

every_operator = pytest.mark.parametrize("operator", OPERATORS)
SMALL = Sizes(points=20, queries=6, clouds=2, heads=1)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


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


def scattered(x, layout):
    """The same numbers, elsewhere in memory."""
    if layout == "sliced":
        return torch.stack([x + 1, x, x + 2], dim=-1 if x.ndim < 4 else 2).select(-1 if x.ndim < 4 else 2, 1)
    if layout == "reversed axes":
        order = tuple(reversed(range(x.ndim)))
        return x.permute(order).contiguous().permute(order)
    return torch.nn.functional.pad(x, (1, 2))[..., 1:-2]


@every_operator
@pytest.mark.parametrize("layout", ["sliced", "reversed axes", "misaligned"])
def test_strides(backend, operator, layout):
    problem = OPERATORS[operator](SMALL._replace(clouds=2, heads=2)).to(torch.float32)
    moved = problem.with_inputs(**{name: scattered(x, layout) for name, x in problem.inputs.items()})
    assert not moved.inputs["k"].is_contiguous()
    assert_parity(moved)


def gather_and_spread(q, k, v, scale=None, normalize="sum"):
    out, wca_map = F.weighted_cross_attention(q, k, v, k[..., 0, 0].sigmoid(), scale=scale)
    return F.reconstruct_tokens(wca_map, out, normalize=normalize)


def pool_and_unpool(q, k, v, scale=None, hard=False):
    pooled, assignment = F.supertoken_pool(q, k, v, hard=hard, scale=scale, eps=0)
    return F.supertoken_unpool(assignment, pooled)


# Each takes q, k and v alike, and gives a convex mix of v.
MIXES = {
    "point": F.point_attention,
    "channel": F.channel_attention,
    "offset": F.offset_attention,
    "weighted, sum": gather_and_spread,
    "weighted, softmax": functools.partial(gather_and_spread, normalize="softmax"),
    "soft pooling": pool_and_unpool,
    "hard pooling": functools.partial(pool_and_unpool, hard=True),
}
every_mix = pytest.mark.parametrize("name", MIXES)


@pytest.mark.parametrize("function", [F.point_attention, F.channel_attention, F.offset_attention, F.supertoken_pool])
def test_one_tensor_three_times_with_an_expanded_gradient(backend, function):
    def summed(x):
        result = function(x, x, x, scale=0.25)
        return {"sum": (result[0] if isinstance(result, tuple) else result).sum(dim=(1, 3))}

    assert_parity(parity.Problem(summed, {"x": torch.randn(2, 19, 2, 16)}))


@every_mix
def test_one_tensor_three_times_equals_three_copies(backend, name):
    x = randn(2, 19, 2, 16).requires_grad_()
    out, from_copies = MIXES[name](x, x, x, scale=0.25), MIXES[name](x.clone(), x.clone(), x.clone(), scale=0.25)
    torch.testing.assert_close(out, from_copies)
    expected = torch.autograd.grad(from_copies, x, torch.ones_like(out))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


def test_float32_is_not_run_as_tf32(backend):
    q, v = torch.zeros(1, 40, 1, 16, device=DEVICE), torch.full((1, 40, 1, 16), 1 + 2**-12, device=DEVICE)
    k = randn(1, 40, 1, 16)
    for out in (F.supertoken_pool(q, k, v, eps=0)[0], *(mix(q, k, v) for mix in MIXES.values())):
        torch.testing.assert_close(out, v, atol=1e-6, rtol=0)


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


def test_unused_keys_of_a_pack_get_zero_gradients(backend):
    results = assert_parity(parity.point(Sizes(points=[3, 5, 0, 1], queries=[0, 5, 0, 1]), position=True))
    assert not any(results[name][:3].any() for name in ("dk", "dv", "dt"))


@every_mix
def test_offsets_beyond_32_bits(backend, name):
    far = far_apart_rows(2049, 16)[None, :, None].copy_(randn(1, 2049, 1, 16))
    if name == "offset":  # quadratic, so take a few rows that span as much
        far = far[:, ::64]

    def step(x):
        x.requires_grad_()
        out = MIXES[name](x if name in ("channel", "offset") else x[:, :5], x, x)
        return out, torch.autograd.grad(out, x, x.detach()[:, : out.shape[1]])

    torch.testing.assert_close(step(far.contiguous()), step(far))


@every_operator
def test_more_clouds_than_a_grid_axis_holds(backend, operator):
    if backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("the interpreter has no grid limit, and would take hours")
    sizes = Sizes(points=16, queries=4, clouds=33_000, heads=2, dim=4)
    problem = OPERATORS[operator](sizes).to(torch.float32)

    def last_half(first):
        inputs = {name: (x[first:] if len(x) == 33_000 else x).requires_grad_() for name, x in problem.inputs.items()}
        outputs = list(problem.function(**inputs).values())
        gradients = torch.autograd.grad(outputs, [inputs["k"], inputs["v"]], [y.detach() for y in outputs])
        return [y[-16_500:] for y in (*outputs, *gradients)]

    torch.testing.assert_close(last_half(0), last_half(16_500))


def test_the_printed_reconstruction_keeps_what_tells_points_apart(backend):
    inputs = parity.weighted(Sizes(points=700, queries=8, clouds=1, heads=1), "softmax").inputs
    z = torch.randint(-8, 9, (1, 4, 1, 16)).float()
    problem = parity.weighted(SMALL, "softmax").with_inputs(**inputs | {"z": torch.cat([z, -z], dim=1)})
    single = problem.to(torch.float32)
    with use_backend("reference"):
        exact = problem.function(**single.to(torch.float64).inputs)["spread"]
    # The tokens' mean is exactly 0, so the whole result is the part that varies.
    assert largest(problem.function(**single.inputs)["spread"] - exact) < 1e-5 * largest(exact)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [40, 150])
def test_hard_assignment_picks_a_largest_logit(backend, dtype, count):
    tokens, k = randn(1, count, 2, 16).to(dtype), randn(1, 70, 2, 16).to(dtype)
    logits = torch.einsum("bnhd,bshd->bnhs", k.double(), tokens.double())
    for hard in (True, False):
        index = F.supertoken_pool(tokens, k, k, hard=hard)[1].index()
        assert index.dtype == torch.int64
        assert largest(logits.amax(-1) - logits.gather(-1, index[..., None])[..., 0]) < 1e-5


@pytest.mark.parametrize("count", [3, 150])
def test_ties_go_to_the_lowest_token(backend, count):
    tokens, k = torch.ones(count, 1, 16, device=DEVICE), torch.ones(1, 9, 1, 16, device=DEVICE)
    tokens[0] = 0
    assert F.supertoken_pool(tokens, k, k, hard=True)[1].index().eq(1).all()


def test_positions_far_from_the_origin(backend):
    problem = parity.point(SMALL, position=True)
    assert_parity(problem.with_inputs(u=problem.inputs["u"] + 4096, t=problem.inputs["t"] + 4096), input_size=8)


def test_a_hidden_unit_at_its_kink_has_no_slope(backend):
    u, t = (torch.zeros(1, 5, 1, device=DEVICE, requires_grad=True) for _ in range(2))
    x = randn(1, 5, 1, 16)
    F.point_attention(x, x, x, position=Position(u, t, randn(1))).square().sum().backward()
    assert not u.grad.any()
    assert not t.grad.any()


@pytest.mark.parametrize("packed", [False, True])
def test_dense_matrices_reproduce_the_operators(backend, packed):
    q, k, v, keep = randn(2, 4, 2, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8), randn(2, 9)
    packing = Packing.from_lengths([9, 9]) if packed else None
    points = [x.flatten(0, 1) if packed else x for x in (k, v, keep)]
    out, wca_map = F.weighted_cross_attention(q, *points, packing=packing)
    pooled, assignment = F.supertoken_pool(q, *points[:2], eps=0, packing=packing)
    weights, shares = wca_map.dense(), assignment.dense()
    if packed:
        weights, shares = torch.stack(weights.split(9, dim=2)), torch.stack(shares.split(9, dim=1))
    torch.testing.assert_close(torch.einsum("bhsn,bnhd->bshd", weights, v), out)
    torch.testing.assert_close(shares.sum(2).mT, assignment.mass())
    torch.testing.assert_close(torch.einsum("bhns,bnhd->bshd", shares, v) / assignment.mass()[..., None], pooled)


def test_channel_dropout_matches_the_reference(backend):
    x = randn(2, 9, 2, 8)
    torch.manual_seed(1)
    dropped = F.channel_attention(x, x, x, dropout=0.5)
    torch.manual_seed(1)
    with use_backend("reference"):
        torch.testing.assert_close(dropped, F.channel_attention(x, x, x, dropout=0.5))
        assert not torch.allclose(dropped, F.channel_attention(x, x, x))


@pytest.mark.parametrize("points", [9, 1100], ids=["whole", "split"])
@pytest.mark.parametrize("side", ["u", "t"])
def test_nan_in_a_position_is_not_dropped(backend, points, side):
    problem = parity.point(SMALL._replace(points=points), position=True).to(torch.float32)
    problem.inputs[side][0, -1, 1] = torch.nan
    with use_backend("reference"):
        expected = problem.function(**problem.inputs)["out"].isnan()
    assert torch.equal(problem.function(**problem.inputs)["out"].isnan(), expected)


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
