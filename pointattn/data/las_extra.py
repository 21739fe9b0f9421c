"""The extra bytes of LAS points, which hold the dimensions that the format does not define."""

import copy
import struct
from collections.abc import Mapping

import numpy as np

from pointattn.data.cloud import Dimensions
from pointattn.data.las_file import RECORD_HEAD, LasFile, Record

EXTRA_BYTES_RECORD = (b"LASF_Spec", 4)
# A dimension's type, options and name. Its range, scale and description follow.
DESCRIPTOR = struct.Struct("<2xBB32s156x")
# Types 1 to 10. Types 11 to 30 are pairs and triples of them, and type 0 is as many raw bytes as its options say.
TYPES = [np.dtype(f"<{code}") for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8")]
SCALE_OPTIONS = 0b11000
# Readers take the options of raw bytes for flags too, so they are described in runs that set neither of those above.
MAX_RAW_RUN = 7
MAX_BYTES = 2**16 - 1


class ExtraBytes:
    """The dimensions that a file describes, to which more can be added."""

    def __init__(self, file: LasFile) -> None:
        self._file = file
        self._descriptors: list[bytes] = []
        self._starts: list[int] = []
        self._end = file.point_format.size
        # The format allows one record, but some programs add a second instead of extending the first.
        records = [each.content for each in file.records + file.extended_records if each[:2] == EXTRA_BYTES_RECORD]
        size, room = DESCRIPTOR.size, file.points.shape[1]
        for descriptor in (each[at : at + size] for each in records for at in range(0, len(each) - size + 1, size)):
            if self._end + self._size(descriptor) > room:  # it was left behind when its bytes were removed
                break
            self._append(descriptor)
        while self._end < room:
            self._append(DESCRIPTOR.pack(0, min(room - self._end, MAX_RAW_RUN), b"unnamed_%d" % self._end))

    def can_hold(self, name: str, dtype: np.dtype) -> bool | None:
        """Whether the dimension of this name stores such values as they are, or None if there is none."""
        if (at := self._find(name)) is None:
            return None
        kind, options, _ = DESCRIPTOR.unpack(self._descriptors[at])
        return 0 < kind <= len(TYPES) and np.can_cast(dtype, TYPES[kind - 1]) and not options & SCALE_OPTIONS

    def add(self, dimensions: Mapping[str, np.dtype]) -> list[int]:
        """Describe those dimensions that are new. Returns the number of each among all descriptors."""
        for name, dtype in dimensions.items():
            if self._find(name) is None:
                self._append(DESCRIPTOR.pack(1 + TYPES.index(dtype), 0, name.encode()))
        if max(self._end, DESCRIPTOR.size * len(self._descriptors)) > MAX_BYTES:
            raise ValueError(f"{self._file.path} has no room for {len(dimensions)} more dimensions")
        return [at for name in dimensions if (at := self._find(name)) is not None]

    def file_with(self, dimensions: Dimensions) -> LasFile:
        """A copy of the file, with points of its own that hold these values."""
        numbers = self.add({name: values.dtype for name, values in dimensions.items()})
        file = copy.copy(self._file)
        file.points = np.pad(file.points, ((0, 0), (0, self._end - file.points.shape[1])))
        for at, (name, values) in zip(numbers, dimensions.items(), strict=True):
            kind = DESCRIPTOR.unpack(self._descriptors[at])[0]
            self._descriptors[at] = DESCRIPTOR.pack(kind, 0, name.encode())  # a replaced one's range would be stale
            stored = values.astype(TYPES[kind - 1])[:, None].view(np.uint8)
            file.points[:, self._starts[at] : self._starts[at] + stored.shape[1]] = stored

        content = b"".join(self._descriptors)
        record = Record(*EXTRA_BYTES_RECORD, RECORD_HEAD.pack(0, *EXTRA_BYTES_RECORD, len(content), b""), content)
        first = next((at for at, each in enumerate(file.records) if each[:2] == EXTRA_BYTES_RECORD), len(file.records))
        file.records = [each for each in file.records if each[:2] != EXTRA_BYTES_RECORD]
        file.records.insert(first, record)
        file.extended_records = [each for each in file.extended_records if each[:2] != EXTRA_BYTES_RECORD]
        return file

    def _append(self, descriptor: bytes) -> None:
        self._descriptors.append(descriptor)
        self._starts.append(self._end)
        self._end += self._size(descriptor)

    def _find(self, name: str) -> int | None:
        names = [DESCRIPTOR.unpack(descriptor)[2].split(b"\0")[0] for descriptor in self._descriptors]
        return names.index(name.encode()) if name.encode() in names else None

    def _size(self, descriptor: bytes) -> int:
        kind, options, _ = DESCRIPTOR.unpack(descriptor)
        if kind > 3 * len(TYPES):
            raise ValueError(f"cannot add dimensions to {self._file.path}: one of its own has the unknown type {kind}")
        return (1 + (kind - 1) // len(TYPES)) * TYPES[(kind - 1) % len(TYPES)].itemsize if kind else options
