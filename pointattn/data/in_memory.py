"""Clouds that a program holds, and that no file stands behind."""

import copy
import io
from pathlib import Path
from typing import Any, NoReturn

import laspy
import numpy as np
import pandas as pd
from laspy.vlrs.vlrlist import VLRList

from pointattn.data.cloud import Cloud, match_columns
from pointattn.data.formats import Columns, column_names
from pointattn.data.las import LasCloud


class ArrayCloud(Cloud):
    """The rows of an array or a data frame."""

    suffixes = ()

    def __init__(self, table: Any, columns: Columns | None) -> None:
        array = table.to_records(index=False) if isinstance(table, pd.DataFrame) else np.asarray(table)
        if array.ndim != (1 if array.dtype.names else 2):
            raise ValueError(f"it must have a row for each point, such as (points, 3); got the shape {array.shape}")
        values = [array[name] for name in array.dtype.names] if array.dtype.names else array.T
        names = column_names(columns or array.dtype.names or "x,y,z")
        if len(names) != len(values):
            raise ValueError(
                f"it has {len(values):,} columns, and there are {len(names)} names for them: "
                'name each, as in columns="x,y,z,intensity"'
            )
        super().__init__(Path("the array"), {name: values[at] for name, at in match_columns(names).items()})

    def check_output(self, *_: Any) -> NoReturn:
        raise ValueError("an array has no file format to keep: leave `out` out, and store the codes that are returned")

    def write(self, *_: Any, **__: Any) -> NoReturn:
        self.check_output()


def as_cloud(source: Any, columns: Columns | None) -> Cloud:
    """A `Cloud` from a `laspy.LasData`, an array or a data frame. The source is left as it is."""
    if isinstance(source, Cloud):
        return source
    if isinstance(source, laspy.LasData):
        return LasCloud(Path("the LasData"), _as_las_bytes(source))
    try:
        return ArrayCloud(source, columns)
    except ValueError as error:
        raise ValueError(f"cannot read the array: {error}") from error


def _as_las_bytes(las: laspy.LasData) -> bytes:
    header, stream = copy.deepcopy(las.header), io.BytesIO()
    # laspy reads COPC and LAS 1.0, but writes neither.
    header.vlrs = [record for record in header.vlrs if record.user_id != "copc"]
    header.version = max(header.version, laspy.header.Version(1, 1))
    with laspy.LasWriter(stream, header, closefd=False, encoding_errors="replace") as writer:
        writer.write_points(las.points)
        if extended := [record for record in header.evlrs or () if record.user_id != "copc"]:
            writer.write_evlrs(VLRList(extended))
    return stream.getvalue()
