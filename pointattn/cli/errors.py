"""The one place where a failed command becomes a line of text and an exit status."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from traceback import walk_tb
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from pointattn.output.messages import describe_error

TRACEBACK_VARIABLE = "POINTATTN_TRACEBACK"
INTERRUPTED_STATUS = 130

# The extra that installs each optional package.
EXTRAS = {
    **dict.fromkeys(("laspy", "lazrs", "plyfile", "pyproj", "h5py", "pandas"), "data"),
    **dict.fromkeys(("lightning", "torchmetrics", "safetensors"), "train"),
}


class OneLineErrors(TyperGroup):
    """Commands raise ordinary exceptions, and this reports them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _reported() if args else nullcontext():  # with none, the usage error is the help
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reported():
            return super().invoke(ctx)


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except typer.TyperException as error:
        _stop(f"error: {error.format_message()}", error.exit_code)
    except (KeyboardInterrupt, typer.Abort) as interrupt:
        _stop(f"interrupted: {interrupt}" if str(interrupt) else "interrupted", INTERRUPTED_STATUS)
    except Exception as error:
        if os.environ.get(TRACEBACK_VARIABLE) == "1":
            raise
        _stop(f"error: {_explain(error)}", 1)


def _explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (extra := EXTRAS.get(str(error.name).partition(".")[0])):
        # The train extra includes the data extra, so that one installation is enough.
        extra = "train" if _is_from_tasks(error) else extra
        return f"this needs {error.name}, which comes with the '{extra}' extra: pip install 'pointattn[{extra}]'"
    return describe_error(error, f" (set {TRACEBACK_VARIABLE}=1 for the traceback)")


def _is_from_tasks(error: Exception) -> bool:
    return any(frame.f_globals.get("__name__") == "pointattn.tasks" for frame, _ in walk_tb(error.__traceback__))


def _stop(message: str, status: int) -> NoReturn:
    typer.echo(" ".join(message.split()), err=True)
    raise typer.Exit(status)
