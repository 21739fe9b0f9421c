"""Every use of a private part of PyTorch. `tests/test_torch_internals.py` checks what each one assumes."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map

__all__ = ["tree_map"]

# A context manager that costs a small fraction of `torch.autocast(enabled=False)`, and covers all devices.
without_autocast = torch._C._DisableAutocast
# Takes any number of arguments, and ignores those that are not tensors.
any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]


def find_openmp_symbol(name: str) -> Any:
    """A C function of the OpenMP runtime that PyTorch itself is linked to, or None."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def is_transformed() -> bool:
    """Whether this call runs inside a transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_functionalized() -> bool:
    """Whether one of the active transforms is `torch.func.functionalize`."""
    return torch._C._functorch.TransformType.Functionalize in _active_transforms()


def is_in_jvp() -> bool:
    """Whether one of the active transforms is `torch.func.jvp`. Another transform inside it hides the tangents."""
    return torch._C._functorch.TransformType.Jvp in _active_transforms()


def _active_transforms() -> list[Any]:
    return [level.key() for level in torch._C._functorch.get_interpreter_stack() or ()]


def has_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode` expects to see every op."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_tangent(*arguments: Any) -> bool:
    """Whether any argument carries a forward-mode derivative."""
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
    )


def has_storage(tensor: Tensor) -> bool:
    """False for the gradients that `torch.autograd.grad` batches, which look like plain tensors otherwise."""
    return torch._C._has_storage(tensor)


def is_batched_by_autograd(gradients: tuple[Tensor | None, ...]) -> bool:
    """Whether they come from `is_grads_batched=True`, or from `vectorize=True` in `torch.autograd.functional`."""
    for x in gradients:  # noqa: SIM110 (a generator costs twice as much)
        if x is not None and torch._C._functorch.is_legacy_batchedtensor(x):
            return True
    return False


def is_in_reentrant_checkpoint() -> bool:
    """Whether the function of a reentrant checkpoint is now running for the first time.

    Any `autograd.Function` whose result will have a gradient counts, since other libraries have their own checkpoints.
    The one around compiled code does not.
    """
    if not _may_be_in_function():
        return False
    frames = (frame for frame in _frames_of("forward") if "torch._functorch" not in frame.f_globals.get("__name__", ""))
    nodes = (frame.f_locals.get("ctx") for frame in frames)
    return any(isinstance(node, BackwardCFunction) and node.next_functions for node in nodes)


def wrap_recomputation(wrapper: Callable[[], Callable[..., Any]]) -> None:
    """Decorates what each enclosing `checkpoint` will run in the backward pass with `wrapper()`, once."""
    if not _may_be_in_function() and torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return
    for frame in _frames_of("forward", "checkpoint", "_checkpoint_impl"):
        if frame.f_globals.get("__name__") != "torch.utils.checkpoint":
            continue
        names = frame.f_locals
        if "gen" in names:
            record, function = names["gen"].gi_frame.f_locals.get("new_frame"), "recompute_fn"
        else:
            record, function = names.get("ctx"), "run_function"
        if record is not None and not hasattr(record, "pointattn_wrapped"):
            record.pointattn_wrapped = True
            setattr(record, function, wrapper()(getattr(record, function)))


def _may_be_in_function() -> bool:
    """An `autograd.Function` turns forward-mode derivatives off in its `forward`. So does inference mode."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _frames_of(*functions: str) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in functions and not {"ctx", "gen"}.isdisjoint(frame.f_code.co_varnames):
            yield frame
        frame = frame.f_back


def has_hooks(layer: nn.Module) -> bool:
    """Whether a hook, of its own or of all modules, watches the layer's forward or backward pass."""
    shared = nn.modules.module
    return bool(
        (layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)
        or (shared._global_forward_hooks or shared._global_forward_pre_hooks)
        or (shared._global_backward_hooks or shared._global_backward_pre_hooks)
    )


def has_lazy_values(*arguments: Any) -> bool:
    """Whether a tensor's memory does not hold its values: the dispatcher has yet to negate them, or to make zeros."""
    for x in arguments:  # noqa: SIM110 (a generator costs twice as much)
        if type(x) is Tensor and (x.is_neg() or x._is_zerotensor()):
            return True
    return False


