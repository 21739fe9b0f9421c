"""The attention engine, tile by tile. `pointattn.ops.attention` says what it computes."""

import math

import torch
from torch import Tensor

from pointattn.fallback import tiles
from pointattn.fallback.tiles import Rows, Workspace
from pointattn.scores import EXPM1_TERMS, LOG2E, Attended, ScoreGradients, Scores, sum_dtype


def attend(scores: Scores, v: Tensor, nested: bool) -> Attended:
    out, out_rest, lse, lse_rest = attended = Attended.empty(scores, v)
    if _suits_flash(scores, v, nested):
        # Given a scale, its two passes round the scores differently, and large ones get wrong gradients.
        by_head, natural_lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *_heads_first(scores.q * scores.scale, scores.k, v), scale=1.0
        )
        exact_lse = natural_lse.mT.double() * LOG2E
        lse_rest.copy_(exact_lse - lse.copy_(exact_lse))
        return Attended(by_head.transpose(1, 2).contiguous(), out_rest, lse, lse_rest)
    work = Workspace(v)
    for query_pieces, key_pieces in tiles.score_tiles(scores, v):
        for queries in query_pieces:
            q = tiles.load_queries(scores, queries)
            top = q.new_full((*q.shape[:3], 1), -torch.inf)
            shift, total, sums = torch.zeros_like(top), torch.zeros_like(top), q.new_zeros(*q.shape[:3], v.shape[3])
            for keys in key_pieces:
                k, values = tiles.load_gained(keys, scores.k, scores.key_gain), keys.load(v)
                weights = tiles.score_tile(scores, q, k, queries, keys, work)
                if nested:  # weights near 1 would round away all that tells the queries apart
                    weights = _expm1(weights.exp2_(), work)
                else:
                    previous, top = top, torch.maximum(top, weights.amax(-1, keepdim=True))
                    shift = tiles.zero_if_infinite(top)
                    decay = (previous - shift).exp2_()
                    weights.sub_(shift).exp2_()
                    total *= decay
                    sums *= decay
                total += weights.sum(-1, keepdim=True)
                sums += weights @ values
            if nested and key_pieces:
                total += key_pieces[0].length
                sums += sum(keys.load(v).sum(2, keepdim=True) for keys in key_pieces)
            total.masked_fill_(total == 0, 1)
            queries.by_head(out).copy_(sums.div_(total))
            if out_rest.numel():
                queries.by_head(out_rest).copy_(sums.sub_(queries.by_head(out)))
            log_total = total.log2_()
            rounded = shift + log_total
            queries.by_head(lse).copy_(rounded[..., 0])
            queries.by_head(lse_rest).copy_((shift - rounded + log_total)[..., 0])
    return attended


def attend_backward(
    scores: Scores, v: Tensor, nested: bool, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None
) -> tuple[Tensor, ScoreGradients]:
    out, _, lse, lse_rest = attended
    if grad_lse is None and _suits_flash(scores, v, nested):
        natural_lse = ((lse.double() + lse_rest) / LOG2E).to(lse.dtype).mT
        by_head = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_heads_first(grad_out, scores.q * scores.scale, scores.k, v, out), natural_lse, 0.0, False, scale=1.0
        )
        grad_q, grad_k, grad_v = (gradient.transpose(1, 2).contiguous() for gradient in by_head)
        return grad_v, ScoreGradients(grad_q.mul_(scores.scale), grad_k, None, None, None, None, None)

    work, dtype = Workspace(v), sum_dtype(v)
    grad_k, grad_v = scores.k.new_empty(scores.k.shape), v.new_empty(v.shape)
    grads = ScoreGradients._make(
        [scores.q.new_zeros(scores.q.shape, dtype=dtype), grad_k]
        + [None if term is None else term.new_zeros(term.shape) for term in scores[2:7]]
    )
    for query_pieces, key_pieces in tiles.score_tiles(scores, v):
        deltas = [_delta(queries, attended, grad_out, grad_lse) for queries in query_pieces]
        for keys in key_pieces:
            k, values = tiles.load_gained(keys, scores.k, scores.key_gain), keys.load(v)
            k_sums, v_sums = k.new_zeros(k.shape), values.new_zeros(values.shape)
            for queries, delta in zip(query_pieces, deltas, strict=True):
                q, rest = tiles.load_queries(scores, queries), (-queries.by_head(lse_rest)[..., None]).exp2_()
                upstream, row_lse = queries.load(grad_out) * rest, queries.by_head(lse)[..., None]
                weights = tiles.score_tile(scores, q, k, queries, keys, work)
                grad_scores = work.product("grad_scores", upstream, values.mT).sub_(delta * rest)
                if nested:
                    grad_scores *= weights.exp2_()
                    weights *= LOG2E
                grad_scores *= weights.sub_(row_lse).exp2_()
                v_sums += weights.mT @ upstream
                k_sums += grad_scores.mT @ q
                queries.by_head(grads.q).add_(grad_scores @ k, alpha=scores.scale)
                _add_bias_gradients(scores, grads, grad_scores, queries, keys, work)
            keys.by_head(grad_v).copy_(v_sums)
            keys.by_head(grad_k).copy_(_undo_gain(keys, k_sums.div_(LOG2E), scores.k, scores.key_gain, grads.key_gain))
        for queries in query_pieces:
            _undo_gain(queries, queries.by_head(grads.q), scores.q, scores.query_gain, grads.query_gain)
    return grad_v, grads._replace(q=grads.q.to(v.dtype))


