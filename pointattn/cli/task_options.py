"""The arguments that train, evaluate and predict share."""

from pathlib import Path
from typing import Annotated

import typer

RunFolder = Annotated[
    Path, typer.Argument(help="The --out folder of pointattn train, or airborne for the shipped run.")
]
Units = Annotated[
    str | None,
    typer.Option(help="metres, feet, centimetres, millimetres or degrees. Default: as the file's CRS says, or metres."),
]
Columns = Annotated[
    str | None, typer.Option(help="Names the columns of text files, such as id,x,y,z,label. Default: their header.")
]
Passes = Annotated[int, typer.Option(help="How many differently cut blocks vote on each point.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Margin = Annotated[
    float, typer.Option(help="How many metres of its neighbours each tile sees. 0 takes each on its own.")
]
