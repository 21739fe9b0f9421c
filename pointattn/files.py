"""Writing files so that a reader finds the old content or the new, never a part."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(target: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, which replaces `target` if the block ends well and vanishes otherwise.

    It has the target's name, so writers that choose a format by suffix work. Missing folders are made, and an
    unwritable one fails on entry, before any work.
    """
    target = Path(target)
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target))
    with _scratch_in(target.parent) as scratch:
        partial = Path(scratch, target.name)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)


def make_writable_folder(folder: str | os.PathLike[str]) -> Path:
    """Create a folder for results, and fail now if writing to it would fail later."""
    with _scratch_in(Path(folder)):
        return Path(folder)


def _scratch_in(folder: Path) -> "tempfile.TemporaryDirectory[str]":
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".partial-", dir=folder)
    except OSError as error:  # its own message would name the scratch folder
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(error.errno, f"cannot write to this folder ({cause})", str(folder)) from error
