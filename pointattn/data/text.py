"""Column text: CSV, XYZ, PTS and what spreadsheets make of them."""

import logging
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from pointattn.data.classes import UNLABELLED
from pointattn.data.cloud import SPELLINGS, Cloud, Dimensions, check_points_held, match_columns
from pointattn.data.text_layout import (
    LINES_SEARCHED,
    NAME_THE_COLUMNS,
    NOT_FINITE,
    NUMBER,
    PTS_FULL_PADDING,
    PTS_PADDING,
    find_layout,
    find_quoting,
    split_cells,
)

log = logging.getLogger(__name__)


class TextCloud(Cloud):
    suffixes = (".csv", ".txt", ".xyz", ".pts", ".tsv", ".asc")

    def __init__(self, path: Path, columns: list[str] | None = None) -> None:
        self.path = path
        with _open(path) as stream:
            lines = [line.rstrip("\n") for line in islice(stream, LINES_SEARCHED)]
        self._layout = layout = find_layout(lines, columns, is_pts=path.suffix.lower() == ".pts")
        self._unnamed = columns is None and not layout.names
        with _open(path) as stream:
            self._quoting = find_quoting(islice(stream, len(layout.above), None), layout)
        table = self._read_table(decimal=layout.decimal, na_values=[""], low_memory=False)
        table = table.dropna(how="all")
        self._scan_counts = self._find_scan_counts(table)
        table = table.drop(self._scan_counts)
        if layout.names and table.iloc[:, len(layout.names) :].notna().any(axis=None):
            raise ValueError(f"its rows have more cells than the {len(layout.names)} that its header names")
        if layout.separator == " " and (short := table.iloc[:, -1].isna()).any():
            raise ValueError(f"line {self._line(short.idxmax())} has fewer cells than the others")
        self._rows = table.index
        self._check_rows_reach_the_coordinates(table)
        self._class_column = layout.columns.get("classification")
        super().__init__(path, self._read_columns(table, layout.names if columns is None else []))
        if self._unnamed and table.notna().any().sum() > 3 and _begins_with_point_numbers(self.xyz):
            raise ValueError(f"its first column looks like point numbers, and not like x: {NAME_THE_COLUMNS}")

    def _can_hold(self, name: str, dtype: np.dtype) -> bool | None:
        return True if name in map(str.strip, self._layout.names) else None

    def write(self, target: Path, codes: np.ndarray | None, dimensions: Dimensions | None = None) -> None:
        layout = self._layout
        whole = self._read_table(dtype=str)  # as text, so that every digit stays
        table = whole.loc[self._rows]
        above, names, added = list(layout.above), [name.strip() for name in layout.names], {}
        if codes is not None and self._class_column is not None:
            table[self._class_column] = np.where(codes == UNLABELLED, table[self._class_column], codes)
        elif codes is not None:
            added[min(SPELLINGS["classification"], key=[name.lower() for name in names].count)] = codes
        for name, values in (dimensions or {}).items():
            # pandas would leave a NaN's cell empty, and spaces cannot separate empty cells.
            text = np.char.replace(values.astype("U16"), ".", layout.decimal) if len(values) else values
            if name in names:
                table[names.index(name)] = text
            else:
                added[name] = text
        width = len(names) or table.shape[1]
        for position, values in enumerate(added.values(), width):
            table[position] = values
        if names and added:
            above[layout.header] = layout.separator.join([above[layout.header].rstrip(" "), *added])
        if self._unnamed and target.suffix.lower() == ".pts" and added:
            at, zeros = (PTS_PADDING if len(added) == 1 else PTS_FULL_PADDING).get(width, (0, 0))
            for zero in range(zeros):
                table.insert(at, f"zero {zero}", 0)
        counts = [[f"{count}\n"] for count in whole.loc[self._scan_counts, 0]]
        starts = [0, *self._rows.searchsorted(self._scan_counts), len(table)]
        with _open(target, "w") as stream:
            for scan, lines in enumerate([[f"{line}\n" for line in above], *counts]):
                stream.writelines(lines)
                rows = table.iloc[starts[scan] : starts[scan + 1]]
                rows.to_csv(
                    stream, sep=layout.separator, header=False, index=False, lineterminator="\n", quoting=self._quoting
                )

    def _read_columns(self, table: pd.DataFrame, names: list[str]) -> dict[str, np.ndarray]:
        """The columns that we know. One of words is passed over, and another of `names` may then take its place."""
        found, names, waiting = {}, list(names), dict(self._layout.columns)
        while waiting:
            name = next(iter(waiting))
            at = waiting.pop(name)
            column = table[at]
            try:
                if name in "xyz" or column.notna().any():  # a column that is empty throughout is not there
                    found[name] = self._numbers(name, column)
            except ValueError as error:
                # Labelling needs no classes, but a typing error among an input's numbers must be mended.
                if name in "xyz" or (name != "classification" and column.astype(str).str.fullmatch(NUMBER).any()):
                    raise
                log.warning("%s, %s. That column is not used.", self.path, error)
                names[at : at + 1] = [""]
                if (other := match_columns(names).get(name)) is not None:
                    waiting[name] = other
                if name == "classification":
                    self._class_column = other
        return found

    def _line(self, row: int) -> int:
        return len(self._layout.above) + row + 1

    def _find_scan_counts(self, table: pd.DataFrame) -> pd.Index:
        """The rows of a PTS file that begin a further scan. Each holds only the number of its points."""
        if self._layout.count is None:
            return table.index[:0]
        positions = np.flatnonzero(table.iloc[:, 1:].isna().all(axis=1))
        counts = self._numbers("the number of points", table[0].iloc[positions])
        sizes = np.diff([-1, *positions, len(table)]) - 1
        for declared, held in zip([self._layout.count, *counts], sizes, strict=True):
            check_points_held(int(declared), held)
        return table.index[positions]

    def _check_rows_reach_the_coordinates(self, table: pd.DataFrame) -> None:
        """An empty cell is an unknown value, but pandas makes the same of a row that ends too early."""
        axis, position = max(((axis, self._layout.columns[axis]) for axis in "xyz"), key=lambda pair: pair[1])
        if suspects := set(map(self._line, table.index[table[position].isna()])):
            with _open(self.path) as stream:
                for number, line in enumerate(stream, 1):
                    if number in suspects and len(split_cells(line.rstrip("\n"), self._layout.separator)) <= position:
                        raise ValueError(f"line {number}: {axis} is empty, because the line ends too early")

    def _read_table(self, **options: Any) -> pd.DataFrame:
        layout = self._layout
        with _open(self.path) as stream:
            for _ in layout.above:
                stream.readline()
            start = stream.tell()
            first_rows = [split_cells(line.rstrip("\n"), layout.separator) for line in islice(stream, LINES_SEARCHED)]
            width = max(map(len, [layout.names, *first_rows]))
            stream.seek(start)
            return pd.read_csv(
                stream,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                names=range(width),
                skipinitialspace=True,
                quoting=self._quoting,
                skip_blank_lines=False,  # so that a row's index gives its line
                keep_default_na=False,
                encoding_errors="surrogateescape",
                **options,
            )

    def _numbers(self, name: str, column: pd.Series) -> np.ndarray:
        numbers = column
        if column.dtype.kind not in "uif":
            column = column.map(str, na_action="ignore").astype(object)  # pandas makes booleans of True and False
            # Beside decimal commas, a point may be a thousands separator: swapping the two refuses it.
            marks = str.maketrans(",.", ".,") if self._layout.decimal == "," else {}
            numbers = pd.to_numeric(column.str.translate(marks), errors="coerce")
        unread = column[numbers.isna()].dropna()
        unread = unread[~unread.astype(str).str.strip().str.fullmatch(NOT_FINITE)]
        if len(unread):
            raise ValueError(
                f"line {self._line(unread.index[0])}: {name} is {unread.iloc[0]!r}, where a number such as "
                f"1234{self._layout.decimal}5 belongs"
            )
        return numbers.to_numpy()


def _begins_with_point_numbers(xyz: np.ndarray) -> bool:
    """Whether the first column is whole where the next is not, or counts up without a repeat. A grid repeats both."""
    first, second = xyz[np.isfinite(xyz).all(axis=1), :2].T
    whole = first[first % 1 == 0]  # a point that was added later may be number 20.5
    if len(whole) < max(3, 0.99 * len(first)):
        return False
    if max(len(np.unique(first)), len(np.unique(second))) < 0.75 * len(first):
        return False
    steps = np.diff(np.sort(whole))
    return bool((second % 1).any() or (steps.all() and np.median(steps) == 1))


def _open(path: Path, mode: str = "r") -> IO[str]:
    return path.open(mode, encoding="utf-8-sig" if mode == "r" else "utf-8", errors="surrogateescape")
