"""The three steps of labelling one tile: prepare it, run the network, and write the result."""

import re
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path

import laspy
import numpy as np
from scipy.special import entr

from pointattn.data.classes import MAX_CODE, UNLABELLED, Classes
from pointattn.data.cloud import Cloud, Points, match_columns
from pointattn.data.formats import Columns
from pointattn.data.scene import Margin, Scene
from pointattn.data.units import check_units, local_metres, report_assumed_metres
from pointattn.output.files import make_writable_folder
from pointattn.output.receipts import check_replaceable, digest, file_digest, receipted_path
from pointattn.tasks.frozen import freeze
from pointattn.tasks.inference import (
    MAX_PASSES,
    classify_scene,
    missing_fields,
    points_to_label,
    prepare_scene,
    report_missing_fields,
)
from pointattn.tasks.recipes import check_range
from pointattn.tasks.run import CONFIG, WEIGHTS, Run
from pointattn.tasks.survey import MAX_MARGIN
from pointattn.version import __version__

ENTROPY = "entropy"
# A name that LAS, PLY and a spreadsheet all take as it is.
PLAIN_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,30}")


@dataclass(frozen=True)
class Settings:
    """The options of `predict` that decide what an output holds."""

    units: str | None
    columns: Columns | None
    passes: int
    margin: float
    probabilities: bool = False
    keep: tuple[int, ...] = ()
    dimension: str | None = None

    def __post_init__(self) -> None:
        check_units(self.units)
        check_range("passes", self.passes, 1, MAX_PASSES)
        check_range("margin", self.margin, 0, MAX_MARGIN)
        if self.dimension is not None and not _is_free(self.dimension):
            raise ValueError(
                "the dimension's name must be up to 31 letters, digits and underscores, begin with a letter, and not "
                f"be that of a standard field, such as classification or entropy; got {self.dimension!r}"
            )


@dataclass
class Tile:
    """A cloud on its way through the network.

    Attributes:
        cloud: all that the file holds.
        points: those of its points that are labelled.
        scene: what the network sees. It is dropped once the network has run.
    """

    cloud: Cloud
    points: Points
    scene: Scene | None


