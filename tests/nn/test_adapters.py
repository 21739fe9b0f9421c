"""Layers that read a sublayer's weight, and do not call it, must still honour whatever is done to that sublayer."""

import copy

import pytest
import torch
from torch.nn.utils import prune

from pointattn import nn
from tests.models.tiny import VARIANTS, inputs, tiny
from tests.support import DEVICE


class Adapted(torch.nn.Module):
    """Doubles a layer, and shows the layer's own attributes as a LoRA wrapper does."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, x):
        return 2 * self.layer(x)


def linear_layers(network):
    return [(name, layer) for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)]


def build(name):
    if name in VARIANTS:
        network = tiny(name).double().eval()
        return network, [x.double() for x in inputs(network)]
    layer = nn.SupertokenAttention(16, 1, 4) if name == "one head" else nn.ChannelAttention(16, 2)
    return layer.to(DEVICE, torch.float64), [torch.randn(1, 8192, 16, dtype=torch.float64, device=DEVICE)]


every_network = pytest.mark.parametrize("name", ["3dgtn", "dtaformer", "3dlst", "scaa", "one head", "Gram form"])


@every_network
@pytest.mark.parametrize("way", ["wrapped", "hooked", "patched"])
def test_adapters_act(name, way):
    network, arguments = build(name)
    doubled = copy.deepcopy(network)
    for _, layer in linear_layers(doubled):
        for parameter in layer.parameters():
            parameter.detach().mul_(2)
    for path, layer in linear_layers(network):
        if way == "wrapped":
            network.set_submodule(path, Adapted(layer))
        elif way == "hooked":
            layer.register_forward_hook(lambda module, inputs, out: 2 * out)
        else:
            layer.forward = lambda x, forward=layer.forward: 2 * forward(x)
    torch.testing.assert_close(network(*arguments), doubled(*arguments))


@every_network
def test_pruned_layers_train(name):
    network, arguments = build(name)
    for _, layer in linear_layers(network):
        prune.l1_unstructured(layer, "weight", 0.5)
    steps = [torch.autograd.grad(network(*arguments).square().sum(), list(network.parameters())) for _ in range(2)]
    torch.testing.assert_close(*steps)


@every_network
@pytest.mark.parametrize("is_hooked", [False, True])
def test_functional_call_differentiates_the_weights_that_it_was_given(name, is_hooked):
    (network, arguments), other = build(name), build(name)[0]
    for _, layer in linear_layers(other) * is_hooked:
        layer.register_forward_hook(lambda *_: None)
    outputs = network(*arguments), torch.func.functional_call(other, network.state_dict(keep_vars=True), (*arguments,))
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), network.parameters()) for out in outputs))


def test_an_adapter_may_add_a_constant():
    block, x = nn.SupertokenOptimization(8, 4).to(DEVICE), torch.randn(2, 30, 8, device=DEVICE)
    block.key.register_forward_hook(lambda module, inputs, out: out + 1)
    scores = (block.key(block.norm(x)) @ block.query(block.supertokens).mT) / 8**0.5
    torch.testing.assert_close(block(x)[1].dense()[:, 0], scores.softmax(-1))

    bias = nn.PositionBias().to(DEVICE)
    expected = bias(x[..., :3])
    for layer in (bias.embed, bias.score):
        layer.register_forward_hook(lambda module, inputs, out: out + 1)
    torch.testing.assert_close(bias(x[..., :3]), expected)


@every_network
def test_backward_hooks_fire(name):
    (network, arguments), fired = build(name), set()
    for path, layer in linear_layers(network):
        layer.register_full_backward_pre_hook(lambda module, gradients, path=path: fired.add(path))
    network(*(x.requires_grad_() for x in arguments)).sum().backward()
    assert fired == dict(linear_layers(network)).keys()


def test_edges_with_an_adapter_are_formed_again_with_the_same_dropout():
    block = nn.EdgeConvolution(8, 8, layers=2).to(DEVICE, torch.float64).eval()
    block.deeper[0].register_forward_pre_hook(lambda module, inputs: torch.nn.functional.dropout(*inputs))
    x, neighbors = torch.randn(1, 9, 8, dtype=torch.float64, device=DEVICE), torch.randint(9, (1, 9, 7), device=DEVICE)

    def seeded(features):
        torch.manual_seed(0)
        return block(features, x[..., :3], neighbors)

    assert torch.autograd.gradcheck(seeded, x.clone().requires_grad_(), fast_mode=True, check_batched_grad=False)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.numel()), lambda _: None):
        seeded(x)
    assert max(sizes) < neighbors.numel() * 8


@every_network
def test_torch_func_differentiates_a_network(name):
    network, arguments = build(name)
    weights = dict(network.named_parameters())
    gradients = torch.func.grad(lambda w: torch.func.functional_call(network, w, (*arguments,)).square().sum())(weights)
    expected = torch.autograd.grad(network(*arguments).square().sum(), network.parameters())
    torch.testing.assert_close(list(gradients.values()), expected)
