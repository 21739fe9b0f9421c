"""Launching a kernel again without Triton's search for it, which costs more than the launch itself.

Triton picks a compiled kernel by what it may assume about each argument. The keys here tell apart at least the same
cases. A named tuple of arguments may give its own part of the key, more cheaply, through a method `variant`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pointattn.kernels.gpu.triton_internals import integer_variant, parameters, run_compiled, tensor_variant

_constant_parameters: dict[int, list[bool]] = {}
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def run(
    kernel: Any, programs: int, device: int | None, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[..., None]:
    """`kernel[(programs,)](*arguments, **options)`. Only constants may be passed by name.

    Returns a function that repeats the launch for other arguments of the same variant.
    """
    key = device, variant_key(kernel, arguments, options)
    if known := _compiled.get(key):
        compiled, named = known
        run_compiled(compiled, programs, *arguments, *named)
    elif compiled := kernel[(programs,)](*arguments, **options):
        named = [options[name] for name in list(parameters(kernel))[len(arguments) :]]
        _compiled[key] = compiled, named
    return lambda *others: run_compiled(compiled, programs, *others, *named)


def variant_key(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for two launches only if one compiled kernel serves both."""
    name = id(kernel)  # hashing the kernel would hash its source
    if name not in _constant_parameters:
        _constant_parameters[name] = list(parameters(kernel).values())
    pairs = zip(arguments, _constant_parameters[name], strict=False)
    variants = [x if is_constant or x is None else _rules[type(x)](x) for x, is_constant in pairs]
    return name, *options.items(), *variants


class _Rules(dict[type, Callable[[Any], Any]]):
    """For each type of argument, the function that gives its part of the key."""

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        if issubclass(kind, tuple):
            self[kind] = getattr(kind, "variant", _of_tuple)
        else:
            self[kind] = tensor_variant if issubclass(kind, Tensor) else integer_variant if kind is int else type
        return self[kind]


_rules = _Rules()


def _of_tuple(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([None if x is None else _rules[type(x)](x) for x in items])