class Labeller:
    """Applies a run for scenes. Different tiles may be in different steps at once, on different threads."""

    def __init__(self, run: Run, settings: Settings, overwrite: bool = False) -> None:
        self.run, self.settings, self.overwrite = replace(run, network=freeze(run.network)), settings, overwrite
        self._first_codes = np.array([codes[0] for codes in run.config.classes.values()], np.int32)
        self._names = _probability_names(run.config.classes, settings.dimension) if settings.probabilities else []

    @cached_property
    def origin(self) -> str:
        """A digest of the run and the settings."""
        files = [file_digest(self.run.folder / name) for name in (CONFIG, WEIGHTS)]
        return digest(files, astuple(self.settings), __version__)

    def check_outputs(self, cloud: Cloud, out: Path | None, preview: Path | None) -> None:
        """Raise now if writing would fail later."""
        if out is not None:
            dimension = self.settings.dimension
            cloud.check_output(out, 0 if dimension else int(self._first_codes.max()))
            types = dict.fromkeys([*self._names, ENTROPY] if self._names else [], np.dtype(np.float32))
            cloud.check_dimensions(types | ({dimension: np.dtype(np.int32)} if dimension else {}), self.overwrite)
        for target in filter(None, (out, preview)):
            check_replaceable(target, self.overwrite)
            make_writable_folder(target.parent)

    def prepare(self, cloud: Cloud, margin: Margin | None = None) -> Tile:
        points = points_to_label(self.run, cloud)
        return Tile(cloud, points, prepare_scene(self.run.config, points, self.settings.units, margin))

    def report_gaps(self, tile: Tile) -> None:
        """Say if a single tile lacks a unit or a field. A `Survey` does that for many at once."""
        if len(tile.points):
            if self.settings.units is None and tile.cloud.metres_per_unit is None:
                report_assumed_metres([tile.cloud.path])
            report_missing_fields([tile.cloud.path], missing_fields(self.run.config, tile.points))

    def classify(self, tile: Tile, advance: Callable[[float], None]) -> np.ndarray:
        """(labelled points, classes) probabilities. `advance` is told each share of the work that is done."""
        scene, tile.scene = tile.scene, None
        return classify_scene(self.run, scene, len(tile.points), self.settings.passes, advance)

    def codes(self, tile: Tile, shares: np.ndarray) -> np.ndarray:
        """(points in the file,) the class that each point has in the output."""
        codes, own = self._new_codes(tile, shares), tile.cloud.fields.get("classification")
        return codes if own is None else np.where(codes == UNLABELLED, own, codes).astype(np.int32)

    def probabilities(self, tile: Tile, shares: np.ndarray) -> np.ndarray:
        """(points in the file, classes), and NaN for the points that the network did not see."""
        if len(shares) == len(tile.cloud):
            return shares
        full = np.full((len(tile.cloud), shares.shape[1]), np.nan, np.float32)
        full[tile.points.kept] = shares
        return full

    def write(self, tile: Tile, shares: np.ndarray, out: Path | None, preview: Path | None, origin: str) -> None:
        """Write the outputs that are given. `origin` goes on their receipts."""
        dimension, dimensions = self.settings.dimension, {}
        if out is not None:
            if dimension:
                dimensions[dimension] = self.codes(tile, shares)
            if self._names:
                full = self.probabilities(tile, shares)
                dimensions |= dict(zip(self._names, full.T, strict=True)) | {ENTROPY: entr(full).sum(axis=1)}
            with receipted_path(out, origin, self.overwrite) as path:
                tile.cloud.write(path, None if dimension else self._new_codes(tile, shares), dimensions)
        if preview is not None:
            with receipted_path(preview, origin, self.overwrite) as path:
                self._draw(tile, shares, path)

    def _new_codes(self, tile: Tile, shares: np.ndarray) -> np.ndarray:
        """UNLABELLED for a point that keeps its class."""
        codes = np.full(len(tile.cloud), UNLABELLED, np.int32)
        codes[tile.points.kept] = self._first_codes[shares.argmax(axis=1)]
        if self.settings.keep and (own := tile.cloud.fields.get("classification")) is not None:
            codes[np.isin(own, self.settings.keep)] = UNLABELLED
        return codes

    def _draw(self, tile: Tile, shares: np.ndarray, target: Path) -> None:
        from pointattn.tasks.charts import draw_top_view  # Matplotlib is slow to import

        points, names, labels = tile.points, list(self.run.config.classes), shares.argmax(axis=1)
        if (is_kept := self._new_codes(tile, shares)[points.kept] == UNLABELLED).any():
            names, labels = [*names, "kept as it was"], np.where(is_kept, len(names), labels)
        metres = local_metres(points, self.settings.units) if len(points) else points.xyz
        draw_top_view(points.xyz, metres, labels, names, tile.cloud.path.name, target)


def parse_keep(keep: str | int | Iterable[int]) -> tuple[int, ...]:
    """Class codes from "9,17", 9 or [9, 17]."""
    listed = keep if isinstance(keep, Iterable) else [keep]
    words = [
        word for word in re.split(r"[\s,+]+", keep if isinstance(keep, str) else " ".join(map(str, listed))) if word
    ]
    if not all(word.isdecimal() and int(word) <= MAX_CODE for word in words):
        raise ValueError(f"the classes to keep are codes from 0 to {MAX_CODE}, as in 9,17; got {keep!r}")
    return tuple(sorted(set(map(int, words))))


def _probability_names(classes: Classes, dimension: str | None) -> list[str]:
    """Each class's own name if a file can hold it, and otherwise one made of its first code."""
    plain = [re.sub(r"[ -]", "_", name) for name in classes]
    spare = [f"class_{codes[0]}" for codes in classes.values()]
    used = [name.lower() for name in (*plain, *spare)]
    names = [a if _is_free(a) and used.count(a.lower()) == 1 else b for a, b in zip(plain, spare, strict=True)]
    if dimension and dimension.lower() in map(str.lower, names):
        raise ValueError(f"the dimension {dimension} is to hold a class's probability: choose another for the classes")
    return names


def _is_free(name: str) -> bool:
    """Whether a dimension may have this name. Readers would confuse it with a standard field of the same name."""
    formats = map(laspy.PointFormat, laspy.supported_point_formats())
    standard = {each.lower() for form in formats for each in (*form.dimension_names, *form.dtype().names)}
    return bool(PLAIN_NAME.fullmatch(name)) and not match_columns([name]) and name.lower() not in {*standard, ENTROPY}
