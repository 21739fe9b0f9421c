"""PLY files, text and binary. plyfile reads the values, and a copy is the input's bytes with the classes put in."""

import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from plyfile import PlyData, PlyElement, PlyListProperty, PlyParseError, PlyProperty

from pointattn.data.classes import UNLABELLED
from pointattn.data.cloud import Cloud, Dimensions, check_points_held, match_columns
from pointattn.data.ply_header import EXTRA_TYPES, Header
from pointattn.data.text_layout import NOT_FINITE

UNKNOWN_WORD = re.compile(rf"(?<!\S){NOT_FINITE}(?!\S)".encode())
# plyfile splits text, in which four more control characters are spaces than in bytes.
WORD = re.compile(rb"[^\s\x1c-\x1f]+")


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

    def _can_hold(self, name: str, dtype: np.dtype) -> bool | None:
        element = self._header.elements[self._at]
        if name not in element.names:
            return None
        return np.can_cast(dtype, stored := self._values(element.names.index(name)).dtype) and stored.kind != "O"

    def write(self, target: Path, codes: np.ndarray | None, dimensions: Dimensions | None = None) -> None:
        element, every_row = self._header.elements[self._at], np.arange(len(self))
        edit = self._edit_text if self._ply.text else self._edit_binary
        body, added = self._body(), {}
        if codes is not None and (column := self._columns.get("classification")) is not None:
            rows = np.flatnonzero(codes != UNLABELLED)
            body = edit(body, rows, column, [codes[rows]])
        elif codes is not None:
            added["classification"] = codes.astype(np.int32)
        for name, values in (dimensions or {}).items():
            if name in element.names:
                body = edit(body, every_row, element.names.index(name), [values])
            else:
                added[name] = values
        if added:
            body = edit(body, every_row, None, list(added.values()))
        with target.open("wb") as stream:
            stream.writelines([self._header.with_properties(element, _declarations(added)), body])

    def _edit_text(self, body: bytes, rows: np.ndarray, column: int | None, values: list[np.ndarray]) -> bytes:
        """Put values in place of a property's in some rows or, if `column` is None, behind the last property's."""
        lines, insert = body.splitlines(keepends=True), column is None
        first = sum(element.count for element in self._ply.elements[: self._at])
        offsets = self._widths(self._points, self._points.properties[:column])[rows]
        texts = map(b" ".join, zip(*(each.astype("S16") for each in values), strict=True))
        for row, offset, text in zip((first + rows).tolist(), offsets.tolist(), texts, strict=True):
            line = lines[row]
            start, end = list(WORD.finditer(line))[offset - insert].span()
            lines[row] = (line[:end] + b" " if insert else line[:start]) + text + line[end:]
        return b"".join(lines)

    def _edit_binary(self, body: bytes, rows: np.ndarray, column: int | None, values: list[np.ndarray]) -> bytes:
        """As `_edit_text`."""
        first = sum(self._widths(element, element.properties).sum() for element in self._ply.elements[: self._at])
        widths = self._widths(self._points, self._points.properties)
        offsets = self._widths(self._points, self._points.properties[:column])
        positions = first + (widths.cumsum() - widths + offsets)[rows]
        if column is not None:
            values = [values[0].astype(self._values(column).dtype)]
        ordered = [each.astype(each.dtype.newbyteorder(self._ply.byte_order)) for each in values]
        new = np.hstack([each[:, None].view(np.uint8) for each in ordered])
        if column is None:
            return np.insert(np.frombuffer(body, np.uint8), positions.repeat(new.shape[1]), new.ravel()).tobytes()
        edited = np.frombuffer(body, np.uint8).copy()
        edited[positions[:, None] + np.arange(new.shape[1])] = new
        return edited.tobytes()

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


def _declarations(properties: Mapping[str, np.ndarray]) -> list[str]:
    return [f"{'float' if values.dtype.kind == 'f' else 'int'} {name}" for name, values in properties.items()]


class _WithPlainHeader(io.BufferedReader):
    """The file, with the plain header in place of its own. It is a real file, so plyfile can map it into memory."""

    def __init__(self, path: Path, header: Header) -> None:
        super().__init__(io.FileIO(path))
        self.seek(len(header.content))
        self._plain = io.BytesIO(header.plain)

    def read(self, size: int | None = -1) -> bytes:
        return self._plain.read(size) or super().read(size)
