"""Maps and assignments keep the weights of the call that made them."""

import copy
import pickle

import pytest
import torch

from pointattn import Position, compat, nn, use_backend
from pointattn import functional as F
from tests.support import DEVICE

KINDS = {
    "map": (lambda z, k: F.weighted_cross_attention(z, k, k, k[..., 0, 0].sigmoid()), F.reconstruct_tokens),
    "soft": (lambda z, k: F.supertoken_pool(z, k, k), F.supertoken_unpool),
    "hard": (lambda z, k: F.supertoken_pool(z, k, k, hard=True), F.supertoken_unpool),
}
every_kind = pytest.mark.parametrize(("gather", "spread"), KINDS.values(), ids=KINDS)


def vmapped(function):
    return lambda *inputs: torch.vmap(function)(*(x[None] for x in inputs))


def tokens_and_points():
    return (torch.randn(2, rows, 2, 8, device=DEVICE) for rows in (5, 30))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def differentiated(function):
    return lambda *inputs: torch.func.grad(lambda z, k: (z.sum(), function(z, k)), has_aux=True)(*inputs)[1]


@every_kind
@pytest.mark.parametrize("mode", [torch.inference_mode(), compiled, vmapped, differentiated, torch.func.functionalize])
def test_arguments_whose_changes_are_not_counted_may_change(gather, spread, mode):
    def update(z, k):
        z, k = z.clone(), k.clone()
        out, handle = gather(z, k)
        expected = spread(handle, z + out)
        z += out
        k += expected
        return spread(handle, z), expected

    assert torch.equal(*mode(update)(*tokens_and_points()))


@torch.inference_mode()
def test_every_other_term_may_change_in_inference_mode():
    z, k = tokens_and_points()
    keep, bias, u, t, w = (torch.rand(s, device=DEVICE) for s in ((2, 30), (5, 2), (2, 5, 3), (2, 30, 3), (3,)))
    _, wca_map = F.weighted_cross_attention(z, k, k, keep, position=Position(u, t, w))
    _, assignment = F.supertoken_pool(z, k, k, token_bias=bias)
    expected = wca_map.dense(), assignment.dense()
    for term in (keep, bias, u, t, w):
        term.normal_()
    torch.testing.assert_close((wca_map.dense(), assignment.dense()), expected, rtol=0, atol=0)


@torch.inference_mode()
@pytest.mark.parametrize("has_norm", [True, False])
def test_the_blocks_inputs_may_change_in_inference_mode(has_norm):
    cluster, attention = nn.SupertokenOptimization(8, 5).to(DEVICE), nn.WeightedCrossAttention(8, 2).to(DEVICE)
    cluster.norm = cluster.norm if has_norm else torch.nn.Identity()
    x, keep = torch.randn(2, 30, 8, device=DEVICE), torch.rand(2, 30, device=DEVICE)
    handles = cluster(x)[1], attention.attend(x[:, :5], x, keep)[1]
    expected = [handle.dense() for handle in handles]
    x.normal_(), keep.zero_()
    torch.testing.assert_close([handle.dense() for handle in handles], expected, rtol=0, atol=0)


@torch.inference_mode()
def test_a_handle_that_stays_inside_a_layer_costs_no_copy(monkeypatch):
    x = torch.randn(2, 30, 8, device=DEVICE)
    layers = nn.SupertokenAttention(8, 2, 5), nn.OffsetAttention(8), compat.Physics_Attention_Irregular_Mesh(8, 2, 4)
    attention = nn.WeightedCrossAttention(8, 2).to(DEVICE)
    monkeypatch.setattr(torch.Tensor, "clone", lambda *_: pytest.fail("a tensor was copied"))
    attention(x[:, :5], x, x[..., 0])
    for layer in layers:
        layer.to(DEVICE)(x)


@every_kind
def test_a_handle_that_leaves_compiled_code_keeps_its_weights(gather, spread):
    z, k = tokens_and_points()
    out, handle = compiled(gather)(z, k)
    expected = spread(handle, out)
    z.normal_(), k.normal_()
    assert torch.equal(spread(handle, out), expected)


@every_kind
@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiled_code_refuses_an_eager_handle_whose_arguments_have_changed(gather, spread, requires_grad):
    def change_and_spread(handle, out, k):
        k += 1
        return spread(handle, out)

    (z, k), use = tokens_and_points(), compiled(spread)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):
            out, handle = gather(z, k)
            assert torch.equal(use(handle, out), spread(handle, out))
            k += 1
            with pytest.raises(RuntimeError, match="changed in place"):
                use(handle, out)
    k = k.requires_grad_(requires_grad).clone()
    out, handle = gather(z, k)
    with pytest.raises(RuntimeError, match="changed in place"):
        compiled(change_and_spread)(handle, out, k)


@every_kind
@pytest.mark.parametrize("name", ["torch", "reference"])
@pytest.mark.parametrize("changed", [0, 1], ids=["tokens", "points"])
def test_arguments_changed_in_place_are_refused(gather, spread, name, changed):
    arguments = list(tokens_and_points())
    with use_backend(name):
        out, handle = gather(*arguments)
    arguments[changed] += 1
    for use in (lambda: spread(handle, out), handle.dense):
        with pytest.raises(RuntimeError, match="changed in place"):
            use()


@every_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda handle: pickle.loads(pickle.dumps(handle))])
def test_a_copy_works(gather, spread, duplicate):
    out, handle = gather(*(x.mul_(1).mul_(1) for x in tokens_and_points()))
    assert torch.equal(spread(duplicate(handle), out), spread(handle, out))


def test_the_index_and_the_mass_are_the_callers_to_change():
    z, k = tokens_and_points()
    _, assignment = F.supertoken_pool(z, k, k, hard=True)
    expected = F.supertoken_unpool(assignment, z)
    assignment.index().zero_(), assignment.mass().zero_()
    assert assignment.mass().sum() == 2 * 30 * 2
    assert torch.equal(F.supertoken_unpool(assignment, z), expected)


@every_kind
def test_dense_weights_survive_scores_past_float16(gather, spread):
    z, k = ((200 * x).half() for x in tokens_and_points())
    with torch.autocast(DEVICE.type, torch.float16):
        dense = gather(z, k)[1].dense()
    torch.testing.assert_close(dense, gather(z.float(), k.float())[1].dense().half())
