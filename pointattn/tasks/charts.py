"""Learning curves, confusion matrices, top views and maps of errors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from pointattn.output.files import atomic_path
from pointattn.output.lettering import literal_text

MAX_PIXELS, POINTS_PER_PIXEL = 1200, 3
MAX_ERROR_PIXELS, ERROR_POINTS_PER_PIXEL = 450, 8
MAX_ANNOTATED_CLASSES, MAX_LEGEND_ROWS = 16, 32
USUAL_COLOURS = {
    "ground": "#d9b779",
    "vegetation": "#1b7837",
    "building": "#c8372d",
    "water": "#2c7fb8",
    "other": "#6f7f78",
}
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
            grid = _Grid(xyz, metres, POINTS_PER_PIXEL, MAX_PIXELS)
            _show(axes, colours[grid.of_highest(labels, -1)], grid.extent, grid.aspect)
        _label_map(axes, title)
        shares = 100 * np.bincount(labels, minlength=len(names)) / max(len(labels), 1)
        entries = [f"{share:.1f}% {name}" for name, share in zip(names, shares, strict=True)]
        patches, columns = [Patch(color=colour) for colour in colours[:-1]], 1 + len(names) // MAX_LEGEND_ROWS
        axes.legend(patches, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns)


class ErrorMap(NamedTuple):
    """A tile's errors, small enough to keep while further tiles are scored.

    Attributes:
        share: of the scored points that are wrong, in per cent.
        shares, heights: rasters of that share and of the highest point. They are NaN where there is no point.
    """

    name: str
    share: float
    shares: np.ndarray
    heights: np.ndarray
    extent: tuple[float, float, float, float]
    aspect: float


def map_errors(name: str, xyz: np.ndarray, metres: np.ndarray, predicted: np.ndarray, true: np.ndarray) -> ErrorMap:
    """`xyz` is in map coordinates, and `metres` sets the shape. A point is scored unless `true` is negative."""
    grid = _Grid(xyz, metres, ERROR_POINTS_PER_PIXEL, MAX_ERROR_PIXELS)
    is_wrong = (true >= 0) & (predicted != true)
    with np.errstate(invalid="ignore"):
        shares = 100 * grid.count(is_wrong) / grid.count(true >= 0)
    heights = grid.of_highest(metres[:, 2], np.nan)
    return ErrorMap(name, 100 * is_wrong.sum() / (true >= 0).sum(), shares, heights, grid.extent, grid.aspect)


def draw_errors(maps: Sequence[ErrorMap], tile_count: int, target: Path) -> None:
    """One panel for each map. Heights in grey show where the roofs and trees are."""
    columns = math.ceil(math.sqrt(len(maps)))
    rows, side = math.ceil(len(maps) / columns), 7.5 if len(maps) == 1 else 5.5
    errors = ScalarMappable(Normalize(0, 100), ListedColormap(matplotlib.colormaps["YlOrRd"](np.linspace(0.2, 1))))
    with _chart(target, side * columns + 1, side * rows) as figure:
        for number, each in enumerate(maps, 1):
            axes = figure.add_subplot(rows, columns, number)
            low, high = np.nanquantile(each.heights, [0.02, 0.98]) if np.isfinite(each.heights).any() else (0, 1)
            grey = np.nan_to_num(0.93 - 0.3 * ((each.heights - low) / max(high - low, 1)).clip(0, 1), nan=1)
            pixels = np.where(each.shares[..., None] > 0, errors.to_rgba(each.shares)[..., :3], grey[..., None])
            _show(axes, pixels, each.extent, each.aspect)
            _label_map(axes, f"{each.name}: {each.share:.1f}% wrong")
        figure.colorbar(
            errors, ax=figure.axes, label="% of the points wrong (grey: none, darker is higher)", shrink=0.6
        )
        if tile_count > len(maps):
            figure.suptitle(f"The {len(maps)} least accurate of {tile_count:,} tiles")


class _Grid:
    """The pixels of a top view of at least one point. Stray points do not widen it."""

    def __init__(self, xyz: np.ndarray, metres: np.ndarray, points_per_pixel: int, max_pixels: int) -> None:
        low, high = np.quantile(metres[:: 1 + len(metres) // 100_000, :2], [0.001, 0.999], axis=0)
        low, size = low - 0.02 * (high - low), np.maximum(1.04 * (high - low), 1e-3)
        pixel = max(size.max() / max_pixels, np.sqrt(points_per_pixel * size.prod() / len(metres)))
        shape = np.ceil(size / pixel).astype(int)
        cell = np.floor((metres[:, :2] - low) / pixel).astype(np.int64)
        self._inside = ((cell >= 0) & (cell < shape)).all(axis=1)
        self._pixel_of, self._z = cell[self._inside] @ (1, shape[0]), metres[self._inside, 2]
        self._shape = shape[::-1]

        spans = np.ptp(metres[:, :2], axis=0)
        unit = np.divide(np.ptp(xyz[:, :2], axis=0), spans, out=np.ones(2), where=spans > 0)
        (left, bottom), (right, top) = xyz[0, :2] + (np.array([low, low + shape * pixel]) - metres[0, :2]) * unit
        self.extent, self.aspect = (left, right, bottom, top), unit[0] / unit[1]

    def count(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self._pixel_of[mask[self._inside]], minlength=self._shape.prod()).reshape(self._shape)

    def of_highest(self, values: np.ndarray, empty: float) -> np.ndarray:
        """A raster of the value of each pixel's highest point."""
        top, raster = np.full(self._shape.prod(), -np.inf), np.full(self._shape.prod(), empty)
        np.maximum.at(top, self._pixel_of, self._z)
        visible = self._z == top[self._pixel_of]
        raster[self._pixel_of[visible]] = values[self._inside][visible]
        return raster.reshape(self._shape)


def _show(axes: Axes, pixels: np.ndarray, extent: tuple[float, float, float, float], aspect: float) -> None:
    axes.imshow(pixels, origin="lower", extent=extent, aspect=aspect, interpolation="nearest")


def _label_map(axes: Axes, title: str) -> None:
    axes.set(title=title, xlabel="x", ylabel="y")
    axes.ticklabel_format(style="plain", useOffset=False)
    axes.tick_params(axis="x", labelrotation=90)


@contextmanager
def _chart(target: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(literal_text()), atomic_path(target) as path:
        figure = Figure(figsize=(width, height), dpi=130, layout="constrained")
        yield figure
        figure.savefig(path, format="png", bbox_inches="tight")  # the layout alone may cut off a map's labels
