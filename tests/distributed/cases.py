"""What each process of a pair checks. Both compute the unsplit result too, and compare their own share with it.

The loss of a split call is the sum of the two processes' losses. So the gradients of a process's own points equal the
unsplit ones, and those of whatever both processes hold add up to the unsplit ones.
"""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, Position, compat, nn, use_backend
from pointattn import functional as F
from pointattn.functional import channel
from tests.nn.variants.support import trained
from tests.support import DEVICE

HEADS, DIM, TOKENS = 2, 4, 5
WIDTH = HEADS * DIM


def lower_the_gram_threshold():
    """From now on a part of 32 points a cloud takes the Gram form, and a smaller one beside it does not."""
    channel._GRAM_MIN_ELEMENTS = {}


class Clouds:
    """Clouds with `parts[rank][cloud]` points on each process, as one process sees them, or whole if rank is None."""

    def __init__(self, parts, is_packed, dtype, rank=None):
        self.dtype, self.is_split, parts = dtype, rank is not None, torch.tensor(parts)
        self.group = dist.group.WORLD if self.is_split else None
        self.count, self.lengths = parts.shape[1], parts.sum(0)
        self.packing = Packing.from_lengths(parts[rank] if self.is_split else self.lengths) if is_packed else None
        owners = torch.arange(2).repeat(self.count).repeat_interleave(parts.T.flatten())
        self.is_mine = (owners == dist.get_rank()).to(DEVICE)
        self.point_leaves, self.shared_leaves, self.layers = [], [], []
        torch.manual_seed(0)

    def mine(self, whole):
        """This process's rows of a tensor that has one for every point."""
        return whole[self.is_mine] if self.packing else whole[:, self.is_mine[: self.lengths[0]]]

    def points(self, *shape, mean=0.0, dtype=None):
        rows = (int(self.lengths.sum()),) if self.packing else (self.count, int(self.lengths[0]))
        whole = (torch.randn(*rows, *shape, dtype=torch.float64) + mean).to(DEVICE, dtype or self.dtype)
        self.point_leaves.append((self.mine(whole) if self.is_split else whole).requires_grad_())
        return self.point_leaves[-1]

    def shared(self, *shape, mean=0.0, dtype=None):
        whole = (torch.randn(shape, dtype=torch.float64) + mean).to(DEVICE, dtype or self.dtype)
        self.shared_leaves.append(whole.requires_grad_())
        return whole

    def layer(self, layer):
        self.layers.append(trained(layer, self.dtype))
        self.shared_leaves += layer.parameters()
        return layer

    def as_points(self, matrix, axis):
        """A handle's matrix, with the axis of its points where features have it."""
        return matrix.movedim(axis, 0 if self.packing else 1)


# An operator returns the results that have a row for each point, and those that every process gets whole.


def pooling(clouds, hard=False, eps=1e-2, mean=0.0):
    tokens, bias = clouds.shared(TOKENS, HEADS, DIM), clouds.shared(TOKENS, HEADS)
    k, v = clouds.points(HEADS, DIM), clouds.points(HEADS, 3, mean=mean)
    options = {"packing": clouds.packing, "group": clouds.group}
    pooled, assignment = F.supertoken_pool(tokens, k, v, hard=hard, token_bias=bias, eps=eps, **options)
    if mean:
        return [], [pooled]
    matrix = clouds.as_points(assignment.dense(), -2)
    return [F.supertoken_unpool(assignment, pooled), matrix, assignment.index()], [pooled, assignment.mass()]


def cross_attention(clouds, has_packed_tokens=False, mean=0.0):
    counts = [cloud % 3 + 1 for cloud in range(clouds.count)]
    rows = (sum(counts),) if has_packed_tokens else (clouds.count, TOKENS)
    q, k, v = clouds.shared(*rows, HEADS, DIM), clouds.points(HEADS, DIM), clouds.points(HEADS, 3, mean=mean)
    position = Position(clouds.shared(*rows, 2), clouds.points(2), clouds.shared(2))
    options = {"packing": clouds.packing, "query_packing": Packing.from_lengths(counts) if has_packed_tokens else None}
    out, wca_map = F.weighted_cross_attention(
        q, k, v, clouds.points(), position=position, group=clouds.group, **options
    )
    if mean:
        return [], [out]
    spread = [F.reconstruct_tokens(wca_map, out, normalize=normalize) for normalize in ("softmax", "sum")]
    if clouds.packing or not has_packed_tokens:  # otherwise the matrix has packed columns, and the points do not
        spread.append(clouds.as_points(wca_map.dense(), -1))
    return spread, [out]


