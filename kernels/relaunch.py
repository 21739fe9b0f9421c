"""Launching a kernel again without Triton's search for it, which costs more than the launch itself.

Triton picks a compiled kernel by what it may assume about each argument. The keys here tell apart at least the same
cases, and the tuples that carry most arguments make their own, through a method `variant`.
"""

from typing import Any

from torch import Tensor

_constant_parameters: dict[int, list[bool]] = {}
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}


def run(kernel: Any, programs: int, device: int | None, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """`kernel[(programs,)](*arguments, **options)`. Only constants may be passed by name."""
    key = device, variant_key(kernel, arguments, options)
    if known := _compiled.get(key):
        compiled, named = known
        compiled[programs, 1, 1](*arguments, *named)
    elif compiled := kernel[(programs,)](*arguments, **options):
        _compiled[key] = compiled, [options[name] for name in kernel.arg_names[len(arguments) :]]


def variant_key(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for two launches only if one compiled kernel serves both."""
    name = id(kernel)  # hashing the kernel would hash its source
    if name not in _constant_parameters:
        _constant_parameters[name] = [parameter.is_constexpr for parameter in kernel.params]
    pairs = zip(arguments, _constant_parameters[name], strict=False)
    return name, *options.items(), *[x if is_constant else _variant(x) for x, is_constant in pairs]


def _variant(argument: Any) -> Any:
    if argument is None:
        return None
    if isinstance(argument, tuple):
        return argument.variant() if hasattr(argument, "variant") else tuple(map(_variant, argument))
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    if type(argument) is int:
        return argument == 1, argument % 16 == 0, -(2**31) <= argument < 2**31
    return type(argument)  # a float or a bool
