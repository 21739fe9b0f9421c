"""pointattn predict"""

from pathlib import Path
from typing import Annotated

import typer

from pointattn.cli.task_options import Columns, Device, Passes, RunFolder, Units


def predict(
    run: RunFolder,
    tile: Annotated[Path, typer.Argument(help="A LAS, LAZ, COPC, PLY or column text file.")],
    out: Annotated[Path, typer.Option(help="The labelled copy, in the input's format.")],
    preview: Annotated[bool, typer.Option("--preview", help="Also draw a top view, named as --out but .png.")] = False,
    units: Units = None,
    columns: Columns = None,
    passes: Passes = 3,
    device: Device = "auto",
) -> None:
    """Label every point of a tile, and leave all else as it is."""
    from pointattn import tasks

    picture = out.with_suffix(".png") if preview else None
    codes = tasks.predict(run, tile, out, preview=picture, units=units, columns=columns, passes=passes, device=device)
    typer.echo(
        f"The {len(codes):,} points and their classes are in {out}"
        + (f", and a top view in {picture}" if picture else "")
    )
