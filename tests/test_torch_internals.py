"""What the package assumes of PyTorch's private parts. A new release of torch that changes one fails here first."""

import inspect
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pointattn import torch_internals as internals


def seen_inside(wrap, question):
    answers = []
    wrap(lambda x: (answers.append(question()), x.sum())[1])(torch.ones(2, requires_grad=True))
    return answers[0]


def test_autocast_is_suspended_and_restored():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with internals.without_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_only_tensors_are_asked_whether_they_require_gradients():
    assert not internals.any_requires_grad(torch.ones(1), None, "auto", 1.0)
    assert internals.any_requires_grad(None, True, torch.ones(1, requires_grad=True))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.vmap, torch.func.functionalize])
def test_transforms_are_seen(transform):
    assert not internals.is_transformed()
    assert seen_inside(transform, internals.is_transformed)
    assert seen_inside(transform, internals.is_functionalized) == (transform is torch.func.functionalize)


def test_dispatch_modes_are_seen():
    assert not internals.has_dispatch_mode()
    with FlopCounterMode(display=False):
        assert internals.has_dispatch_mode()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_tangents_are_seen():
    x = torch.ones(1)
    with forward_ad.dual_level():
        assert not internals.has_tangent(x, None)
        assert internals.has_tangent(None, forward_ad.make_dual(x, x))


def test_a_reentrant_checkpoint_is_seen_only_in_a_first_run_that_will_be_repeated():
    seen = []

    def function(x):
        seen.append(internals.is_in_reentrant_checkpoint())
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    with torch.no_grad():
        checkpoint(function, x, use_reentrant=True)
    y = checkpoint(function, x, use_reentrant=True)
    y.backward()
    assert seen == [False, True, False]


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_what_a_checkpoint_repeats_is_wrapped_once(use_reentrant):
    calls = []

    def function(x):
        for _ in range(2):
            internals.wrap_recomputation(lambda: lambda inner: lambda *args: (calls.append(1), inner(*args))[1])
        return x.sin()

    y = checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=use_reentrant)
    assert not calls
    y.backward()
    assert calls == [1]


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_are_seen(kind):
    layer = torch.nn.Linear(1, 1)
    with getattr(layer, f"register_{kind}")(print):
        assert internals.has_hooks(layer)
    with getattr(torch.nn.modules.module, f"register_module_{kind}")(print):
        assert internals.has_hooks(layer)
    assert not internals.has_hooks(layer)


def test_changes_through_a_view_are_counted():
    x = torch.ones(2)
    before = internals.count_changes(x)
    x[:1].add_(1)
    assert internals.count_changes(x) > before


def test_a_witness_counts_changes_and_holds_no_memory():
    x = torch.ones(2)
    witness = internals.watch_changes(x)
    before = internals.count_changes(witness)
    x.data.add_(1)
    assert internals.count_changes(witness) == before
    x[:1].add_(1)
    assert internals.count_changes(witness) > before
    assert witness.untyped_storage().nbytes() == 0


def test_an_assertion_on_the_device_names_its_cause():
    internals.assert_on_device(torch.tensor(True), "the cause")
    with pytest.raises(RuntimeError, match="the cause"):
        internals.assert_on_device(torch.tensor(False), "the cause")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernels may use Python's threads")
def test_the_openmp_runtime_is_the_one_that_torch_uses():
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    seen = internals.find_openmp_symbol("omp_get_max_threads")()
    torch.set_num_threads(before)
    assert seen == 5
    assert internals.find_openmp_symbol("GOMP_parallel")
    assert internals.find_openmp_symbol("no_such_function") is None


def test_batched_gradients_have_no_storage():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda grad: seen.append(internals.has_storage(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert (internals.has_storage(x), seen) == (True, [False])


def test_lazy_values_are_seen():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda grad: seen.append(internals.has_lazy_values(None, grad)))
    x.sgn().sum().backward()
    assert seen == [True]
    assert internals.has_lazy_values(torch.ones(2, dtype=torch.complex64).conj().imag)
    assert not internals.has_lazy_values(x, 1.0, None)


def test_trees_of_results_are_mapped_together():
    assert internals.tree_map(lambda a, b: a + b, (1, [2]), (10, [20])) == (11, [22])


def test_every_shape_is_compiled():
    graphs = []
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        internals.compile_every_shape()
        double = torch.compile(lambda x: 2 * x, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
        for size in (2, 3, 4):
            double(torch.ones(size))
    assert len(graphs) == 3


@pytest.mark.parametrize("is_asked", [False, True])
def test_backward_is_compiled_with_forward_when_asked(is_asked):
    from torch._dynamo.backends.common import aot_autograd

    backward_graphs = []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graph, bw_compiler=lambda graph, _: backward_graphs.append(graph) or graph
    )
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=False):
        if is_asked:
            internals.compile_backward_with_forward()
        torch.compile(lambda x: x.sin(), backend=backend, dynamic=False)(torch.ones(2, requires_grad=True))
    assert len(backward_graphs) == is_asked


def test_varlen_attention_can_be_kept_from_cudnn():
    from torch.nn.attention import varlen

    assert "_should_use_cudnn(query.device.index)" in inspect.getsource(varlen)
    with internals.varlen_without_cudnn():
        assert not varlen._should_use_cudnn(0)


def test_exporting_is_told_from_compiling():
    class Says(torch.nn.Module):
        def forward(self, x):
            return x + int(internals.is_exporting())

    zero = torch.zeros(())
    assert Says()(zero) == torch.compile(Says(), backend="eager", fullgraph=True)(zero) == 0
    for strict in (False, True):
        assert torch.export.export(Says(), (zero,), strict=strict).module()(zero) == 1
