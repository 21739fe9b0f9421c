"""Scoring a run on labelled files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pointattn.data.classes import UNLABELLED, to_labels
from pointattn.data.formats import Columns, PathLike, Paths, as_paths, find_clouds, read_cloud
from pointattn.data.shapes import ShapeSet, holds_shapes, read_shapes
from pointattn.output.files import make_writable_folder
from pointattn.tasks.charts import draw_confusion
from pointattn.tasks.inference import DEFAULT_PASSES, MAX_PASSES, label_scene, label_shapes, points_to_label
from pointattn.tasks.problems import class_codes
from pointattn.tasks.recipes import check_range
from pointattn.tasks.run import Run, RunConfig, load_run, write_json

FORMAT_VERSION = 1
SCORES, CONFUSION = "scores.json", "confusion.png"


def evaluate(
    run: PathLike,
    data: Paths,
    out: PathLike | None = None,
    *,
    units: str | None = None,
    columns: Columns | None = None,
    passes: int = DEFAULT_PASSES,
    device: str = "auto",
) -> dict[str, Any]:
    """Score every labelled point of some scenes, or every shape of a data set's test split.

    Args:
        run: a run folder.
        out: a folder for scores.json and confusion.png, if they are wanted.
        units, columns, passes: as for `predict`.

    Returns:
        The content of scores.json. Scores are in per cent.
    """
    from pointattn.tasks.metrics import instance_iou, make_metrics, summarize  # torchmetrics is slow to import

    check_range("passes", passes, 1, MAX_PASSES)
    paths, loaded = as_paths(data), load_run(run, device)
    config = loaded.config
    shapes = read_shapes(paths, "test") if any(map(holds_shapes, paths)) else None
    files = paths if shapes else find_clouds(paths)
    for file in files:
        file.stat()
    if (task := shapes.task if shapes else "segmentation") != config.task:
        raise ValueError(f"{run} was trained for {config.task}, and {paths[0]} is data for {task}")
    folder = None if out is None else make_writable_folder(out)

    metrics = make_metrics(len(config.classes))
    skipped = {"noise": 0, "no_position": 0, "other_class": 0}
    extra: dict[str, Any] = {} if shapes else {"skipped": skipped}
    if shapes:
        _check_shapes(shapes, config)
        true = [shape.labels for shape in shapes.shapes]
        pairs = list(zip(label_shapes(loaded, shapes.shapes), true, strict=True))
        if config.category_parts:
            parts = [config.category_parts[shape.category] for shape in shapes.shapes]
            ious = [instance_iou(*pair, own) for pair, own in zip(pairs, parts, strict=True)]
            extra["instance_mean_iou"] = round(float(np.mean(ious)), 4)
    for predicted, labels in pairs if shapes else _scene_pairs(loaded, files, units, columns, passes, skipped):
        metrics.update(torch.from_numpy(predicted), torch.from_numpy(labels).long())

    scores = {"format_version": FORMAT_VERSION, "task": task, "data": list(map(str, files)), **extra}
    scores |= summarize(metrics, list(config.classes))
    if folder:
        draw_confusion(scores, folder / CONFUSION)
        write_json(folder / SCORES, scores)
    return scores


def _scene_pairs(
    run: Run, files: list[Path], units: str | None, columns: Columns | None, passes: int, skipped: dict[str, int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each file's predicted and true classes. It counts the points that are not scored in `skipped`."""
    scored = False
    for file in files:
        cloud = read_cloud(file, columns)
        points = points_to_label(run, cloud)
        labels = to_labels(class_codes(points), run.config.classes)
        unplaced = int(np.count_nonzero(~np.isfinite(cloud.xyz).all(axis=1)))
        skipped["noise"] += len(cloud) - len(points) - unplaced
        skipped["no_position"] += unplaced
        skipped["other_class"] += int(np.count_nonzero(labels == UNLABELLED))
        if (labels != UNLABELLED).any():
            scored = True
            yield label_scene(run, points, units, passes), labels
    if not scored:
        raise ValueError(f"there is nothing to score: no point has a code of the run's classes, {run.config.classes}")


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
