"""PLY files, text and binary."""

from pathlib import Path

import numpy as np
from numpy.lib import recfunctions
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError

from pointattn.data.cloud import Cloud, match_columns


class PlyCloud(Cloud):
    suffixes = (".ply",)

    def __init__(self, path: Path) -> None:
        try:
            self._ply = PlyData.read(path)
        except (PlyParseError, UnicodeDecodeError) as error:
            raise ValueError(f"it is damaged, cut short or not a PLY file ({error})") from error
        except MemoryError as error:
            raise ValueError(f"it declares more points than fit in memory ({error})") from error
        # Not always named vertex: DALES has "testing".
        elements = [element for element in self._ply if "x" in match_columns(element.data.dtype.names)]
        if not elements:
            raise ValueError("it has no element with x, y and z")
        self._points = next((element for element in elements if element.name == "vertex"), elements[0])
        vertices = self._points.data
        names = vertices.dtype.names
        self._names = {name: names[position] for name, position in match_columns(names).items()}
        # PLY may be big-endian, which PyTorch and pandas are not.
        columns = {
            name: vertices[own].astype(vertices[own].dtype.newbyteorder("=")) for name, own in self._names.items()
        }
        super().__init__(path, columns)

    def check_output(self, target: Path, largest_code: int) -> None:
        super().check_output(target, largest_code)
        stored = self.fields.get("classification")
        if stored is not None and stored.dtype.kind != "f" and largest_code > np.iinfo(stored.dtype).max:
            raise ValueError(f"class code {largest_code} does not fit {self.path}, whose classes are {stored.dtype}")

    def write(self, target: Path, codes: np.ndarray) -> None:
        ply, old = self._ply, self._points
        if "classification" in self._names:
            vertices = np.array(old.data)
            vertices[self._names["classification"]] = codes
        else:
            vertices = recfunctions.append_fields(old.data, "classification", codes.astype(np.int32), usemask=False)
        lists = [field for field in old.properties if isinstance(field, PlyListProperty)]
        new = PlyElement.describe(
            vertices,
            old.name,
            len_types={field.name: field.len_dtype for field in lists},
            val_types={field.name: field.val_dtype for field in lists},
            comments=old.comments,
        )
        elements = [new if element is old else element for element in ply]
        PlyData(elements, ply.text, ply.byte_order, ply.comments, ply.obj_info).write(target)
