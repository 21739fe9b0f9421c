"""Which tiles adjoin, and the margin of points that each one gets from its neighbours.

Each file is read once beforehand, for its outline and for its rim, which is the points near its edge. Both are kept on
the disk, so memory does not grow with the survey, and the ranks of a job and its reruns share them.
"""

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pointattn.data.classes import all_codes
from pointattn.data.footprint import Footprint, find_footprint
from pointattn.data.formats import Columns, read_cloud
from pointattn.data.scene import MAX_EXTENT, Margin, encode_fields
from pointattn.data.units import local_metres, report_assumed_metres, unit_lengths
from pointattn.output.files import atomic_path
from pointattn.output.messages import describe_error
from pointattn.output.progress import progress_bar
from pointattn.output.receipts import digest, file_digest
from pointattn.tasks.inference import missing_fields, points_to_label, report_missing_fields
from pointattn.tasks.launch import Launch
from pointattn.tasks.run import Run
from pointattn.version import __version__

DEFAULT_MARGIN, MAX_MARGIN = 25.0, 200.0
# In metres. A neighbour's point on the tile's very edge is a copy of one of the tile's own.
ON_THE_EDGE = 1e-6


@dataclass(frozen=True)
class Outline:
    """What is known of a tile without reading it again.

    Attributes:
        content: the file's checksum.
        corners, lengths: as in `Footprint`. They are empty if the tile covers no area.
        is_unitless: whether metres are assumed.
        missing_fields: the inputs of the network that it lacks.
    """

    content: str
    corners: list[list[float]]
    lengths: list[float]
    is_unitless: bool
    missing_fields: list[str]

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(np.array(self.corners), np.array(self.lengths))


