"""LAS, LAZ and COPC files."""

import io
from contextlib import suppress
from pathlib import Path

import laspy
import lazrs
import numpy as np
import pyproj
from pyproj.exceptions import CRSError

from pointattn.data.cloud import SPELLINGS, Cloud, check_point_count
from pointattn.data.units import FOOT, degree_lengths, within_degrees

# GeoTIFF keys, and the EPSG codes of their units.
MODEL_TYPE_KEY, HORIZONTAL_UNIT_KEY, VERTICAL_CRS_KEY, VERTICAL_UNIT_KEY = 1024, 3076, 4096, 4099
PROJECTED_MODEL = 1
UNIT_LENGTHS = {9001: 1.0, 9002: FOOT, 9003: 1200 / 3937}
WKT_RECORD = ("LASF_Projection", 2112)
EARTH_RADIUS = 6_378_137
# For point formats 0 to 5, the first LAS 1.x that laspy can write them in.
LEAST_MINOR_VERSION = {0: 1, 1: 1, 2: 2, 3: 2, 4: 3, 5: 3}
MAX_POINTS_PER_BYTE = 1000  # more than LAZ reaches on identical points


class LasCloud(Cloud):
    suffixes = (".las", ".laz")

    def __init__(self, path: Path) -> None:
        try:
            with _WholeReads(io.FileIO(path)) as stream, laspy.open(stream, closefd=False) as reader:
                _check_size(reader.header, path.stat().st_size)
                stream.strict = False  # the decompressor reads ahead
                self._las = reader.read()
        except (laspy.LaspyException, lazrs.LazrsError) as error:
            raise ValueError(f"it is damaged, cut short or not a LAS file ({error})") from error
        names = {"x", "y", "z", *self._las.point_format.standard_dimension_names}
        super().__init__(path, {name: self._las[name] for name in SPELLINGS if name in names})
        crs = _read_crs(self._las.header)
        self.geocentric = bool(crs and crs.is_geocentric)
        self.metres_per_unit = _metres_per_unit(self._las.header, crs, self.xyz)

    def check_output(self, target: Path, largest_code: int) -> None:
        super().check_output(target, largest_code)
        header = self._las.header
        most = header.point_format.dimension_by_name("classification").max
        if largest_code > most:
            raise ValueError(
                f"class code {largest_code} does not fit {self.path}: LAS point format {header.point_format.id} holds "
                f"codes up to {most}, and formats 6 to 10 up to 255"
            )
        if target.name.lower().endswith(".copc.laz"):
            raise ValueError(f"the output has no COPC index, so name it .laz and not {target.name}")
        if header.global_encoding.waveform_data_packets_internal and header.start_of_waveform_data_packet_record:
            raise ValueError(f"{self.path} holds waveforms, which would be lost: move them to an external .wdp file")
        if target.suffix.lower() == ".laz" and header.point_format.id in (9, 10):
            channel = np.asarray(self._las.scanner_channel)
            if (channel != channel[:1]).any() and self._las.wavepacket_index.any():
                raise ValueError(f"lazrs would corrupt the wave packets of {self.path}'s several channels: write .las")

    def write(self, target: Path, codes: np.ndarray) -> None:
        header = self._las.header
        if header.version.minor < (least := LEAST_MINOR_VERSION.get(header.point_format.id, 4)):
            header.version = laspy.header.Version(1, least)
        # As plain bytes, or laspy rewrites the ranges of extra dimensions. COPC's index would be stale.
        for records in (header.vlrs, header.evlrs or []):
            records[:] = [
                laspy.VLR(record.user_id, record.record_id, record.description, record.record_data_bytes())
                for record in records
                if record.user_id not in ("copc", "laszip encoded")
            ]
        points = self._las.points.copy()
        points["classification"] = codes
        with laspy.open(target, "w", header=header, encoding_errors="ignore") as writer:
            writer.write_points(points)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)


class _WholeReads(io.BufferedReader):
    """laspy takes a record that the file's end cuts short for a whole one, which would lose the CRS unnoticed."""

    strict = True

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if self.strict and size is not None and len(data) < size:
            raise laspy.LaspyException("it ends within a header record")
        return data


def _check_size(header: laspy.LasHeader, file_size: int) -> None:
    check_point_count(header.point_count)
    held = (file_size - header.offset_to_point_data) // header.point_format.size
    if not header.are_points_compressed and held < header.point_count:
        raise ValueError(f"it is cut short: it holds {held:,} of its {header.point_count:,} points")
    if header.point_count > MAX_POINTS_PER_BYTE * file_size:
        raise ValueError(
            f"it is damaged or cut short: it declares {header.point_count:,} points in {file_size:,} bytes"
        )


def _read_crs(header: laspy.LasHeader) -> pyproj.CRS | None:
    for record in [*header.vlrs, *(header.evlrs or [])]:
        if (record.user_id, record.record_id) == WKT_RECORD:
            with suppress(CRSError):  # laspy would pass over a text that is not UTF-8
                return pyproj.CRS.from_wkt(record.record_data_bytes().decode(errors="replace").strip("\0"))
    for record in header.vlrs.get("GeoKeyDirectoryVlr"):
        with suppress(CRSError):
            return record.parse_crs()
    return None


def _metres_per_unit(header: laspy.LasHeader, crs: pyproj.CRS | None, xyz: np.ndarray) -> np.ndarray | None:
    keys = {key.id: key.value_offset for record in header.vlrs.get("GeoKeyDirectoryVlr") for key in record.geo_keys}
    axes = list(crs.axis_info) if crs else []
    with suppress(KeyError, CRSError):
        axes += pyproj.CRS.from_epsg(keys[VERTICAL_CRS_KEY]).axis_info
    horizontal = UNIT_LENGTHS.get(keys.get(HORIZONTAL_UNIT_KEY, 0))
    vertical = UNIT_LENGTHS.get(keys.get(VERTICAL_UNIT_KEY, 0))
    vertical = vertical or next((axis.unit_conversion_factor for axis in axes if axis.direction == "up"), None)
    if crs and "pseudo-mercator" in crs.name.lower() and len(xyz):  # web tiles are stretched away from the equator
        horizontal, vertical = 1 / np.cosh(np.median(xyz[:, 1]) / EARTH_RADIUS), vertical or 1
    elif crs and not crs.is_geographic:
        horizontal = horizontal or axes[0].unit_conversion_factor
    # For a projection without an EPSG code, laspy reports the geographic system beneath it.
    elif crs and keys.get(MODEL_TYPE_KEY) != PROJECTED_MODEL and within_degrees(xyz):
        return degree_lengths(xyz) * (1, 1, vertical or 1)
    return np.array([horizontal, horizontal, vertical or horizontal]) if horizontal else None
