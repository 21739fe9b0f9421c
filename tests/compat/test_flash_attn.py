import pytest
import torch
from torch._subclasses import FakeTensorMode

from pointattn.compat import flash_attn
from tests.support import DEVICE


def sdpa(q, k, v, scale=None):
    heads_first = (x.transpose(-2, -3).float() for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, scale=scale, enable_gqa=True)
    return out.transpose(-2, -3).to(q.dtype)


def bounds(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_call_of_point_transformer_v3(installed, dtype):
    from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func as attend

    qkv = torch.randn(30, 3, 2, 18, dtype=dtype, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = attend(qkv, bounds(0, 12, 24, 30), max_seqlen=12, dropout_p=0, softmax_scale=0.3)
    expected = torch.cat([sdpa(*patch.unbind(1), 0.3) for patch in qkv.split(12)])
    ours, theirs = ([y, *torch.autograd.grad(y.sum(), qkv)] for y in (out, expected))
    torch.testing.assert_close(ours, theirs, atol=4 * torch.finfo(dtype).eps, rtol=0)
    assert out.is_contiguous()  # callers view it as (total, channels)


def test_every_layout_and_shared_heads():
    q, kv, qkv = (torch.randn(2, *shape, 8, device=DEVICE) for shape in ((5, 4), (7, 2, 2), (5, 3, 2)))
    expected = sdpa(q, *kv.unbind(2), 0.5)
    torch.testing.assert_close(flash_attn.flash_attn_func(q, *kv.unbind(2), 0.0, 0.5), expected)
    torch.testing.assert_close(flash_attn.flash_attn_kvpacked_func(q, kv, softmax_scale=0.5), expected)
    torch.testing.assert_close(flash_attn.flash_attn_qkvpacked_func(qkv, deterministic=True), sdpa(*qkv.unbind(2)))
    packed = q.flatten(0, 1), kv.flatten(0, 1), bounds(0, 5, 10), bounds(0, 7, 14), 5, 7, 0.0, 0.5
    torch.testing.assert_close(flash_attn.flash_attn_varlen_kvpacked_func(*packed), expected.flatten(0, 1))


def test_reads_no_value_on_the_host():
    with FakeTensorMode(), torch.device(DEVICE):  # a fake tensor holds no values, so a wait for the GPU would raise
        out = flash_attn.flash_attn_varlen_qkvpacked_func(torch.empty(9, 3, 2, 8), torch.empty(3).int(), 5)
    assert out.shape == (9, 2, 8)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout_p", 0.1),
        ("causal", True),
        ("window_size", (4, 4)),
        ("softcap", 30.0),
        ("alibi_slopes", torch.ones(2)),
        ("return_attn_probs", True),
    ],
)
def test_an_option_that_we_lack_says_so(name, value):
    with pytest.raises(NotImplementedError, match=f"does not provide {name}="):
        flash_attn.flash_attn_qkvpacked_func(torch.ones(1, 4, 3, 2, 8), **{name: value})
