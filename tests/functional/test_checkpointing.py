"""Checkpointing changes no gradient. Its reentrant form raises an error if a handle crosses its edge."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, Position, backend, nn, use_backend
from pointattn import functional as F
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE

PACKING = Packing.from_lengths([11, 19])


def reentrant(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=True)


def non_reentrant(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


def nested(function, *arguments):
    return reentrant(lambda *inner: reentrant(function, *inner), *arguments)


def directly(function, *arguments):
    return function(*arguments)


def weighted(z, k):
    position = Position(z[:, :, 0, :3], k[:, 1, :3], k[0, 0, :3])
    return F.weighted_cross_attention(z, k, k, k[:, 0, 0].sigmoid(), position=position, packing=PACKING)


def unpool_by_mass(assignment, tokens):
    return F.supertoken_unpool(assignment, tokens * assignment.mass()[..., None])


KINDS = {
    "map": (weighted, lambda wca_map, tokens: F.reconstruct_tokens(wca_map, tokens, normalize="sum")),
    "soft": (lambda z, k: F.supertoken_pool(z, k, k, token_bias=z[..., 0], packing=PACKING), unpool_by_mass),
    "hard": (lambda z, k: F.supertoken_pool(z, k, k, hard=True, packing=PACKING), unpool_by_mass),
}
every_kind = pytest.mark.parametrize(("gather", "spread"), KINDS.values(), ids=KINDS)


def as_an_argument(wrap, gather, spread, z, k):
    out, handle = gather(z, k)
    return wrap(spread, handle, out)


def in_a_closure(wrap, gather, spread, z, k):
    out, handle = gather(z, k)
    return wrap(lambda out: spread(handle, out), out)


def returned(wrap, gather, spread, z, k):
    out, handle = wrap(gather, z, k)
    return spread(handle, out)


def returned_and_used_thrice(wrap, gather, spread, z, k):
    out, handle = wrap(gather, z, k)
    return wrap(spread, handle, out) * spread(handle, out.cos()) + wrap(spread, handle, z)


def the_second_of_two(wrap, gather, spread, z, k):
    def twice(z, k):
        out, handle = gather(z, k)
        return gather(out, spread(handle, out))

    return returned(wrap, twice, spread, z, k)


def assert_same_gradients(wrap, program, gather, spread, dtype=torch.float64):
    """Two stages, whose inputs come from a graph that may be run only once."""
    leaves = [torch.randn(*rows, 2, 4, dtype=dtype, device=DEVICE, requires_grad=True) for rows in ((2, 5), (30,))]
    gradients = []
    for each in (directly, wrap):
        z, k = (leaf.sin() for leaf in leaves)
        for _ in range(2):
            k = k + program(each, gather, spread, z, k).tanh()
        k.square().sum().backward()
        gradients.append([leaf.grad for leaf in leaves])
        leaves[0].grad = leaves[1].grad = None
    torch.testing.assert_close(*gradients, **({"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}))


every_crossing = pytest.mark.parametrize(
    "program", [as_an_argument, in_a_closure, returned, returned_and_used_thrice, the_second_of_two]
)


def refused():
    return pytest.raises(RuntimeError, match="use_reentrant=False")


@every_kind
@every_crossing
@pytest.mark.parametrize("name", ["torch", "reference"])
def test_a_handle_keeps_its_gradient(gather, spread, program, name):
    with use_backend(name):
        assert_same_gradients(non_reentrant, program, gather, spread)


@every_kind
@every_crossing
@pytest.mark.parametrize("wrap", [reentrant, nested, lambda f, *xs: non_reentrant(lambda *ys: reentrant(f, *ys), *xs)])
def test_a_handle_that_crosses_a_reentrant_edge_raises(gather, spread, program, wrap):
    with refused():
        assert_same_gradients(wrap, program, gather, spread, torch.float32)


@every_kind
@pytest.mark.parametrize("wrap", [reentrant, nested])
def test_a_handle_that_stays_inside_a_reentrant_checkpoint(gather, spread, wrap):
    def program(wrap, gather, spread, z, k):
        return wrap(lambda z, k: returned(directly, gather, spread, z, k), z, k)

    assert_same_gradients(wrap, program, gather, spread, torch.float32)


def test_what_needs_no_gradient_may_cross_a_reentrant_edge():
    gather, spread = KINDS["soft"]
    z, k = (torch.randn(*rows, 2, 4, device=DEVICE, requires_grad=True) for rows in ((2, 5), (30,)))
    handle, frozen = gather(z, k)[1], gather(z.detach(), k.detach())[1]
    assert torch.equal(reentrant(gather, z, k)[1].index(), handle.index())
    reentrant(lambda z: spread(frozen, z) * handle.index()[..., None], z).sum().backward()
    with torch.no_grad():
        assert torch.equal(returned(reentrant, gather, spread, z, k), returned(directly, gather, spread, z, k))


def test_a_function_of_the_users_may_differentiate_through_a_handle_of_its_own():
    z, k = (torch.randn(*rows, 2, 4, device=DEVICE, requires_grad=True) for rows in ((2, 5), (30,)))

    def gradient(k):
        return torch.autograd.grad(returned(directly, *KINDS["soft"], z, k).square().sum(), k)[0]

    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, k):
            with torch.enable_grad():
                return gradient(k.detach().requires_grad_())

    assert torch.equal(Inner.apply(k), gradient(k))


@pytest.mark.parametrize("compiled", [{"gather"}, {"spread"}, {"gather", "spread"}], ids=lambda x: "+".join(sorted(x)))
def test_compiled_code_at_the_edge(compiled):
    torch.compiler.reset()
    gather, spread = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if name in compiled else function
        for name, function in zip(("gather", "spread"), KINDS["soft"], strict=True)
    )
    assert_same_gradients(non_reentrant, as_an_argument, gather, spread)
    for program in (returned, as_an_argument):
        with refused():
            assert_same_gradients(reentrant, program, gather, spread)


def test_a_checkpoint_does_not_keep_the_tensors_of_a_handle_inside_it():
    storages = []

    def stage(z, k):
        k = k.sin()
        storages.append(weakref.ref(k.untyped_storage()))
        return as_an_argument(directly, *KINDS["soft"], z, k)

    gc.disable()
    try:
        out = reentrant(stage, *(torch.randn(*rows, 2, 4, device=DEVICE).requires_grad_() for rows in ((2, 5), (30,))))
        assert storages[0]() is None
        out.sum().backward()
        assert storages[1]() is None
    finally:
        gc.enable()


def dtaformer_stage(blocks, wraps, x, xyz):
    select, aggregate, reconstruct = blocks
    selection = wraps[0](select, x, 6)
    tokens, wca_map = wraps[1](lambda x, *selection: aggregate(selection, x, xyz), x, *selection)
    return wraps[2](reconstruct, x, tokens, wca_map)


def lst_stage(blocks, wraps, x, xyz):
    cluster, enhance, upsample = blocks
    tokens, assignment = wraps[0](cluster, x)
    return wraps[2](upsample, x, wraps[1](enhance, tokens), assignment)


STAGES = {
    dtaformer_stage: lambda: [nn.TokenSparsification(8), nn.TokenAggregation(8), nn.TokenReconstruction(1, "sum")],
    lst_stage: lambda: [nn.SupertokenOptimization(8, 5), nn.DeepFeatureEnhancement(8, 2), nn.SupertokenUpsampling(8)],
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("wrapped", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_each_block_of_a_network_can_be_checkpointed(stage, wrapped):
    blocks = torch.nn.ModuleList(STAGES[stage]()).to(DEVICE, torch.float64)
    x, xyz = (torch.randn(2, 30, width, dtype=torch.float64, device=DEVICE) for width in (8, 3))
    gradients = []
    for wraps in ([directly] * 3, [non_reentrant if block in wrapped else directly for block in range(3)]):
        torch.manual_seed(0)
        blocks.zero_grad()
        leaf = x.clone().requires_grad_()
        stage(blocks, wraps, leaf.sin(), xyz).square().sum().backward()
        gradients.append([leaf.grad, *(parameter.grad for parameter in blocks.parameters())])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("stage", "maker"), [(dtaformer_stage, 1), (lst_stage, 0)])
def test_a_block_that_returns_a_handle_refuses_the_reentrant_form(stage, maker):
    blocks = torch.nn.ModuleList(STAGES[stage]()).to(DEVICE)
    x, xyz = (torch.randn(2, 30, width, device=DEVICE, requires_grad=True) for width in (8, 3))
    with refused():
        stage(blocks, [reentrant if block == maker else directly for block in range(3)], x, xyz)


@pytest.mark.parametrize("wrap", [reentrant, non_reentrant, nested])
@pytest.mark.parametrize(("forward", "backward"), [("torch", "auto"), ("reference", "auto"), ("auto", "torch")])
def test_a_checkpoint_repeats_each_call_on_its_backend(wrap, forward, backward):
    seen = []

    def layers(x):
        with use_backend("torch"):
            x = F.offset_attention(x, x, x)
        seen.append(backend.current_backend())
        return F.offset_attention(x, x, x)

    x = torch.randn(1, 9, 1, 4, device=DEVICE, requires_grad=True)
    with use_backend(forward):
        (expected,) = torch.autograd.grad(layers(x).square().sum(), x)
        loss = wrap(layers, x).square().sum()
    with use_backend(backward):
        loss.backward()
    assert len(seen) > 2
    assert set(seen) == {forward}
    assert torch.equal(x.grad, expected)


def test_a_checkpoint_repeats_compiled_code_on_its_backend():
    problem = OPERATORS["soft pooling"](Sizes(points=9, queries=4)).to(torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(problem.function, fullgraph=True, backend="aot_eager")

    def checkpointed(**inputs):
        with use_backend("torch"):
            return checkpoint(compiled, **inputs, use_reentrant=False)

    torch.testing.assert_close(problem._replace(function=checkpointed).run(), problem.run())
