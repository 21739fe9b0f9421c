"""Receipts, which tell the files that we wrote from the user's own, and say what each was made from.

A receipt lies in a hidden folder beside its file. It holds the file's checksum, so an edited file is the user's.
"""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pointattn.output.files import atomic_path

HIDDEN_FOLDER = ".pointattn"


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(*values: Any) -> str:
    """A short name for values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def origin_of(target: Path) -> str | None:
    """The `origin` with which `target` was written, or None if it is missing, has been changed, or is not ours."""
    receipts = read_receipts(target)
    return receipts.get(file_digest(target)) if receipts and target.is_file() else None


def check_replaceable(target: Path, overwrite: bool) -> None:
    """Raise if writing `target` would destroy something of the user's."""
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    if not overwrite and target.is_file() and target.stat().st_size and origin_of(target) is None:
        how = "has been changed since pointattn wrote it" if read_receipts(target) else "was not written by pointattn"
        raise FileExistsError(f"{target} {how}: move it, choose another output, or give --overwrite to replace it")


@contextmanager
def receipted_path(target: Path, origin: str, overwrite: bool) -> Iterator[Path]:
    """As `atomic_path`, but it leaves a receipt, and replaces only our own file unless `overwrite` is set.

    Args:
        target: the file to write.
        origin: a digest of all that decides the content.
        overwrite: whether any file may be replaced.
    """
    with atomic_path(target) as partial:
        yield partial
        check_replaceable(target, overwrite)
        # The receipt is written first and covers the old content too, so a kill at any moment leaves a known file.
        receipts = read_receipts(target)
        old = file_digest(target) if receipts and target.is_file() else None
        receipts = {key: value for key, value in receipts.items() if key == old} | {file_digest(partial): origin}
        with atomic_path(_receipt_file(target)) as path:
            path.write_text(json.dumps(receipts))


def read_receipts(target: Path) -> dict[str, str]:
    """The origins of the last two contents of `target`, by their checksums."""
    try:
        return dict(json.loads(_receipt_file(target).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def _receipt_file(target: Path) -> Path:
    # The target's own name may be as long as a name can be.
    return target.parent / HIDDEN_FOLDER / f"{digest(os.path.normcase(target.name))}.json"
