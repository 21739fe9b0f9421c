"""Labelling many tiles into a folder, in one process or in the ranks of a job."""

import errno
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import distributed

from pointattn.data.formats import read_cloud
from pointattn.output.files import make_writable_folder
from pointattn.output.messages import describe_error
from pointattn.output.progress import progress_bar
from pointattn.output.receipts import HIDDEN_FOLDER, check_replaceable, digest, origin_of, read_receipts
from pointattn.tasks.labeller import Labeller, Tile
from pointattn.tasks.launch import Launch, find_launch
from pointattn.tasks.survey import Survey
from pointattn.tasks.workers import background, read_ahead

# A rank with few tiles left waits this long for the others. It notices at once if one of them dies.
LONGEST_WAIT = timedelta(days=20)
_MEETINGS = itertools.count()


@dataclass
class Summary:
    """What became of each tile.

    Attributes:
        labelled: the tiles that this call labelled.
        skipped: the tiles that the same run and settings had labelled before.
        failed: the tiles that could not be labelled, each with the cause.
        elsewhere: the tiles of other ranks, if those cannot be reached to ask what became of them.
        points: the number of points in the labelled tiles.
        seconds: how long the call took.
    """

    labelled: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)
    elsewhere: list[Path] = field(default_factory=list)
    points: int = 0
    seconds: float = 0.0


class Job(NamedTuple):
    """A tile, and the files to make of it."""

    source: Path
    out: Path
    preview: Path | None

    @property
    def targets(self) -> list[Path]:
        return [self.out, self.preview] if self.preview else [self.out]


def label_tiles(labeller: Labeller, sources: Sequence[Path], folder: Path, previews: bool) -> Summary:
    """Label this rank's share of the tiles. The ranks need no scheduler, since each works the shares out alike."""
    start, launch, settings = time.monotonic(), find_launch(), labeller.settings
    jobs = _plan(sources, folder, previews)
    hidden = make_writable_folder(folder) / HIDDEN_FOLDER
    with _gathering(launch) as gather:
        if len(set(gather(digest(labeller.origin, [job.out.name for job in jobs])))) > 1:
            raise ValueError("the ranks share one job, but they were given different tiles, runs or settings")
        paths = [job.source for job in jobs]
        survey = Survey(paths, labeller.run, hidden, settings.units, settings.columns, settings.margin, launch)
        if launch.rank == 0:
            survey.report_gaps(paths)
        origins = {path: digest(labeller.origin, survey.contents(path)) for path in paths}
        own = sorted(jobs, key=lambda job: job.source.stat().st_size)[launch.rank :: launch.world_size]
        share = _Share(labeller, survey, origins, launch).label(sorted(own, key=lambda job: job.source.name))
        if all(origins[job.source] in read_receipts(job.out).values() for job in jobs if job.source in survey.outlines):
            survey.remove_rims()
        shares = gather(share)
    summary = Summary(
        labelled=sorted(path for share in shares for path in share.labelled),
        skipped=sorted(path for share in shares for path in share.skipped),
        failed=dict(sorted(item for share in shares for item in share.failed.items())),
        points=sum(share.points for share in shares),
        seconds=time.monotonic() - start,
    )
    if len(shares) < launch.world_size:
        summary.elsewhere = sorted(set(paths) - {*summary.labelled, *summary.skipped, *summary.failed})
    return summary


