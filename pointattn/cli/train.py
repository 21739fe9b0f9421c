"""pointattn train"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from pointattn.cli.task_options import Columns, Device, Units


def train(
    data: Annotated[list[Path], typer.Argument(help="Labelled tiles or folders of them, or a shape data set.")],
    out: Annotated[Path, Option(help="The run folder. Repeating a command resumes it.")] = Path("run"),
    model: Annotated[
        str | None, Option(help="3dlst (default), dtaformer-s, dtaformer-l, 3dgtn, sca, scaa or ptv3.")
    ] = None,
    from_run: Annotated[Path | None, Option("--from", help="A run to fine-tune, or airborne.")] = None,
    classes: Annotated[str | None, Option(help="Such as ground=2,vegetation=3+4+5. Default: every code.")] = None,
    recipe: Annotated[str | None, Option(help="small (default on a CPU), full (on a GPU), lu or tang.")] = None,
    steps: Annotated[int | None, Option(help="Replaces the recipe's length.")] = None,
    epochs: Annotated[int | None, Option(help="The length in passes over the data, in place of --steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Blocks or shapes per step and device.")] = None,
    points: Annotated[int | None, Option(help="Points per block or shape.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    option: Annotated[list[str] | None, Option(help="A network option, such as hard=true. Repeatable.")] = None,
    fields: Annotated[
        str | None, Option(help="Among returns,intensity,colour,normals, or none. Default: those in every file.")
    ] = None,
    units: Units = None,
    columns: Columns = None,
    density: Annotated[float | None, Option(help="Thin denser tiles to so many points per m2. Default: 30.")] = None,
    validation: Annotated[float, Option(help="The share to hold out.")] = 0.1,
    device: Device = "auto",
    devices: Annotated[int, Option(help="How many GPUs, or CPU processes, train together.")] = 1,
    seed: Annotated[int, Option(help="Seeds the weights and the samples.")] = 0,
) -> None:
    """Train a network on labelled point clouds."""
    from pointattn import tasks
    from pointattn.tasks.launch import find_launch

    run = tasks.train(
        data,
        out,
        model=model,
        from_run=from_run,
        classes=classes,
        recipe=recipe,
        steps=steps,
        epochs=epochs,
        batch_size=batch_size,
        points=points,
        learning_rate=learning_rate,
        options=dict(map(_parse_option, option or [])),
        fields=None if fields is None else [name for name in fields.replace(",", " ").split() if name != "none"],
        units=units,
        columns=columns,
        density=density,
        validation=validation,
        device=device,
        devices=devices,
        seed=seed,
    )
    if find_launch().rank == 0:
        typer.echo(f"The model and its learning curves are in {run.folder}")


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"an option is written as hard=true, tokens=128,64 or normalize=sum; got {text!r}")
    try:
        values = json.loads(f"[{value.lower().strip('[]()')}]")
    except ValueError:
        return name, value
    return name, values[0] if len(values) == 1 and name not in ("tokens", "depths", "multipliers") else tuple(values)
