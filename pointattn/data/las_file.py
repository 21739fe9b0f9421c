"""A LAS or LAZ file as its bytes, so that a copy differs from it only where it must.

laspy would parse the header and its records and write them anew, which alters some and fails on others.
"""

import io
import struct
from pathlib import Path
from typing import NamedTuple

import laspy
import numpy as np

from pointattn.data import laz
from pointattn.data.cloud import check_point_count, check_points_held
from pointattn.data.las_counts import Declared

# The header's fields that are read or changed: their position, their form, and the LAS 1.x that introduced them.
HEADER_FIELDS = {
    "header_size": (94, "<H", 0),
    "points_start": (96, "<I", 0),
    "record_count": (100, "<I", 0),
    "point_format": (104, "<B", 0),
    "point_size": (105, "<H", 0),
    "legacy_point_count": (107, "<I", 0),
    "waveforms_start": (227, "<Q", 3),
    "extended_start": (235, "<Q", 4),
    "extended_count": (243, "<I", 4),
    "point_count": (247, "<Q", 4),
}
MINOR_VERSION_AT, SCALES_AT, SHORTEST_HEADER = 25, 131, 227
BOUNDS_AT, LEGACY_RETURNS_AT, RETURNS_AT = 179, 111, 255
COMPRESSED_BIT, FORMAT_BITS = 0x80, 0x3F
# What precedes a record's content: a reserved field, its owner, its number, its length and a description.
RECORD_HEAD, EXTENDED_HEAD = struct.Struct("<H16sHH32s"), struct.Struct("<H16sHQ32s")
LASZIP_RECORD = (b"laszip encoded", 22204)
COPC_OWNER = b"copc"


class Record(NamedTuple):
    """A variable length record. `head` and `content` together are its bytes."""

    owner: bytes
    number: int
    head: bytes
    content: bytes


