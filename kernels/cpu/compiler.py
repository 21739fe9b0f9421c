"""How the kernels use Numba. Every call that leans on its inner workings is here, and has a test.

Kernels are Python functions over raw pointers and 16-lane vectors. They allocate nothing and raise nothing.
"""

import functools
import hashlib
import inspect
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.imputils import RefType, iternext_impl
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pointattn import interfaces, scores
from pointattn.kernels.cpu import target
from pointattn.reference import channel

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
# Division by zero gives what the hardware gives, and no reference counts are kept.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True}

# A child forked in the middle of another thread's compilation would inherit Numba's lock, held for good.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release)
    os.register_at_fork(after_in_child=lambda: globals().update(_compiling=threading.RLock()))


class Operand(NamedTuple):
    """An argument of a primitive: its Numba type and its LLVM value."""

    kind: Any
    value: Any


class Emitter(NamedTuple):
    """What a primitive writes its instructions with."""

    context: Any
    builder: Any

    def cast(self, operand: Operand, kind: Any = types.int64) -> Any:
        return self.context.cast(self.builder, operand.value, operand.kind, kind)

    def type_of(self, kind: Any) -> Any:
        return self.context.get_value_type(kind)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Calls one of LLVM's intrinsics, or a function of the C library."""
        kind = ir.FunctionType(result, [x.type for x in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def constant(self, name: str, value: Any) -> Any:
        """A pointer to a value that never changes."""
        return self.context.insert_unique_const(self.builder.module, name, value)

    def loop(self, count: Any) -> Any:
        """A context manager for the body of a counted loop. Its `index` runs from 0."""
        return cgutils.for_range(self.builder, count)

    @contextmanager
    def advancing(self, end: Any) -> Iterator[tuple[Any, Any]]:
        """The body of a loop from 0 to `end`. It gets the position, and a variable in which to store the next step."""
        b, position, step = self.builder, self.variable(I64(0)), self.variable(I64(0))
        test = b.append_basic_block()
        b.branch(test)
        b.position_at_end(test)
        with b.if_then(b.icmp_signed("<", b.load(position), end)):
            yield b.load(position), step
            b.store(b.add(b.load(position), b.load(step)), position)
            b.branch(test)

    def cases(self, number: Any, values: tuple[int, ...]) -> Iterator[int]:
        """Yields each value inside a branch that is taken when the number equals it."""
        for value in values:
            with self.builder.if_then(self.builder.icmp_signed("==", number, I64(value))):
                yield value

    def abort_if(self, condition: Any, message: str) -> None:
        with self.builder.if_then(condition, likely=False):
            cgutils.printf(self.builder, f"pointattn: {message}\n")
            self.call("fflush", I32, I8.as_pointer()(None))
            self.call("abort", ir.VoidType())


def jit(function: Callable[..., Any], is_inlined: bool = False) -> Callable[..., Any]:
    """Makes a function callable from kernels. Unlike `njit`, it is not compiled again for each constant argument."""
    dispatcher = numba.njit(function, no_cfunc_wrapper=True, forceinline=is_inlined, **_OPTIONS)

    def typer(typing: Any, *kinds: Any) -> Any:  # an intrinsic sees a constant as a plain number
        callee = types.Dispatcher(dispatcher)
        signature = typing.resolve_function_type(callee, kinds, {})

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return context.get_function(callee, signature)(builder, values)

        return signature.return_type(*signature.args), lower

    return _as_intrinsic(typer, function, [inspect.Parameter("_", inspect.Parameter.POSITIONAL_OR_KEYWORD)])


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `jit`, for a function that must not cost a call, such as one that takes or returns a vector."""
    return jit(function, is_inlined=True)


def _as_intrinsic(typer: Any, function: Callable[..., Any], leading: list[inspect.Parameter]) -> Callable[..., Any]:
    functools.update_wrapper(typer, function)
    typer.__signature__ = inspect.Signature([*leading, *inspect.signature(function).parameters.values()])
    return intrinsic(typer)


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(emitter, *operands)`, which writes LLVM instructions, callable from kernels.

    Args:
        result: the Numba type of its result, or a function from the operands' types to that.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(_: Any, *kinds: Any) -> Any:
            return (result if isinstance(result, types.Type) else result(*kinds))(*kinds), _lowering(emit)

        return _as_intrinsic(typer, emit, [])

    return define


def outlined(emit_body: Callable[..., None]) -> Callable[..., None]:
    """Makes a long primitive a function of its own, which its uses call. Its integers arrive as int64."""

    @functools.wraps(emit_body)
    def emit_call(emit: Emitter, *operands: Operand) -> None:
        kinds = [types.int64 if isinstance(x.kind, types.Integer) else x.kind for x in operands]
        signature = ir.FunctionType(ir.VoidType(), list(map(emit.type_of, kinds)))
        function = cgutils.get_or_insert_function(emit.builder.module, signature, f"pointattn_{emit_body.__name__}")
        if function.is_declaration:
            function.linkage = "linkonce_odr"
            function.attributes.add("noinline")
            function.attributes.add("optsize")  # its loops are already as unrolled as they should be
            builder = ir.IRBuilder(function.append_basic_block())
            emit_body(Emitter(emit.context, builder), *map(Operand, kinds, function.args))
            builder.ret_void()
        emit.builder.call(function, list(map(emit.cast, operands, kinds)))

    return emit_call


def define_operator(operator: Any, patterns: list[tuple[Any, ...]], result: Any, emit: Callable[..., Any]) -> None:
    """Gives a Python operator a meaning for operands whose types are of the classes in one of the patterns."""

    def typer(*kinds: Any) -> Any:
        return result(*kinds) if any(all(map(isinstance, kinds, pattern)) for pattern in patterns) else None

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in "abc"]
    typer.__signature__ = inspect.Signature(parameters[: len(patterns[0])])  # type: ignore[attr-defined]
    type_callable(operator)(lambda _: typer)
    for pattern in patterns:
        lower_builtin(operator, *pattern)(_lowering(emit))


def define_iterator(name: str, state: list[Any], advance: Callable[[Emitter, Any], tuple[Any, Any]]) -> Any:
    """The type of an iterator over integers. `advance` emits its next item, and whether that item is valid."""
    kind = type(name, (types.SimpleIteratorType,), {})
    members = [(f"member{number}", member) for number, member in enumerate(state)]
    register_model(kind)(lambda manager, instance: models.StructModel(manager, instance, members))

    @lower_builtin("iternext", kind)
    @iternext_impl(RefType.UNTRACKED)
    def lower(context: Any, builder: Any, _: Any, values: Any, result: Any) -> None:
        item, is_valid = advance(Emitter(context, builder), values[0])
        result.yield_(item)
        result.set_valid(is_valid)

    return kind(name, types.int64)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # The source is vectorised already. Unrolling and inlining it further would triple the time to compile it.
        attributes = builder.function.attributes
        if "alwaysinline" not in attributes:
            attributes.add("optsize")
            attributes.add("noinline")
        result = emit(Emitter(context, builder), *map(Operand, signature.args, values))
        return context.get_dummy_value() if result is None else result

    return lower


def compile_entry(function: Any, argument: Any) -> Any:
    """The function as a C function of one argument, from Numba's cache on disk if it is there."""
    # Numba notices only changes in a function's own file. It names cache files after the function, so this name gives
    # each version of the source, and each kind of processor, files of its own.
    function.__qualname__ = f"{function.__name__}_{_build_digest()}"
    build = functools.partial(numba.cfunc, types.void(argument), **_OPTIONS)
    with _compiling:
        try:
            try:
                return build(cache=True)(function)
            except (EOFError, pickle.UnpicklingError):  # a crash has left the cache's file damaged
                FunctionCache(function).flush()
                return build(cache=True)(function)
        except (RuntimeError, OSError):  # no folder can be written to, or the disk is full
            return build()(function)


@functools.cache
def _build_digest() -> str:
    outside = Path(scores.__file__), Path(interfaces.__file__), Path(channel.__file__)  # for records and constants
    files = [*sorted(Path(__file__).parent.glob("*.py")), *outside]
    return hashlib.sha256(b"".join([target.BUILD.encode(), *map(Path.read_bytes, files)])).hexdigest()[:16]
