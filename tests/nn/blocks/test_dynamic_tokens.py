import pytest
import torch

from pointattn import Packing, nn
from tests.support import DEVICE


def test_sparsification_keeps_the_top_scores_of_the_formula():
    x, block = torch.randn(2, 30, 8, device=DEVICE), nn.TokenSparsification(8).to(DEVICE).eval()
    local = block.embed(x)
    joined = torch.cat([local, local.mean(dim=1, keepdim=True).expand_as(local)], dim=-1)
    hidden = joined @ torch.cat([block.local.weight, block.context.weight], dim=1).T + block.context.bias
    keep = block.decide(hidden.relu()).softmax(dim=-1)[..., 0]
    selection = block(x, 7)
    torch.testing.assert_close(selection.keep, keep)
    torch.testing.assert_close(keep.gather(1, selection.index), keep.topk(7).values)
    assert torch.equal(selection.tokens, x.take_along_dim(selection.index[..., None], 1))


def test_training_draws_tokens_and_passes_gradients_straight_through():
    x, block = torch.randn(2, 30, 8, device=DEVICE), nn.TokenSparsification(8).to(DEVICE)
    selection = block(x, 7)
    assert not torch.equal(selection.index, block(x, 7).index)
    assert torch.equal(selection.tokens, x.take_along_dim(selection.index[..., None], 1))
    selection.tokens.square().sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in block.parameters())


@pytest.mark.parametrize("size", [1e-3, 1, 10])
@pytest.mark.parametrize("packing", [None, Packing.from_lengths([400, 400])], ids=["dense", "packed"])
def test_training_picks_mostly_what_evaluation_would_whatever_the_size_of_the_scores(size, packing):
    x, block = torch.randn(2, 400, 8, device=DEVICE), nn.TokenSparsification(8).to(DEVICE)
    block.decide.weight.detach().mul_(size)
    selection = block(x.flatten(0, 1) if packing else x, 100, packing)
    best = selection.keep.view(2, 400).topk(100).indices
    shared = (selection.index[:, :, None] % 400 == best[:, None]).sum((1, 2))
    assert all(60 < count < 100 for count in shared)  # an even sample would share 25


@pytest.mark.parametrize("count", [0, 31])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(ValueError, match="smallest cloud, 30"):
        nn.TokenSparsification(8)(torch.randn(2, 30, 8), count)


class Module(torch.nn.Module):
    def __init__(self, normalize):
        super().__init__()
        self.select = nn.TokenSparsification(16)
        self.aggregate = nn.TokenAggregation(16, heads=2)
        self.reconstruct = nn.TokenReconstruction(heads=2, normalize=normalize)

    def forward(self, x, xyz, packing=None):
        tokens, wca_map = self.aggregate(self.select(x, 5, packing), x, xyz, packing)
        return self.reconstruct(x, tokens, wca_map), tokens, wca_map


@pytest.mark.parametrize("normalize", ["softmax", "sum"])
def test_reconstruction_adds_the_tokens_by_the_map(normalize):
    x, xyz = torch.randn(2, 30, 16, device=DEVICE), torch.randn(2, 30, 3, device=DEVICE)
    out, tokens, wca_map = Module(normalize).to(DEVICE)(x, xyz)
    dense = wca_map.dense()
    weights = dense.softmax(dim=2) if normalize == "softmax" else dense / dense.sum(dim=2, keepdim=True)
    torch.testing.assert_close(out, x + torch.einsum("bhsn,bshd->bnhd", weights, tokens.view(2, 5, 2, 8)).flatten(2))


@pytest.mark.parametrize("normalize", ["softmax", "sum"])
def test_packed_clouds_equal_each_alone(normalize):
    x, xyz = torch.randn(40, 16, device=DEVICE), torch.randn(40, 3, device=DEVICE)
    module = Module(normalize).to(DEVICE).eval()
    alone = [module(x[None, rows], xyz[None, rows])[0][0] for rows in (slice(13), slice(13, 40))]
    torch.testing.assert_close(module(x, xyz, Packing.from_lengths([13, 27]))[0], torch.cat(alone))


def test_packed_clouds_compile_as_one_graph():
    x, xyz = torch.randn(40, 16, device=DEVICE), torch.randn(40, 3, device=DEVICE)
    module, packing = Module("sum").to(DEVICE).eval(), Packing.from_lengths([13, 27])
    compiled = torch.compile(lambda packing: module(x, xyz, packing)[0], fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(packing), module(x, xyz, packing)[0])
    if DEVICE.type == "cpu":  # the assertion would leave a GPU unusable
        with pytest.raises(RuntimeError, match="smallest cloud"):
            compiled(Packing.from_lengths([4, 36]))


def test_reconstruction_refuses_points_that_would_broadcast():
    x, module = torch.randn(2, 30, 16, device=DEVICE), Module("sum").to(DEVICE)
    _, tokens, wca_map = module(x, x[..., :3])
    with pytest.raises(ValueError, match=r"x must have shape \(2, 30, 16\)"):
        module.reconstruct(x[:1], tokens, wca_map)
