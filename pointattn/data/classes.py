"""Which codes of a survey make up which class."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

UNLABELLED = -1
MAX_CLASSES = 256
MAX_CODE = 65_535

Classes = dict[str, list[int]]


def parse_classes(classes: str | Mapping[str, int | Sequence[int]]) -> Classes:
    """From "ground=2,vegetation=3+4+5" or {"ground": 2, "vegetation": [3, 4, 5]}."""
    if isinstance(classes, str):
        pairs = [_parse_class(entry) for entry in classes.split(",") if entry.strip()]
    else:
        pairs = [(name, np.atleast_1d(codes).tolist()) for name, codes in classes.items()]
    codes = [code for _, listed in pairs for code in listed]
    for kind, values in (("name", [name for name, _ in pairs]), ("code", codes)):
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise ValueError(f"class {kind} {repeated[0]} is listed twice")
    for name, listed in pairs:
        if not listed or not all(isinstance(code, int) and 0 <= code <= MAX_CODE for code in listed):
            raise ValueError(f"the codes of {name} must be whole numbers from 0 to {MAX_CODE}; got {listed}")
    if not 2 <= len(pairs) <= MAX_CLASSES:
        raise ValueError(f"there must be 2 to {MAX_CLASSES} classes; got {len(pairs)}")
    return dict(pairs)


def all_codes(classes: Classes) -> list[int]:
    return [code for listed in classes.values() for code in listed]


def to_labels(codes: np.ndarray, classes: Classes) -> np.ndarray:
    """Each code's class, counted from 0, or UNLABELLED for a code that no class lists."""
    labels = np.full(len(codes), UNLABELLED, np.int16)
    for label, listed in enumerate(classes.values()):
        labels[np.isin(codes, listed)] = label
    return labels


def _parse_class(entry: str) -> tuple[str, list[int]]:
    match = re.fullmatch(r"([^=]+)=(\s*\d+\s*(?:\+\s*\d+\s*)*)", entry.strip())
    if not match:
        raise ValueError(f"classes are written as ground=2,vegetation=3+4+5; got {entry.strip()!r}")
    return match[1].strip(), [int(code) for code in match[2].split("+")]
