"""Scoring a run on labelled files."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from pointattn.data.classes import UNLABELLED, to_labels
from pointattn.data.formats import Columns, PathLike, Paths, as_paths, find_clouds, read_cloud
from pointattn.data.shapes import ShapeSet, holds_shapes, read_shapes
from pointattn.data.units import local_metres
from pointattn.output.files import make_writable_folder
from pointattn.output.progress import progress_bar
from pointattn.tasks.inference import DEFAULT_PASSES, label_shapes
from pointattn.tasks.labeller import Labeller, Settings, Tile
from pointattn.tasks.launch import Launch
from pointattn.tasks.problems import class_codes
from pointattn.tasks.run import Run, RunConfig, load_run, write_json
from pointattn.tasks.survey import DEFAULT_MARGIN, Survey
from pointattn.tasks.workers import read_ahead

FORMAT_VERSION = 1
SCORES, CONFUSION, ERRORS = "scores.json", "confusion.png", "errors.png"
MAPPED_TILES = 9


def evaluate(
    run: PathLike,
    data: Paths,
    out: PathLike | None = None,
    *,
    units: str | None = None,
    columns: Columns | None = None,
    passes: int = DEFAULT_PASSES,
    margin: float = DEFAULT_MARGIN,
    device: str = "auto",
) -> dict[str, Any]:
    """Score every labelled point of some scenes, or every shape of a data set's test split.

    Args:
        run: a run folder, or "airborne" for the run that ships with pointattn.
        data: labelled files, folders of them, or a data set of shapes.
        out: a folder for scores.json, confusion.png and, for scenes, errors.png, if they are wanted.
        units: the unit of the coordinates, as for `predict`.
        columns: the names of a text file's columns, as for `predict`.
        passes: how many differently cut blocks vote on each point.
        margin: how many metres of its neighbours each tile sees.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The content of scores.json. Scores are in per cent.
    """
    settings = Settings(units, columns, passes, float(margin))
    paths, loaded = as_paths(data), load_run(run, device)
    shapes = read_shapes(paths, "test") if any(map(holds_shapes, paths)) else None
    files = paths if shapes else find_clouds(paths)
    for file in files:
        file.stat()
    if (task := shapes.task if shapes else "segmentation") != loaded.config.task:
        raise ValueError(f"{run} was trained for {loaded.config.task}, and {paths[0]} is data for {task}")
    folder = None if out is None else make_writable_folder(out)

    scores = {"format_version": FORMAT_VERSION, "task": task, "data": list(map(str, files))}
    scores |= _score_shapes(loaded, shapes) if shapes else _score_scenes(Labeller(loaded, settings), files, folder)
    if folder:
        from pointattn.tasks.charts import draw_confusion  # Matplotlib is slow to import

        draw_confusion(scores, folder / CONFUSION)
        write_json(folder / SCORES, scores)
    return scores


def _score_scenes(labeller: Labeller, files: list[Path], folder: Path | None) -> dict[str, Any]:
    """It also maps the errors of the tiles with the lowest accuracy, if there is a `folder`."""
    from pointattn.tasks.charts import ErrorMap, draw_errors, map_errors
    from pointattn.tasks.metrics import make_metrics, summarize  # torchmetrics is slow to import

    classes = labeller.run.config.classes
    metrics, tiles = make_metrics(len(classes)), []
    skipped = {"noise": 0, "no_position": 0, "other_class": 0}
    worst: list[ErrorMap] = []
    with progress_bar("Scoring", len(files)) as advance, closing(_read_tiles(labeller, files)) as prepared:
        for tile in prepared:
            cloud, points = tile.cloud, tile.points
            true = to_labels(class_codes(points), classes)
            unplaced = int(np.count_nonzero(~np.isfinite(cloud.xyz).all(axis=1)))
            skipped["noise"] += len(cloud) - len(points) - unplaced
            skipped["no_position"] += unplaced
            skipped["other_class"] += int(np.count_nonzero(true == UNLABELLED))
            if (true == UNLABELLED).all():
                advance(1)
                continue
            predicted, own = labeller.classify(tile, advance).argmax(axis=1), make_metrics(len(classes))
            for each in (metrics, own):
                each.update(torch.from_numpy(predicted), torch.from_numpy(true).long())
            tiles.append({"file": str(cloud.path), **summarize(own, list(classes))})
            if folder:
                metres = local_metres(points, labeller.settings.units)
                worst.append(map_errors(cloud.path.name, points.xyz, metres, predicted, true))
                worst = sorted(worst, key=lambda each: -each.share)[:MAPPED_TILES]
    if not tiles:
        raise ValueError(f"there is nothing to score: no point has a code of the run's classes, {classes}")
    if folder:
        draw_errors(worst, len(tiles), folder / ERRORS)
    return {"skipped": skipped, **summarize(metrics, list(classes)), "tiles": tiles}


def _read_tiles(labeller: Labeller, files: list[Path]) -> Generator[Tile, None, None]:
    """Each file with its margin, exactly as `predict` would see it."""
    settings = labeller.settings
    if len(files) == 1:
        tile = labeller.prepare(read_cloud(files[0], settings.columns))
        class_codes(tile.points)  # a refusal comes before any warning
        labeller.report_gaps(tile)
        yield tile
        return
    with TemporaryDirectory(prefix="pointattn-") as rims:
        survey = Survey(files, labeller.run, Path(rims), settings.units, settings.columns, settings.margin, Launch())
        for cause in survey.unreadable.values():
            raise ValueError(cause)
        survey.report_gaps(files)

        def read(file: Path) -> Tile:
            return labeller.prepare(read_cloud(file, settings.columns), survey.margin_of(file))

        with closing(read_ahead(read, files)) as readings:
            for reading in readings:
                yield reading.result()


def _score_shapes(run: Run, shapes: ShapeSet) -> dict[str, Any]:
    from pointattn.tasks.metrics import instance_iou, make_metrics, summarize

    config, extra = run.config, {}
    _check_shapes(shapes, config)
    metrics = make_metrics(len(config.classes))
    pairs = list(zip(label_shapes(run, shapes.shapes), [shape.labels for shape in shapes.shapes], strict=True))
    if config.category_parts:
        parts = [config.category_parts[shape.category] for shape in shapes.shapes]
        ious = [instance_iou(*pair, own) for pair, own in zip(pairs, parts, strict=True)]
        extra["instance_mean_iou"] = round(float(np.mean(ious)), 4)
    for predicted, labels in pairs:
        metrics.update(torch.from_numpy(predicted), torch.from_numpy(labels).long())
    return extra | summarize(metrics, list(config.classes))


def _check_shapes(shapes: ShapeSet, config: RunConfig) -> None:
    if "normals" in config.fields and not shapes.has_normals:
        raise ValueError("these shapes have no normals, which the network needs: train one with --fields none")
    if config.task == "classification" and shapes.names and shapes.names != list(config.classes):
        raise ValueError(f"these shapes have other categories than the run's {len(config.classes)}")
    known = config.category_parts or [[category] for category in range(len(config.classes))]
    for shape in shapes.shapes:
        if shape.category >= len(known) or not known[shape.category]:
            raise ValueError(f"the run was not trained on category {shape.category}")
        if shape.parts is not None and shape.parts.max() >= len(config.classes):
            raise ValueError(f"the run was not trained on part {shape.parts.max()}")
