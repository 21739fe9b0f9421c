"""Where the table of a text file begins, how its cells are separated, and what its columns hold."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pointattn.data.cloud import match_columns

SEPARATORS = ("\t", ";", ",", "|", " ")
BLANK = " \t;,|"
LINES_SEARCHED = 100
IN_METRES = re.compile(r"\s*[(\[](m|metres|meters)[)\]]", re.IGNORECASE)
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
# How programs write a value that is unknown.
NOT_FINITE = r"(?i:[-+]?(nan(\(\w*\))?|inf(inity)?|1\.#(qnan|snan|ind|inf)\d*)|na|#?n/a|null)"
# The columns of Leica's PTS format, by their number.
PTS_COLUMNS = {3: "x y z", 4: "x y z intensity", 6: "x y z red green blue", 7: "x y z intensity red green blue"}
# With a class appended, rows of these widths would pass for others. So zeros go in: where, and how many.
PTS_PADDING = {3: (3, 1), 5: (4, 3), 6: (3, 1)}
# Several appended columns must all lie behind the place of the colours.
PTS_FULL_PADDING = PTS_PADDING | {3: (3, 4), 4: (4, 3)}
NAME_THE_COLUMNS = "name the columns with --columns, such as --columns id,x,y,z,label"


@dataclass(frozen=True)
class Layout:
    """Where a file's table is. `above` holds the lines before its first row, and `header` is a line among them.

    Attributes:
        count: in a PTS file, the number of points that its first scan declares.
    """

    above: list[str]
    separator: str
    decimal: str
    columns: dict[str, int]
    names: list[str]
    header: int
    count: int | None = None


def split_cells(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    if _leaves_quote_open(line, separator):
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator), [])


def find_quoting(lines: Iterable[str], layout: Layout) -> int:
    """How to read the quotation marks in a table's lines, as one of csv's constants.

    A quoted cell may span lines. But if it would swallow a point or never end, the marks mean ditto or inches.
    """
    separator = layout.separator
    opened = points = stray = needed = 0
    for number, line in enumerate(lines, len(layout.above) + 1):
        if not opened and '"' not in line:
            continue
        line = " ".join(line.split()) if separator == " " else line.rstrip("\n")
        plain = [cell.strip('"') for cell in line.split(separator)]
        is_point = _count_numbers(plain, layout.columns) == 3
        if len(split_cells(line, separator)) != len(plain):
            needed = needed or number
        if opened:
            points += is_point
            stray = stray or (opened if points > 1 else 0)
            opened = opened if _leaves_quote_open(f'"{line}', separator) else 0
        elif _leaves_quote_open(line, separator):
            opened, points = number, is_point
    if (stray := stray or opened) and needed:
        raise ValueError(f'line {stray} has a lone ", and line {needed} uses such marks to quote: remove the lone ones')
    return csv.QUOTE_NONE if stray else csv.QUOTE_MINIMAL


def _leaves_quote_open(line: str, separator: str) -> bool:
    if '"' not in line:
        return False
    return next(csv.reader([f"{line}\n"], delimiter=separator, skipinitialspace=True))[-1].endswith("\n")


def find_layout(lines: list[str], given: list[str] | None, is_pts: bool) -> Layout:
    """From a file's first lines, and the names that the user has `given` its columns, if any."""
    named = _find_header(lines)
    if given is None:
        return named or _find_numbers(lines, None, is_pts)
    columns = match_columns(given)
    if not {"x", "y", "z"} <= columns.keys():
        raise ValueError(f"--columns must name x, y and z, as in id,x,y,z,label; got {','.join(given)}")
    if named and any(columns[axis] != named.columns[axis] for axis in "xyz"):
        raise ValueError(f"its header, {lines[named.header]!r}, has x, y and z elsewhere than --columns says")
    if named and len(given) > len(named.names):
        raise ValueError(f"--columns names {len(given)} columns, and it has {len(named.names)}")
    return replace(named, columns=columns) if named else _find_numbers(lines, given, is_pts)


def _find_header(lines: list[str]) -> Layout | None:
    for number, line in enumerate(lines):
        below = [text for text in lines[number + 1 :] if text.strip(BLANK)]
        for separator in SEPARATORS:
            names = split_cells(IN_METRES.sub("", line.lstrip("#/ ")), separator)
            if not {"x", "y", "z"} <= (columns := match_columns(names)).keys():
                continue
            skipped = len(below) > 1 and _continues_header(split_cells(below[0], separator), columns)
            first_row = split_cells(below[skipped], separator) if below else names
            if below and not any(map(_is_number, first_row)):
                continue  # a title that mentions x, y and z
            if separator == " " and len(first_row) != len(names):
                raise ValueError(
                    f"line {number + 1} has {len(names)} words above {len(first_row)} columns: name each in one word"
                )
            start = lines.index(below[0], number) + 1 if skipped else number + 1
            return _layout(lines, start, separator, columns, names, number)
    return None