def far_below_zero(clouds):
    """Scores whose exponentials underflow, beside an empty part whose log-sum-exp is stored as 0."""
    q, k = clouds.shared(clouds.count, TOKENS, HEADS, DIM, mean=30), clouds.points(HEADS, DIM, mean=-30)
    keep = torch.ones_like(k[..., 0, 0])
    return [], [F.weighted_cross_attention(q, k, k, keep, packing=clouds.packing, group=clouds.group)[0]]


def channels(clouds, unit_norm=False, dropout=0.0):
    q, k, v = (clouds.points(HEADS, DIM) for _ in range(3))
    options = {"scale": clouds.shared(HEADS), "unit_norm": unit_norm, "dropout": dropout, "packing": clouds.packing}
    torch.manual_seed(dist.get_rank() if clouds.is_split else 0)  # the first process's dropout holds for both
    return [F.channel_attention(q, k, v, group=clouds.group, **options)], []


def supertoken_layer(clouds, heads=HEADS, hard=False, wrap=lambda layer: layer):
    layer = wrap(clouds.layer(nn.SupertokenAttention(WIDTH, heads, TOKENS, hard)))
    return [layer(clouds.points(WIDTH), clouds.packing, group=clouds.group)], []


def channel_layer(clouds, unit_norm=True, wrap=lambda layer: layer):
    layer = wrap(clouds.layer(nn.ChannelAttention(WIDTH, HEADS, unit_norm)))
    return [layer(clouds.points(WIDTH), clouds.packing, group=clouds.group)], []


def cross_attention_layer(clouds, is_training=True, wrap=lambda layer: layer):
    layer = clouds.layer(nn.WeightedCrossAttention(WIDTH, HEADS, position_bias=True)).train(is_training)
    survey = {"mean": 4e6, "dtype": torch.float64}
    token_xyz, xyz = clouds.shared(clouds.count, TOKENS, 3, **survey), clouds.points(3, **survey)
    inputs = clouds.shared(clouds.count, TOKENS, WIDTH), clouds.points(WIDTH), clouds.points(), token_xyz, xyz
    out, wca_map = layer.attend(*inputs, clouds.packing, group=clouds.group)
    spread = F.reconstruct_tokens(wca_map, out.unflatten(2, (HEADS, DIM)), normalize="sum")
    return [spread], [out, wrap(layer)(*inputs, clouds.packing, group=clouds.group)]


def drop_in_layer(clouds, make):
    layer, x = clouds.layer(make()), clouds.points(WIDTH)
    torch.manual_seed(dist.get_rank() if clouds.is_split else 0)
    return [layer(x, clouds.packing, group=clouds.group)], []


def transolver_with_dropout_among_slices():
    layer = compat.Physics_Attention_Irregular_Mesh(WIDTH, HEADS, DIM, slice_num=TOKENS)
    layer.dropout.p = 0.3
    return layer


OPERATORS = {
    "soft pooling": pooling,
    "pooling without eps": functools.partial(pooling, eps=0.0),
    "hard pooling": functools.partial(pooling, hard=True),
    "cross-attention": cross_attention,
    "cross-attention of packed tokens": functools.partial(cross_attention, has_packed_tokens=True),
    "scores far below zero": far_below_zero,
    "channels": channels,
    "unit channels with dropout": functools.partial(channels, unit_norm=True, dropout=0.3),
    "supertoken layer": supertoken_layer,
    "hard supertoken layer of one head": functools.partial(supertoken_layer, heads=1, hard=True),
    "channel layer": channel_layer,
    "channel layer without unit norm": functools.partial(channel_layer, unit_norm=False),
    "cross-attention layer": cross_attention_layer,
    "cross-attention layer in evaluation": functools.partial(cross_attention_layer, is_training=False),
    "Transolver": functools.partial(drop_in_layer, make=transolver_with_dropout_among_slices),
    "XCA": functools.partial(drop_in_layer, make=lambda: compat.XCA(WIDTH, HEADS, attn_drop=0.3)),
}
WRAPPERS = {
    "checkpoint": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
    "compile": lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
}


