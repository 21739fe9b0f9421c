"""A labelled scene, rearranged in a file so that a training block can be read without reading the rest."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save

from pointattn.data.blocks import partition, split_evenly
from pointattn.data.classes import UNLABELLED
from pointattn.data.scene import Scene
from pointattn.output.files import atomic_path

CHUNK_POINTS = 256
MAX_VALIDATION_BLOCKS = 256


def arrange_tile(
    scene: Scene, labels: np.ndarray, *, points: int, density: float, validation: float
) -> dict[str, np.ndarray]:
    """Cut a scene into small rectangular chunks for training, and whole blocks for validation.

    The points of a chunk are in random order, so any run of them is an even sample of the chunk.

    Args:
        scene: the scene.
        labels: (points,) classes, counted from 0, or UNLABELLED.
        points: the number of points in a validation block.
        density: the points per square metre to which blocks are thinned.
        validation: the share of the scene to hold out.

    Returns:
        `xyz`, `features` and `labels`, each (chunks, size, ...), and the same three with the prefix `validation_`,
        each (blocks, size, ...). `circles`, (chunks, 3), holds the centre and radius of a circle around each chunk.
        `by_class` lists the flat positions of the labelled training points, class after class. `training_points` is
        the number of points that are not held out.
    """
    held_out = validation_area(scene, labels, validation)
    training, thinning = np.flatnonzero(~held_out), scene.density / density
    chunks = _cut(scene, training, CHUNK_POINTS * layer_count(thinning, len(training), points), 1)
    blocks = _cut(scene, np.flatnonzero(held_out), points, thinning)
    blocks = blocks[(labels[blocks] != UNLABELLED).any(axis=1)]
    blocks = blocks[spread(len(blocks), MAX_VALIDATION_BLOCKS)]
    columns = {"xyz": scene.xyz, "features": scene.features, "labels": labels}
    arrays = {name: column[chunks] for name, column in columns.items()}
    arrays |= {f"validation_{name}": column[blocks] for name, column in columns.items()}

    low, high = (np.stack([end(arrays["xyz"][..., axis], axis=1) for axis in (0, 1)]) for end in (np.min, np.max))
    order = arrays["labels"].argsort(axis=None, kind="stable").astype(np.int32)
    return arrays | {
        "circles": np.column_stack([*(low + high) / 2, np.hypot(*(high - low)) / 2]),
        "by_class": order[np.count_nonzero(arrays["labels"] == UNLABELLED) :],
        "training_points": np.array(len(training)),
    }


def layer_count(thinning: float, total: int, points: int) -> int:
    """Into how many random shares a scene can be dealt, if each must be dense enough and fill a block."""
    return max(1, int(min(thinning, total / points)))


def spread(total: int, most: int) -> np.ndarray:
    """At most `most` of the numbers below `total`, evenly spaced."""
    return np.arange(0, total, max(1, math.ceil(total / most)))


def validation_area(scene: Scene, labels: np.ndarray, share: float) -> np.ndarray:
    """(points,) bool: of the scene's 1 / share equal parts, the one whose mix of classes is most like the whole's."""
    held_out = np.zeros(len(labels), bool)
    parts = round(1 / share) if share else 0
    if not 0 < parts <= len(labels):
        return held_out
    index = torch.arange(len(labels) // parts * parts)
    factors = [2, parts // 2] if parts % 2 == 0 else [parts]
    areas = split_evenly(torch.from_numpy(scene.xyz[:, :2]), index, factors).numpy()
    counts = np.stack([np.bincount(labels[area] - UNLABELLED, minlength=labels.max() + 2)[1:] for area in areas])
    mismatch = np.square(counts / np.maximum(counts.sum(axis=0), 1) - 1 / parts).sum(axis=1)
    # An area without labels validates nothing, unless the alternative is to hold out all there are.
    if np.count_nonzero(counts.any(axis=1)) > 1:
        mismatch[~counts.any(axis=1)] = np.inf
    held_out[areas[mismatch.argmin()]] = True
    return held_out


def save_tile(path: Path, arrays: dict[str, np.ndarray], summary: dict[str, Any]) -> None:
    """Store what `arrange_tile` returned, with a summary of plain Python values."""
    tensors = {name: torch.from_numpy(array).contiguous() for name, array in arrays.items()}
    with atomic_path(path) as partial:
        partial.write_bytes(save(tensors, {"summary": json.dumps(summary)}))


def open_tile(path: Path) -> dict[str, np.ndarray]:
    """The arrays that `save_tile` stored. They map the file, so only the parts that are used take memory."""
    return {name: tensor.numpy() for name, tensor in load_file(path).items()}


def read_summary(path: Path) -> dict[str, Any]:
    """The summary that `save_tile` stored."""
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["summary"])


def _cut(scene: Scene, rows: np.ndarray, points: int, thinning: float) -> np.ndarray:
    if not len(rows):
        return np.zeros((0, 1), np.int64)
    return rows[partition(torch.from_numpy(scene.xyz[rows, :2]), points, thinning, seed=0).numpy()]