def _find_numbers(lines: list[str], given: list[str] | None, is_pts: bool) -> Layout:
    """The layout of a file whose header, if it has one, does not name x, y and z."""
    columns = match_columns(given or "xyz")
    start, separator, cells = _first_row(lines, columns, given)
    if given and len(given) > len(cells):
        raise ValueError(f"--columns names {len(given)} columns, and line {start + 1} has {len(cells)}")
    title = ""
    for number in reversed([number for number in range(start) if lines[number].strip(BLANK)]):
        above = split_cells(lines[number], separator)
        if len(above) != len(cells) or lines[number].startswith("#") or _count_numbers(above, columns) == 0:
            header, title = number, lines[number]
            break
        start = number  # a row with a gap or a typing error is no title
    names = split_cells(title.lstrip("#/ "), separator)
    if _filled(names) == _filled(cells) and not (title.startswith("#") and separator == " "):
        if given is None:
            raise ValueError(
                f"the line above the numbers, {title!r}, must name the columns x, y and z, or else {NAME_THE_COLUMNS}"
            )
        return _layout(lines, start, separator, columns, names, header)
    layout = _layout(lines, start, separator, columns, [], 0)
    if not is_pts:
        return layout
    if given is None:
        columns = _pts_columns([split_cells(line, separator) for line in lines[start:]])
    return replace(layout, columns=columns, count=int(title) if title.strip().isdecimal() else None)


def _pts_columns(rows: list[list[str]]) -> dict[str, int]:
    """Other programs put notes or normals in files of this name, and those are neither intensity nor colour."""
    names = PTS_COLUMNS[max(width for width in PTS_COLUMNS if width <= max(len(rows[0]), 3))].split()
    colours = [cell for row in rows for name, cell in zip(names, row, strict=False) if name in ("red", "green", "blue")]
    if any(cell.strip().startswith("-") for cell in colours):
        names = names[:-3]
    return match_columns(names)


def _first_row(lines: list[str], columns: dict[str, int], given: list[str] | None) -> tuple[int, str, list[str]]:
    """The first line whose x, y and z are numbers: its index, its separator and its cells."""
    for number, line in enumerate(lines):
        for separator in SEPARATORS:
            if _count_numbers(cells := split_cells(line, separator), columns) == 3:
                return number, separator, cells
    if given:
        raise ValueError(f"its first {LINES_SEARCHED} lines hold no numbers where --columns has x, y and z")
    raise ValueError(
        f"its first {LINES_SEARCHED} lines hold no UTF-8 table of x, y and z. If those do not come first, "
        + NAME_THE_COLUMNS
    )


def _count_numbers(cells: list[str], columns: dict[str, int]) -> int:
    """How many of a row's x, y and z are numbers."""
    return sum(columns[axis] < len(cells) and _is_number(cells[columns[axis]]) for axis in "xyz")


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell)) or bool(re.fullmatch(NOT_FINITE, cell.strip()))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _continues_header(cells: list[str], columns: dict[str, int]) -> bool:
    """Whether a row holds the number of points, as CloudCompare writes it, or says that x, y and z are metres."""
    units = [cell.strip(" ()[]").lower() for axis in "xyz" for cell in cells[columns[axis] : columns[axis] + 1]]
    if len(cells) == 1:
        return cells[0].strip().isdigit()
    return bool(units) and set(units) <= {"m", "metres", "meters", "-"}


def _resembles_point(cells: list[str], columns: dict[str, int]) -> bool:
    """Whether a row has nothing but numbers where x, y and z belong. One whole number alone is a count or a year."""
    found = [cell.strip() for axis in "xyz" for cell in cells[columns[axis] : columns[axis] + 1] if cell.strip()]
    return all(map(_is_number, found)) and (len(found) > 1 or not all(map(str.isdecimal, found)))


def _layout(
    lines: list[str], start: int, separator: str, columns: dict[str, int], names: list[str], header: int
) -> Layout:
    for number, line in enumerate(lines[:start], 1):
        if not line.startswith(("#", "//")) and _resembles_point(split_cells(line, separator), columns):
            raise ValueError(
                f"line {number}, {line!r}, looks like a point, but is incomplete or above the header: "
                "mend it, or begin it with # if it is a title"
            )
    rows = [split_cells(line, separator) for line in lines[start:]]
    coordinates = "".join(cell for row in rows for axis in "xyz" for cell in row[columns[axis] : columns[axis] + 1])
    decimal = "," if "," in coordinates and "." not in coordinates else "."
    return Layout(lines[:start], separator, decimal, columns, names, header)
