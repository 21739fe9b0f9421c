"""Writing files so that a reader finds the old content or the new, never a part."""

import errno
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

SCRATCH_PREFIX = ".pointattn-partial-"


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
        partial = scratch / target.name
        try:
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(target)
        except OSError as error:  # a full disk names no file, and the scratch folder means nothing to the user
            if error.errno is None or error.filename not in (None, str(partial)):
                raise
            raise type(error)(error.errno, f"cannot write this file ({error.strerror})", str(target)) from error


def make_writable_folder(folder: str | os.PathLike[str]) -> Path:
    """Create a folder for results, and fail now if writing to it would fail later."""
    with _scratch_in(Path(folder)):
        return Path(folder)


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A folder that lasts for the block. It exists only under its lock, so one without a lock was abandoned."""
    scratch = folder / _scratch_name(secrets.token_hex(4))
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(folder)
            stack.enter_context(_owning(scratch))
            scratch.mkdir()
        except OSError as error:  # its own message would name the scratch folder
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise type(error)(error.errno, f"cannot write to this folder ({cause})", str(folder)) from error
        yield scratch


def _scratch_name(token: str) -> str:
    """It ends in its own checksum, so that no name that a user chooses is taken for one of ours."""
    start = f"{SCRATCH_PREFIX}{token}-"
    return f"{start}{zlib.crc32(os.fsencode(start)):08x}"


def _remove_abandoned(folder: Path) -> None:
    """A process that is killed outright cannot clean up, but the system releases its lock."""
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*-*"):
        if scratch.name != _scratch_name(scratch.name.split("-")[-2]):
            continue
        with suppress(OSError), _owning(scratch):  # filelock's Timeout is an OSError, and means that it is in use
            pass


@contextmanager
def _owning(scratch: Path) -> Iterator[None]:
    """Hold a scratch folder's lock, and then remove both."""
    lock = scratch.with_name(f"{scratch.name}.lock")
    held = filelock.FileLock(lock).acquire(timeout=0)
    try:
        with held:
            try:
                yield
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    finally:
        lock.unlink(missing_ok=True)