class _Share:
    """One rank's work. While the network labels a tile, the next is read and the one before is written."""

    def __init__(self, labeller: Labeller, survey: Survey, origins: dict[Path, str], launch: Launch) -> None:
        self._labeller, self._survey, self._origins, self._launch = labeller, survey, origins, launch
        self._summary, self._total = Summary(), 0

    def label(self, jobs: list[Job]) -> Summary:
        self._total = len(jobs)
        writing: Future[None] | None = None
        with (
            progress_bar("Labelling", len(jobs), self._launch.local_rank == 0) as advance,
            closing(read_ahead(self._read, jobs)) as tiles,
            background() as writer,
        ):
            for job, reading in zip(jobs, tiles, strict=True):
                finish = self._classify(job, reading, advance)
                if writing:
                    writing.result()
                writing = writer.submit(finish)
            if writing:
                writing.result()
        return self._summary

    def _read(self, job: Job) -> Tile | None:
        """None if the tile is finished."""
        labeller = self._labeller
        if job.source in self._survey.unreadable:
            raise ValueError(self._survey.unreadable[job.source])
        if all(origin_of(target) == self._origins[job.source] for target in job.targets):
            return None
        for target in job.targets:
            check_replaceable(target, labeller.overwrite)
        cloud = read_cloud(job.source, labeller.settings.columns)
        labeller.check_outputs(cloud, job.out, job.preview)
        return labeller.prepare(cloud, self._survey.margin_of(job.source))

    def _classify(self, job: Job, reading: Future[Tile | None], advance: Callable[[float], None]) -> Callable[[], None]:
        """Returns what is left for the writing thread, which alone changes the summary."""
        try:
            if (tile := reading.result()) is None:
                advance(1)
                return lambda: self._summary.skipped.append(job.source)
            shares = self._labeller.classify(tile, advance)
        except Exception as error:
            advance(1)
            cause = _describe(error)
            return lambda: self._fail(job, cause)
        return lambda: self._write(job, tile, shares)

    def _write(self, job: Job, tile: Tile, shares: np.ndarray) -> None:
        try:
            self._labeller.write(tile, shares, job.out, job.preview, self._origins[job.source])
        except Exception as error:
            self._fail(job, _describe(error))
        else:
            self._summary.labelled.append(job.source)
            self._summary.points += len(tile.cloud)
            self._tell(f"{job.out}, {len(tile.cloud):,} points")

    def _fail(self, job: Job, cause: str) -> None:
        self._summary.failed[job.source] = cause
        self._tell(f"{job.source.name} failed: {cause}")

    def _tell(self, message: str) -> None:
        done = len(self._summary.labelled) + len(self._summary.skipped) + len(self._summary.failed)
        rank = f"rank {self._launch.rank}, " if self._launch.world_size > 1 else ""
        sys.stderr.write(f"{rank}{done:,} of {self._total:,}: {message}\n")


def _describe(error: Exception) -> str:
    """A full disk is raised instead, because every further tile would be labelled in vain."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise error
    return " ".join(describe_error(error).split())


def _plan(sources: Sequence[Path], folder: Path, previews: bool) -> list[Job]:
    """The jobs in the order of their names. It raises if an output would replace an input or another output."""
    inputs = {_identity(source): source for source in sources}
    jobs: list[Job] = []
    makers: dict[str, Path] = {}
    for source in sorted(sources, key=lambda source: source.name):
        stem = source.stem[: -len(".copc")] if source.name.lower().endswith(".copc.laz") else source.stem
        jobs.append(Job(source, folder / f"{stem}{source.suffix}", folder / f"{stem}.png" if previews else None))
        for target in jobs[-1].targets:
            if (other := makers.setdefault(target.name.lower(), source)) != source:
                raise ValueError(f"{other} and {source} would both be written to {target}: rename one")
            if target.resolve().exists() and _identity(target.resolve()) in inputs:
                raise ValueError(f"{target} is an input, which is never overwritten: choose another output folder")
    return jobs


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


@contextmanager
def _gathering(launch: Launch) -> Iterator[Callable[[Any], list[Any]]]:
    """A function from a value to every rank's. It gives only this rank's if the ranks have no address to meet at.

    It also keeps a rank with a bad tile from ending early, at which torchrun would stop the others.
    """
    is_ours = not (distributed.is_available() and distributed.is_initialized())
    can_meet = distributed.is_available() and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    if launch.world_size == 1 or (is_ours and not can_meet):
        yield lambda value: [value]
        return
    if is_ours:
        store, rank, size = next(distributed.rendezvous("env://", launch.rank, launch.world_size))
        # torchrun's store outlives a restart and an earlier call, and would give out their dead addresses.
        attempt = f"pointattn/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_MEETINGS)}"
        distributed.init_process_group(
            "gloo", store=distributed.PrefixStore(attempt, store), rank=rank, world_size=size
        )
    group: Any = distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)

    def gather(value: Any) -> list[Any]:
        values = [None] * launch.world_size
        try:
            distributed.all_gather_object(values, value, group)
        except RuntimeError as error:
            raise RuntimeError("another rank has stopped. Repeat the command to label the remaining tiles") from error
        return values

    try:
        yield gather
    finally:
        distributed.destroy_process_group(None if is_ours else group)
