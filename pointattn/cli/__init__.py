"""The command line. Commands import what they need as their first step, so help needs no PyTorch and no extra."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from pointattn.cli.doctor import doctor
from pointattn.cli.errors import OneLineErrors
from pointattn.cli.evaluate import evaluate
from pointattn.cli.predict import predict
from pointattn.cli.profile import plot, profile
from pointattn.cli.train import train
from pointattn.version import __version__

app = typer.Typer(cls=OneLineErrors, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"pointattn {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Attention on point clouds: profile the operators, and train and apply the networks."""


class Command(TyperCommand):
    """Calls the context's `obj`, if there is one, once the arguments are parsed. `__main__` uses this for signals."""

    def invoke(self, ctx: Any) -> Any:
        if ctx.obj:
            ctx.obj()
        return super().invoke(ctx)


for command in (profile, plot, doctor, train, evaluate, predict):
    app.command(cls=Command)(command)
