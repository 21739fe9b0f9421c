"""The compressed points of a LAZ file. lazrs does the coding, and this module checks what would make it panic."""

import io
import struct
from bisect import bisect_left
from collections.abc import Callable
from typing import BinaryIO

import lazrs
import numpy as np

UNCHUNKED, CHUNKED, LAYERED = 1, 2, 3
CHUNK_SIZE_AT = 12
MAX_POINTS_PER_BYTE = 1000  # more than LAZ reaches on identical points


class CompressedPoints:
    """The chunks of a LAZ file.

    Args:
        content: the whole file.
        start, stop: where its points begin, and where the records behind them begin.
        settings: the content of its "laszip encoded" record.

    Attributes:
        stores_count: whether the file gives the number of points in its last chunk.
        end: where the chunks and their table end, once `possible_counts` has been called.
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
            self.end = stop
        else:
            chunks, self.end = _read_chunk_table(content, start, stop, record)
            start += 8
        # An empty file may hold one chunk without a point.
        self._chunks = chunks if sum(size for _, size in chunks) >= point_size else []
        self._data = memoryview(content)[start : start + sum(size for _, size in self._chunks)]
        self.stores_count = self._all_counted or self._compressor == LAYERED or not self._chunks
        self._before_last = sum(count for count, _ in self._chunks[:-1])

    def possible_counts(self, declared: int) -> range:
        """How many points the chunks may hold. The header's count, `declared`, saves a search if it is right."""
        before = self._before_last
        if self._all_counted or not self._chunks:
            return _only(sum(count for count, _ in self._chunks))
        most, last = self._chunks[-1][0], self._last_chunk()
        if self._compressor == LAYERED:  # the count follows the chunk's first point
            return _only(before + int.from_bytes(last[self._point_size : self._point_size + 4], "little"))

        # These chunks store no count, but the decoder needs a chunk's last byte only when it nears the last point.
        expected = min(max(declared - before, 1), most)
        least = _first(lambda count: count >= most or not self._decodes(last[:-1], count), expected)
        if self._compressor == UNCHUNKED and expected < least:  # no table says where a trailer begins
            own = self._encode_last(expected)
            if last[: len(own)] == own:
                self.end -= len(last) - len(own)
                self._chunks, self._data = [(most, len(own))], last[: len(own)]
                return self.possible_counts(declared)
        too_many = _first(lambda count: count > most or not self._decodes(last, count), least + 1)
        if too_many <= least:
            raise ValueError("it is damaged or cut short: its last compressed chunk holds no whole point")
        return range(before + least, before + too_many)

    def encodes_alike(self, count: int) -> bool:
        """Whether a file of `count` points would end in the same bytes."""
        return self._encode_last(count - self._before_last) == self._last_chunk()

    def decompress(self, count: int) -> np.ndarray:
        """(count, point size) uint8."""
        last = [(count - self._before_last, size) for _, size in self._chunks[-1:]]
        return self._decode(self._data, self._chunks[:-1] + last)

    def _last_chunk(self) -> memoryview:
        return self._data[-self._chunks[-1][1] :]

    def _encode_last(self, count: int) -> bytes:
        """The first `count` points of the last chunk, as a chunk of their own."""
        last, settings, stream = self._last_chunk(), bytearray(self._settings), io.BytesIO()
        struct.pack_into("<H", settings, 0, CHUNKED)
        struct.pack_into("<I", settings, CHUNK_SIZE_AT, count + 1)
        compress(self._decode(last, [(count, len(last))]), bytes(settings), stream)
        (table,) = struct.unpack_from("<q", stream.getvalue())
        return stream.getvalue()[8:table]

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


def _only(count: int) -> range:
    return range(count, count + 1)


def _first(holds: Callable[[int], bool], guess: int) -> int:
    """The least count from 1 for which something holds that then goes on holding. A right guess takes two tries."""
    low, high, step = guess - 1, guess, 1
    while not holds(high):
        low, high, step = high, high + step, 2 * step
    while high <= guess and low > 0 and holds(low):
        low, high, step = max(low - step, 0), low, 2 * step
    return bisect_left(range(high), True, lo=low + 1, key=holds)


def _read_chunk_table(content: bytes, start: int, stop: int, record: lazrs.LazVlr) -> tuple[list[tuple[int, int]], int]:
    """The points and bytes of each chunk, and where the table ends.

    With chunks of one size, the last may hold fewer points than it lists.
    """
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
            # The table does not store its length, so it is written again to measure it.
            table = io.BytesIO()
            lazrs.write_chunk_table(table, chunks, record)
            end = position + (len(table.getvalue()) if chunks or content.startswith(table.getvalue(), position) else 8)
            if content.startswith(struct.pack("<q", position), end):  # it would be stale in a copy
                end += 8
            return chunks, min(end, stop)
    raise ValueError("it is damaged or cut short: the table of its compressed chunks does not fit them")
