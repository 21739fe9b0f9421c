"""The parity rule, and one random problem for each attention operator in any layout.

Against the reference in float64, the error of each output and gradient is at most twice that of the reference in the
test's dtype, plus a few roundings in float32 and, for 16 bits, one of the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from pointattn import Packing, Position, use_backend
from pointattn import functional as F
from tests.support import DEVICE

FEATURES = {"q", "k", "v", "tokens", "z", "x"}  # these take the test's dtype; the other inputs stay float32
FLOAT32_ROUNDINGS = 4
LARGEST_UPSTREAM = 2


class Problem(NamedTuple):
    function: Callable  # from the inputs, by name, to a dict of outputs
    inputs: dict

    def to(self, dtype):
        def narrow(name, x):
            return x.to(DEVICE, dtype if name in FEATURES or dtype == torch.float64 else torch.float32)

        return self._replace(inputs={name: narrow(name, x) for name, x in self.inputs.items()})

    def with_inputs(self, **inputs):
        return self._replace(inputs=self.inputs | inputs)

    def run(self, upstream=1.0):
        """Outputs and gradients by name. The upstream gradients are the same on every call, and exact in 16 bits."""
        inputs = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        outputs = self.function(**inputs)
        generator = torch.Generator().manual_seed(1)
        steps = [torch.randint(-64, 65, y.shape, generator=generator).to(y) for y in outputs.values()]
        seeds = [step * (upstream * LARGEST_UPSTREAM / 64) for step in steps]
        gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), seeds)
        results = outputs | {f"d{name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
        return {name: result.detach() for name, result in results.items()}


# From normal numbers to features that share a mean, as a network's do. The last ones differ least from their mean.
MEANS = {
    "relu": torch.relu,
    "from 0 to 1": torch.rand_like,
    "projected": lambda x: torch.nn.Linear(4, x.shape[-1])(torch.rand(*x.shape[:-1], 4)).detach(),
}


def with_mean(problem, kind):
    """The problem with features of one of MEANS. Whole numbers stay whole, as hard pooling needs them."""

    def replace(x):
        return (2 * MEANS[kind](x)).round() if x.equal(x.round()) else MEANS[kind](x)

    return problem.with_inputs(**{name: replace(x) for name, x in problem.inputs.items() if name in FEATURES})


def largest(x):
    return float(x.detach().abs().max()) if x.numel() else 0.0


def assert_parity(problem, dtype=torch.float32, upstream=1.0, input_size=None):
    """Checks the current backend, and returns its results.

    Even a result of exactly zero carries float32 roundings of `input_size`: by default the largest input
    times the largest upstream gradient.
    """
    problem = problem.to(dtype)
    results = problem.run(upstream)
    with use_backend("reference"):
        exact, plain = problem.to(torch.float64).run(upstream), problem.run(upstream)
    if input_size is None:
        input_size = LARGEST_UPSTREAM * max(largest(x[x.isfinite()]) for x in problem.inputs.values())
    points = max(math.prod(x.shape[:-1]) for x in problem.inputs.values())
    for name, result in results.items():
        assert (result.shape, result.dtype) == (plain[name].shape, plain[name].dtype), name
        # Over a handful of numbers the reference can be exact by luck. They are sums over all points, whose
        # roundings add up as a random walk.
        walk = math.sqrt(points) if result.numel() <= 16 else 1
        floor = FLOAT32_ROUNDINGS * torch.finfo().eps * (largest(exact[name]) / 2 + input_size * walk)
        floor += (dtype.itemsize == 2) * torch.finfo(dtype).eps / 2 * largest(exact[name])
        error, plain_error = largest(result - exact[name]), largest(plain[name] - exact[name])
        assert math.isfinite(plain_error), f"{name}: the reference overflowed, so the rule would allow anything"
        assert error <= 2 * plain_error + floor, f"{name}: error {error:.3g}, the reference's {plain_error:.3g}"
    return results


class Sizes(NamedTuple):
    """`points` and `queries` are a length shared by `clouds` dense clouds, or the list of lengths of a pack."""

    points: int | list = 37
    queries: int | list = 21
    clouds: int = 2
    heads: int = 2
    dim: int = 16
    value_dim: int | None = None
    hidden: int = 3

    def rows(self, lengths):
        if isinstance(lengths, list):
            return (sum(lengths),)
        return (len(self.points) if isinstance(self.points, list) else self.clouds, lengths)

    def features(self, lengths, values=False):
        return torch.randn(*self.rows(lengths), self.heads, (values and self.value_dim) or self.dim)

    def packings(self):
        sides = {"packing": self.points, "query_packing": self.queries}
        return {name: Packing.from_lengths(lengths) for name, lengths in sides.items() if isinstance(lengths, list)}

    def attention_inputs(self, position):
        inputs = {"q": self.features(self.queries), "k": self.features(self.points)}
        inputs["v"] = self.features(self.points, values=True)
        if position:
            inputs["u"] = torch.randn(*self.rows(self.queries), self.hidden)
            inputs["t"] = torch.randn(*self.rows(self.points), self.hidden)
            inputs["w"] = torch.randn(self.hidden)
        return inputs


def point(sizes, position=False, key_bias=None):
    packings = sizes.packings()

    def function(q, k, v, u=None, t=None, w=None, bias=None):
        factors = None if w is None else Position(u, t, w)
        return {"out": F.point_attention(q, k, v, position=factors, key_bias=bias, **packings)}

    inputs = sizes.attention_inputs(position)
    if key_bias:
        inputs["bias"] = torch.randn(inputs["k"].shape[: -1 if key_bias == "by head" else -2])
    return Problem(function, inputs)


def weighted(sizes, normalize, position=True):
    packings = sizes.packings()

    def function(q, k, v, keep, z, u=None, t=None, w=None):
        factors = None if w is None else Position(u, t, w)
        out, wca_map = F.weighted_cross_attention(q, k, v, keep, position=factors, **packings)
        return {"out": out, "spread": F.reconstruct_tokens(wca_map, z, normalize=normalize)}

    others = {"keep": torch.rand(sizes.rows(sizes.points)), "z": sizes.features(sizes.queries, values=True)}
    return Problem(function, sizes.attention_inputs(position) | others)


def pooling(sizes, hard=False, bias=True, shared=False):
    """The queries are the tokens. Hard problems have logits that no dtype rounds, so all pick the same token."""
    sizes = sizes._replace(queries=sizes.queries if isinstance(sizes.queries, int) else max(sizes.queries))
    packings = sizes.packings()
    scale = 2.0 ** -math.ceil(math.log2(sizes.dim) / 2) if hard else None

    def function(tokens, k, v, z, bias=None):
        pooled, assignment = F.supertoken_pool(tokens, k, v, hard=hard, scale=scale, token_bias=bias, **packings)
        return {"pooled": pooled, "mass": assignment.mass(), "spread": F.supertoken_unpool(assignment, z)}

    tokens, k = sizes.features(sizes.queries)[0 if shared else ...], sizes.features(sizes.points)
    inputs = {"tokens": tokens.round() if hard else tokens, "k": k.round() if hard else k}
    inputs |= {"v": sizes.features(sizes.points, values=True), "z": sizes.features(sizes.queries, values=True)}
    if bias:  # distinct offsets, smaller than the spacing of the logits, leave no ties
        offsets = torch.randperm(sizes.queries)[:, None] / sizes.queries * (scale or 1) / 2
        inputs["bias"] = offsets + torch.randn(tokens.shape[:-1]).round()
    return Problem(function, inputs)


def offset(sizes):
    packing = sizes.packings().get("packing")

    def function(q, k, v):
        return {"out": F.offset_attention(q, k, v, scale=sizes.dim**-0.5, packing=packing)}

    return Problem(function, sizes._replace(queries=sizes.points).attention_inputs(position=False))


def channel(sizes, unit_norm):
    packing = sizes.packings().get("packing")

    def function(q, k, v, scale=None):
        return {"out": F.channel_attention(q, k, v, scale=scale, unit_norm=unit_norm, packing=packing)}

    inputs = {name: sizes.features(sizes.points) for name in "qkv"}
    return Problem(function, inputs | ({"scale": 3 + torch.rand(sizes.heads)} if unit_norm else {}))


OPERATORS = {
    "point": point,
    "point with biases": lambda sizes: point(sizes, position=True, key_bias="by head"),
    "weighted, softmax": lambda sizes: weighted(sizes, "softmax"),
    "weighted, sum": lambda sizes: weighted(sizes, "sum"),
    "soft pooling": pooling,
    "hard pooling": lambda sizes: pooling(sizes, hard=True),
    "offset": offset,
    "channel": lambda sizes: channel(sizes, unit_norm=False),
    "channel, unit norm": lambda sizes: channel(sizes, unit_norm=True),
}