class LasFile:
    """The parts of a file, in their order.

    Attributes:
        records, extended_records: the records before the points, and those behind them.
        points: (count, point size) uint8, decompressed.
    """

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        if not content.startswith(b"LASF"):
            raise ValueError('it is not a LAS file, which begins with "LASF"')
        (header_size,) = struct.unpack_from("<H", content, HEADER_FIELDS["header_size"][0])
        self._header = content[: max(header_size, SHORTEST_HEADER)]
        start = self._get("points_start")
        if not len(self._header) <= start <= len(content):
            raise ValueError("it is damaged or cut short: it ends before its points begin")
        self.scales, self.offsets = np.frombuffer(content, "<f8", 6, SCALES_AT).reshape(2, 3).copy()
        self.point_format = self._read_point_format()
        self.records, end = _read_records(content, len(self._header), start, self._get("record_count"), RECORD_HEAD)
        self._before_points = content[end:start]
        self._unread_records = self._get("record_count") - len(self.records)

        count, position = self._get("extended_count"), self._get("extended_start")
        self.extended_records, end = _read_records(content, position, len(content), count, EXTENDED_HEAD)
        if count and (position < start or len(self.extended_records) < count):
            raise ValueError("it is damaged or cut short: a record behind its points is incomplete")
        stop = position if count else len(content)
        self._after_records = content[end:] if count else b""
        self.points, self._points_end = self._read_points(path, content, start, stop)
        self._after_points = content[self._points_end : stop]

    def view(self, points: np.ndarray) -> laspy.PackedPointRecord:
        """The standard fields of `points` by name. Setting one changes `points`, and extra bytes are passed over."""
        rows = np.ndarray(len(points), self.point_format.dtype(), points, strides=(points.shape[1],))
        return laspy.PackedPointRecord(rows, self.point_format)

    def write(self, target: Path, points: np.ndarray) -> None:
        """Write the file with other values for its points, compressed if `target` ends in .laz."""
        compressed = target.suffix.lower() == ".laz"
        settings = laz.compression_settings(self.point_format.id, points.shape[1] - self.point_format.size)
        records = self._records_to_write(settings if compressed else None)
        # COPC's index gives the positions of compressed chunks, which move.
        extended = [record for record in self.extended_records if record.owner != COPC_OWNER]
        before = _join(records) + self._before_points
        start = len(self._header) + len(before)
        body = points.reshape(-1).data
        if compressed:  # in memory, because lazrs hides the cause of a failed write
            buffer = io.BytesIO()
            buffer.seek(start)
            laz.compress(points, settings, buffer)
            body = memoryview(buffer.getvalue())[start:]

        changes = {
            "points_start": start,
            "record_count": self._unread_records + len(records),
            "point_size": points.shape[1],
            "point_format": self.point_format.id | COMPRESSED_BIT * compressed,
        }
        shift = start + len(body) - self._points_end
        if self._get("waveforms_start") >= self._points_end:
            changes["waveforms_start"] = self._get("waveforms_start") + shift
        if self._get("extended_count"):
            changes["extended_start"] = self._get("extended_start") + shift if extended else 0
            changes["extended_count"] = len(extended)
        header = bytearray(self._header)
        for name, value in changes.items():
            position, form, _ = HEADER_FIELDS[name]
            struct.pack_into(form, header, position, value)
        with target.open("wb") as stream:
            stream.writelines([header, before, body, self._after_points, _join(extended), self._after_records])

    def _get(self, name: str) -> int:
        """A field of the header, or 0 if this version has none."""
        position, form, since = HEADER_FIELDS[name]
        if self._header[MINOR_VERSION_AT] < since or position + struct.calcsize(form) > len(self._header):
            return 0
        return struct.unpack_from(form, self._header, position)[0]

    def _read_point_format(self) -> laspy.PointFormat:
        number, size = self._get("point_format") & FORMAT_BITS, self._get("point_size")
        if number not in laspy.supported_point_formats():
            raise ValueError(f"it has point format {number}, and LAS defines 0 to 10")
        if size < (point_format := laspy.PointFormat(number)).size:
            raise ValueError(f"it is damaged: {size} bytes are too few for a point of format {number}")
        return point_format

    def _read_declared(self, path: Path) -> Declared:
        count = self._get("point_count")
        if count and len(self._header) >= RETURNS_AT + 15 * 8:
            by_return = np.frombuffer(self._header, "<u8", 15, RETURNS_AT)
        else:
            by_return = np.frombuffer(self._header, "<u4", 5, LEGACY_RETURNS_AT)
        bounds = np.frombuffer(self._header, "<f8", 6, BOUNDS_AT).reshape(3, 2).T
        with np.errstate(all="ignore"):  # a damaged scale is reported later
            bounds = np.sort((bounds - self.offsets) / self.scales, axis=0)
        return Declared(path, count or self._get("legacy_point_count"), by_return, bounds)

    def _read_points(self, path: Path, content: bytes, start: int, stop: int) -> tuple[np.ndarray, int]:
        """The points, and where they end in the file."""
        declared = self._read_declared(path)
        count, size = declared.count, self._get("point_size")
        check_point_count(count)
        if not self._get("point_format") & ~FORMAT_BITS:
            end, waveforms = start + count * size, self._get("waveforms_start")
            room, left_over = divmod((waveforms if end <= waveforms < stop else stop) - start, size)
            check_points_held(count, min(count, room))
            rows = np.frombuffer(content, np.uint8, room * size, start).reshape(room, size)
            if room > count:
                declared.check_surplus(self.view(rows), rows[count:], is_whole=not left_over)
            return rows[:count], end
        if count > laz.MAX_POINTS_PER_BYTE * len(content):
            raise ValueError(f"it is damaged or cut short: it declares {count:,} points in {len(content):,} bytes")
        settings = next((record.content for record in self.records if record[:2] == LASZIP_RECORD), None)
        if settings is None:
            raise ValueError("it is damaged: its points are compressed, but the record that says how is missing")
        chunks = laz.CompressedPoints(content, start, stop, settings, size)
        possible = chunks.possible_counts(count)
        if chunks.stores_count:
            check_points_held(count, possible[0])
        rows = chunks.decompress(possible[-1])
        if list(possible) != [count]:
            declared.check_last_chunk(self.view(rows), possible, chunks)
        return rows[:count], chunks.end

    def _records_to_write(self, settings: bytes | None) -> list[Record]:
        """The input's records, without COPC's, and with the one that describes the compression if there is any."""
        records = [record for record in self.records if record.owner != COPC_OWNER]
        at = next((at for at, record in enumerate(records) if record[:2] == LASZIP_RECORD), len(records))
        if settings is None:
            return records[:at] + records[at + 1 :]
        head = RECORD_HEAD.pack(0, *LASZIP_RECORD, len(settings), b"http://laszip.org")
        if at < len(records) and len(records[at].content) == len(settings):
            head = records[at].head
        return [*records[:at], Record(*LASZIP_RECORD, head, settings), *records[at + 1 :]]


def _read_records(content: bytes, start: int, stop: int, count: int, head: struct.Struct) -> tuple[list[Record], int]:
    """Those of `count` records that lie wholly between `start` and `stop`, and where they end."""
    records: list[Record] = []
    while len(records) < count and (middle := start + head.size) <= stop:
        _, owner, number, length, _ = head.unpack_from(content, start)
        if middle + length > stop:
            break
        records.append(Record(owner.split(b"\0")[0], number, content[start:middle], content[middle : middle + length]))
        start = middle + length
    return records, start


def _join(records: list[Record]) -> bytes:
    return b"".join(record.head + record.content for record in records)
