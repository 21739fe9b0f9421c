"""From files to a training problem: its samples, and what the network must look like to solve it."""

import logging
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pointattn.data.blocks import MIN_POINTS
from pointattn.data.classes import Classes, all_codes, parse_classes, to_labels
from pointattn.data.cloud import Points
from pointattn.data.formats import Columns, find_clouds, read_cloud
from pointattn.data.scene import FIELD_COLUMNS, feature_count, fields_of, make_scene, select_fields
from pointattn.data.scene_samples import SceneSamples
from pointattn.data.shape_samples import ShapeSamples
from pointattn.data.shapes import ShapeSet
from pointattn.data.units import check_metres

MAX_DENSITY = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """`options` go to `models.create`; `unitless` lists the files taken for metres; the rest is as in `RunConfig`."""

    samples: SceneSamples | ShapeSamples
    classes: Classes
    fields: list[str]
    options: dict[str, Any]
    checksum: int
    density: float = 0.0
    category_parts: list[list[int]] = field(default_factory=list)
    unitless: list[Path] = field(default_factory=list)


def class_codes(cloud: Points) -> np.ndarray:
    if "classification" not in cloud.fields:
        raise ValueError(f"{cloud.path} has no labels: it needs a column named classification, class or label")
    return cloud.fields["classification"]


def scene_problem(
    paths: Sequence[Path],
    classes: Classes | None,
    fields: Sequence[str] | None,
    units: str | None,
    density: float | None,
    *,
    columns: Columns | None,
    robust: bool,
    points: int,
    validation: float,
    seed: int,
) -> Problem:
    """Without `robust`, noise is an input like any other and no block imitates flight strips, as in version 0.1."""
    wanted = _check_fields(fields, list(FIELD_COLUMNS))
    scenes, codes, shared, unitless = [], [], wanted, {}
    for cloud in _read_points(paths, columns, classes, robust):
        present = fields_of(cloud)
        if fields is not None and (missing := [name for name in wanted if name not in present]):
            raise ValueError(f"{cloud.path} has no {' or '.join(missing)}")
        shared = [name for name in shared if name in present]
        codes.append(class_codes(cloud).copy())  # a view would keep the whole file in memory
        scenes.append((make_scene(cloud, shared, units, find_noise=robust), shared))
        if units is None and cloud.metres_per_unit is None:
            unitless[cloud.path] = scenes[-1][0].xyz
    if not scenes:
        raise ValueError(f"there are no points in {', '.join(map(str, paths))}")
    classes = _check_classes(classes, np.unique(np.concatenate(codes)))
    labels = [to_labels(column, classes) for column in codes]
    narrowed = [select_fields(scene, own, shared) for scene, own in scenes]
    density = density or min(MAX_DENSITY, max(scene.density for scene in narrowed))
    points = max(MIN_POINTS, min(points, max(map(len, labels))))
    for path, xyz in unitless.items() if robust else ():
        check_metres(path, xyz, min(density, max(scene.density for scene in narrowed)), points)
    samples = SceneSamples(
        narrowed, labels, shared, points=points, density=density, validation=validation, seed=seed, strips=robust
    )
    # One fixed scale for all blocks, about a block's radius, lets the network see true sizes.
    extent = np.median([np.linalg.norm(samples[number]["xyz"][:, :2].numpy(), axis=1).max() for number in range(16)])
    options = {"in_features": feature_count(shared), "extent": float(f"{extent:.2g}") or 1.0}
    checksum = _checksum([*labels, *(array for scene in narrowed for array in (scene.xyz, scene.features))])
    return Problem(samples, classes, shared, options, checksum, math.ceil(density * 100) / 100, unitless=list(unitless))


def shape_problem(
    shapes: ShapeSet, fields: Sequence[str] | None, balanced: bool, *, points: int, validation: float, seed: int
) -> Problem:
    normals = bool(_check_fields(fields, ["normals"] if shapes.has_normals else []))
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
        _checksum(array for shape in shapes.shapes for array in (shape.points, shape.labels)),
        category_parts=category_parts,
    )


def _read_points(
    paths: Sequence[Path], columns: Columns | None, classes: Classes | None, without_noise: bool
) -> Iterator[Points]:
    unlisted: set[int] = set()
    for path in find_clouds(paths):
        cloud = read_cloud(path, columns)
        if classes is None and without_noise:
            unlisted.update(code for code in cloud.noise_codes if code in cloud.fields["classification"])
        noise = cloud.marked_noise(all_codes(classes or {})) & without_noise
        if len(points := cloud.without(noise)):
            yield points
    if unlisted:
        listing = " and ".join(map(str, sorted(unlisted)))
        log.warning("Points of class %s are left out as noise. To learn such a class, list it in --classes.", listing)


def _check_fields(fields: Sequence[str] | None, available: list[str]) -> list[str]:
    fields = fields and ["colour" if name == "color" else name for name in fields]
    if unknown := [name for name in fields or [] if name not in available]:
        raise ValueError(f"fields must be among {', '.join([*available, 'none'])} for this data; got {unknown[0]!r}")
    return [name for name in available if fields is None or name in fields]


def _check_classes(classes: Classes | None, found: np.ndarray) -> Classes:
    codes = [int(code) if code == int(code) else code for code in found.tolist()]
    listing = ", ".join(map(str, codes[:40]))
    if classes is None:
        classes = {str(code): [code] for code in codes if code >= 0}
    absent = [name for name, listed in classes.items() if not np.isin(listed, found).any()]
    if len(classes) - len(absent) < 2:
        raise ValueError(
            f"training needs points of at least two of the classes, and the files hold the codes {listing}"
        )
    if absent:
        log.warning("No training point is %s. The files hold the codes %s.", " or ".join(absent), listing)
    return parse_classes(classes)


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
