"""Reads labelled files one at a time, and leaves each on the disk in the form that training reads."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import track

from pointattn.data.classes import MAX_CLASSES, UNLABELLED, Classes, all_codes, parse_classes, to_labels
from pointattn.data.cloud import Points
from pointattn.data.formats import Columns, read_cloud
from pointattn.data.scene import fields_of, make_scene
from pointattn.data.training_tiles import arrange_tile, read_summary, save_tile
from pointattn.tasks.launch import find_launch
from pointattn.version import __version__


@dataclass(frozen=True)
class Preparation:
    """The settings that decide what a prepared tile holds.

    Attributes:
        classes: the classes to learn, or None to make a class of each code in the tile.
        fields: the optional inputs to store. Those that a file lacks are stored as unknown.
        units: replaces the unit that the file names.
        columns: the names of a text file's columns.
        robust: whether noise is handled and flight strips are imitated, which version 0.1 did not do.
        points: the number of points in a block.
        density: the points per square metre to which blocks are thinned.
        validation: the share of each tile to hold out.
    """

    classes: Classes | None
    fields: list[str]
    units: str | None
    columns: Columns | None
    robust: bool
    points: int
    density: float
    validation: float


@dataclass(frozen=True)
class TileFacts:
    """What one file turned out to hold.

    Attributes:
        points: the number of points that are neither noise nor without a position.
        density: those points per occupied square metre.
        codes: the class codes among them.
        noise_codes: the codes in the file that were left out as noise only because no classes were given.
        fields: the optional inputs that the file has.
        unitless: whether metres had to be assumed.
        training_points: the number of points that are not held out.
        validation_blocks: the number of validation blocks.
        class_counts: the number of training points in each of the tile's classes, by name, in the order of its labels.
        checksum: of the labels, coordinates and features.
    """

    points: int
    density: float
    codes: list[float]
    noise_codes: list[int]
    fields: list[str]
    unitless: bool
    training_points: int
    validation_blocks: int
    class_counts: dict[str, int]
    checksum: int


def prepare_tiles(paths: Sequence[Path], how: Preparation, folder: Path, store: bool = True) -> dict[Path, TileFacts]:
    """Prepare the files that `folder` does not hold yet, and describe all those that have points.

    The ranks of a job each start at another file and skip what the others have finished. So they share the work
    without waiting for each other, and at worst two of them write the same content to one file.

    Args:
        paths: the labelled files.
        how: the settings.
        folder: where the prepared tiles go.
        store: False describes the files and writes nothing.
    """
    launch, console, facts = find_launch(), Console(stderr=True), {}
    first = launch.rank * len(paths) // launch.world_size
    hidden = launch.rank > 0 or not console.is_terminal
    for path in track(
        [*paths[first:], *paths[:first]], "Reading tiles", console=console, transient=True, disable=hidden
    ):
        file = prepared_file(path, how, folder)
        facts[path] = TileFacts(**read_summary(file)) if file.exists() else _prepare(path, how, file if store else None)
    return {path: found for path in paths if (found := facts[path])}


def prepared_file(path: Path, how: Preparation, folder: Path) -> Path:
    """Where a file's prepared tile is. The name changes with the file and the settings, so a stale one is not used."""
    status = path.stat()
    key = json.dumps([str(path.resolve()), status.st_size, status.st_mtime_ns, asdict(how), __version__], default=str)
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"


def read_points(path: Path, how: Preparation) -> tuple[Points, list[int]]:
    """The points of a file that training uses, and `TileFacts.noise_codes`."""
    cloud = read_cloud(path, how.columns)
    unlisted = cloud.noise_codes if how.classes is None and how.robust else ()
    noise = cloud.marked_noise(all_codes(how.classes or {})) & how.robust
    return cloud.without(noise), [code for code in unlisted if code in cloud.fields["classification"]]


def class_codes(cloud: Points) -> np.ndarray:
    """(points,): the classes that a file gives its points. It raises a ValueError if there are none."""
    if "classification" not in cloud.fields:
        raise ValueError(f"{cloud.path} has no labels: it needs a column named classification, class or label")
    return cloud.fields["classification"]


def class_per_code(codes: Iterable[float]) -> Classes:
    """The classes of a training that was given none."""
    return {str(code): [code] for code in sorted(codes) if code >= 0}  # type: ignore[list-item]  # checked later


def checksum(arrays: Iterable[np.ndarray]) -> int:
    """The CRC-32 of the arrays' bytes, one after the other."""
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


def _prepare(path: Path, how: Preparation, file: Path | None) -> TileFacts | None:
    cloud, noise_codes = read_points(path, how)
    if not len(cloud):
        return None
    codes = [int(code) if code == int(code) else code for code in np.unique(class_codes(cloud)).tolist()]
    classes = how.classes or class_per_code(codes)
    if len(classes) > MAX_CLASSES:
        parse_classes(classes)  # raises, before each of a million numbers is searched for
    labels = to_labels(class_codes(cloud), classes)
    scene = make_scene(cloud, how.fields, how.units, find_noise=how.robust)
    fields, unitless = fields_of(cloud), how.units is None and cloud.metres_per_unit is None
    del cloud
    arrays = arrange_tile(scene, labels, points=how.points, density=how.density, validation=how.validation)
    counts = np.bincount(arrays["labels"].ravel() - UNLABELLED, minlength=len(classes) + 1)[1:]
    facts = TileFacts(
        points=len(labels),
        density=float(scene.density),
        codes=codes,
        noise_codes=noise_codes,
        fields=fields,
        unitless=unitless,
        training_points=int(arrays["training_points"]),
        validation_blocks=len(arrays["validation_labels"]),
        class_counts=dict(zip(classes, counts.tolist(), strict=True)),
        checksum=checksum([labels, scene.xyz, scene.features]),
    )
    del scene
    if file:
        save_tile(file, arrays, asdict(facts))
    return facts
