"""A label for every point of a scene or shape, however many it has."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from pointattn.data.blocks import blend_weights, block_inputs, partition, rotation
from pointattn.data.classes import all_codes
from pointattn.data.cloud import Cloud, Points
from pointattn.data.scene import Margin, Scene, fields_of, make_scene
from pointattn.data.scene_samples import Sample
from pointattn.data.shape_samples import cover, shape_sample
from pointattn.data.shapes import Shape
from pointattn.data.units import check_metres, name_files
from pointattn.tasks.allocator import reusing_memory
from pointattn.tasks.run import Run, RunConfig, uses_bfloat16
from pointattn.tasks.workers import batch_workers

DEFAULT_PASSES, MAX_PASSES = 3, 32
# On a CPU, smaller batches lose time in Python, and larger ones only take more memory.
BATCH_POINTS = {"cpu": 2**15, "cuda": 2**18}
# How far the network sees into the margin, in sides of a block.
MARGIN_REACH = 0.25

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


def prepare_scene(config: RunConfig, points: Points, units: str | None, margin: Margin | None = None) -> Scene | None:
    """What the network sees of some points, followed by the nearest part of their margin. None if there are none."""
    if not len(points):
        return None
    scene = make_scene(points, config.fields, units, margin=margin)
    if units is None and points.metres_per_unit is None:
        check_metres(points.path, scene.xyz[: len(points)], config.density, config.points)
    if margin is None:
        return scene
    # The terrain needs a wide margin, but the network, which costs far more, only sees a block's worth at a time.
    reach = MARGIN_REACH * math.sqrt(config.points / min(scene.density, config.density))
    rows = np.concatenate([np.ones(len(points), bool), margin.distance < reach])
    return Scene(scene.xyz[rows], scene.features[rows], scene.density)


def missing_fields(config: RunConfig, points: Points) -> list[str]:
    present = fields_of(points)
    return [field for field in config.fields if field not in present]


def report_missing_fields(paths: Sequence[Path], fields: Sequence[str]) -> None:
    if paths and fields:
        subject = name_files(paths, "has", "have")
        log.warning("%s no %s, which the network can use: labelling without.", subject, " or ".join(fields))


@torch.inference_mode()
def classify_scene(
    run: Run, scene: Scene | None, count: int, passes: int, advance: Callable[[float], None]
) -> np.ndarray:
    """The probabilities of the classes, (count, classes) float32, for a scene's first `count` points.

    Each pass turns the scene and cuts it into other blocks. `advance` is told each share of the work that is done.
    """
    config = run.config
    if scene is None:
        return np.zeros((0, len(config.classes)), np.float32)
    xyz, features = (torch.from_numpy(array).to(run.device) for array in (scene.xyz, scene.features))
    votes = torch.zeros(len(xyz), len(config.classes), device=run.device)

    def vote(turn: Tensor, index: Tensor) -> Tensor:
        inputs = [values.index_select(0, index.flatten()).unflatten(0, index.shape) for values in (xyz, features)]
        block_xyz, block_features = block_inputs(inputs[0] @ turn, inputs[1])
        shares = _probabilities(run, {"xyz": block_xyz, "features": block_features})
        return shares * blend_weights(block_xyz)[..., None]

    with reusing_memory(), batch_workers(run.device) as map_batches:
        for number in range(passes):
            turn = rotation(number * math.pi * (0.5 + 0.5 / passes)).to(run.device)
            blocks = partition(xyz @ turn[:, :2], config.points, scene.density / config.density, seed=number)
            batches = blocks.split(_batch_size(run))
            for index, shares in zip(batches, map_batches(partial(vote, turn), batches), strict=True):
                votes.index_add_(0, index.flatten(), shares.flatten(0, 1))
                advance(1 / (passes * len(batches)))
        votes = votes[:count]
        return _finite(votes.div_(votes.sum(dim=1, keepdim=True)))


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
        yield _finite(votes).argmax(axis=1)


def _batch_size(run: Run) -> int:
    return max(1, BATCH_POINTS[run.device.type] // run.config.points)


def _probabilities(run: Run, batch: Sample) -> Tensor:
    with torch.autocast(run.device.type, torch.bfloat16, enabled=uses_bfloat16(run.device)):
        logits = classify(run.network, run.config, batch)
    # On a CPU, a softmax along a short last axis is ten times slower.
    return logits.movedim(-1, 0).contiguous().softmax(dim=0).movedim(0, -1)


def _finite(votes: Tensor) -> np.ndarray:
    if not votes.isfinite().all():
        raise RuntimeError("the network's output is not finite: its weights are damaged, or the units are wrong")
    return votes.cpu().numpy()