def count_changes(tensor: Tensor) -> int:
    """How often the tensor, or a view of the same memory, has been changed in place."""
    return tensor._version


def watch_changes(tensor: Tensor) -> Tensor:
    """An empty tensor whose changes are counted with those of this one, and which does not keep its memory alive."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness


def is_exporting() -> bool:
    """Whether `torch.export` is tracing this call. Asked inside `torch.compile`, torch 2.11 itself always says yes."""
    return torch.compiler.is_exporting()


# The compiler calls a function with this mark instead of tracing it. The public decorator imports the whole compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_certain(condition: Any) -> bool:
    """A condition on sizes, for choosing between two ways to the same result.

    Under `torch.export` it is true only if it holds for every size that the program accepts. Asking in the usual way
    would restrict the program to the sizes that give the same answer as the example. Under `torch.compile` it is false
    if it depends on a tensor's values.
    """
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

    return statically_known_true(condition) if is_exporting() else guard_or_false(condition)


def is_violated(condition: Any, rule: str) -> bool:
    """Whether sizes fail a condition. If a tracer cannot tell, the graph asserts it on each run."""
    if not torch.compiler.is_compiling():
        return not condition
    if is_certain(condition):
        return False
    if is_certain(torch.sym_not(condition)):
        return True
    assert_on_device(torch.scalar_tensor(condition, dtype=torch.bool, device="cpu"), rule)
    return False


def differ(size: Any, other: Any) -> bool:
    """Whether two sizes differ. If `torch.export` cannot tell, it learns that they are equal and asserts that."""
    if is_exporting() and not is_certain(size != other):
        torch._check(size == other)
        return False
    return size != other


def opaque_size(size: Any) -> Any:
    """A positive size computed from others, whose formula `torch.export` is to forget.

    PyTorch would otherwise assume that it is not 1, and refuse to leave the input free unless it can prove that.
    """
    if not is_exporting() or is_exporting_to_onnx() or not is_free(size):
        return size
    return known_positive(torch.scalar_tensor(size, dtype=torch.int64, device="cpu").item())


def known_positive(size: Any, most: int | None = None) -> Any:
    """Tells a tracer that a size which depends on a tensor's values is from 1 to `most`. The graph asserts it."""
    torch._check(size >= 1)
    if most is not None:
        torch._check(size <= most)
    return size


def is_free(size: Any) -> bool:
    """Whether a traced size, or a condition on such sizes, can take more than one value."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def is_exporting_to_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing this call."""
    if not is_exporting():
        return torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()
    # The public function answers False in the exporter's second attempt, which is strict.
    from torch.onnx._internal.exporter import _flags

    return _flags._is_onnx_exporting


def traced_loop(
    goes_on: Callable[..., Tensor], step: Callable[..., Any], state: tuple[Tensor, ...], constants: tuple[Tensor, ...]
) -> Any:
    """`torch.while_loop`, whose functions take the state and then the constants.

    The public function caches its traces, and so fixes any size that an earlier export in the process had fixed.
    """
    from torch._higher_order_ops.while_loop import while_loop_op

    return while_loop_op(goes_on, step, state, constants)  # type: ignore[arg-type]


def assert_on_device(condition: Tensor, message: str) -> None:
    """An assertion that compiles, and does not wait for a GPU."""
    torch._assert_async(condition, message)


def compile_every_shape() -> None:
    """From now on, torch.compile no longer runs a function eagerly once it has seen it with several shapes."""
    from torch._dynamo import config

    config.recompile_limit = config.accumulated_recompile_limit = 4096


def compile_backward_with_forward() -> None:
    """From now on, torch.compile builds a backward pass before the forward pass has made its activations."""
    from torch._functorch import config

    config.force_non_lazy_backward_lowering = True


@contextmanager
def varlen_without_cudnn() -> Iterator[None]:
    """Holds `varlen_attn` to FlashAttention, also on the cards for which it prefers cuDNN."""
    from unittest import mock

    from torch.nn.attention import varlen

    with mock.patch.object(varlen, "_should_use_cudnn", return_value=False):
        yield
