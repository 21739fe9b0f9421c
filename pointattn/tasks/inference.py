"""A label for every point of a scene or shape, however many it has."""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.utils.data import default_collate

from pointattn.data.blocks import blend_weights, block_inputs, partition, rotation
from pointattn.data.classes import all_codes
from pointattn.data.cloud import Cloud, Points
from pointattn.data.scene import fields_of, make_scene
from pointattn.data.scene_samples import Sample
from pointattn.data.shape_samples import cover, shape_sample
from pointattn.data.shapes import Shape
from pointattn.data.units import check_metres, report_assumed_metres
from pointattn.tasks.run import Run, RunConfig, uses_bfloat16

DEFAULT_PASSES, MAX_PASSES = 3, 32
# A CPU is fastest while a batch fits its cache.
BATCH_POINTS = {"cpu": 2**13, "cuda": 2**18}

log = logging.getLogger(__name__)


def classify(network: torch.nn.Module, config: RunConfig, batch: Sample) -> Tensor:
    """float32 logits. Out of training, a shape's points can take only the parts of its category."""
    logits = network(batch["xyz"], batch["features"], batch.get("category")).float()
    if config.category_parts and not network.training:
        allowed = torch.zeros(len(config.category_parts), len(config.classes), dtype=torch.bool)
        for category, parts in enumerate(config.category_parts):
            allowed[category, parts] = True
        logits = logits.masked_fill(~allowed.to(logits.device)[batch["category"], None], -1e4)
    return logits


def points_to_label(run: Run, cloud: Cloud) -> Points:
    return cloud.without(cloud.marked_noise(all_codes(run.config.classes)))


@torch.inference_mode()
def label_scene(run: Run, cloud: Points, units: str | None, passes: int) -> np.ndarray:
    """(points,) classes, counted from 0. Each pass turns the scene and cuts it into other blocks."""
    config = run.config
    if not len(cloud):
        return np.zeros(0, np.int64)
    scene = make_scene(cloud, config.fields, units)
    if units is None and cloud.metres_per_unit is None:
        check_metres(cloud.path, scene.xyz, config.density, config.points)
        report_assumed_metres([cloud.path])
    if missing := [field for field in config.fields if field not in fields_of(cloud)]:
        log.warning("%s has no %s, which the network can use: labelling without.", cloud.path, " or ".join(missing))
    xyz, features = (torch.from_numpy(array).to(run.device) for array in (scene.xyz, scene.features))
    votes = torch.zeros(len(cloud), len(config.classes), device=run.device)
    console = Console(stderr=True)
    for number in range(passes):
        turn = rotation(number * math.pi * (0.5 + 0.5 / passes)).to(run.device)
        blocks = partition(xyz @ turn[:, :2], config.points, scene.density / config.density, seed=number)
        batches = blocks.split(_batch_size(run))
        title = f"{number + 1} of {passes} passes"
        for index in track(batches, title, console=console, transient=True, disable=not console.is_terminal):
            block_xyz, block_features = block_inputs(xyz[index] @ turn, features[index])
            shares = _probabilities(run, {"xyz": block_xyz, "features": block_features})
            votes.index_add_(0, index.flatten(), (shares * blend_weights(block_xyz)[..., None]).flatten(0, 1))
    return _decide(votes)


@torch.inference_mode()
def label_shapes(run: Run, shapes: Sequence[Shape]) -> Iterator[np.ndarray]:
    """For each shape, its class, (1,), or its points' parts, (points,), from subsets that hold all its points."""
    config = run.config
    for shape in shapes:
        subsets = cover(len(shape.points), config.points, np.random.default_rng(0))
        per_point = config.task == "part_segmentation"
        votes = torch.zeros(len(shape.points) if per_point else 1, len(config.classes))
        for index in torch.from_numpy(subsets).split(_batch_size(run)):
            batch = default_collate([shape_sample(shape, rows, "normals" in config.fields) for rows in index.numpy()])
            shares = _probabilities(run, {name: tensor.to(run.device) for name, tensor in batch.items()}).cpu()
            if per_point:
                votes.index_add_(0, index.flatten(), shares.flatten(0, 1))
            else:
                votes += shares.sum(dim=0)
        yield _decide(votes)


def _batch_size(run: Run) -> int:
    return max(1, BATCH_POINTS[run.device.type] // run.config.points)


def _probabilities(run: Run, batch: Sample) -> Tensor:
    with torch.autocast(run.device.type, torch.bfloat16, enabled=uses_bfloat16(run.device)):
        return classify(run.network, run.config, batch).softmax(dim=-1)


def _decide(votes: Tensor) -> np.ndarray:
    best, labels = votes.max(dim=1)
    if not best.isfinite().all():
        raise RuntimeError("the network's output is not finite: its weights are damaged, or the units are wrong")
    return labels.cpu().numpy()
