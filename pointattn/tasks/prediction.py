"""Labelling a file."""

from pathlib import Path

import numpy as np

from pointattn.data.formats import PathLike, read_cloud
from pointattn.data.units import local_metres
from pointattn.files import atomic_path, make_writable_folder
from pointattn.tasks.charts import draw_top_view
from pointattn.tasks.inference import DEFAULT_PASSES, MAX_PASSES, label_scene
from pointattn.tasks.recipes import check_range
from pointattn.tasks.run import load_run


def predict(
    run: PathLike,
    source: PathLike,
    out: PathLike | None = None,
    *,
    preview: PathLike | None = None,
    units: str | None = None,
    passes: int = DEFAULT_PASSES,
    device: str = "auto",
) -> np.ndarray:
    """Label every point of a scene.

    Args:
        run: a run folder.
        source: a LAS, LAZ, COPC, PLY or column text file.
        out: where to write a copy of `source` in which only the classes differ, if one is wanted.
        preview: a PNG file for a top view by class.
        units: "metres", "feet" or "degrees". By default, what the file's CRS says, else metres.
        passes: how many differently cut blocks vote on each point. The time is proportional to it.

    Returns:
        (points,) class codes, in the file's order. A merged class has its first code.
    """
    check_range("passes", passes, 1, MAX_PASSES)
    if preview is not None and Path(preview).suffix.lower() != ".png":
        raise ValueError(f"the preview is a PNG file, so its name must end in .png; got {preview}")
    loaded = load_run(run, device)
    if loaded.config.task != "segmentation":
        raise ValueError(f"{run} was trained for {loaded.config.task} of shapes; predict needs a run trained on scenes")
    cloud = read_cloud(source)
    first_codes = np.array([codes[0] for codes in loaded.config.classes.values()], np.int32)
    if out is not None:
        cloud.check_output(Path(out), int(first_codes.max()))
    for target in filter(None, (out, preview)):
        make_writable_folder(Path(target).parent)

    labels = label_scene(loaded, cloud, units, passes)
    codes = first_codes[labels]
    if out is not None:
        with atomic_path(out) as path:
            cloud.write(path, codes)
    if preview is not None:
        xyz = local_metres(cloud, units) if len(cloud) else cloud.xyz
        draw_top_view(xyz, labels, list(loaded.config.classes), cloud.path.name, Path(preview))
    return codes
