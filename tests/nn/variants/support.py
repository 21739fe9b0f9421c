"""What the tests of the variants and of the drop-in layers share."""

import copy

import torch

from tests.support import DEVICE


def trained(layer, dtype=torch.float64):
    """The layer with every parameter and statistic moved off its initial value."""
    with torch.no_grad():
        for tensor in (*layer.parameters(), *layer.buffers()):
            if tensor.is_floating_point():
                tensor += 0.2 * torch.rand_like(tensor) - 0.1
    return layer.to(DEVICE, dtype)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, device=DEVICE, requires_grad=True)


def assert_matches(layer, formula, *inputs, call=lambda layer, *inputs: layer(*inputs), **tolerance):
    """The output, every gradient and the running statistics equal those of the formula on a copy of the layer."""
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    results = []
    for module, function in ((copy.deepcopy(layer), formula), (layer, call)):
        out = function(module, *inputs)
        upstream = torch.arange(out.numel(), device=DEVICE).sin().view(out.shape).to(out.dtype)
        gradients = torch.autograd.grad(out, [*leaves, *module.parameters()], upstream)
        results.append([out, gradients, dict(module.named_buffers())])
    torch.testing.assert_close(results[1], results[0], **tolerance)


def assert_trains_under_autocast(layer, *inputs):
    expected = layer(*inputs)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(DEVICE.type, dtype):
            out = layer(*inputs)
        assert (out - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
        assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), layer.parameters()))


def compiled(layer, *inputs):
    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs)


def vector_attention(layer, x, xyz, lengths, padding):
    """Point Transformer's formula on packed rows. Spare slots are "masked", the cloud's "first" point or "zeros"."""
    rows, spare, start, k = [], [], 0, getattr(layer, "nsample", layer.neighbors)
    for cloud in xyz.detach().split(lengths):
        for point, distances in enumerate((cloud[:, None] - cloud).norm(dim=2)):
            nearest = distances.argsort(stable=True)[:k].tolist()
            rows.append([start + j for j in nearest + [0 if padding == "first" else point] * (k - len(nearest))])
            spare.append([slot >= len(nearest) for slot in range(k)])
        start += len(cloud)
    index, spare = torch.tensor(rows, device=DEVICE), torch.tensor(spare, device=DEVICE)[..., None]
    keys, values = (linear(x)[index] * ~(spare & (padding == "zeros")) for linear in (layer.linear_k, layer.linear_v))
    position = layer.linear_p((xyz[index] - xyz[:, None]).flatten(0, 1).to(x.dtype)).view_as(keys)
    logits = layer.linear_w((keys - layer.linear_q(x)[:, None] + position).flatten(0, 1)).unflatten(0, index.shape)
    weights = logits.masked_fill(spare & (padding == "masked"), -torch.inf).softmax(1)
    return (weights[..., torch.arange(values.shape[2]) % weights.shape[2]] * (values + position)).sum(1)
