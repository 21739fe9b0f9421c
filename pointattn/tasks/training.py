"""From a folder of labelled files to a run folder."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import torch

from pointattn import models
from pointattn.backend import choose_device
from pointattn.data.classes import parse_classes
from pointattn.data.formats import Columns, PathLike, Paths, as_paths
from pointattn.data.shapes import holds_shapes, read_shapes
from pointattn.data.units import report_assumed_metres
from pointattn.output.files import make_writable_folder
from pointattn.tasks.problems import Problem, scene_problem, shape_problem
from pointattn.tasks.recipes import Recipe, check_range, choose_recipe, count_steps
from pointattn.tasks.run import CHECKPOINT, FILES, WEIGHTS, Run, RunConfig, load_run, save_weights

MAX_PARAMETERS = 10**9
LOCK = ".lock"


def train(
    data: Paths,
    out: PathLike,
    *,
    model: str = "3dlst",
    classes: str | Mapping[str, int | Sequence[int]] | None = None,
    recipe: str | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    points: int | None = None,
    learning_rate: float | None = None,
    options: Mapping[str, Any] | None = None,
    fields: Sequence[str] | None = None,
    units: str | None = None,
    columns: Columns | None = None,
    density: float | None = None,
    validation: float = 0.1,
    device: str = "auto",
    devices: int = 1,
    seed: int = 0,
) -> Run:
    """Train a network, or resume the same training where it stopped.

    Args:
        data: labelled scenes (files, or folders of them), or a shape data set.
        out: the run folder.
        classes: for scenes, "ground=2,vegetation=3+4+5" or such a mapping. By default each code is a class,
            except those that mean noise in LAS.
        recipe: "small" (the default on a CPU), "full" (on a GPU), or the theses' "lu" and "tang".
        steps, epochs, batch_size, points, learning_rate: replace the recipe's. The batch size is per device.
        options: for `models.create`, such as {"hard": True}.
        fields: among "returns", "intensity", "colour" and "normals". By default, those that every file has.
        units, columns: as for `predict`.
        density: denser scenes are thinned to this many points per square metre. By default, at most 30.
        validation: the share to hold out, from 0 to 0.5.
        devices: how many GPUs, or CPU processes, train together.
    """
    paths, out, target = as_paths(data), Path(out), choose_device(device)
    parsed = None if classes is None else parse_classes(classes)
    check_range("validation", validation, 0, 0.5)
    check_range("seed", seed, 0, 2**32 - 1)
    check_range("density", 1 if density is None else density, 0.01, 1_000_000)
    check_range("devices", devices, 1, torch.cuda.device_count() - (target.index or 0) if target.type == "cuda" else 64)
    shapes = read_shapes(paths, "train") if any(map(holds_shapes, paths)) else None
    if shapes and (classes or units or columns or density):
        raise ValueError("classes, units, columns and density are for scenes, and this is a shape data set")
    task = shapes.task if shapes else "segmentation"
    name = recipe or ("full" if target.type == "cuda" else "small")
    changes = {"steps": steps, "epochs": epochs, "batch_size": batch_size, "points": points}
    robust = not shapes and _is_robust(out)
    plan = choose_recipe(name, model, task, dict(options or {}), robust, learning_rate=learning_rate, **changes)

    sampling: dict[str, Any] = {"points": plan.points, "validation": validation, "seed": seed}
    settings: dict[str, Any] = {"validation": validation, "seed": seed, "devices": devices}
    if shapes:
        problem = shape_problem(shapes, fields, plan.balanced, **sampling)
    else:
        settings["robust"] = robust
        problem = scene_problem(paths, parsed, fields, units, density, columns=columns, robust=robust, **sampling)
    plan = replace(plan, points=problem.samples.points, steps=count_steps(plan, problem.samples.per_epoch, devices))
    config = _configure(model, task, problem, plan, **settings)
    with _claim_folder(out, config), torch.random.fork_rng(devices=[]):
        if (out / WEIGHTS).exists():
            _say(f"{out} already holds this training, finished.")
            return load_run(out, device)

        from pointattn.tasks.loop import fit  # Lightning takes seconds to import, and only training needs it

        torch.manual_seed(seed)
        network = models.from_dict(config.network)
        if recipe is None and name == "small":
            _say("Training on the CPU, so at a smaller size: --recipe full gives the size that a GPU trains.")
        report_assumed_metres(problem.unitless)
        _say(_describe(model, network, config, plan))
        fit(network, problem.samples, config, plan, out, target)
        save_weights(network, out)
        (out / CHECKPOINT).unlink()
        return load_run(out, device)


def _is_robust(out: Path) -> bool:
    """New trainings are. One that an earlier release began goes on with the inputs that it had."""
    return RunConfig.load(out).training.get("robust", False) if _holds_weights(out) else True


def _holds_weights(out: Path) -> bool:
    return any((out / name).exists() for name in (WEIGHTS, CHECKPOINT))


def _configure(model: str, task: str, problem: Problem, plan: Recipe, **settings: Any) -> RunConfig:
    if unknown := plan.options.keys() - models.options(model).keys():
        raise ValueError(f"{model} has the options {', '.join(models.options(model))}; got {', '.join(unknown)}")
    with torch.device("meta"):  # a mistyped width is refused before it takes memory
        network = models.create(model, task=task, num_classes=len(problem.classes), **problem.options | plan.options)
    check_range("the number of parameters", sum(map(torch.numel, network.parameters())), 1, MAX_PARAMETERS)
    recipe = {name: value for name, value in asdict(plan).items() if name not in ("options", "points", "epochs")}
    return RunConfig(
        task,
        json.loads(json.dumps(network.config.to_dict())),
        problem.classes,
        problem.fields,
        plan.points,
        {**recipe, **settings, "data_checksum": problem.checksum},
        problem.density,
        problem.category_parts,
    )


@contextmanager
def _claim_folder(out: Path, config: RunConfig) -> Iterator[None]:
    """Start a run in `out` or find this one there, and keep other trainings out meanwhile."""
    lock = make_writable_folder(out) / LOCK
    try:
        held = filelock.FileLock(lock).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another training is running in {out}: choose another --out") from None
    try:
        with held:
            _check_same_training(out, config)
            if not _holds_weights(out):
                config.save(out)
            yield
    finally:
        lock.unlink(missing_ok=True)


def _check_same_training(out: Path, config: RunConfig) -> None:
    """Nothing that cost time to make is overwritten."""
    if any((out / name).exists() for name in FILES):
        before, now = (_settings(each) for each in (RunConfig.load(out), config))
        changed = [name for name in now if before.get(name) != now[name]]
        if changed and _holds_weights(out):
            raise ValueError(
                f"{out} holds another training, whose {changed[0]} is {before.get(changed[0])} and not "
                f"{now[changed[0]]}. Choose another --out, or delete that folder"
            )


def _settings(config: RunConfig) -> dict[str, Any]:
    flat: dict[str, Any] = asdict(config) | {"classes": list(config.classes.items())}
    network, training = flat.pop("network"), flat.pop("training")
    return flat | training | {"robust": training.get("robust", False)} | network


def _describe(model: str, network: torch.nn.Module, config: RunConfig, plan: Recipe) -> str:
    options = "".join(f", {name} {value}" for name, value in plan.options.items())
    return (
        f"{model}{options}: {sum(map(torch.numel, network.parameters())):,} parameters, {len(config.classes)} classes, "
        f"inputs {', '.join(['geometry', *config.fields])}. {plan.steps:,} steps of {plan.batch_size} x "
        f"{plan.points:,} points."
    )


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
