"""Maps and assignments keep the weights of the call that made them."""

import copy
import pickle

import pytest
import torch

from pointattn import functional as F
from pointattn import use_backend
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


@every_kind
@pytest.mark.parametrize("mode", [torch.inference_mode(), torch.compile(fullgraph=True, backend="aot_eager"), vmapped])
def test_tokens_whose_changes_are_not_counted_may_change(gather, spread, mode):
    def update(z, k):
        z = z.clone()
        out, handle = gather(z, k)
        expected = spread(handle, z + out)
        z += out
        return spread(handle, z), expected

    assert torch.equal(*mode(update)(*tokens_and_points()))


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


def test_the_index_is_the_callers_to_change():
    z, k = tokens_and_points()
    _, assignment = F.supertoken_pool(z, k, k, hard=True)
    expected = F.supertoken_unpool(assignment, z)
    assignment.index().zero_()
    assert torch.equal(F.supertoken_unpool(assignment, z), expected)


@every_kind
def test_dense_weights_survive_scores_past_float16(gather, spread):
    z, k = ((200 * x).half() for x in tokens_and_points())
    with torch.autocast(DEVICE.type, torch.float16):
        dense = gather(z, k)[1].dense()
    torch.testing.assert_close(dense, gather(z.float(), k.float())[1].dense().half())