def _expm1(x: Tensor, work: Workspace) -> Tensor:
    """For x from 0 to 1, which it may overwrite. On a CPU, Taylor's series is many times faster than torch's own."""
    if not x.is_cpu or x.dtype == torch.float64:
        return x.expm1_()
    highest, *lower = x.new_tensor([1 / math.factorial(n) for n in range(EXPM1_TERMS, 0, -1)])
    series = highest
    for coefficient in lower:
        series = torch.addcmul(coefficient, series, x, out=work.take("series", *x.shape))
    return series.mul_(x)


def _delta(queries: Rows, attended: Attended, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """What the softmax's backward pass subtracts from the gradients of a query's weights."""
    out = queries.load(attended.out)
    if attended.out_rest.numel():
        out = out + queries.by_head(attended.out_rest)
    delta = (queries.load(grad_out) * out).sum(-1, keepdim=True)
    return delta if grad_lse is None else delta.sub_(queries.by_head(grad_lse)[..., None], alpha=LOG2E)


def _add_bias_gradients(
    scores: Scores, grads: ScoreGradients, grad_scores: Tensor, queries: Rows, keys: Rows, work: Workspace
) -> None:
    if grads.key_bias is not None:
        keys.by_head(grads.key_bias).add_(grad_scores.sum(2))
    if grads.query_steps is not None and grads.key_steps is not None:
        shared = grad_scores[:, 0]
        if grad_scores.shape[1] > 1:
            shared = torch.sum(grad_scores, 1, out=work.take("bias", *shared.shape))
        for unit, difference in enumerate(tiles.position_differences(scores, queries, keys, work)):
            active = torch.ops.aten.threshold_backward(shared, difference, 0, grad_input=difference)
            queries.of(grads.query_steps)[..., unit].add_(active.sum(2))
            keys.of(grads.key_steps)[..., unit].add_(active.sum(1))


def _undo_gain(rows: Rows, grad: Tensor, features: Tensor, gain: Tensor | None, grad_gain: Tensor | None) -> Tensor:
    """Turns the gradient of `gain * features` into that of the features, in place, and writes that of the gain."""
    if gain is not None and grad_gain is not None:
        rows.of(grad_gain).copy_((grad * rows.load(features)).sum((1, 3)))
        grad *= rows.of(gain)[:, None, :, None]
    return grad


def _suits_flash(scores: Scores, v: Tensor, nested: bool) -> bool:
    """Whether PyTorch's fused CPU attention applies. Its 16-bit forms round sums to 16 bits."""
    return (
        v.device.type == "cpu"
        and v.itemsize > 2
        and not nested
        and all(term is None for term in scores[2:-1])
        and v.shape[3] == scores.q.shape[3]
        and v.numel() > 0
        and scores.q.numel() > 0
    )


def _heads_first(*features: Tensor) -> list[Tensor]:
    return [(x if x.stride(3) == 1 and 0 not in x.stride() else x.contiguous()).transpose(1, 2) for x in features]
