"""pointattn predict"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from pointattn.cli.task_options import Columns, Device, Margin, Passes, RunFolder, Units

if TYPE_CHECKING:
    from pointattn.tasks import Summary


def predict(
    run: RunFolder,
    tiles: Annotated[list[Path], typer.Argument(help="LAS, LAZ, COPC, PLY or column text files, or folders of them.")],
    out: Annotated[Path, Option(help="The folder for the labelled copies, or the name of a single tile's copy.")],
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a dimension for each class's probability, and entropy.")
    ] = False,
    keep: Annotated[str, Option(help="Class codes to leave as they are, such as 9,17.", show_default=False)] = "",
    dimension: Annotated[
        str | None, Option(help="Write the classes to a new dimension of this name, and leave the classification.")
    ] = None,
    preview: Annotated[bool, Option("--preview", help="Draw a top view beside each output, as a PNG file.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files that pointattn did not write.")] = False,
    units: Units = None,
    columns: Columns = None,
    passes: Passes = 3,
    margin: Margin = 25.0,
    device: Device = "auto",
) -> None:
    """Label every point of some tiles, and leave all else as it is. Repeating the command finishes what is left."""
    from pointattn import tasks

    is_one_file = len(tiles) == 1 and not tiles[0].is_dir() and out.suffix and not out.is_dir()
    result = tasks.predict(
        run,
        tiles[0] if is_one_file else tiles,
        out,
        probabilities=probabilities,
        keep=keep,
        dimension=dimension,
        preview=preview,
        overwrite=overwrite,
        units=units,
        columns=columns,
        passes=passes,
        margin=margin,
        device=device,
    )
    if isinstance(result, tasks.Summary):
        _report(result, out)
    else:
        picture = f", and a top view in {out.with_suffix('.png')}" if preview else ""
        typer.echo(
            f"The {len(result[0] if probabilities else result):,} points and their classes are in {out}{picture}"
        )


def _report(summary: "Summary", out: Path) -> None:
    from pointattn.tasks.launch import find_launch

    rank = find_launch().rank
    if rank and not summary.elsewhere:  # the first rank reports for all, and its status is the job's
        return
    for path, cause in summary.failed.items():
        typer.echo(f"error: {cause}" if str(path) in cause else f"error: {path}: {cause}", err=True)
    counts = [f"{len(summary.labelled):,} labelled ({summary.points:,} points in {summary.seconds:,.0f} s)"]
    counts += [f"{len(summary.skipped):,} already finished", f"{len(summary.failed):,} failed"]
    if summary.elsewhere:
        counts.append(f"{len(summary.elsewhere):,} left to other ranks")
    typer.echo(f"Tiles: {', '.join(counts)}. The results are in {out}")
    if summary.failed:
        raise typer.Exit(1)
