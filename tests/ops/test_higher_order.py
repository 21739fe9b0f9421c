"""Second derivatives and forward-mode derivatives, against those of the reference formulas."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, use_backend
from pointattn import functional as F
from pointattn.ops import formulas
from tests.attention import every_operator, randn
from tests.layers import LAYERS
from tests.models.tiny import tiny
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE

TINY = Sizes(points=7, queries=3, clouds=1, heads=1, dim=4)
PACKED = Sizes(points=[5, 0, 4], queries=[2, 3, 0], heads=2, dim=3)


def loss_of(outputs):
    return sum(y.sin().sum() for y in (outputs.values() if isinstance(outputs, dict) else [outputs]))


def derivatives(function, inputs, order=2, parameters=()):
    """The last of a chain of gradients, each that of a penalty on the one before."""
    torch.manual_seed(1)  # some layers draw noise in training
    inputs = [x.detach().requires_grad_() for x in inputs]
    loss = loss_of(function(*inputs))
    for _ in range(order - 1):
        loss = sum(
            x.square().sum() for x in torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        )
    return torch.autograd.grad(loss, [*inputs, *parameters], materialize_grads=True)


def positional(problem):
    return lambda *inputs: problem.function(**dict(zip(problem.inputs, inputs, strict=True))), problem.inputs.values()


def assert_as_reference(compute, tolerance):
    results = compute()
    with use_backend("reference"):
        expected = compute()
    size = max(float(x.detach().abs().max()) for x in expected if x.numel())
    assert size > 0
    torch.testing.assert_close(results, expected, rtol=0, atol=tolerance * size)


@every_operator
def test_second_derivatives_on_every_backend(backend, operator):
    problem = OPERATORS[operator](TINY).to(torch.float32)
    assert_as_reference(lambda: derivatives(*positional(problem)), 1e-5)


@every_operator
@pytest.mark.parametrize("order", [2, 3])
def test_packs_with_empty_clouds(operator, order):
    problem = OPERATORS[operator](PACKED).to(torch.float64)
    with use_backend("torch"):
        assert_as_reference(lambda: derivatives(*positional(problem), order), 1e-11)


@every_operator
def test_against_finite_differences(operator):
    if operator == "hard pooling":
        pytest.skip("straight-through gradients are not those of the forward pass")
    function, inputs = positional(OPERATORS[operator](TINY).to(torch.float64))
    with use_backend("torch"):
        assert torch.autograd.gradgradcheck(
            lambda *inputs: tuple(function(*inputs).values()), [x.requires_grad_() for x in inputs], fast_mode=True
        )


@every_operator
@pytest.mark.parametrize("way", ["jacrev twice", "hessian", "jvp", "grad, then backward", "vectorized"])
def test_transforms(operator, way):
    problem = OPERATORS[operator](TINY._replace(points=3, dim=2)).to(torch.float32)
    k = problem.inputs["k"]

    def loss(k):
        return loss_of(problem.function(**problem.inputs | {"k": k}))

    def grad_then_backward(k):
        return torch.autograd.grad(torch.func.grad(loss)(k.requires_grad_()).square().sum(), k)[0]

    compute = {
        "jacrev twice": torch.func.jacrev(torch.func.jacrev(loss)),
        "hessian": torch.func.hessian(loss),
        "jvp": lambda k: torch.func.jvp(loss, (k,), (k.cos(),))[1],
        "grad, then backward": grad_then_backward,
        "vectorized": lambda k: torch.autograd.functional.hessian(loss, k, vectorize=True),
    }[way]
    assert_as_reference(lambda: [compute(k.clone())], 1e-4)


@every_operator
def test_checkpoints_and_hooks_for_saved_tensors(operator):
    function, inputs = positional(OPERATORS[operator](TINY).to(torch.float32))
    with torch.autograd.graph.save_on_cpu():
        results = derivatives(lambda *inputs: checkpoint(function, *inputs, use_reentrant=False), inputs)
    torch.testing.assert_close(results, derivatives(function, inputs))


@every_operator
def test_autocast(operator):
    function, inputs = positional(OPERATORS[operator](TINY).to(torch.float32))
    with torch.autocast(DEVICE.type, torch.float16):
        results = derivatives(function, inputs)
    results, expected = (torch.cat([x.flatten() for x in xs]) for xs in (results, derivatives(function, inputs)))
    assert (results - expected).norm() < 0.02 * expected.norm()


def test_one_tensor_in_every_role_with_masked_points_and_a_changed_output():
    mask = torch.tensor([[0, -torch.inf, 0], [-torch.inf] * 3], device=DEVICE)
    x = randn(2, 3, 1, 4)
    assert_as_reference(lambda: derivatives(lambda x: F.point_attention(x, x, x, key_bias=mask).mul_(2), [x]), 1e-5)


def test_hard_pooling_keeps_the_choice_that_the_kernel_made():
    tokens, k = randn(1, 3, 1, 4), randn(1, 5, 1, 4)
    scores = F.arguments.read_pooling(tokens, k, k)[0]
    last = torch.full((1, 5, 1), 2, device=DEVICE)
    assert formulas.pool_as_chosen(k, True, 0.0, "auto", *scores, last).mass.flatten().tolist() == [0, 0, 5]


@every_operator
def test_first_derivatives_with_a_graph_form_no_dense_matrix(operator):
    sizes, largest = Sizes(points=64, queries=48, clouds=1, heads=1, dim=4), []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    function, (first, *others) = positional(OPERATORS[operator](sizes).to(torch.float32))
    with RecordSizes():
        torch.func.grad(lambda x: loss_of(function(x, *others)))(first)
        torch.autograd.grad(loss_of(function(first.requires_grad_(), *others)), first, create_graph=True)
    assert 0 < max(largest) <= sizes.points * sizes.dim


@pytest.mark.parametrize("order", [2, 3])
def test_grouping(backend, order):
    index, packing = torch.tensor([[0, 3, -1], [-1, -1, -1], [4, 4, 1]], device=DEVICE), Packing.from_lengths([3, 4])

    def function(features, xyz, queries):
        spread = F.interpolate(features, xyz, queries, packing=packing)
        return {"max": F.neighbor_max(features, index), "spread": spread}

    inputs = randn(7, 2), randn(7, 3), randn(7, 3)
    assert_as_reference(lambda: derivatives(function, inputs, order), 1e-4)


@pytest.mark.parametrize("name", ["torch", "reference"])
@pytest.mark.parametrize("packing", [None, Packing.from_lengths([2, 3])])
def test_the_chamfer_distance_curves_where_points_coincide(name, packing):
    other = randn(*([5] if packing else [1, 5]), 3)
    with use_backend(name):
        hessian = torch.autograd.functional.hessian(
            lambda x: F.chamfer_distance(x, other, packing=packing).sum(), other
        )
    sizes = torch.tensor([2, 2, 3, 3, 3] if packing else [5] * 5, device=DEVICE)
    torch.testing.assert_close(hessian.view(15, 15), (4 / sizes).repeat_interleave(3).diag())


def test_lengths_of_zero_have_finite_second_derivatives():
    cube = torch.cartesian_prod(*[torch.arange(3.0, device=DEVICE)] * 3)[None]  # one point is the mean of all
    dead = torch.cat([randn(1, 5, 1, 2), torch.zeros(1, 5, 1, 1, device=DEVICE)], dim=3)
    for function, x in [
        (lambda xyz: F.knn(xyz, xyz, 2).distance, cube),
        (tiny("3dlst").eval(), cube),
        (lambda x: F.channel_attention(dead, dead + 0 * x, x, unit_norm=True), dead),
    ]:
        with use_backend("torch"):
            assert derivatives(function, [x])[0].isfinite().all()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("training", [True, False])
def test_layers(name, training, nothing_is_small, monkeypatch):
    monkeypatch.setattr("pointattn.functional.channel._GRAM_MIN_ELEMENTS", {})
    layer = LAYERS[name].build(torch.float64).train(training)
    inputs = LAYERS[name].inputs(torch.float64, points=32)
    with use_backend("torch"):
        assert_as_reference(lambda: derivatives(layer, inputs, parameters=layer.parameters()), 1e-9)


def test_a_laplacian_through_transolver_on_the_kernels():
    layer, (x,) = LAYERS["Physics_Attention_Irregular_Mesh"].build(), (randn(1, 9, 8).requires_grad_(),)

    def compute():
        (gradient,) = torch.autograd.grad(layer(x).sum(), x, create_graph=True)
        curvatures = [torch.autograd.grad(gradient[..., axis].sum(), x, create_graph=True)[0] for axis in range(2)]
        laplacian = sum(curvature[..., axis] for axis, curvature in enumerate(curvatures))
        return torch.autograd.grad(laplacian.square().mean(), list(layer.parameters()), materialize_grads=True)

    assert_as_reference(compute, 1e-4)
