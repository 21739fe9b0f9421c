"""LAS, LAZ and COPC files."""

import struct
from collections.abc import Collection, Mapping
from pathlib import Path

import lazrs
import numpy as np

from pointattn.data.classes import UNLABELLED
from pointattn.data.cloud import SPELLINGS, Cloud, Dimensions
from pointattn.data.las_extra import ExtraBytes
from pointattn.data.las_file import LasFile
from pointattn.data.las_units import read_units


class LasCloud(Cloud):
    suffixes = (".las", ".laz")
    noise_codes = (7, 18)

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        """`content` stands in for the file's bytes, and `path` is then only a name."""
        try:
            self._file = file = LasFile(path, path.read_bytes() if content is None else content)
        except struct.error as error:
            raise ValueError("it is cut short") from error
        except lazrs.LazrsError as error:
            if "IoError" in str(error):
                raise ValueError(f"it is damaged or cut short ({error})") from error
            raise ValueError(f"it is compressed in a way that lazrs cannot read ({error})") from error
        if not np.isfinite([file.scales, file.offsets]).all():
            raise ValueError("it is damaged: its scale or offset is not a finite number")
        self._points = points = file.view(file.points)
        columns = {name: points[name] for name in SPELLINGS if name in file.point_format.standard_dimension_names}
        for axis, scale, offset in zip("xyz", file.scales, file.offsets, strict=True):
            columns[axis] = points[axis.upper()] * scale + offset
        super().__init__(path, columns)
        # The length of a degree depends on where the points lie, and noise must have no say in that.
        sound = ~self.marked_noise()
        xyz = self.xyz[sound] if sound.any() and not sound.all() else self.xyz
        self.metres_per_unit, self.geocentric = read_units(file.records + file.extended_records, xyz)

    def marked_noise(self, learnt_codes: Collection[int] = ()) -> np.ndarray:
        codes = [code for code in self.noise_codes if code not in learnt_codes]
        return np.isin(self.fields["classification"], codes) | np.asarray(self._points["withheld"], bool)

    def check_output(self, target: Path, largest_code: int) -> None:
        super().check_output(target, largest_code)
        point_format = self._file.point_format
        most = point_format.dimension_by_name("classification").max
        if largest_code > most:
            raise ValueError(
                f"class code {largest_code} does not fit {self.path}: LAS point format {point_format.id} holds "
                f"codes up to {most}, and formats 6 to 10 up to 255"
            )
        if target.name.lower().endswith(".copc.laz"):
            raise ValueError(f"the output has no COPC index, so name it .laz and not {target.name}")
        if target.suffix.lower() == ".laz" and point_format.id in (9, 10):
            channel = np.asarray(self._points["scanner_channel"])
            if (channel != channel[:1]).any() and self._points["wavepacket_index"].any():
                raise ValueError(f"lazrs would corrupt the wave packets of {self.path}'s several channels: write .las")

    def check_dimensions(self, dimensions: Mapping[str, np.dtype], overwrite: bool) -> None:
        super().check_dimensions(dimensions, overwrite)
        if dimensions:
            ExtraBytes(self._file).add(dimensions)

    def _can_hold(self, name: str, dtype: np.dtype) -> bool | None:
        return ExtraBytes(self._file).can_hold(name, dtype)

    def write(self, target: Path, codes: np.ndarray | None, dimensions: Dimensions | None = None) -> None:
        file = ExtraBytes(self._file).file_with(dimensions) if dimensions else self._file
        points = file.points if dimensions else file.points.copy()
        if len(points) and codes is not None:
            codes = np.where(codes == UNLABELLED, self.fields["classification"], codes)
            file.view(points)["classification"] = codes
        file.write(target, points)