def results_of(operator, clouds, order=1):
    """The results and gradients that belong to this process's points, and those that belong to both processes."""
    of_points, of_both = operator(clouds)
    # Each process adds the loss of the results that both have, so the unsplit loss counts those twice.
    loss = sum(map(loss_of, of_points)) + (1 if clouds.is_split else 2) * sum(map(loss_of, of_both))
    if order == 2:
        slopes = torch.autograd.grad(loss, clouds.point_leaves, create_graph=True)
        loss = sum(slope.square().sum() for slope in slopes)
    loss.backward()
    of_points += [leaf.grad for leaf in clouds.point_leaves]
    for leaf in clouds.shared_leaves:
        if clouds.is_split:
            dist.all_reduce(leaf.grad)
        of_both.append(leaf.grad)
    of_both += [buffer for layer in clouds.layers for buffer in layer.buffers()]
    return [x.detach() if clouds.is_split else clouds.mine(x.detach()) for x in of_points], of_both


def loss_of(out):
    if not out.is_floating_point():
        return 0
    return (out.double() + torch.arange(out.shape[-1], device=DEVICE)).sin().sum()


def equals_unsplit(name, parts, is_packed, *backends, dtype=torch.float64, wrapper=None, order=1):
    """The processes share one backend, or have one each."""
    operator = OPERATORS[name]
    wrapped = operator if wrapper is None else functools.partial(operator, wrap=WRAPPERS[wrapper])
    with use_backend(backends[dist.get_rank() % len(backends)]):
        actual = results_of(wrapped, Clouds(parts, is_packed, dtype, dist.get_rank()), order)
        expected = results_of(operator, Clouds(parts, is_packed, dtype), order)
    tolerance = 1e-7 if dtype == torch.float64 else 2e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def keeps_the_digits_of_values_that_share_a_mean(name, backend):
    """The keys' gradient is made of small differences between the values, which rounding to 16 bits would swamp."""

    def key_gradient(rank):
        clouds = Clouds([[90], [40]], False, torch.bfloat16, rank)
        _, (out,) = OPERATORS[name](clouds, mean=30.0)
        assert out.dtype == torch.bfloat16
        (out.sum() * (1 if clouds.is_split else 2)).backward()
        gradient = clouds.point_leaves[0].grad.double()
        return gradient if clouds.is_split else clouds.mine(gradient)

    with use_backend(backend):
        actual, expected = key_gradient(dist.get_rank()), key_gradient(None)
    assert (actual - expected).norm() < 0.02 * expected.norm()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.supertokens, self.channels = (
            nn.SupertokenAttention(WIDTH, HEADS, TOKENS),
            nn.ChannelAttention(WIDTH, HEADS),
        )
        self.gather = nn.WeightedCrossAttention(WIDTH, HEADS, position_bias=True)
        self.tokens = torch.nn.Parameter(torch.randn(1, TOKENS, WIDTH))

    def forward(self, x, group=None):
        x = x + self.supertokens(x, group=group)
        x = x + self.channels(x, group=group)
        tokens = self.gather(self.tokens, x, x[..., 0].sigmoid(), self.tokens[..., :3], x[..., :3], group=group)
        return x + tokens.mean(1, keepdim=True)


def trains_under_ddp(parts):
    clouds = Clouds(parts, False, torch.float64)
    x, whole = clouds.points(WIDTH).detach(), Network().to(DEVICE, torch.float64)
    # With tiny buckets, DDP's own messages fall between those of the layers.
    split = DistributedDataParallel(copy.deepcopy(whole), bucket_cap_mb=1e-6)
    optimizer = torch.optim.SGD([*whole.parameters(), *split.parameters()], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        whole(x).square().mean().backward()
        (split(clouds.mine(x), group=dist.group.WORLD).square().sum() * 2 / x.numel()).backward()
        optimizer.step()
    torch.testing.assert_close(split.module.state_dict(), whole.state_dict())


def sizes_of_messages(name, points):
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce, use_backend("torch"):
        results_of(OPERATORS[name], Clouds([[points], [2 * points]], False, torch.float64, dist.get_rank()))
    return [call.args[0].numel() for call in all_reduce.call_args_list]


def refuses_disagreement(name):
    rank = dist.get_rank()
    with pytest.raises(RuntimeError, match="same number of clouds"):
        OPERATORS[name](Clouds([[3] * (1 + rank)] * 2, True, torch.float64, rank))
    with pytest.raises(RuntimeError, match="need gradients"), torch.set_grad_enabled(rank == 0):
        OPERATORS[name](Clouds([[3], [3]], True, torch.float64, rank))
