"""Checkpointing changes no gradient, wherever its edge lies between the making and the use of a handle."""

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


@every_kind
@pytest.mark.parametrize(
    "program", [as_an_argument, in_a_closure, returned, returned_and_used_thrice, the_second_of_two]
)
@pytest.mark.parametrize("wrap", [reentrant, non_reentrant])
@pytest.mark.parametrize("name", ["torch", "reference"])
def test_a_handle_keeps_its_gradient(gather, spread, program, wrap, name):
    with use_backend(name):
        assert_same_gradients(wrap, program, gather, spread)


@every_kind
def test_a_handle_keeps_its_gradient_on_the_kernels(gather, spread):
    assert_same_gradients(reentrant, returned_and_used_thrice, gather, spread, torch.float32)


@every_kind
def test_a_handle_comes_in_through_two_edges(gather, spread):
    assert_same_gradients(nested, as_an_argument, gather, spread)


@every_kind
def test_a_handle_whose_call_has_no_other_use(gather, spread):
    def program(wrap, gather, spread, z, k):
        return wrap(spread, gather(z, k)[1], z)

    z, k = (torch.randn(*rows, 2, 4, device=DEVICE, requires_grad=True) for rows in ((2, 5), (30,)))
    expected = torch.autograd.grad(program(directly, gather, spread, z, k).sum(), (z, k))
    program(reentrant, gather, spread, z, k).sum().backward()
    torch.testing.assert_close((z.grad, k.grad), expected)


@pytest.mark.parametrize("cause", ["only the handle is used", "two edges", "compiled maker", "both compiled"])
def test_a_gradient_that_cannot_be_handed_over_raises(cause):
    gather, spread = KINDS["soft"]
    z, k = (torch.randn(*rows, 2, 4, device=DEVICE, requires_grad=True) for rows in ((2, 5), (30,)))
    torch.compiler.reset()
    if "compiled" in cause:
        gather = torch.compile(gather, fullgraph=True, backend="aot_eager")
        spread = torch.compile(spread, fullgraph=True, backend="aot_eager") if cause == "both compiled" else spread
        with torch.no_grad():
            frozen = gather(z, k)[1]
        spread(frozen, z).sum().backward()
    out, handle = (nested if cause == "two edges" else reentrant)(gather, z, k)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        spread(handle, z if cause == "only the handle is used" else out).sum().backward()


def test_compiled_code_takes_a_handle_only_outside_a_reentrant_checkpoint():
    gather, spread = KINDS["soft"]
    torch.compiler.reset()
    spread = torch.compile(spread, fullgraph=True, backend="aot_eager")
    assert_same_gradients(non_reentrant, as_an_argument, gather, spread)
    assert_same_gradients(reentrant, returned, gather, spread)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        assert_same_gradients(reentrant, as_an_argument, gather, spread)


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
    for wraps in ([directly] * 3, [reentrant if block in wrapped else directly for block in range(3)]):
        torch.manual_seed(0)
        blocks.zero_grad()
        leaf = x.clone().requires_grad_()
        stage(blocks, wraps, leaf.sin(), xyz).square().sum().backward()
        gradients.append([leaf.grad, *(parameter.grad for parameter in blocks.parameters())])
    torch.testing.assert_close(*gradients)


def test_a_whole_selection_gets_its_gradient_or_raises():
    select, aggregate = nn.TokenSparsification(8).to(DEVICE).eval(), nn.TokenAggregation(8, 1, False).to(DEVICE)
    x = torch.randn(2, 30, 8, device=DEVICE, requires_grad=True)
    (expected,) = torch.autograd.grad(aggregate(select(x, 6), x)[0].sum(), x)
    reentrant(aggregate, select(x, 6), x)[0].sum().backward()
    torch.testing.assert_close(x.grad, expected)
    x = x.sin()
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        reentrant(aggregate, select(x, 6), x)[0].sum().backward()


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
