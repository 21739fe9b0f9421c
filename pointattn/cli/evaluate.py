"""pointattn evaluate"""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pointattn.cli.task_options import Columns, Device, Margin, Passes, RunFolder, Units

LISTED_TILES = 20
SCORES = {"accuracy": "accuracy", "iou": "IoU", "f1": "F1"}
SKIPPED = {"other_class": "of other classes", "noise": "marked as noise", "no_position": "without a position"}


def evaluate(
    run: RunFolder,
    data: Annotated[list[Path], typer.Argument(help="Labelled tiles or folders of them, or a shape data set.")],
    out: Annotated[Path | None, typer.Option(help="For scores.json and the charts. Default: RUN/evaluation.")] = None,
    units: Units = None,
    columns: Columns = None,
    passes: Passes = 3,
    margin: Margin = 25.0,
    device: Device = "auto",
) -> None:
    """Score a trained network on labelled point clouds."""
    from pointattn import tasks

    out = out or run / "evaluation"
    scores = tasks.evaluate(run, data, out, units=units, columns=columns, passes=passes, margin=margin, device=device)
    if len(scores.get("tiles", ())) > 1:
        Console().print(_tile_table(scores["tiles"]))
    Console().print(_table(scores))
    instance = f", instance mIoU {scores['instance_mean_iou']:.1f}" if "instance_mean_iou" in scores else ""
    typer.echo(f"OA {scores['overall_accuracy']:.1f}, mIoU {scores['mean_iou']:.1f}{instance}")
    if skipped := [f"{count:,} {SKIPPED[why]}" for why, count in scores.get("skipped", {}).items() if count]:
        typer.echo(f"Points not scored: {', '.join(skipped)}")
    typer.echo(f"scores.json{', errors.png' * ('tiles' in scores)} and confusion.png are in {out}")


def _tile_table(tiles: list[dict[str, Any]]) -> Table:
    title = "tile" if len(tiles) <= LISTED_TILES else f"the {LISTED_TILES} least accurate of {len(tiles):,} tiles"
    numbers = (Column(name, justify="right") for name in ("points", "OA", "mIoU"))
    table = Table(Column(title, overflow="fold"), *numbers, box=box.SIMPLE)
    for tile in sorted(tiles, key=lambda tile: tile["overall_accuracy"])[:LISTED_TILES]:
        cells = f"{tile['count']:,}", f"{tile['overall_accuracy']:.1f}", f"{tile['mean_iou']:.1f}"
        table.add_row(Text(Path(tile["file"]).name), *cells)
    return table


def _table(scores: dict[str, Any]) -> Table:
    counted = "shapes" if scores["task"] == "classification" else "points"
    table = Table("class", *(Column(title, justify="right") for title in (counted, *SCORES.values())), box=box.SIMPLE)
    for name, row in scores["classes"].items():
        cells = ("-" if row[score] is None else f"{row[score]:.1f}" for score in SCORES)
        table.add_row(Text(name), f"{row['count']:,}", *cells)
    table.add_row("mean", "", *(f"{scores[f'mean_{score}']:.1f}" for score in SCORES), style="bold")
    return table
