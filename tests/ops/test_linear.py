"""`apply_linear` must be a linear layer in every respect, whichever product it runs on."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pointattn import use_backend
from pointattn.nn import LinearNormReLU
from pointattn.ops import linear
from pointattn.ops.linear import apply_linear


@pytest.fixture(autouse=True)
def _on_any_processor_and_size(monkeypatch):
    monkeypatch.setattr(linear, "outruns_blas", lambda backend: backend == "auto")
    monkeypatch.setattr(linear, "_LEAST_PRODUCTS", 1)


def integer_layer(in_dim, out_dim, bias=True):
    """Its sums are exact in any order."""
    layer = torch.nn.Linear(in_dim, out_dim, bias)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.random_(-3, 4)
    return layer, torch.randint(-3, 4, (2, 301, in_dim)).float().requires_grad_()


def assert_same(use, layer, x):
    torch.testing.assert_close(use(lambda x: apply_linear(layer, x), x), use(layer, x), atol=0, rtol=0)


@pytest.mark.parametrize("backend_name", ["auto", "torch"])
@pytest.mark.parametrize(("in_dim", "out_dim", "bias"), [(1, 1, True), (13, 32, False), (32, 3, True), (80, 130, True)])
def test_outputs_and_gradients(poisoned_buffers, backend_name, in_dim, out_dim, bias):
    layer, x = integer_layer(in_dim, out_dim, bias)

    def step(function, x):
        out = function(x.mT.contiguous().mT[:, 1:]).add_(1)
        return out, torch.autograd.grad(out.sum() + out[0, 5] @ out[1, 9].detach(), (x, *layer.parameters()))

    with use_backend(backend_name):
        assert apply_linear(layer, x).grad_fn.name() == "_LinearBackward"
        assert_same(step, layer, x)


def test_the_rest_of_autograd():
    layer, x = integer_layer(4, 5)

    def second_derivative(function, x):
        (gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.sum(), layer.weight)

    def checkpointed(function, x):
        with use_backend("torch"):
            out = checkpoint(function, x, use_reentrant=False)
        return torch.autograd.grad(out.sum(), (x, layer.weight))

    def counted(function, x):
        with FlopCounterMode(display=False) as counter:
            function(x).sum().backward()
        return counter.get_total_flops()

    def batched(function, x):
        return torch.autograd.grad(function(x), x, torch.ones(3, 2, 301, 5), is_grads_batched=True)

    def zero_gradient(function, x):
        return torch.autograd.grad(function(x).sgn().sum(), x)[0] + 0

    def watched(function, x):
        seen = []
        with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module is layer)):
            function(x)
        return seen

    for use in (
        zero_gradient,
        watched,
        second_derivative,
        checkpointed,
        counted,
        batched,
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
    ):
        assert_same(use, layer, x)


def test_an_exported_layer_is_still_a_module():
    exported = torch.export.export(LinearNormReLU(4, 5).eval(), (torch.ones(3, 4),))
    stacks = [node.meta.get("nn_module_stack", {}).values() for node in exported.graph.nodes]
    assert "linear" in {name for stack in stacks for name, _ in stack}


def test_a_frozen_layer_keeps_no_input():
    layer, x = integer_layer(4, 5)
    inner = x + 0
    out = apply_linear(layer.requires_grad_(False), inner)
    inner.zero_()
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0][0, 0], layer.weight.sum(0))


def test_a_wrong_width_is_refused_as_torch_refuses_it():
    layer, x = integer_layer(4, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        apply_linear(layer, x[..., :3])
