import pytest
import torch

from pointattn import Packing, Position, nn
from pointattn import functional as F
from tests.support import DEVICE

x = torch.zeros(2, 6, 2, 8, device=DEVICE)
flat, scalars = x.flatten(0, 1), x[..., 0, 0]
position = Position(x[:, :, 0, :3], x[:, :, 0, :3], x[0, 0, 0, :3])
two_clouds = Packing.from_lengths([5, 7])


def wca_map():
    return F.weighted_cross_attention(x, x, x, scalars)[1]


WRONG_CALLS = [
    (lambda: F.point_attention(x[..., :4], x, x), ValueError, r"q must have shape \(batch, points, 2, 8\); got"),
    (lambda: F.point_attention(x, x, x[:, :5]), ValueError, r"v must have shape \(2, 6, 2, dim\); got \(2, 5, 2, 8\)"),
    (lambda: F.point_attention(x[:1], x, x), ValueError, "q must hold as many clouds .* 2; got 1"),
    (lambda: F.point_attention(flat, flat, flat), ValueError, "k must have shape .* Packing"),
    (lambda: F.point_attention(x, x, x, packing=two_clouds), ValueError, "k, being packed, must have shape"),
    (lambda: F.point_attention(x, x, x.half()), TypeError, "v must have the dtype of q, torch.float32; got"),
    (lambda: F.point_attention(x.long(), x, x), TypeError, "q must be float32.* got torch.int64"),
    (lambda: F.point_attention(x, x.to("meta"), x), ValueError, "k must be on the device .* got meta"),
    (lambda: F.point_attention(x.cpu().numpy(), x, x), TypeError, "q must be a tensor; got ndarray"),
    (lambda: F.point_attention(*[x[..., :0]] * 3), ValueError, "k must have at least one head and one channel"),
    (lambda: F.point_attention(x, x, x, key_bias=scalars > 0), TypeError, "key_bias must be float32.* torch.bool"),
    (lambda: F.point_attention(x, x, x, key_bias=scalars[0]), ValueError, r"key_bias .* \(2, 6\) or \(2, 6, 2\)"),
    (lambda: F.point_attention(x, x, x, scale=torch.ones(2)), TypeError, "scale must be a number"),
    (lambda: F.point_attention(x, x, x, position=scalars), TypeError, "position must be a Position"),
    (lambda: F.point_attention(x, x, x, position=position._replace(key=x[:, :5, 0, :3])), ValueError, "position.key"),
    (lambda: F.point_attention(x, x, x, position=position._replace(weight=x.new_ones(9))), ValueError, "1 to 8"),
    (lambda: F.point_attention(*[flat] * 3, packing=torch.tensor([5, 12])), TypeError, "must be a Packing"),
    (
        lambda: F.point_attention(*[flat] * 3, packing=Packing.from_cu_seqlens([0, 4, 10])),
        ValueError,
        "k has 12 rows, but its packing covers 10.*from_cu_seqlens",
    ),
    (lambda: F.point_attention(*[flat] * 3, packing=Packing.from_offset([5, 7])), ValueError, "from_lengths"),
    (lambda: F.weighted_cross_attention(x, x, x, scalars[:1]), ValueError, r"keep must have shape \(2, 6\)"),
    (lambda: F.reconstruct_tokens(wca_map(), x, normalize="mean"), ValueError, "normalize must be 'softmax' or 'sum'"),
    (lambda: F.reconstruct_tokens(wca_map(), x[:, :5]), ValueError, r"tokens must have shape \(2, 6, 2, dim\)"),
    (lambda: F.reconstruct_tokens(wca_map().dense(), x), TypeError, "wca_map must be the second result"),
    (lambda: F.supertoken_pool(x[:, :0], x, x), ValueError, "tokens must hold at least one"),
    (lambda: F.supertoken_pool(x, x, x, token_bias=scalars), ValueError, "token_bias must have shape"),
    (lambda: F.supertoken_pool(x, x, x, eps=-1), ValueError, "eps must be 0 or more"),
    (lambda: F.supertoken_unpool(wca_map(), x), TypeError, "assignment must be the second result"),
    (lambda: F.offset_attention(x[:, :5], x, x), ValueError, "q must have shape"),
    (lambda: F.channel_attention(x, x, x[..., :4]), ValueError, "v must have shape"),
    (lambda: F.channel_attention(x, x, x, scale=x.new_ones(3)), ValueError, r"scale must have shape \(2\)"),
    (lambda: F.channel_attention(x, x, x, dropout=2), ValueError, "dropout must be a probability"),
    (lambda: nn.PointAttention(10, 3), ValueError, "dim=10 and heads=3"),
    (lambda: nn.PointAttention(4, 1)(x[:, :, 0]), ValueError, r"x must have shape \(batch, points, 4\)"),
    (lambda: nn.PointAttention(8, 1, position_bias=True)(x[:, :, 0]), ValueError, "xyz must be given"),
    (lambda: nn.SupertokenAttention(8, 1, 0), ValueError, "tokens must be at least 1"),
    (lambda: nn.PositionBias(9), ValueError, "hidden must be 1 to 8"),
]


@pytest.mark.parametrize(("call", "kind", "message"), WRONG_CALLS, ids=[case[2][:30] for case in WRONG_CALLS])
def test_the_error_names_the_argument(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
