"""How large a network to train, for how long, and with which optimizer."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler, OneCycleLR

from pointattn.data.blocks import MIN_POINTS

RECIPES = ("small", "full", "lu", "tang")
MAX_BATCH_POINTS = 2**22
MAX_STEPS = 10_000_000

# Sizes and steps that two CPU cores get through in under 20 minutes.
SMALL_NETWORKS: dict[str, tuple[dict[str, Any], int]] = {
    "3dgtn": ({"width": 16, "edge_layers": 1}, 700),
    "dtaformer-s": ({"width": 32, "tokens": (64, 64)}, 1400),
    "dtaformer-l": ({"width": 64, "tokens": (64, 64)}, 900),
    "3dlst": ({"width": 32, "tokens": (64, 64)}, 1600),
    "sca": ({"width": 32}, 1600),
    "scaa": ({"width": 32}, 1600),
    "ptv3": (
        {"depths": (1, 1, 1, 1), "multipliers": (1, 2, 2, 3), "decoder_depth": 1, "attention_from": 3, "mlp_ratio": 2},
        1400,
    ),
}
# Point Transformer V3's voxels, in units of radius / sqrt(points). Points on a disc lie 1.8 of these apart.
VOXEL_SIZES = {"classification": 2.0, "part_segmentation": 2.0, "segmentation": 3.0}
# Blocks that imitate flight strips are harder, and without more steps they would cost accuracy on clean tiles.
STRIP_STEPS = 1.5


@dataclass(frozen=True)
class Recipe:
    """The settings of a training.

    Attributes:
        frozen_share: the last share of the steps, in which BatchNorm keeps its statistics as it will in prediction.
            A few blocks can be all forest or all roof, and their own statistics hide just that.
        balanced: whether an epoch holds the shapes of rare categories more than once.
        epochs: the length of training where `steps` is None.
        options: for `models.create`.
    """

    points: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    optimizer: str = "adamw"
    max_gradient_norm: float | None = 0.5
    frozen_share: float = 0.0
    balanced: bool = True
    steps: int | None = None
    epochs: int | None = None
    options: dict[str, Any] = field(default_factory=dict)


def choose_recipe(name: str, model: str, task: str, options: dict[str, Any], strips: bool, **changes: Any) -> Recipe:
    """A named recipe for a model and task, with those of the user's changes that are not None."""
    if name not in RECIPES:
        raise ValueError(f"recipe must be one of {', '.join(RECIPES)}; got {name!r}")
    if model not in SMALL_NETWORKS:
        raise ValueError(f"model must be one of {', '.join(SMALL_NETWORKS)}; got {model!r}")
    changes = {key: value for key, value in changes.items() if value is not None}
    if "epochs" in changes:
        if "steps" in changes:
            raise ValueError("give steps or epochs, not both")
        changes["steps"] = None
    base = _named_recipe(name, model, task)
    if strips and name == "small" and base.steps:
        base = replace(base, steps=round(base.steps * STRIP_STEPS))
    recipe = replace(base, options=base.options | options, **changes)
    # BatchNorm over whole shapes needs two of them.
    check_range("batch size", recipe.batch_size, 1 if task == "segmentation" else 2, MAX_BATCH_POINTS // MIN_POINTS)
    check_range("points", recipe.points, MIN_POINTS, MAX_BATCH_POINTS // recipe.batch_size)
    check_range("learning rate", recipe.learning_rate, 1e-8, 10)
    for length in {"steps", "epochs"} & changes.keys():
        if changes[length] is not None:
            check_range(length, changes[length], 1, MAX_STEPS)
    if model == "ptv3":
        voxel_size = round(VOXEL_SIZES[task] / math.sqrt(recipe.points), 4)
        recipe = replace(recipe, options={"voxel_size": voxel_size} | recipe.options)
    return recipe


def count_steps(recipe: Recipe, samples_per_epoch: int, devices: int) -> int:
    steps = recipe.steps or math.ceil((recipe.epochs or 1) * samples_per_epoch / (recipe.batch_size * devices))
    check_range("steps", steps, 1, MAX_STEPS)
    return steps


def make_optimizer(network: torch.nn.Module, recipe: Recipe, steps: int) -> tuple[torch.optim.Optimizer, LRScheduler]:
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(network.parameters(), rate, momentum=0.9, weight_decay=decay)
        return sgd, CosineAnnealingLR(sgd, steps)
    adamw = torch.optim.AdamW(network.parameters(), rate, weight_decay=decay, fused=True)
    # Its warm-up divides by zero unless it spans more than one step.
    return adamw, OneCycleLR(adamw, rate, total_steps=max(steps, 20), pct_start=0.1)


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}; got {value:,}")


def _named_recipe(name: str, model: str, task: str) -> Recipe:
    points, epochs = {"classification": (1024, 250), "part_segmentation": (2048, 300), "segmentation": (4096, 500)}[
        task
    ]
    scenes = task == "segmentation"
    thesis: dict[str, Any] = {"optimizer": "sgd", "max_gradient_norm": None, "balanced": False}
    if name == "lu":
        return Recipe(points, 16, 0.01, 1e-4, epochs=epochs, **thesis)
    if name == "tang":
        return Recipe(points, 8, 0.001, 8e-4, epochs=250, **thesis)
    if name == "full":
        shapes = Recipe(points, 32, 3e-3, 0.05, steps=10_000)
        return replace(shapes, batch_size=16, steps=4000, frozen_share=0.5) if scenes else shapes
    options, steps = SMALL_NETWORKS[model]
    shapes = Recipe(512, 32, 8e-3, 0.02, steps=steps, options=options)
    return replace(shapes, points=points, batch_size=4, frozen_share=0.5) if scenes else shapes
