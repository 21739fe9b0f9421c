"""PLY files, text and binary. plyfile reads the values, and a copy is the input's bytes with the classes put in."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError, PlyProperty

from pointattn.data.classes import UNLABELLED
from pointattn.data.cloud import Cloud, check_points_held, match_columns
from pointattn.data.ply_header import EXTRA_TYPES, Header
from pointattn.data.text_layout import NOT_FINITE

UNKNOWN_WORD = re.compile(rf"(?<!\S){NOT_FINITE}(?!\S)".encode())


class PlyCloud(Cloud):
    suffixes = (".ply",)

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as stream:
            self._header = header = Header(stream)
        # Not always named vertex: DALES has "testing".
        found = [at for at, element in enumerate(header.elements) if "x" in match_columns(element.names)]
        if not found:
            raise ValueError("it has no element with x, y and z")
        self._at = next((at for at in found if header.elements[at].name == "vertex"), found[0])
        try:
            with self._open_plain() as stream:
                self._ply = PlyData.read(stream)
        except (PlyParseError, UnicodeDecodeError, OverflowError) as error:
            raise ValueError(f"it is damaged or cut short ({self._with_own_names(error)})") from error
        except MemoryError as error:
            raise ValueError(f"it declares more points than fit in memory ({error})") from error
        self._points = self._ply.elements[self._at]
        self._columns = match_columns(header.elements[self._at].names)
        super().__init__(path, {name: self._values(column) for name, column in self._columns.items()})
        self._check_nothing_follows()

    def check_output(self, target: Path, largest_code: int) -> None:
        super().check_output(target, largest_code)
        stored = self.fields.get("classification")
        if stored is not None and stored.dtype.kind != "f" and largest_code > np.iinfo(stored.dtype).max:
            raise ValueError(f"class code {largest_code} does not fit {self.path}, whose classes are {stored.dtype}")

    def write(self, target: Path, codes: np.ndarray) -> None:
        header, properties = self._header.content, self._points.properties
        column = self._columns.get("classification")
        rows = np.arange(len(self)) if column is None else np.flatnonzero(codes != UNLABELLED)
        if column is None:
            header = self._header.with_property(self._header.elements[self._at], b"int classification")
        offsets = self._widths(self._points, properties[:column])[rows]
        edit = self._edit_text if self._ply.text else self._edit_binary
        body = edit(rows, offsets, codes[rows], column is None)
        with target.open("wb") as stream:
            stream.writelines([header, body])

    def _edit_text(self, rows: np.ndarray, offsets: np.ndarray, codes: np.ndarray, insert: bool) -> bytes:
        lines = self._body().splitlines(keepends=True)
        first = sum(element.count for element in self._ply.elements[: self._at])
        for row, offset, code in zip((first + rows).tolist(), offsets.tolist(), codes.tolist(), strict=True):
            line = lines[row]
            start, end = list(re.finditer(rb"\S+", line))[offset - insert].span()
            lines[row] = (line[:end] + b" " if insert else line[:start]) + b"%d" % code + line[end:]
        return b"".join(lines)

    def _edit_binary(self, rows: np.ndarray, offsets: np.ndarray, codes: np.ndarray, insert: bool) -> memoryview:
        body = np.frombuffer(self._body(), np.uint8)
        first = sum(self._widths(element, element.properties).sum() for element in self._ply.elements[: self._at])
        widths = self._widths(self._points, self._points.properties)
        positions = first + (widths.cumsum() - widths)[rows] + offsets
        dtype = np.dtype("i4") if insert else self.fields["classification"].dtype
        values = codes.astype(dtype.newbyteorder(self._ply.byte_order)).view(np.uint8)
        if insert:
            return np.insert(body, positions.repeat(dtype.itemsize), values).data
        body = body.copy()
        body[(positions[:, None] + np.arange(dtype.itemsize)).ravel()] = values
        return body.data

    def _open_plain(self) -> io.BufferedIOBase:
        """The file as plyfile can read it, which knows few of the ways to spell an unknown value."""
        if self._header.is_text:
            return io.BytesIO(self._header.plain + UNKNOWN_WORD.sub(b"nan", self._body()))
        return _WithPlainHeader(self.path, self._header)

    def _body(self, skipped: int = 0) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(len(self._header.content) + skipped)
            return stream.read()

    def _values(self, column: int) -> np.ndarray:
        values = self._points.data[f"p{column}"]
        # PLY may be big-endian, which PyTorch and pandas are not.
        values = values.astype(values.dtype.newbyteorder("="))
        if (kind := self._header.elements[self._at].types[column]) in EXTRA_TYPES and not self._ply.text:
            return values.view(EXTRA_TYPES[kind][1])
        return values

    def _widths(self, element: PlyElement, properties: Sequence[PlyProperty]) -> np.ndarray:
        """(rows,): how many bytes these properties take in each row or, in a text file, how many words."""

        def size(dtype: str) -> int:
            return 1 if self._ply.text else np.dtype(dtype).itemsize

        lists = [each for each in properties if isinstance(each, PlyListProperty)]
        widths = np.full(element.count, sum(size(each.val_dtype) for each in properties if each not in lists))
        for each in lists:
            lengths = np.fromiter(map(len, element.data[each.name]), int, element.count)
            widths += size(each.len_dtype) + size(each.val_dtype) * lengths
        return widths

    def _check_nothing_follows(self) -> None:
        """plyfile stops at the declared count, so points beyond it would be passed over."""
        if self._ply.text:
            lines = sum(bool(line.strip(b" \t\0\x1a")) for line in self._body().splitlines())
            surplus = lines - sum(element.count for element in self._ply)
        else:
            rest = self._body(sum(self._widths(element, element.properties).sum() for element in self._ply))
            surplus = len(rest) // self._points.data.dtype.itemsize if rest.strip(b" \t\r\n\0") else 0
        check_points_held(len(self), len(self) + max(surplus, 0))

    def _with_own_names(self, error: Exception) -> str:
        """plyfile's message, which knows only the plain header's names."""
        if (plain := getattr(error, "element", None)) is None:
            return str(error)
        element = self._header.elements[int(plain.name[1:]) - 1]
        message = str(error).replace(repr(plain.name), repr(element.name))
        return re.sub(r"'p(\d+)'", lambda match: repr(element.names[int(match[1])]), message)


class _WithPlainHeader(io.BufferedReader):
    """The file, with the plain header in place of its own. It is a real file, so plyfile can map it into memory."""

    def __init__(self, path: Path, header: Header) -> None:
        super().__init__(io.FileIO(path))
        self.seek(len(header.content))
        self._plain = io.BytesIO(header.plain)

    def read(self, size: int | None = -1) -> bytes:
        return self._plain.read(size) or super().read(size)
