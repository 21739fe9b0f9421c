"""Transolver's physics attention, head by head."""

import torch


def physics_attention(layer, keys, values, temperatures):
    spread = []
    for k, v, heat in zip(
        keys.chunk(layer.heads, 2), values.chunk(layer.heads, 2), temperatures.flatten(), strict=True
    ):
        weights = (layer.in_project_slice(k) / heat).softmax(2)
        slices = weights.mT @ v / (weights.sum(1)[..., None] + 1e-5)
        among = (layer.to_q(slices) @ layer.to_k(slices).mT / layer.dim_head**0.5).softmax(2)
        spread.append(weights @ among @ layer.to_v(slices))
    return layer.to_out(torch.cat(spread, 2))


def transolver(layer, x):
    return physics_attention(layer, layer.in_project_x(x), layer.in_project_fx(x), layer.temperature)
