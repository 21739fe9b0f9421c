"""The errors for a name or an option that an original package has and its stand-in lacks."""

from collections.abc import Callable
from typing import Any, NoReturn


def describe_lack(package: str, what: str) -> str:
    """The sentence that all of these errors give."""
    return f"pointattn's stand-in for {package} does not provide {what}. Install the real package to use it"


def missing_names(package: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`, as in `__getattr__ = missing_names("flash_attn")`.

    It raises an AttributeError, so that `hasattr` and `try: from ... import` still work as probes.
    """

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(describe_lack(package, repr(name)))

    return __getattr__


def missing_function(package: str, name: str) -> Callable[..., NoReturn]:
    """A function that raises when it is called, for a name that other libraries import whether they use it or not."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(describe_lack(package, repr(name)))

    return refuse


def check_options(function: str, **options: tuple[Any, ...]) -> None:
    """Raise a NotImplementedError for the first option whose value is not supported.

    Args:
        function: the original's full name, such as "torch_cluster.knn".
        options: the value that was given, followed by every supported value: `cosine=(cosine, False)`. A list counts
            as the tuple of its items. Where only None is supported, the given value may be a tensor.
    """
    for name, (given, *supported) in options.items():
        value = tuple(given) if isinstance(given, list) else given
        if not any(value is choice or (choice is not None and value == choice) for choice in supported):
            shown = "a tensor" if hasattr(given, "shape") else repr(given)
            choices = " or ".join(repr(choice) for choice in supported)
            raise NotImplementedError(describe_lack(function, f"{name}={shown}, only {name}={choices}"))
