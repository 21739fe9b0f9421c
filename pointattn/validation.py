"""Checking stored records against the annotations of their dataclasses."""

import functools
import reprlib
from typing import Any


def validated[Record](kind: type[Record], content: Any) -> Record:
    """A dataclass built from a mapping, or a ValueError that names the first wrong field and its value."""
    from pydantic import ValidationError  # importing pydantic is slow, and most programs read no record

    try:
        return _adapter(kind).validate_python(content)  # type: ignore[arg-type]  # mypy doubts that a class hashes
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        if first["type"] == "value_error":  # the record's own check, which words its message itself
            cause = str(first["ctx"]["error"])
        elif first["type"] == "missing":
            cause = f"{field} is missing"
        else:
            cause = f"{field} cannot be {reprlib.repr(first['input'])}. {first['msg']}"
        raise ValueError(cause) from error


@functools.cache
def _adapter(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
