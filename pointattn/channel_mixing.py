"""Channel-wise attention from its two products, for backends that have no fused kernel for it."""

import torch
from torch import Tensor

from pointattn.interfaces import Channel, ChannelScores, Mix
from pointattn.reference.channel import NORM_FLOOR


def channel_logits(affinity: Tensor, squares: Tensor | None) -> Tensor:
    """(clouds, heads, target, source), before the scale, from q^T k and the squared lengths of their channels."""
    if squares is None:
        return affinity
    inverse_q, inverse_k = squares.clamp(min=NORM_FLOOR**2).sqrt().reciprocal().unbind(2)
    return affinity * inverse_k.unsqueeze(2) * inverse_q.unsqueeze(3)


class TwoProducts:
    """Implements `interfaces.ChannelAttention`."""

    def __init__(self, products: Channel) -> None:
        self.products = products

    def attend(self, scores: ChannelScores, v: Tensor, moments: Tensor, out: Tensor) -> None:
        self.products.gram(scores.q, scores.k, 2 * scores.unit_norm, scores.bounds, moments)
        weights = (channel_logits(*_split(scores, moments)) * _scale(scores)).softmax(3)
        self.products.mix([Mix(v, _dropped(scores, weights).mT, None, None, out)], scores.bounds)

    def attend_backward(
        self, scores: ChannelScores, v: Tensor, moments: Tensor, grad_out: Tensor,
        grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, grad_scale: Tensor | None,
    ) -> None:  # fmt: skip
        (affinity, squares), q, k, bounds = _split(scores, moments), scores.q, scores.k, scores.bounds
        logits = channel_logits(affinity, squares)
        weights, grad = (logits * _scale(scores)).softmax(3), affinity.new_empty(affinity.shape)
        self.products.mix([Mix(grad_out, _dropped(scores, weights), None, None, grad_v)], bounds)
        self.products.gram(grad_out, v, 0, bounds, grad)
        grad = _dropped(scores, grad)
        grad = weights * (grad - (weights * grad).sum(3, keepdim=True))
        if grad_scale is not None:
            torch.sum(grad * logits, (2, 3), out=grad_scale)
        grad, shift_q, shift_k = grad * _scale(scores), None, None
        if squares is not None:
            # One point's channels are just signs, and their gradient would be all rounding.
            grad = grad * (q.shape[1] > 1 if bounds is None else (bounds.diff() > 1).view(-1, 1, 1, 1))
            along = grad * logits
            shifts = torch.stack([along.sum(3), along.sum(2)], dim=2) / -squares
            shift_q, shift_k = shifts.masked_fill(squares < NORM_FLOOR**2, 0).unbind(2)
            grad = channel_logits(grad, squares)
        shifted_q, shifted_k = (q, k) if scores.unit_norm else (None, None)
        self.products.mix(
            [Mix(k, grad.mT, shift_q, shifted_q, grad_q), Mix(q, grad, shift_k, shifted_k, grad_k)], bounds
        )


def _split(scores: ChannelScores, moments: Tensor) -> tuple[Tensor, Tensor | None]:
    return (moments[:, :, :-2], moments[:, :, -2:]) if scores.unit_norm else (moments, None)


def _scale(scores: ChannelScores) -> Tensor | float:
    return scores.scale if scores.head_scale is None else scores.head_scale[:, None, None]


def _dropped(scores: ChannelScores, weights: Tensor) -> Tensor:
    return weights if scores.dropout is None else weights * scores.dropout
