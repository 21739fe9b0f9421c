"""The attention engine, tile by tile. `pointattn.ops.attention` says what it computes."""

import torch
from torch import Tensor

from pointattn.fallback import tiles
from pointattn.fallback.tiles import Rows, Workspace
from pointattn.scores import LOG2E, Attended, Scores, sum_dtype


def attend(scores: Scores, v: Tensor, exp_scores: bool, attended: Attended) -> None:
    out, out_residual, lse, lse_residual = attended
    work = Workspace(v)
    for query_pieces, key_pieces in tiles.score_tiles(scores, v):
        for queries in query_pieces:
            q = tiles.load_queries(scores, queries)
            top = q.new_full((*q.shape[:3], 1), -torch.inf)
            shift, total, sums = torch.zeros_like(top), torch.zeros_like(top), q.new_zeros(*q.shape[:3], v.shape[3])
            for keys in key_pieces:
                k, values = tiles.load_gained(keys, scores.k, scores.key_gain), keys.load(v)
                weights = tiles.score_tile(scores, q, k, queries, keys, work)
                if exp_scores:  # weights near 1 would round away all that tells the queries apart
                    weights = _inner_weights(weights).expm1_()
                else:
                    previous, top = top, torch.maximum(top, weights.amax(-1, keepdim=True))
                    shift = tiles.zero_if_infinite(top)
                    decay = (previous - shift).exp2_()
                    weights.sub_(shift).exp2_()
                    total *= decay
                    sums *= decay
                total += weights.sum(-1, keepdim=True)
                sums += weights @ values
            if exp_scores and key_pieces:
                total += key_pieces[0].length
                sums += sum(keys.load(v).sum(2, keepdim=True) for keys in key_pieces)
            total.masked_fill_(total == 0, 1)
            queries.store_result(out, out_residual, sums.div_(total))
            log_total = total.log2_()
            rounded = shift + log_total
            queries.by_head(lse).copy_(rounded[..., 0])
            queries.by_head(lse_residual).copy_((shift - rounded + log_total)[..., 0])


def attend_backward(
    scores: Scores, v: Tensor, exp_scores: bool, attended: Attended,
    grad_out: Tensor, grad_lse: Tensor | None, grad_v: Tensor, grads: Scores,
) -> None:  # fmt: skip
    work, lse, lse_residual = Workspace(v), attended.lse, attended.lse_residual
    grad_q = grads.q.to(sum_dtype(v))
    for gradient in grads._replace(q=grad_q).row_terms().values():
        gradient.zero_()
    for query_pieces, key_pieces in tiles.score_tiles(scores, v):
        deltas = [_delta(queries, attended, grad_out, grad_lse) for queries in query_pieces]
        for keys in key_pieces:
            k, values = tiles.load_gained(keys, scores.k, scores.key_gain), keys.load(v)
            k_sums, v_sums = k.new_zeros(k.shape), values.new_zeros(values.shape)
            for queries, delta in zip(query_pieces, deltas, strict=True):
                q, rest = tiles.load_queries(scores, queries), (-queries.by_head(lse_residual)[..., None]).exp2_()
                upstream, row_lse = queries.load(grad_out) * rest, queries.by_head(lse)[..., None]
                weights = tiles.score_tile(scores, q, k, queries, keys, work)
                grad_scores = work.product("grad_scores", upstream, values.mT).sub_(delta * rest)
                if exp_scores:
                    grad_scores *= _inner_weights(weights)
                    weights *= LOG2E
                weights.sub_(row_lse).exp2_()
                if not exp_scores:  # a key that has all the weight has the output for its value, bar rounding
                    of_lse = rest * 0 if grad_lse is None else queries.by_head(grad_lse)[..., None] * LOG2E
                    torch.where(weights == rest.where(rest == 1, torch.inf), of_lse, grad_scores, out=grad_scores)
                grad_scores *= weights
                v_sums += weights.mT @ upstream
                k_sums += grad_scores.mT @ q
                queries.by_head(grad_q).add_(grad_scores @ k, alpha=scores.scale)
                _add_bias_gradients(scores, grads, grad_scores, queries, keys, work)
            keys.by_head(grad_v).copy_(v_sums)
            keys.by_head(grads.k).copy_(_undo_gain(keys, k_sums.div_(LOG2E), scores.k, scores.key_gain, grads.key_gain))
        for queries in query_pieces:
            _undo_gain(queries, queries.by_head(grad_q), scores.q, scores.query_gain, grads.query_gain)
    grads.q.copy_(grad_q)


def _inner_weights(scores: Tensor) -> Tensor:
    """The weights of an earlier softmax, in place of their logarithms. Huge scores can round those to far above 0."""
    return scores.clamp_(max=0).exp2_()


def _delta(queries: Rows, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """What the softmax's backward pass subtracts from the gradients of a query's weights."""
    out = queries.load_result(attended.out, attended.out_residual)
    delta = (queries.load(grad_out) * out).sum(-1, keepdim=True)
    return delta if grad_lse is None else delta.sub_(queries.by_head(grad_lse)[..., None], alpha=LOG2E)


def _add_bias_gradients(
    scores: Scores, grads: Scores, grad_scores: Tensor, queries: Rows, keys: Rows, work: Workspace
) -> None:
    if grads.key_bias is not None:
        keys.by_head(grads.key_bias).add_(grad_scores.sum(2))
    if grads.u is not None and grads.t is not None:
        shared = grad_scores[:, 0]
        if grad_scores.shape[1] > 1:
            shared = torch.sum(grad_scores, 1, out=work.take("bias", *shared.shape))
        for unit, difference in enumerate(tiles.position_differences(scores, queries, keys, work)):
            active = difference.gt_(0).mul_(shared)
            queries.of(grads.u)[..., unit].add_(active.sum(2))
            keys.of(grads.t)[..., unit].add_(active.sum(1))


def _undo_gain(rows: Rows, grad: Tensor, features: Tensor, gain: Tensor | None, grad_gain: Tensor | None) -> Tensor:
    """Turns the gradient of `gain * features` into that of the features, in place, and writes that of the gain."""
    if gain is not None and grad_gain is not None:
        rows.of(grad_gain).copy_((grad * rows.load(features)).sum((1, 3)))
        grad *= rows.of(gain)[:, None, :, None]
    return grad
