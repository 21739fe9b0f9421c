"""From a path to a cloud, whatever its format."""

import csv
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pointattn.data.cloud import Cloud
from pointattn.data.las import LasCloud
from pointattn.data.ply import PlyCloud
from pointattn.data.text import TextCloud

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]
Columns = str | Sequence[str]

READERS: dict[str, Callable[[Path], Cloud]] = {
    suffix: reader for reader in (LasCloud, PlyCloud, TextCloud) for suffix in reader.suffixes
}


def read_cloud(path: PathLike, columns: Columns | None = None) -> Cloud:
    """Read a LAS, LAZ, COPC, PLY or column text file. A bad one raises a ValueError that names it and the cause.

    Args:
        path: the file. Its suffix says which format it has.
        columns: the names of a text file's columns, such as "id,x,y,z,label". Other formats name their own.
    """
    path = Path(path)
    size = path.stat().st_size
    try:
        if path.is_dir():
            raise ValueError("it is a folder")
        if path.suffix.lower() not in READERS:
            raise ValueError(f"a point cloud's name ends in one of {', '.join(READERS)}")
        if not size:
            raise ValueError("it is empty")
        if columns is not None and path.suffix.lower() in TextCloud.suffixes:
            return TextCloud(path, column_names(columns))
        return READERS[path.suffix.lower()](path)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def column_names(columns: Columns) -> list[str]:
    return columns.split(",") if isinstance(columns, str) else list(columns)


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]


def find_clouds(paths: Paths) -> list[Path]:
    """The files named, and the point clouds directly inside the folders named, each once."""
    found = []
    for path in as_paths(paths):
        if not path.is_dir():
            found.append(path)
            continue
        files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        # Text beside LAS or PLY tiles is a licence or an index.
        for suffixes in (LasCloud.suffixes + PlyCloud.suffixes, TextCloud.suffixes):
            if clouds := [file for file in files if file.suffix.lower() in suffixes]:
                found += clouds
                break
        else:
            raise ValueError(f"{path} holds no point cloud ({', '.join(READERS)}); its subfolders are not searched")
    return list({file.resolve(): file for file in found}.values())
