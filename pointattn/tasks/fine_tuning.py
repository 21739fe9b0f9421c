"""Starting a training from the weights of a finished run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from pointattn import models
from pointattn.data.classes import Classes
from pointattn.tasks.recipes import Recipe
from pointattn.tasks.run import Run, RunConfig

# The shares of a recipe's steps and learning rate that fine-tuning takes by default.
STEP_SHARE, RATE_SHARE = 0.25, 0.25


def model_name(base: Run) -> str:
    """The name of a run's network, under which the recipes know it."""
    return next(name for name in models.NAMES if name.startswith(base.config.network["architecture"]))


def adapt_recipe(plan: Recipe, base: Run, options: Mapping[str, Any], changes: Mapping[str, Any]) -> Recipe:
    """A recipe for going on from `base`: its network and block size, in a shorter training.

    Args:
        plan: the recipe for training such a network from the start.
        base: the run to start from.
        options: the user's options for the network.
        changes: the user's changes to the recipe, which stay as they are. None stands for no change.
    """
    known = models.options(model_name(base))
    defaults: dict[str, Any] = {
        "points": base.config.points,
        "steps": plan.steps and round(plan.steps * STEP_SHARE),
        "epochs": plan.epochs and round(plan.epochs * STEP_SHARE),
    }
    return replace(
        plan,
        options={name: value for name, value in base.config.network.items() if name in known} | dict(options),
        # A network that has learnt with frozen statistics would lose what it knows if they moved again.
        frozen_share=1.0 if plan.frozen_share else 0.0,
        **{name: value for name, value in defaults.items() if changes[name] is None},
    )


def default_rate(plan: Recipe, base: Run, classes: Classes) -> float:
    """A gentle learning rate keeps what the run knows, but would be slow to tell new classes apart."""
    return plan.learning_rate * (RATE_SHARE if classes.keys() <= base.config.classes.keys() else 1)


def check_same_weights(base: Run, options: Mapping[str, Any]) -> None:
    """Raise if an option would add, remove or resize weights of the run's network."""
    for name, value in options.items():
        if _shapes(base.config.network | {name: value}) != _shapes(base.config.network):
            raise ValueError(f"fine-tuning keeps the size of the network, so its option {name} cannot change")


def copy_weights(base: Run, network: torch.nn.Module, config: RunConfig) -> None:
    """Give a new network the weights of `base`. Only those for classes or categories that it lacks stay random."""
    old, settings = base.network.state_dict(), base.config.network
    wider = _shapes(settings | {"num_classes": settings["num_classes"] + 1})
    sources = _matching_classes(config.classes, base.config.classes, by_code=config.task == "segmentation")
    for name, weight in network.state_dict().items():
        if wider[name] != old[name].shape:  # the last layer, which has a row for each class
            weight[list(sources)] = old[name][list(sources.values())]
        elif weight.shape == old[name].shape:
            weight.copy_(old[name])


def _matching_classes(new: Classes, old: Classes, by_code: bool) -> dict[int, int]:
    """For each new class that has one, the old class with its name or, failing that, with one of its codes."""
    by_name = {name: label for label, name in enumerate(old)}
    holders = {code: label for label, codes in enumerate(old.values()) for code in codes} if by_code else {}
    matches = {}
    for label, (name, codes) in enumerate(new.items()):
        if found := [by_name[name]] if name in by_name else [holders[code] for code in codes if code in holders]:
            matches[label] = found[0]
    return matches


def _shapes(settings: dict[str, Any]) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in models.from_dict(settings).state_dict().items()}
