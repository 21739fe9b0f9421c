"""Supertoken pooling, a few points at a time against all tokens. See `pointattn.ops.supertokens`."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pointattn.fallback import tiles
from pointattn.fallback.tiles import Rows, Workspace
from pointattn.scores import LOG2E, Pooled, Scores, sum_dtype


def pool(scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled) -> None:
    out, mass, lse, index, residual = pooled
    work = Workspace(v)
    for point_pieces, tokens in _groups(scores, v):
        k = tokens.load(scores.k).contiguous()
        sums, group_mass = k.new_zeros(*k.shape[:3], v.shape[3]), k.new_zeros(k.shape[:3])
        for points in point_pieces:
            weights = tiles.score_tile(scores, tiles.load_queries(scores, points), k, points, tokens, work)
            top, choice = weights.max(-1, keepdim=True) if hard else (weights.amax(-1, keepdim=True), index)
            top = tiles.zero_if_infinite(top)
            total = weights.sub_(top).exp2_().sum(-1, keepdim=True)
            total.masked_fill_(total == 0, 1)
            points.by_head(lse).copy_((top + total.log2())[..., 0])
            if hard:
                points.by_head(index).copy_(choice[..., 0])
                _add_by_index(sums, choice, points.load(v))
                _add_by_index(group_mass[..., None], choice, torch.ones_like(top))
            else:
                weights *= total.reciprocal_()
                sums += weights.mT @ points.load(v)
                group_mass += weights.sum(2)
        tokens.store_result(out, residual, sums * _inverse_divisor(group_mass, hard, eps)[..., None])
        tokens.by_head(mass).copy_(group_mass)


def pool_backward(
    scores: Scores, v: Tensor, hard: bool, eps: float, pooled: Pooled,
    grad_pooled: Tensor, grad_mass: Tensor | None, grad_v: Tensor, grads: Scores,
) -> None:  # fmt: skip
    out, mass, lse, index, residual = pooled
    work = Workspace(v)
    for point_pieces, tokens in _groups(scores, v):
        k = tokens.load(scores.k).contiguous()
        inverse = _inverse_divisor(tokens.by_head(mass), hard, eps)
        grad_sums = (tokens.load(grad_pooled) * inverse[..., None]).contiguous()
        grad_total = -(grad_sums * tokens.load_result(out, residual)).sum(-1)
        if grad_mass is not None:
            grad_total += tokens.by_head(grad_mass)
        k_sums, bias_sums = torch.zeros_like(k), torch.zeros_like(grad_total)
        for points in point_pieces:
            q = tiles.load_queries(scores, points)
            weights = tiles.score_tile(scores, q, k, points, tokens, work)
            weights.sub_(points.by_head(lse)[..., None]).exp2_()
            points.by_head(grad_v).copy_(_pick(grad_sums, points.by_head(index)) if hard else weights @ grad_sums)
            grad_scores = work.product("grad_scores", points.load(v), grad_sums.mT).add_(grad_total[:, :, None])
            grad_scores *= weights
            grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
            points.by_head(grads.q).copy_((grad_scores @ k).mul_(scores.scale))
            k_sums += grad_scores.mT @ q
            if grads.key_bias is not None:
                bias_sums += grad_scores.sum(2)
        tokens.by_head(grads.k).copy_(k_sums.div_(LOG2E))
        if grads.key_bias is not None:
            tokens.by_head(grads.key_bias).copy_(bias_sums)


def gather(scores: Scores, tokens: Tensor, choice: Tensor, out: Tensor) -> None:
    for point_pieces, token_rows in _groups(scores, tokens):
        for points in point_pieces:
            points.by_head(out).copy_(_pick(token_rows.by_head(tokens), points.by_head(choice)))


def scatter(scores: Scores, values: Tensor, choice: Tensor, out: Tensor) -> None:
    for point_pieces, tokens in _groups(scores, values):
        sums = out.new_zeros(tokens.by_head(out).shape, dtype=sum_dtype(out))
        for points in point_pieces:
            _add_by_index(sums, points.by_head(choice)[..., None], points.load(values))
        tokens.by_head(out).copy_(sums)


def _groups(scores: Scores, v: Tensor) -> Iterator[tuple[list[Rows], Rows]]:
    # A cloud without tokens has no points either: only offset attention can have one.
    for point_pieces, token_pieces in tiles.score_tiles(scores, v, all_keys=True):
        if token_pieces:
            yield point_pieces, token_pieces[0]


def _inverse_divisor(mass: Tensor, hard: bool, eps: float) -> Tensor:
    return tiles.inverse_or_zero(mass.clamp(min=1) if hard else mass + eps)


def _pick(tokens: Tensor, index: Tensor) -> Tensor:
    return tokens.gather(2, index[..., None].expand(*index.shape, tokens.shape[3]))


def _add_by_index(sums: Tensor, index: Tensor, values: Tensor) -> None:
    """As a product, since on a GPU `scatter_add_` sums in an order that changes from run to run."""
    sums += (index == torch.arange(sums.shape[2], device=sums.device)).to(values.dtype).mT @ values
