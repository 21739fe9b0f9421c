"""The attention operators under the rest of PyTorch: opcheck, compile, autocast, checkpointing and CUDA graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pointattn import Packing, nn, use_backend
from pointattn import functional as F
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE

every_operator = pytest.mark.parametrize("operator", OPERATORS)
TINY = Sizes(points=9, queries=4, clouds=1, heads=2, dim=4)


@pytest.fixture
def one_compilation():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pointattn":
            self.calls[op] = args
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("operator", ["point", "weighted, sum", "soft pooling", "hard pooling", "channel, unit norm"])
def test_opcheck(backend, operator):
    torch.use_deterministic_algorithms(False)
    sizes = TINY._replace(points=[9]) if operator == "weighted, sum" else TINY
    with RecordOps() as record:
        OPERATORS[operator](sizes).to(torch.float32).run()
    assert len(record.calls) >= 2
    for op, arguments in record.calls.items():
        is_differentiable = not op.__name__.startswith("token_sums") and "backward" not in op.__name__
        arguments = [
            x.detach().requires_grad_(is_differentiable and x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in arguments
        ]
        torch.library.opcheck(op, tuple(arguments))


@every_operator
def test_compiles_whole_and_once_for_every_size(operator, one_compilation):
    function = OPERATORS[operator](Sizes()).function
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for points in (37, 50, 71):
        problem = OPERATORS[operator](Sizes(points=points)).to(torch.float32)
        torch.testing.assert_close(problem._replace(function=compiled).run(), problem.run())


def test_modules_compile_whole_and_once_for_every_pack(one_compilation):
    point, channel = nn.PointAttention(8, 2, position_bias=True).to(DEVICE), nn.ChannelAttention(8, 2).to(DEVICE)
    supertoken = nn.SupertokenAttention(8, 2, 5, hard=True).to(DEVICE)

    def layers(x, xyz, packing):
        return supertoken(channel(point(x, xyz, packing), packing), packing)

    compiled = torch.compile(layers, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in ([5, 9, 3], [20, 1, 0, 4, 6], [2, 31, 7]):
        x, xyz = torch.randn(sum(lengths), 11, device=DEVICE).split([8, 3], dim=1)
        inputs = x.contiguous(), xyz.contiguous(), Packing.from_lengths(torch.tensor(lengths, device=DEVICE))
        torch.testing.assert_close(compiled(*inputs), layers(*inputs))


def test_compiled_code_follows_the_backend_choice():
    torch.compiler.reset()
    x = torch.ones(1, 4, 1, 8, dtype=torch.float64, device=DEVICE)
    compiled = torch.compile(lambda x: F.point_attention(x, x, x), backend="aot_eager", fullgraph=True)
    for name in ("torch", "reference"):
        with use_backend(name):
            torch.testing.assert_close(compiled(x), x)
    with use_backend("triton"), pytest.raises(RuntimeError, match="float64"):
        compiled(x)


@every_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_equals_casting_the_features(backend, operator, dtype):
    problem = OPERATORS[operator](TINY._replace(heads=1))
    with torch.autocast(DEVICE.type, dtype):
        cast = problem.to(torch.float32).run()
    for name, expected in problem.to(dtype).run().items():
        assert cast[name].dtype == (torch.float32 if name.startswith("d") else expected.dtype), name
        torch.testing.assert_close(cast[name].to(expected.dtype), expected)


@every_operator
def test_checkpointing_with_backward_outside_the_backend_block(backend, operator):
    problem = OPERATORS[operator](TINY._replace(heads=1)).to(torch.float32)

    def checkpointed(**inputs):
        with use_backend(backend):
            return checkpoint(problem.function, **inputs, use_reentrant=False)

    expected = problem.run()
    with use_backend("auto"):
        torch.testing.assert_close(problem._replace(function=checkpointed).run(), expected)


@every_operator
def test_per_sample_gradients_through_torch_func(backend, operator):
    problem = OPERATORS[operator](TINY._replace(heads=1)).to(torch.float32)

    def loss(k):
        return sum(y.square().sum() for y in problem.function(**problem.inputs | {"k": k}).values())

    keys = torch.stack([problem.inputs["k"], problem.inputs["k"].flip(1)]).requires_grad_()
    (expected,) = torch.autograd.grad(sum(map(loss, keys)), keys)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(keys.detach()), expected)
    torch.testing.assert_close(torch.autograd.grad(torch.vmap(loss)(keys).sum(), keys)[0], expected)


@every_operator
def test_functionalize(operator):
    problem = OPERATORS[operator](TINY).to(torch.float32)
    results = torch.func.functionalize(problem.function)(**problem.inputs)
    torch.testing.assert_close(results, problem.function(**problem.inputs))


@every_operator
def test_float64_gradients_against_finite_differences(operator):
    if operator == "hard pooling":
        pytest.skip("straight-through gradients are not those of the forward pass")
    problem = OPERATORS[operator](Sizes(points=[3, 2], queries=2, heads=1, dim=2)).to(torch.float64)

    def function(*inputs):
        return tuple(problem.function(**dict(zip(problem.inputs, inputs, strict=True))).values())

    with use_backend("torch"):
        assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in problem.inputs.values()], fast_mode=True)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@every_operator
@pytest.mark.parametrize("points", [300, [100, 200]], ids=["dense", "packed"])
def test_cuda_graphs(operator, points):
    problem = OPERATORS[operator](Sizes(points=points)).to(torch.float16)
    inputs = [x.requires_grad_() for x in problem.inputs.values()]

    def step():
        loss = sum(y.float().square().sum() for y in problem.function(**problem.inputs).values())
        return torch.autograd.grad(loss, inputs)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    problem.inputs["v"].detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), atol=0, rtol=0)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch no longer has torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_jit_trace_passes_its_own_check():
    layer, x = nn.PointAttention(8, 2).to(DEVICE), torch.randn(1, 9, 8, device=DEVICE)
    torch.testing.assert_close(torch.jit.trace(layer, x)(x), layer(x))
