"""The attention layer of PCT (Guo et al., 2021), as PCT_Pytorch lays it out."""

from typing import Any

import torch
from torch import Tensor, nn

from pointattn.checks import are_plain, autocast_features, check_shape
from pointattn.nn.variants.offset import one_head_offset_attention, quarter


class SA_Layer(nn.Module):
    """The Point Cloud Transformer's offset attention. `q_conv` and `k_conv` share one weight.

    Args:
        channels: the number of channels, in and out, which is at least 4.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.q_conv, self.k_conv = (nn.Conv1d(channels, quarter("channels", channels), 1, bias=False) for _ in range(2))
        self.q_conv.weight = self.k_conv.weight
        self.v_conv = nn.Conv1d(channels, channels, 1)
        self.trans_conv = nn.Conv1d(channels, channels, 1)
        self.after_norm = nn.BatchNorm1d(channels)
        self.act = nn.ReLU()
        self.register_load_state_dict_pre_hook(_refuse_untied_weights)

    def forward(self, x: Tensor) -> Tensor:
        """Let every point attend to every point of its cloud.

        Args:
            x: the features, (batch, channels, points).

        Returns:
            A tensor shaped like x.
        """
        check_shape("x", x, ("batch", self.channels, "points"))
        (cast,) = autocast_features(x=x)
        k = _project(self.k_conv, cast)
        is_tied = are_plain(self.q_conv, self.k_conv) and self.q_conv.weight is self.k_conv.weight
        q = k if is_tied else _project(self.q_conv, cast)
        offset = x - one_head_offset_attention(q, k, _project(self.v_conv, cast)).mT
        return x + self.act(self.after_norm(_project(self.trans_conv, offset, channels_last=False)))


def _project(layer: nn.Conv1d, x: Tensor, channels_last: bool = True) -> Tensor:
    """A convolution of width 1 as a matrix product, which writes either layout at no cost."""
    if not are_plain(layer):
        return layer(x).mT if channels_last else layer(x)
    weight = layer.weight.squeeze(2).expand(x.shape[0], -1, -1)
    factors = (x.mT, weight.mT) if channels_last else (weight, x)
    if layer.bias is None:
        return torch.bmm(*factors)
    return torch.baddbmm(layer.bias if channels_last else layer.bias[:, None], *factors)


def _refuse_untied_weights(layer: SA_Layer, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
    # Loading them would silently keep the keys' weight for both.
    q, k, errors = state.get(f"{prefix}q_conv.weight"), state.get(f"{prefix}k_conv.weight"), rest[-1]
    if q is None or k is None or q.is_meta or layer.q_conv.weight is not layer.k_conv.weight:
        return
    if q.shape == k.shape and not torch.allclose(q, k, rtol=0, atol=0, equal_nan=True):
        errors.append(
            f"{prefix}q_conv.weight and {prefix}k_conv.weight differ, but SA_Layer ties them. Untie them before "
            "loading: layer.q_conv.weight = torch.nn.Parameter(layer.k_conv.weight.detach().clone())"
        )
