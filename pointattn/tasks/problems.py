"""From files to a training problem: its samples, and what the network must look like to solve it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pointattn.data.blocks import MIN_POINTS
from pointattn.data.classes import Classes, parse_classes, to_labels
from pointattn.data.formats import find_clouds
from pointattn.data.scene import feature_count, make_scene
from pointattn.data.scene_samples import SceneSamples, TileSummary
from pointattn.data.shape_samples import ShapeSamples
from pointattn.data.shapes import ShapeSet
from pointattn.data.training_tiles import open_tile
from pointattn.data.units import check_metres
from pointattn.tasks.preparation import (
    Preparation,
    TileFacts,
    checksum,
    class_codes,
    class_per_code,
    prepare_tiles,
    prepared_file,
    read_points,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """A data set, ready for training.

    Attributes:
        samples: the series of training samples, and the validation batches.
        classes: as in `RunConfig`.
        fields: as in `RunConfig`.
        options: the arguments of `models.create` that follow from the data.
        checksum: of the data, to recognise it when a training resumes.
        density: as in `RunConfig`.
        category_parts: as in `RunConfig`.
        unitless: the files that were taken to be in metres.
    """

    samples: SceneSamples | ShapeSamples
    classes: Classes
    fields: list[str]
    options: dict[str, Any]
    checksum: int
    density: float = 0.0
    category_parts: list[list[int]] = field(default_factory=list)
    unitless: list[Path] = field(default_factory=list)


def scene_problem(
    paths: Sequence[Path],
    how: Preparation,
    folder: Path,
    *,
    fields: Literal["shared", "required", "fixed"],
    exact_density: bool,
    seed: int,
    store: bool = True,
) -> Problem:
    """Prepare labelled scenes for training.

    Args:
        paths: the files, or folders of them.
        how: the settings of the preparation.
        folder: where the prepared tiles are kept.
        fields: what happens if a file lacks one of `how.fields`. "shared" drops that field for all files,
            "required" raises an error, and "fixed" leaves it unknown in that file.
        exact_density: False lowers `how.density` to that of the densest tile.
        seed: seeds the samples.
        store: False only describes the data, for comparison with a finished training. No sample can then be read.
    """
    facts = prepare_tiles(find_clouds(paths), how, folder, store)
    if not facts:
        raise ValueError(f"there are no points in {', '.join(map(str, paths))}")
    kept = _choose_fields(facts, how.fields, fields)
    classes = _choose_classes(facts, how.classes)
    densest = min(how.density, max(tile.density for tile in facts.values()))
    density = how.density if exact_density else densest
    points = max(MIN_POINTS, min(how.points, max(tile.points for tile in facts.values())))
    tiles = {path: _summarize(tile, prepared_file(path, how, folder), how, classes) for path, tile in facts.items()}
    unitless = [path for path, tile in facts.items() if tile.unitless]
    for path in unitless if how.robust and store else ():
        check_metres(path, open_tile(tiles[path].file)["xyz"].reshape(-1, 3), densest, points)

    samples = SceneSamples(list(tiles.values()), kept, points=points, density=density, seed=seed, strips=how.robust)
    options: dict[str, Any] = {"in_features": feature_count(kept)}
    if store:
        # One fixed scale for all blocks, about a block's radius, lets the network see true sizes.
        radii = [np.linalg.norm(samples[number]["xyz"][:, :2].numpy(), axis=1).max() for number in range(16)]
        options["extent"] = float(f"{np.median(radii):.2g}") or 1.0
    summed = [np.array([tile.checksum for tile in facts.values()], np.uint32)]
    total = checksum(summed if how.robust else _first_release_arrays(list(facts), how, classes, kept))
    return Problem(samples, classes, kept, options, total, math.ceil(density * 100) / 100, unitless=unitless)


def shape_problem(
    shapes: ShapeSet, fields: Sequence[str] | None, balanced: bool, *, points: int, validation: float, seed: int
) -> Problem:
    """Prepare a set of shapes for training. The arguments are as for `train` and `ShapeSamples`."""
    normals = bool(check_fields(fields, ["normals"] if shapes.has_normals else []))
    categories = len(shapes.names) or 1 + max(shape.category for shape in shapes.shapes)
    options = {"in_features": 6 if normals else 3}
    names, category_parts = shapes.names or [str(category) for category in range(categories)], []
    if shapes.task == "part_segmentation":
        found: list[set[int]] = [set() for _ in range(categories)]
        for shape in shapes.shapes:
            found[shape.category].update(np.unique(np.asarray(shape.parts)).tolist())
        category_parts = [sorted(parts) for parts in found]
        owners = {part: f"{name} " for name, parts in zip(shapes.names, found, strict=False) for part in parts}
        names = [f"{owners.get(part, '')}part {part}" for part in range(1 + max(set.union(*found)))]
        options["num_categories"] = categories
    return Problem(
        ShapeSamples(
            shapes.shapes, normals=normals, balanced=balanced, points=points, validation=validation, seed=seed
        ),
        parse_classes({name: label for label, name in enumerate(names)}),
        ["normals"] if normals else [],
        options,
        checksum(array for shape in shapes.shapes for array in (shape.points, shape.labels)),
        category_parts=category_parts,
    )


def check_fields(fields: Sequence[str] | None, available: list[str]) -> list[str]:
    """The fields that a user asked for, in the order of `available`. None asks for them all."""
    fields = fields and ["colour" if name == "color" else name for name in fields]
    if unknown := [name for name in fields or [] if name not in available]:
        raise ValueError(f"fields must be among {', '.join([*available, 'none'])} for this data; got {unknown[0]!r}")
    return [name for name in available if fields is None or name in fields]


def _choose_fields(facts: dict[Path, TileFacts], wanted: list[str], rule: str) -> list[str]:
    if rule == "shared":
        return [name for name in wanted if all(name in tile.fields for tile in facts.values())]
    for path, tile in facts.items():
        if missing := " or ".join(name for name in wanted if name not in tile.fields):
            if rule == "required":
                raise ValueError(f"{path} has no {missing}")
            log.warning("%s has no %s, which the network can use: training without, wherever it lacks.", path, missing)
            break
    return wanted


def _choose_classes(facts: dict[Path, TileFacts], classes: Classes | None) -> Classes:
    if noise := sorted({code for tile in facts.values() for code in tile.noise_codes}):
        listing = " and ".join(map(str, noise))
        log.warning("Points of class %s are left out as noise. To learn such a class, list it in --classes.", listing)
    found = {code for tile in facts.values() for code in tile.codes}
    listing = ", ".join(map(str, sorted(found)[:40]))
    classes = classes or class_per_code(found)
    absent = [name for name, listed in classes.items() if found.isdisjoint(listed)]
    if len(classes) - len(absent) < 2:
        raise ValueError(
            f"training needs points of at least two of the classes, and the files hold the codes {listing}"
        )
    if absent:
        log.warning("No training point is %s. The files hold the codes %s.", " or ".join(absent), listing)
    return parse_classes(classes)


def _summarize(tile: TileFacts, file: Path, how: Preparation, classes: Classes) -> TileSummary:
    counts, numbers = list(tile.class_counts.values()), list(map(list(classes).index, tile.class_counts))
    return TileSummary(file, tile.density, how.fields, tile.training_points, tile.validation_blocks, counts, numbers)


def _first_release_arrays(
    paths: list[Path], how: Preparation, classes: Classes, fields: list[str]
) -> Iterator[np.ndarray]:
    """The arrays whose checksum version 0.1 stored. Only its runs pay for reading the files twice more."""
    for path in paths:
        yield to_labels(class_codes(read_points(path, how)[0]), classes)
    for path in paths:
        scene = make_scene(read_points(path, how)[0], fields, how.units, find_noise=False)
        yield from (scene.xyz, scene.features)
