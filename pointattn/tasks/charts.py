"""Learning curves, confusion matrices and top views."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pointattn.output.files import atomic_path
from pointattn.output.lettering import literal_text

MAX_PIXELS = 1200
MAX_ANNOTATED_CLASSES, MAX_LEGEND_ROWS = 16, 32
USUAL_COLOURS = {"ground": "#d9b779", "vegetation": "#1b7837", "building": "#c8372d", "water": "#2c7fb8"}
OTHER_COLOURS = ("#56b4e9", "#7b3294", "#f0e442", "#333333", "#e78ac3", "#ff7f00", "#66c2a5", "#999999", "#08306b")


def draw_curves(history: pd.DataFrame, target: Path) -> None:
    panels = {"loss": {"training_loss": "training", "validation_loss": "validation"}}
    if "validation_oa" in history:
        panels["validation score (%)"] = {"validation_oa": "overall accuracy", "validation_miou": "mIoU"}
    with _chart(target, 5 * len(panels), 3.8) as figure:
        for axes, (title, curves) in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            for column in filter(history.__contains__, curves):
                axes.plot(history["step"], history[column], marker=".", label=curves[column])
            axes.set(xlabel="step", ylabel=title)
            axes.grid(alpha=0.3)
            axes.legend()


def draw_confusion(scores: dict[str, Any], target: Path) -> None:
    names, counts = list(scores["classes"]), np.array(scores["confusion"])
    shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = float(np.clip(3 + 0.45 * len(names), 5, 16))
    with _chart(target, side + 1, side) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        figure.colorbar(image, label="% of the true class", shrink=0.7)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        title = f"OA {scores['overall_accuracy']:.1f}, mIoU {scores['mean_iou']:.1f}"
        axes.set(xlabel="predicted", ylabel="true", title=title)
        if len(names) <= MAX_ANNOTATED_CLASSES:
            for row, column in np.argwhere(counts):
                share = shares[row, column]
                axes.text(column, row, f"{share:.1f}", ha="center", va="center", color="w" if share > 50 else "k")


def draw_top_view(
    xyz: np.ndarray, metres: np.ndarray, labels: np.ndarray, names: Sequence[str], title: str, target: Path
) -> None:
    """Each pixel shows the class of its highest point. `xyz` is in map coordinates, and `metres` sets the shape."""
    spare = iter([*OTHER_COLOURS, *matplotlib.color_sequences["tab20"] * len(names)])
    colours = np.array([to_rgb(USUAL_COLOURS.get(name.lower()) or next(spare)) for name in names] + [(1, 1, 1)])
    with _chart(target, 9, 7.5) as figure:
        axes = figure.subplots()
        if len(xyz):
            raster, edges = _highest_labels(metres, labels)
            spans = np.ptp(metres[:, :2], axis=0)
            unit = np.divide(np.ptp(xyz[:, :2], axis=0), spans, out=np.ones(2), where=spans > 0)
            (left, bottom), (right, top) = xyz[0, :2] + (edges - metres[0, :2]) * unit
            extent, aspect = (left, right, bottom, top), unit[0] / unit[1]
            axes.imshow(colours[raster], origin="lower", extent=extent, aspect=aspect, interpolation="nearest")
        axes.set(title=title, xlabel="x", ylabel="y")
        axes.ticklabel_format(style="plain", useOffset=False)
        axes.tick_params(axis="x", labelrotation=90)
        shares = 100 * np.bincount(labels, minlength=len(names)) / max(len(labels), 1)
        entries = [f"{share:.1f}% {name}" for name, share in zip(names, shares, strict=True)]
        patches, columns = [Patch(color=colour) for colour in colours[:-1]], 1 + len(names) // MAX_LEGEND_ROWS
        axes.legend(patches, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns)


def _highest_labels(xyz: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A raster of labels, -1 where there is no point, and its two corners. Stray points do not widen it."""
    low, high = np.quantile(xyz[:: 1 + len(xyz) // 100_000, :2], [0.001, 0.999], axis=0)
    low, size = low - 0.02 * (high - low), np.maximum(1.04 * (high - low), 1e-3)
    pixel = max(size.max() / MAX_PIXELS, np.sqrt(3 * size.prod() / len(xyz)))
    shape = np.ceil(size / pixel).astype(int)
    cell = np.floor((xyz[:, :2] - low) / pixel).astype(np.int64)
    inside = ((cell >= 0) & (cell < shape)).all(axis=1)
    flat, z = cell[inside] @ (1, shape[0]), xyz[inside, 2]
    top, raster = np.full(shape.prod(), -np.inf), np.full(shape.prod(), -1)
    np.maximum.at(top, flat, z)
    visible = z == top[flat]
    raster[flat[visible]] = labels[inside][visible]
    return raster.reshape(shape[::-1]), np.array([low, low + shape * pixel])


@contextmanager
def _chart(target: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(literal_text()), atomic_path(target) as path:
        figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
        yield figure
        figure.savefig(path, format="png", bbox_inches="tight")  # the layout alone may cut off a map's labels
