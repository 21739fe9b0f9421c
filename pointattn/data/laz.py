"""The compressed points of a LAZ file. lazrs does the coding, and this module checks what would make it panic."""

import io
import struct
from bisect import bisect_left
from typing import BinaryIO

import lazrs
import numpy as np

UNCHUNKED, CHUNKED, LAYERED = 1, 2, 3
MAX_POINTS_PER_BYTE = 1000  # more than LAZ reaches on identical points


class CompressedPoints:
    """The chunks of a LAZ file.

    Args:
        content: the whole file.
        start, stop: where its points begin, and where the records behind them begin.
        settings: the content of its "laszip encoded" record.
    """

    def __init__(self, content: bytes, start: int, stop: int, settings: bytes, point_size: int) -> None:
        self._point_size = point_size
        self._compressor = int.from_bytes(settings[:2], "little")
        if self._compressor not in (UNCHUNKED, CHUNKED, LAYERED):
            raise ValueError(f"it uses LAZ compressor {self._compressor}, and only 1 to 3 can be read")
        self._settings = settings
        record = lazrs.LazVlr(settings)
        if record.item_size() != point_size:
            raise ValueError(f"it is damaged: its header gives a point {point_size} bytes, and its LAZ record does not")
        self._all_counted = record.uses_variable_size_chunks() and self._compressor != UNCHUNKED
        if self._compressor == UNCHUNKED:  # LASzip 1 wrote a single stream, without a table
            chunks = [(MAX_POINTS_PER_BYTE * (stop - start), stop - start)]
        else:
            chunks = _read_chunk_table(content, start, record)
            start += 8
        # An empty file may hold one chunk without a point.
        self._chunks = chunks if sum(size for _, size in chunks) >= point_size else []
        self.end = start + sum(size for _, size in self._chunks)
        self._data = memoryview(content)[start : self.end]

    def count(self, declared: int) -> int:
        """How many points the chunks hold. The header's count, `declared`, saves a search if it is right."""
        if self._all_counted or not self._chunks:
            return sum(count for count, _ in self._chunks)
        before = sum(count for count, _ in self._chunks[:-1])
        most, size = self._chunks[-1]
        last = self._data[-size:]
        if self._compressor == LAYERED:  # the count follows the chunk's first point
            return before + int.from_bytes(last[self._point_size : self._point_size + 4], "little")

        # These chunks store no count, but the decoder needs a chunk's last byte only when it nears the last point.
        def needs_last_byte(count: int) -> bool:
            return not self._decodes(last[:-1], count)

        expected = declared - before
        if 0 < expected <= most and needs_last_byte(expected) and self._decodes(last, expected):
            return declared
        limit = 1
        while limit < most and not needs_last_byte(limit):
            limit *= 2
        return before + bisect_left(range(min(limit, most)), True, lo=1, key=needs_last_byte)

    def decompress(self, count: int) -> np.ndarray:
        """(count, point size) uint8."""
        chunks = self._chunks[:-1]
        chunks += [(count - sum(points for points, _ in chunks), size) for _, size in self._chunks[-1:]]
        return self._decode(self._data, chunks)

    def _decodes(self, chunk: memoryview, count: int) -> bool:
        try:
            self._decode(chunk, [(count, len(chunk))])
        except lazrs.LazrsError as error:
            if "IoError" not in str(error):
                raise
            return False
        return True

    def _decode(self, data: memoryview, chunks: list[tuple[int, int]]) -> np.ndarray:
        points = np.empty((sum(count for count, _ in chunks), self._point_size), np.uint8)
        try:
            lazrs.decompress_points_with_chunk_table(data, self._settings, points.reshape(-1), chunks)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # Rust's panics have no class that can be imported
                raise
            raise ValueError(f"its compressed points are damaged ({error})") from error
        return points


def compression_settings(point_format: int, extra_bytes: int) -> bytes:
    """The content of the "laszip encoded" record for such points."""
    return bytes(lazrs.LazVlr.new_for_compression(point_format, extra_bytes).record_data())


def compress(points: np.ndarray, settings: bytes, stream: BinaryIO) -> None:
    """Append (count, point size) uint8 to a stream that holds the file so far."""
    compressor = lazrs.ParLasZipCompressor(stream, lazrs.LazVlr(settings))
    compressor.compress_many(points.reshape(-1))
    compressor.done()


def _read_chunk_table(content: bytes, start: int, record: lazrs.LazVlr) -> list[tuple[int, int]]:
    """The points and bytes of each chunk. With chunks of one size, the last may hold fewer points than it lists."""
    (position,) = struct.unpack_from("<q", content, start)
    if position <= start:  # a writer that cannot seek puts the table's position at the end
        (position,) = struct.unpack_from("<q", content, len(content) - 8)
    if not start + 8 <= position <= len(content) - 8:
        raise ValueError("it is cut short, or was never finished: the table of its compressed chunks is missing")
    room = position - start - 8
    if struct.unpack_from("<I", content, position + 4)[0] <= room + 1:
        stream = io.BytesIO(content)
        stream.seek(start)
        chunks = lazrs.read_chunk_table(stream, record)
        if sum(size for _, size in chunks) <= room:
            return chunks
    raise ValueError("it is damaged or cut short: the table of its compressed chunks does not fit them")
