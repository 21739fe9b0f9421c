"""Labelling a file."""

import logging
from pathlib import Path

import numpy as np

from pointattn.data.classes import UNLABELLED
from pointattn.data.formats import Columns, PathLike, read_cloud
from pointattn.data.units import local_metres
from pointattn.output.files import atomic_path, make_writable_folder
from pointattn.tasks.charts import draw_top_view
from pointattn.tasks.inference import DEFAULT_PASSES, MAX_PASSES, label_scene, points_to_label
from pointattn.tasks.recipes import check_range
from pointattn.tasks.run import load_run

log = logging.getLogger(__name__)


def predict(
    run: PathLike,
    source: PathLike,
    out: PathLike | None = None,
    *,
    preview: PathLike | None = None,
    units: str | None = None,
    columns: Columns | None = None,
    passes: int = DEFAULT_PASSES,
    device: str = "auto",
) -> np.ndarray:
    """Label every point of a scene, except those that are marked as noise or have no position.

    Args:
        run: a run folder.
        source: a LAS, LAZ, COPC, PLY or column text file.
        out: where to write a copy of `source` in which only the classes differ, if one is wanted.
        preview: a PNG file for a top view by class.
        units: "metres", "feet", "centimetres", "millimetres" or "degrees". By default, what the file's CRS says, else
            metres.
        columns: the names of a text file's columns, such as "id,x,y,z,label".
        passes: how many differently cut blocks vote on each point. The time is proportional to it.

    Returns:
        (points,) class codes, in the file's order. A merged class has its first code. A point that is not labelled has
        the file's own code, or -1 if the file has none.
    """
    check_range("passes", passes, 1, MAX_PASSES)
    if preview is not None and Path(preview).suffix.lower() != ".png":
        raise ValueError(f"the preview is a PNG file, so its name must end in .png; got {preview}")
    loaded = load_run(run, device)
    if loaded.config.task != "segmentation":
        raise ValueError(f"{run} was trained for {loaded.config.task} of shapes; predict needs a run trained on scenes")
    cloud = read_cloud(source, columns)
    first_codes = np.array([codes[0] for codes in loaded.config.classes.values()], np.int32)
    if out is not None:
        cloud.check_output(Path(out), int(first_codes.max()))
    for target in filter(None, (out, preview)):
        make_writable_folder(Path(target).parent)

    points = points_to_label(loaded, cloud)
    labels = label_scene(loaded, points, units, passes)
    codes = np.full(len(cloud), UNLABELLED, np.int32)
    codes[points.kept] = first_codes[labels]
    if out is not None:
        with atomic_path(out) as path:
            cloud.write(path, codes)
    if preview is not None:
        metres = local_metres(points, units) if len(points) else points.xyz
        draw_top_view(points.xyz, metres, labels, list(loaded.config.classes), cloud.path.name, Path(preview))
    if passed_over := len(cloud) - len(points):
        log.warning("Left as they were: %s points that are marked as noise or have no position.", f"{passed_over:,}")
        if "classification" in cloud.fields:
            codes[~points.kept] = cloud.fields["classification"][~points.kept]
    return codes
