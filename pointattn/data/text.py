"""Column text: CSV, XYZ, PTS and what spreadsheets make of them."""

import csv
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from pointattn.data.cloud import Cloud, match_columns

SEPARATORS = ("\t", ";", ",", "|", " ")
BLANK = " \t;,|"
LINES_SEARCHED = 100
IN_METRES = re.compile(r"\s*[(\[](m|metres|meters)[)\]]", re.IGNORECASE)
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Layout:
    """Where a file's table is. `above` holds the lines before its first row, and `header` is a line among them."""

    above: list[str]
    separator: str
    decimal: str
    columns: dict[str, int]
    names: list[str]
    header: int


class TextCloud(Cloud):
    suffixes = (".csv", ".txt", ".xyz", ".pts", ".tsv", ".asc")

    def __init__(self, path: Path) -> None:
        self.path = path
        with _open(path) as stream:
            self._layout = layout = _find_layout([line.rstrip("\n") for line in islice(stream, LINES_SEARCHED)])
        table = self._read_table(decimal=layout.decimal, na_values=[""], low_memory=False)
        table = table.dropna(how="all")
        if layout.names and table.iloc[:, len(layout.names) :].notna().any(axis=None):
            raise ValueError(f"its rows have more cells than the {len(layout.names)} that its header names")
        if layout.separator == " " and (short := table.iloc[:, -1].isna()).any():
            raise ValueError(f"line {len(layout.above) + short.idxmax() + 1} has fewer cells than the others")
        self._rows = table.index
        # A column that is empty throughout is one that the file does not have.
        filled = {name: at for name, at in layout.columns.items() if name in "xyz" or table[at].notna().any()}
        super().__init__(path, {name: self._numbers(name, table[at]) for name, at in filled.items()})

    def write(self, target: Path, codes: np.ndarray) -> None:
        layout = self._layout
        table = self._read_table(dtype=str).loc[self._rows]  # as text, so that every digit stays
        above = list(layout.above)
        position = layout.columns.get("classification", table.shape[1])
        if layout.names and "classification" not in layout.columns:
            position = len(layout.names)
            above[layout.header] = f"{above[layout.header].rstrip(' ')}{layout.separator}classification"
        table[position] = codes
        with _open(target, "w") as stream:
            stream.writelines(f"{line}\n" for line in above)
            table.to_csv(stream, sep=layout.separator, header=False, index=False, lineterminator="\n")

    def _read_table(self, **options: Any) -> pd.DataFrame:
        layout = self._layout
        with _open(self.path) as stream:
            for _ in layout.above:
                stream.readline()
            start = stream.tell()
            first_rows = [_cells(line.rstrip("\n"), layout.separator) for line in islice(stream, LINES_SEARCHED)]
            width = max(map(len, [layout.names, *first_rows]))
            stream.seek(start)
            return pd.read_csv(
                stream,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                names=range(width),
                skipinitialspace=True,
                skip_blank_lines=False,  # so that a row's index gives its line
                keep_default_na=False,
                encoding_errors="surrogateescape",
                **options,
            )

    def _numbers(self, name: str, column: pd.Series) -> np.ndarray:
        numbers = column
        if not pd.api.types.is_numeric_dtype(column):
            # Beside decimal commas, a point may be a thousands separator: swapping the two refuses it.
            marks = str.maketrans(",.", ".,") if self._layout.decimal == "," else {}
            numbers = pd.to_numeric(column.str.translate(marks), errors="coerce")
        unread = numbers.isna()
        if name == "classification" and unread.any():  # a gap is an unlabelled point
            unread &= column.notna() & (column.astype(str).str.lower() != "nan")
        if unread.any():
            row = unread.idxmax()
            found = "empty" if pd.isna(column[row]) else repr(column[row])
            raise ValueError(
                f"line {len(self._layout.above) + row + 1}: {name} is {found}, where a number such as "
                f"1234{self._layout.decimal}5 belongs"
            )
        return numbers.to_numpy()


def _open(path: Path, mode: str = "r") -> IO[str]:
    return path.open(mode, encoding="utf-8-sig" if mode == "r" else "utf-8", errors="surrogateescape")


def _cells(line: str, separator: str) -> list[str]:
    return line.split() if separator == " " else next(csv.reader([line], delimiter=separator), [])


def _find_layout(lines: list[str]) -> Layout:
    for number, line in enumerate(lines):
        below = [text for text in lines[number + 1 :] if text.strip(BLANK)]
        for separator in SEPARATORS:
            names = _cells(IN_METRES.sub("", line.lstrip("#/ ")), separator)
            if not {"x", "y", "z"} <= (columns := match_columns(names)).keys():
                continue
            skipped = len(below) > 1 and _continues_header(_cells(below[0], separator), columns)
            first_row = _cells(below[skipped], separator) if below else names
            if below and not any(map(NUMBER.fullmatch, first_row)):
                continue  # a title that mentions x, y and z
            if separator == " " and len(first_row) != len(names):
                raise ValueError(
                    f"line {number + 1} has {len(names)} words above {len(first_row)} columns: name each in one word"
                )
            start = lines.index(below[0], number) + 1 if skipped else number + 1
            return _layout(lines, start, separator, names, number)
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            cells = _cells(line, separator)
            if len(cells) >= 3 and all(map(NUMBER.fullmatch, cells[:3])):
                title = next((text for text in reversed(lines[:number]) if text.strip(BLANK)), "")
                names = list(filter(None, _cells(title.lstrip("#/ "), separator)))
                is_comment = title.startswith("#") and separator == " "
                if len(names) == len(list(filter(None, cells))) and not is_comment:
                    raise ValueError(f"the line above the numbers, {title!r}, must name the columns x, y and z")
                return _layout(lines, number, separator, [], 0)
    raise ValueError(f"its first {LINES_SEARCHED} lines hold no UTF-8 table of x, y and z")


def _continues_header(cells: list[str], columns: dict[str, int]) -> bool:
    """Whether a row holds the number of points, as CloudCompare writes it, or says that x, y and z are metres."""
    units = [cell.strip(" ()[]").lower() for axis in "xyz" for cell in cells[columns[axis] : columns[axis] + 1]]
    return cells[0].strip().isdigit() if len(cells) == 1 else set(units) <= {"m", "metres", "meters", "-"}


def _layout(lines: list[str], start: int, separator: str, names: list[str], header: int) -> Layout:
    columns = match_columns(names or "xyz")
    rows = [_cells(line, separator) for line in lines[start:]]
    coordinates = "".join(cell for row in rows for axis in "xyz" for cell in row[columns[axis] : columns[axis] + 1])
    decimal = "," if "," in coordinates and "." not in coordinates else "."
    return Layout(lines[:start], separator, decimal, columns, names, header)
