"""A PLY header as its own lines, and as a plain one that plyfile accepts."""

import re
from dataclasses import dataclass, field
from typing import BinaryIO

MAX_HEADER_BYTES, MAX_ROWS = 2**20, 2**48
KEYWORDS = ("format", "element", "property", "end_header")
# PLY has no such types, but programs write them. plyfile reads each as the standard type of its size.
EXTRA_TYPES = {"int64": ("double", "i8"), "uint64": ("double", "u8")}
STANDARD_TYPES = {"char", "uchar", "short", "ushort", "int", "uint", "float", "double"}
STANDARD_TYPES |= {"int8", "uint8", "int16", "uint16", "int32", "uint32", "float32", "float64"}


@dataclass
class Element:
    """`names` and `types` are its properties', and `end` is the position in the header at which another would go."""

    name: str
    end: int
    names: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)


class Header:
    """The header of a file.

    Attributes:
        content: its bytes.
        plain: the same in ASCII, without comments, and with the properties of each element named p0, p1 and so on.
    """

    def __init__(self, stream: BinaryIO) -> None:
        start = stream.read(MAX_HEADER_BYTES)
        if not (magic := re.match(rb"(?:\xef\xbb\xbf)?ply[ \t]*(\r\n|\r|\n)", start, re.IGNORECASE)):
            raise ValueError('it is not a PLY file, whose first line is "ply"')
        self.newline = magic[1]
        # A lone carriage return ends the last line only if it ends the first, since the next byte may be a point's.
        last = re.search(rb"[\r\n][ \t]*end_header[ \t]*" + (rb"\r" if magic[1] == b"\r" else rb"\r?\n"), start)
        if not last:
            raise ValueError("it is damaged or cut short: its header has no end_header")
        self.content = start[: last.end()]
        self.elements: list[Element] = []
        lines, position = ["ply"], magic.end()
        for line in self.content[position:].splitlines(keepends=True):
            position += len(line)
            words = line.decode("ascii", errors="backslashreplace").split()
            words[:1] = map(str.lower, words[:1])
            # Among the elements, an unknown line may be a mistyped property, so it is left for plyfile to refuse.
            if words and (words[0] in KEYWORDS or (self.elements and not words[0].startswith(("comment", "obj_info")))):
                lines.append(" ".join(self._parse(words, position)))
        self.plain = "\n".join([*lines, ""]).encode()
        self.is_text = any(line.startswith("format ascii") for line in lines)

    def with_properties(self, element: Element, declarations: list[str]) -> bytes:
        lines = b"".join(f"property {declaration}".encode() + self.newline for declaration in declarations)
        return self.content[: element.end] + lines + self.content[element.end :]

    def _parse(self, words: list[str], end: int) -> list[str]:
        """Note an element or a property, and return the line's plain form."""
        if words[0] == "element" and len(words) > 2:
            self.elements.append(Element(" ".join(words[1:-1]), end))
            if not (words[-1].removeprefix("+").isdecimal() and int(words[-1]) < MAX_ROWS):
                raise ValueError(f"it is damaged: its header gives {self.elements[-1].name} {words[-1]} rows")
            return ["element", f"e{len(self.elements)}", words[-1]]
        if words[0] != "property" or len(words) < 3 or not self.elements:
            return words
        element, types = self.elements[-1], words[2:4] if words[1] == "list" else words[1:2]
        name = " ".join(words[4:] if words[1] == "list" else words[2:])
        if unknown := [kind for kind in types if kind not in STANDARD_TYPES | EXTRA_TYPES.keys()]:
            raise ValueError(f"its property {name} has the type {unknown[0]}, which PLY does not define")
        element.names.append(name)
        element.types.append(words[1])
        element.end = end
        plain_types = [EXTRA_TYPES[kind][0] if kind in EXTRA_TYPES else kind for kind in types]
        return ["property", *(["list"] if words[1] == "list" else []), *plain_types, f"p{len(element.names) - 1}"]
