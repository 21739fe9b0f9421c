"""Registration with `torch.library`, and a cheaper route to the same code for plain eager calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointattn import torch_internals as internals
from pointattn.backend import current_backend
from pointattn.ops.higher_order import PlainCall, differentiable_again

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class Operator:
    """A function registered as `torch.ops.pointattn.<its name>`. Call it with every argument, by position.

    Tracers, dispatch modes and tensor subclasses get the registered op. Plain eager calls skip the dispatcher,
    whose cost in Python exceeds that of a small kernel. `torch.func`, which refuses a registered op's backward
    formula, gets an `autograd.Function`.

    Args:
        run: the annotated function. Its first argument is a tensor, and its results are fresh tensors.
        fake: makes empty results of the same shapes, strides and dtypes.
        save: as `setup_context` of `torch.library.register_autograd`.
        backward: as `backward` of that function. Without it, differentiating through the results raises an error.
        schema: for a function whose annotations do not spell out its arguments.
        saves_output: whether `save` keeps the first of several results. Callers may still change it in place, so
            `backward` must compute it again if `is_output_changed`.
        formula: `run` in plain PyTorch. It takes the op's place in ONNX and for forward-mode derivatives.
        plain_call: gives a formula and its arguments from what `save` kept, for second derivatives. It is not needed
            if `backward` consists of differentiable operations.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        schema: str | None = None,
        saves_output: bool = False,
        formula: Callable[..., Any] | None = None,
        plain_call: Callable[[Any], PlainCall] | None = None,
    ) -> None:
        self.run, self.saves_output, self.formula = run, saves_output, formula
        self.has_forward_mode = formula is not None and backward is not None
        if backward is not None and plain_call is not None:
            backward = differentiable_again(backward, plain_call)
        schema = schema or torch.library.infer_schema(run, mutates_args=())
        self.registered = torch.library.custom_op(
            f"pointattn::{run.__name__}", self._run_dispatched, mutates_args=(), schema=schema
        )
        self.registered.register_fake(fake)
        self.differentiable: Callable[..., Any] = self.registered
        self.transformable = self._as_function(
            forward=self._run_registered,
            setup_context=save or (lambda ctx, inputs, output: None),
            backward=backward or self._refuse_backward,
            vmap=self._one_by_one,
        )
        if save is not None and backward is not None:
            self.registered.register_autograd(backward, setup_context=save)

            def forward(ctx: Any, *arguments: Any) -> Any:
                results = self._run(*arguments)
                if saves_output:  # autograd does not count the changes of `data`, and so raises no error for them
                    ctx.output_witness = internals.watch_changes(results[0])
                    ctx.output_version = internals.count_changes(results[0])
                save(ctx, arguments, (results[0].data, *results[1:]) if saves_output else results)
                return results

            self.differentiable = self._as_function(forward=forward, backward=backward)

    def __call__(self, *arguments: Any) -> Any:
        if internals.has_tangent(*arguments):  # torch would drop it silently
            return self._run_formula("forward-mode derivatives", arguments)
        if torch.compiler.is_compiling():
            return self._run_traced(arguments)
        if internals.is_transformed():
            if self.has_forward_mode and internals.is_in_jvp():
                return self._run_formula("forward-mode derivatives", arguments)
            # Functionalization, unlike the other transforms, refuses an autograd.Function.
            call = self.registered if internals.is_functionalized() else self.transformable
            return self._changeable(call(*arguments))
        if is_intercepted(arguments[0]) or internals.has_lazy_values(*arguments):
            return self._run_traced(arguments)
        if torch.is_grad_enabled() and internals.any_requires_grad(*arguments):
            return self.differentiable(*arguments)
        return self._run(*arguments)

    def _run(self, *arguments: Any) -> Any:
        # The public function has already cast for autocast; sums in float32 must stay in float32.
        with internals.without_autocast():
            return self.run(*arguments)

    def _run_traced(self, arguments: tuple[Any, ...]) -> Any:
        if internals.is_exporting_to_onnx():
            return self._run_formula("ONNX", arguments)
        return self._changeable(self.registered(*arguments))

    def _run_formula(self, purpose: str, arguments: tuple[Any, ...]) -> Any:
        if self.formula is None:
            raise NotImplementedError(
                f"pointattn::{self.run.__name__} has no plain formula, which {purpose} would need"
            )
        device = arguments[0].device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self.formula(*arguments)
        with torch.autocast(device, enabled=False):
            return self.formula(*arguments)

    def _run_dispatched(self, *arguments: Any) -> Any:
        current_backend()  # compiled code gets its only chance to tell a checkpoint around it
        return self._run(*arguments)

    def _changeable(self, results: Any) -> Any:
        """Outside plain eager code, nothing tells a backward pass that its output has changed. Callers get a copy."""
        if not (self.saves_output and (may_need_gradient(results[0]) or torch.jit.is_tracing())):
            return results
        # Inductor would drop a clone and return the tensor that it saves. These it keeps, or fuses with what follows.
        return results[0].neg().neg(), *results[1:]

    def _run_registered(self, *arguments: Any) -> Any:
        results = self.registered(*arguments)
        return tuple(results) if isinstance(results, list) else results  # autograd takes a list for a constant

    def _as_function(self, **methods: Callable[..., Any]) -> Callable[..., Any]:
        members = {name: staticmethod(method) for name, method in methods.items()}
        function: Any = type(self.run.__name__, (torch.autograd.Function,), members)
        return function.apply

    def _refuse_backward(self, *_: Any) -> None:
        raise RuntimeError(f"pointattn::{self.run.__name__} has no autograd formula")

    def _one_by_one(self, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, int]:
        """The rule for `torch.vmap`."""
        calls = [
            self(*(x if axis is None else x.select(axis, item) for x, axis in zip(arguments, axes, strict=True)))
            for item in range(info.batch_size)
        ]
        return internals.tree_map(lambda *results: torch.stack(results), *calls), 0


def may_need_gradient(tensor: Tensor) -> bool:
    """Under `torch.vmap` a tensor hides that it does."""
    return torch.is_grad_enabled() and (tensor.requires_grad or internals.is_transformed())


def is_output_changed(ctx: Any) -> bool:
    """Whether the output of an operator with `saves_output` has been changed in place since its forward pass."""
    return hasattr(ctx, "output_witness") and internals.count_changes(ctx.output_witness) != ctx.output_version


def is_intercepted(tensor: Tensor) -> bool:
    return (
        type(tensor) not in _PLAIN_TENSORS or tensor.is_meta or internals.has_dispatch_mode() or torch.jit.is_tracing()
    )