class Survey:
    """Outlines some tiles. One that cannot be read is nobody's neighbour, and `unreadable` gives the cause.

    Args:
        paths: the tiles.
        run: says which fields and which noise the rims hold.
        folder: where the outlines and rims are kept.
        units: replaces the unit that the files name.
        columns: the names of a text file's columns.
        margin: its width in metres.
        launch: the ranks each begin at another tile, and skip those that the others have outlined by then.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        run: Run,
        folder: Path,
        units: str | None,
        columns: Columns | None,
        margin: float,
        launch: Launch,
    ) -> None:
        self._run, self._folder, self._units, self._columns, self._margin = run, folder, units, columns, margin
        self.outlines: dict[Path, Outline] = {}
        self.unreadable: dict[Path, str] = {}
        first = launch.rank * len(paths) // launch.world_size
        with progress_bar("Finding neighbours", len(paths), launch.local_rank == 0) as advance, _quiet_readers():
            for path in [*paths[first:], *paths[:first]]:
                self._add(path)
                advance(1)
        self._placed = [path for path in paths if path in self.outlines and self.outlines[path].corners]
        self._boxes = np.array([self.outlines[path].footprint.box() for path in self._placed])

    def report_gaps(self, paths: Sequence[Path]) -> None:
        """Say once, and not for each of these tiles, what they lack."""
        outlines = {path: self.outlines[path] for path in paths if path in self.outlines}
        report_assumed_metres([path for path, outline in outlines.items() if outline.is_unitless])
        lacking = defaultdict(list)
        for path, outline in outlines.items():
            lacking[tuple(outline.missing_fields)].append(path)
        for fields, group in lacking.items():
            report_missing_fields(group, fields)

    def contents(self, path: Path) -> list[str]:
        """The checksums of the files that decide a tile's labels."""
        return [self.outlines[each].content for each in (path, *self.neighbours(path)) if each in self.outlines]

    def neighbours(self, path: Path) -> list[Path]:
        if path not in self.outlines or not self.outlines[path].corners:
            return []
        own = self.outlines[path].footprint
        low, high = own.box(self._margin)
        is_near = ((self._boxes[:, 0] < high) & (low < self._boxes[:, 1])).all(axis=1)
        near = [self._placed[number] for number in np.flatnonzero(is_near)]
        found = [other for other in near if other != path and own.can_adjoin(self.outlines[other].footprint)]
        return sorted(found, key=lambda other: self.outlines[other].content)  # whatever order they were named in

    def margin_of(self, path: Path) -> Margin | None:
        """The neighbours' points around a tile. Where tiles overlap, each place is taken from one of them."""
        parts: list[Margin] = []
        taken: list[Footprint] = []
        for other in self.neighbours(path):
            own, (xyz, fields) = self.outlines[path].footprint, self._rim(other)
            # Most of a rim faces other tiles, and a box rules that out faster than the footprint does.
            (low_x, low_y), (high_x, high_y), x, y = *own.box(self._margin), xyz[:, 0], xyz[:, 1]
            near = np.flatnonzero((low_x <= x) & (x <= high_x) & (low_y <= y) & (y <= high_y))
            xyz, fields = xyz.take(near, axis=0), fields.take(near, axis=0)
            distance = -own.depth(xyz[:, :2])
            rows = np.flatnonzero((distance > ON_THE_EDGE) & (distance < self._margin))
            for footprint in taken:
                rows = rows[footprint.depth(xyz[rows, :2]) < -ON_THE_EDGE]
            parts.append(Margin(xyz[rows], fields[rows], distance[rows]))
            taken.append(self.outlines[other].footprint)
        return Margin(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    def remove_rims(self) -> None:
        """They take much room. Any that is needed after all is made again."""
        shutil.rmtree(self._folder / "rims", ignore_errors=True)

    def _add(self, path: Path) -> None:
        try:
            file = self._folder / "outlines" / f"{self._key(path)}.json"
            with suppress(FileNotFoundError, ValueError, TypeError):
                self.outlines[path] = Outline(**json.loads(file.read_bytes()))
                return
            outline, rim = self._read(path)
        except Exception as error:
            self.unreadable[path] = describe_error(error)
            return
        self._save_rim(path, rim)
        with atomic_path(file) as partial:
            partial.write_text(json.dumps(asdict(outline)))
        self.outlines[path] = outline

    def _rim(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        with suppress(FileNotFoundError), np.load(self._rim_file(path)) as stored:
            return stored["xyz"], stored["fields"]
        rim = self._read(path)[1]
        with suppress(OSError):  # another rank may be removing the rims
            self._save_rim(path, rim)
        return rim["xyz"], rim["fields"]

    def _read(self, path: Path) -> tuple[Outline, dict[str, np.ndarray]]:
        """A tile's outline and rim."""
        config, content = self._run.config, file_digest(path)
        points = points_to_label(self._run, read_cloud(path, self._columns))
        if not len(points):
            return Outline(content, [], [], False, []), {}
        gaps = self._units is None and points.metres_per_unit is None, missing_fields(config, points)
        xy, lengths = points.xyz[:, :2], unit_lengths(points.xyz, points.metres_per_unit, self._units)[:2]
        if not self._margin or (footprint := find_footprint(xy, lengths)) is None:
            return Outline(content, [], [], *gaps), {}
        # A point at an absurd height stops its own tile, and must not stop the neighbours too.
        is_sound = np.abs(local_metres(points, self._units)[:, 2]) < MAX_EXTENT / 2
        rows = (footprint.depth(xy) < self._margin) & is_sound
        rim = {"xyz": points.xyz[rows], "fields": encode_fields(points, config.fields)[rows]}
        return Outline(content, footprint.corners.tolist(), lengths.tolist(), *gaps), rim

    def _save_rim(self, path: Path, rim: dict[str, np.ndarray]) -> None:
        if rim:
            with atomic_path(self._rim_file(path)) as partial:
                np.savez(partial, allow_pickle=False, **rim)

    def _rim_file(self, path: Path) -> Path:
        return self._folder / "rims" / f"{self._key(path)}.npz"

    def _key(self, path: Path) -> str:
        """It changes with the file and the settings, so that nothing stale is used."""
        status, config = path.stat(), self._run.config
        settings = config.fields, all_codes(config.classes), self._units, self._columns, self._margin, __version__
        return digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, settings)


@contextmanager
def _quiet_readers() -> Iterator[None]:
    """Each file is read again when its turn comes, and its warnings belong there."""
    logger = logging.getLogger("pointattn.data")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
