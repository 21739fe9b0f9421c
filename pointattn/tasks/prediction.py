"""Labelling a file, a cloud in memory, or a whole survey."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from pointattn.data.formats import READERS, Columns, PathLike, as_paths, column_names, find_clouds, read_cloud
from pointattn.data.in_memory import as_cloud
from pointattn.output.progress import progress_bar
from pointattn.tasks.inference import DEFAULT_PASSES
from pointattn.tasks.labeller import Labeller, Settings, parse_keep
from pointattn.tasks.launch import find_launch
from pointattn.tasks.many_tiles import label_tiles
from pointattn.tasks.run import load_run
from pointattn.tasks.survey import DEFAULT_MARGIN

log = logging.getLogger(__name__)


def predict(
    run: PathLike,
    source: Any,
    out: PathLike | None = None,
    *,
    probabilities: bool = False,
    keep: str | int | Iterable[int] = (),
    dimension: str | None = None,
    preview: PathLike | bool | None = None,
    overwrite: bool = False,
    units: str | None = None,
    columns: Columns | None = None,
    passes: int = DEFAULT_PASSES,
    margin: float = DEFAULT_MARGIN,
    device: str = "auto",
) -> Any:
    """Label every point, except those that are marked as noise or have no position.

    Under torchrun or srun, every rank must make the same call for a survey, and the ranks share its tiles.

    Args:
        run: a run folder, or "airborne" for the run that ships with pointattn.
        source: one cloud, or a survey. A cloud is a LAS, LAZ, COPC, PLY or column text file, a `laspy.LasData`, a
            `Cloud`, a (points, 3) array of x, y and z, or an array or data frame with named columns. A survey is a
            folder, or a list of files and folders.
        out: for a cloud, the file for a labelled copy, if one is wanted. For a survey, the folder for the copies.
        probabilities: whether to store, and for a cloud also to return, the probability of each class. The files get
            a dimension for each class, and `entropy`.
        keep: class codes, such as [9, 17]. Points that have one of them keep it.
        dimension: the name of a new dimension for the predicted classes. The classification then stays as it is.
        preview: True draws a top view beside each output. For a cloud, it may also be the name of a PNG file.
        overwrite: whether to replace files that pointattn did not write, and dimensions that the input already has.
        units: "metres", "feet", "centimetres", "millimetres" or "degrees". By default, what the file's coordinate
            reference system says, or else metres.
        columns: the names of the columns of a text file or an array, such as "id,x,y,z,label".
        passes: how many differently cut blocks vote on each point. The network's time is proportional to it.
        margin: how many metres of its neighbours each tile of a survey sees. 0 labels each tile on its own.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        For a cloud, its class codes, (points,) int32, in its own order. A merged class has its first code. A point
            that is not labelled has its own code, or -1 if it has none. With `probabilities`, a pair of the codes and
            (points, classes) float32, in the order of the run's classes, and NaN for a point that is not labelled.
            For a survey, a `Summary`. A tile that fails is listed there, and raises no exception.
    """
    columns = None if columns is None else column_names(columns)
    settings = Settings(units, columns, passes, float(margin), probabilities, parse_keep(keep), dimension)
    source = list(source) if isinstance(source, Iterator) else source
    target = None if out is None else Path(out)
    labeller = _load(run, device, settings, overwrite)
    if _is_survey(source):
        if target is None or (target.suffix.lower() in READERS and not target.is_dir()):
            raise ValueError(f"the input is a folder or several files, so the output must be a folder; got {out}")
        if not isinstance(preview, bool | None):
            raise ValueError("each tile gets a preview of its own, so give preview=True and not a file")
        if not (files := find_clouds(as_paths(source))):
            raise ValueError("there is no tile to label")
        return label_tiles(labeller, files, target, bool(preview))

    picture = _preview_file(preview, target)
    cloud = read_cloud(source, columns) if _is_path(source) else as_cloud(source, columns)
    labeller.check_outputs(cloud, target, picture)
    tile = labeller.prepare(cloud)
    labeller.report_gaps(tile)
    with progress_bar("Labelling", 1) as advance:
        shares = labeller.classify(tile, advance)
    labeller.write(tile, shares, target, picture, labeller.origin)
    if passed_over := len(cloud) - len(tile.points):
        log.warning("Left as they were: %s points that are marked as noise or have no position.", f"{passed_over:,}")
    codes = labeller.codes(tile, shares)
    return (codes, labeller.probabilities(tile, shares)) if probabilities else codes


def _load(run: PathLike, device: str, settings: Settings, overwrite: bool) -> Labeller:
    launch = find_launch()
    if device in ("auto", "cuda") and launch.world_size > 1 and torch.cuda.is_available():
        device = f"cuda:{launch.local_rank % torch.cuda.device_count()}"
    loaded = load_run(run, device)
    if loaded.config.task != "segmentation":
        raise ValueError(f"{run} was trained for {loaded.config.task} of shapes; predict needs a run trained on scenes")
    return Labeller(loaded, settings, overwrite)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_survey(source: Any) -> bool:
    if _is_path(source):
        return Path(source).is_dir()
    return isinstance(source, list | tuple | set) and all(map(_is_path, source))


def _preview_file(preview: PathLike | bool | None, out: Path | None) -> Path | None:
    if preview is None or preview is False:
        return None
    if preview is True:
        if out is None:
            raise ValueError("there is no output to draw the preview beside: give the name of a PNG file as preview")
        return out.with_suffix(".png")
    if Path(preview).suffix.lower() != ".png":
        raise ValueError(f"the preview is a PNG file, so its name must end in .png; got {preview}")
    return Path(preview)
