"""The usual layouts of ModelNet, ScanObjectNN and ShapeNetPart."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from pointattn.data.classes import MAX_CLASSES

HDF5_SUFFIXES = (".h5", ".hdf5")
MODELNET_INDEXES = ("modelnet40_shape_names.txt", "modelnet10_shape_names.txt")
SHAPENET_INDEX = "synsetoffset2category.txt"
NAME_LISTS = ("shape_names.txt", "all_object_categories.txt")
# ModelNet's text files hold 10,000 points each, and its HDF5 files this many.
MODELNET_POINTS = 2048
MAX_HDF5_VALUES = 2**31

# The words in the file names of each split. ShapeNetPart is usually trained on its validation split too.
SPLITS = {"train": ("train", "val"), "test": ("test",)}


@dataclass(frozen=True)
class Shape:
    """One object.

    Attributes:
        points: (points, 3), or (points, 6) with normals; float32, in the unit sphere.
        parts: (points,) integers, for part segmentation.
    """

    points: np.ndarray
    category: int
    parts: np.ndarray | None

    @property
    def labels(self) -> np.ndarray:
        """What a network should find: the parts if there are any, or else the category, (1,)."""
        return np.array([self.category]) if self.parts is None else self.parts


@dataclass(frozen=True)
class ShapeSet:
    """`names` holds the categories' names, or nothing if the files do not give them."""

    shapes: list[Shape]
    names: list[str]

    @property
    def has_normals(self) -> bool:
        return all(shape.points.shape[1] == 6 for shape in self.shapes)

    @property
    def task(self) -> str:
        return "part_segmentation" if all(shape.parts is not None for shape in self.shapes) else "classification"


def holds_shapes(path: Path) -> bool:
    """Whether a file or folder is a shape data set, rather than scenes."""
    indexes = (*MODELNET_INDEXES, SHAPENET_INDEX)
    return bool(_hdf5_files(path)) or path.name in indexes or any((path / name).is_file() for name in indexes)


def read_shapes(paths: Sequence[Path], split: str) -> ShapeSet:
    """The "train" or "test" split of data set folders, or everything in the HDF5 files named."""
    sets = [_read_set(path, split) for path in paths]
    shapes = [shape for one in sets for shape in one.shapes]
    if not shapes:
        raise ValueError(f"{paths[0]} holds no shapes to {split} on")
    if any(one.names != sets[0].names for one in sets):
        raise ValueError(f"{', '.join(map(str, paths))} do not list the same categories")
    if sets[0].names and (last := max(shape.category for shape in shapes)) >= len(sets[0].names):
        raise ValueError(f"{paths[0]} has a shape of category {last}, but names only {len(sets[0].names)} categories")
    return ShapeSet(shapes, sets[0].names)


def _read_set(path: Path, split: str) -> ShapeSet:
    path.stat()
    for index in (path / name if path.is_dir() else path for name in (*MODELNET_INDEXES, SHAPENET_INDEX)):
        if index.is_file() and index.name in MODELNET_INDEXES:
            return _read_modelnet(index, split)
        if index.is_file() and index.name == SHAPENET_INDEX:
            return _read_shapenet(index, split)
    files = _hdf5_files(path)
    if not files:
        raise ValueError(f"{path} is no shape data set: ModelNet, ScanObjectNN or ShapeNetPart, as HDF5 or text")
    folder = files[0].parent
    if path.is_dir():
        files = [
            file for file in files if any(re.search(f"(?<![a-z]){word}", file.name.lower()) for word in SPLITS[split])
        ]
        # ScanObjectNN keeps five versions of its objects in one folder.
        if sum("objectdataset" in file.name for file in files) > 1:
            raise ValueError(f"{path} holds several versions of a set. Name one: {', '.join(f.name for f in files)}")
    lists = [folder / name for name in NAME_LISTS if (folder / name).is_file()]
    names = [row[0] for row in _rows(lists[0])] if lists else []
    return ShapeSet([shape for file in files for shape in _read_hdf5(file)], names)


def _hdf5_files(path: Path) -> list[Path]:
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return [file for file in files if file.suffix.lower() in HDF5_SUFFIXES]


def _rows(path: Path) -> list[list[str]]:
    return [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _read_hdf5(path: Path) -> list[Shape]:
    try:
        with h5py.File(path) as file:
            if "data" not in file or "label" not in file or file["data"].ndim != 3:
                raise ValueError("it needs the datasets data, (shapes, points, 3), and label, (shapes,)")
            if file["data"].size > MAX_HDF5_VALUES:
                raise ValueError(f"data has shape {file['data'].shape}, and the limit is {MAX_HDF5_VALUES:,} values")
            points = np.concatenate([file[name][:] for name in ("data", "normal") if name in file], axis=2)
            categories = file["label"][:].reshape(len(points))
            parts = file["pid"][:].reshape(points.shape[:2]) if "pid" in file else [None] * len(points)
        return [_shape(*columns) for columns in zip(points, categories, parts, strict=True)]
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_modelnet(index: Path, split: str) -> ShapeSet:
    names = [row[0] for row in _rows(index)]
    shapes = []
    for stem, *_ in _rows(index.with_name(index.name.replace("shape_names", split))):
        name = re.sub(r"_\d+$", "", stem)
        if name not in names:
            raise ValueError(f"{index} does not list the category of {stem}")
        shapes.append(_read_text(index.parent / name / f"{stem}.txt", names.index(name), has_parts=False))
    return ShapeSet(shapes, names)


def _read_shapenet(index: Path, split: str) -> ShapeSet:
    rows = _rows(index)
    categories = {row[-1]: category for category, row in enumerate(rows)}
    shapes = []
    for word in SPLITS[split]:
        listing = index.parent / "train_test_split" / f"shuffled_{word}_file_list.json"
        for folder, stem in (entry.split("/")[-2:] for entry in json.loads(listing.read_bytes())):
            if folder not in categories:
                raise ValueError(f"{index} does not list the category {folder}")
            shapes.append(_read_text(index.parent / folder / f"{stem}.txt", categories[folder], has_parts=True))
    return ShapeSet(shapes, [row[0] for row in rows])


def _read_text(path: Path, category: int, has_parts: bool) -> Shape:
    try:
        if not (lines := path.read_text(encoding="utf-8-sig").strip().replace(",", " ").splitlines()):
            raise ValueError("it is empty")
        table = np.loadtxt(lines if has_parts else lines[:MODELNET_POINTS], ndmin=2)
        return _shape(table[:, :-1], category, table[:, -1]) if has_parts else _shape(table, category, None)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _shape(points: np.ndarray, category: int, parts: np.ndarray | None) -> Shape:
    if points.shape[1] not in (3, 6) or not len(points) or not np.isfinite(points).all():
        raise ValueError("a shape needs finite x, y and z, with or without three normal components")
    labels = np.append([] if parts is None else parts, category)
    if not np.isin(labels, np.arange(MAX_CLASSES)).all():
        raise ValueError(f"categories and parts must be whole numbers from 0 to {MAX_CLASSES - 1}")
    xyz = points[:, :3] - points[:, :3].mean(axis=0, dtype=np.float64)
    xyz /= np.linalg.norm(xyz, axis=1).max() or 1
    points = np.concatenate([xyz, points[:, 3:]], axis=1, dtype=np.float32)
    return Shape(points, int(category), None if parts is None else parts.astype(np.int16))
