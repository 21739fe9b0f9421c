"""From a folder of labelled files to a run folder."""

import json
import shutil
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import filelock
import torch

from pointattn import models
from pointattn.backend import choose_device
from pointattn.data.classes import parse_classes
from pointattn.data.formats import Columns, PathLike, Paths, as_paths
from pointattn.data.scene import FIELD_COLUMNS
from pointattn.data.shapes import holds_shapes, read_shapes
from pointattn.data.units import report_assumed_metres
from pointattn.output.files import make_writable_folder
from pointattn.tasks import fine_tuning
from pointattn.tasks.launch import Launch, find_launch
from pointattn.tasks.preparation import Preparation
from pointattn.tasks.problems import Problem, check_fields, scene_problem, shape_problem
from pointattn.tasks.recipes import Recipe, check_range, choose_recipe, count_steps
from pointattn.tasks.run import CHECKPOINT, FILES, PREPARED_TILES, WEIGHTS, Run, RunConfig, load_run, save_weights

DEFAULT_MODEL = "3dlst"
MAX_DENSITY = 30.0
MAX_PARAMETERS = 10**9
LOCK = ".lock"


def train(
    data: Paths,
    out: PathLike,
    *,
    model: str | None = None,
    from_run: PathLike | None = None,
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

    Under torchrun or SLURM's srun, every process calls this with the same arguments, and they train together.

    Args:
        data: labelled scenes (files, or folders of them), or a shape data set.
        out: the run folder. While training lasts, it also holds the prepared tiles, about 50 bytes a point.
        model: one of `models.NAMES`. The default is "3dlst".
        from_run: a run to fine-tune, or "airborne". The new run keeps its network and fields, and by default its
            classes, points and density. It takes a quarter of the recipe's steps, and of its learning rate too
            unless there is a new class.
        classes: for scenes, "ground=2,vegetation=3+4+5" or such a mapping. By default each code is a class,
            except those that mean noise in LAS.
        recipe: "small" (the default on a CPU), "full" (the default on a GPU), or the theses' "lu" and "tang".
        steps: the length of the training, in place of the recipe's.
        epochs: the length in passes over the data, in place of `steps`.
        batch_size: the blocks or shapes in a step on each device, in place of the recipe's.
        points: the points in a block or shape, in place of the recipe's.
        learning_rate: the peak learning rate, in place of the recipe's.
        options: the network's options for `models.create`, such as {"hard": True}.
        fields: among "returns", "intensity", "colour" and "normals". By default, those that every file has.
        units: "metres", "feet", "centimetres", "millimetres" or "degrees", in place of the unit that a file names.
        columns: the names of a text file's columns, such as "id,x,y,z,label".
        density: denser scenes are thinned to this many points per square metre. By default, at most 30.
        validation: the share to hold out, from 0 to 0.5.
        device: "auto", "cpu", "cuda" or "cuda:N".
        devices: how many GPUs, or CPU processes, of this machine train together. A launcher decides this itself.
        seed: seeds the weights and the samples.

    Returns:
        The finished run.
    """
    paths, out, target, launch = as_paths(data), Path(out), choose_device(device), find_launch()
    parsed = None if classes is None else parse_classes(classes)
    check_range("validation", validation, 0, 0.5)
    check_range("seed", seed, 0, 2**32 - 1)
    check_range("density", 1 if density is None else density, 0.01, 1_000_000)
    processes = _count_processes(devices, target, launch)
    shapes = read_shapes(paths, "train") if any(map(holds_shapes, paths)) else None
    if shapes and (classes or units or columns or density):
        raise ValueError("classes, units, columns and density are for scenes, and this is a shape data set")
    task, options = shapes.task if shapes else "segmentation", dict(options or {})
    base = None if from_run is None else _load_base(from_run, out, task, model, fields)
    model = fine_tuning.model_name(base) if base else model or DEFAULT_MODEL

    with _claim_folder(out, launch):
        earlier, finished = _earlier_training(out), (out / WEIGHTS).exists()
        # A training that version 0.1 began goes on with the inputs that it had.
        robust = not shapes and (earlier is None or earlier.training.get("robust", False))
        name = recipe or ("full" if target.type == "cuda" else "small")
        changes: dict[str, Any] = {"steps": steps, "epochs": epochs, "points": points, "learning_rate": learning_rate}
        plan = choose_recipe(name, model, task, options, robust, batch_size=batch_size, **changes)
        settings: dict[str, Any] = {"validation": validation, "seed": seed, "devices": processes}
        if unknown := options.keys() - models.options(model).keys():
            raise ValueError(f"{model} has the options {', '.join(models.options(model))}; got {', '.join(unknown)}")
        if base:
            fine_tuning.check_same_weights(base, options)
            plan, fields = fine_tuning.adapt_recipe(plan, base, options, changes), base.config.fields
            settings["start_checksum"] = zlib.crc32((base.folder / WEIGHTS).read_bytes())

        if shapes:
            problem = shape_problem(shapes, fields, plan.balanced, points=plan.points, validation=validation, seed=seed)
        else:
            settings["robust"] = robust
            how = Preparation(
                classes=parsed or (base.config.classes if base else None),
                fields=check_fields(fields, list(FIELD_COLUMNS)),
                units=units,
                columns=columns,
                robust=robust,
                points=plan.points,
                density=density or (base.config.density if base else MAX_DENSITY),
                validation=validation,
            )
            problem = scene_problem(
                paths,
                how,
                out / PREPARED_TILES,
                fields="fixed" if base else "shared" if fields is None else "required",
                exact_density=density is not None,
                seed=seed,
                store=not finished,
            )
            if earlier:  # it is measured on samples, which need not be the same in every version
                problem.options["extent"] = earlier.network.get("extent")
        plan = replace(
            plan, points=problem.samples.points, steps=count_steps(plan, problem.samples.per_epoch, processes)
        )
        if base and learning_rate is None:
            plan = replace(plan, learning_rate=fine_tuning.default_rate(plan, base, problem.classes))
        config = _configure(model, task, problem, plan, **settings)
        if earlier:
            _check_same_training(out, earlier, config)
        elif launch.rank == 0:
            config.save(out)

        if finished:
            _say(f"{out} already holds this training, finished.")
            (out / CHECKPOINT).unlink(missing_ok=True)  # a kill may have come just after the weights were saved
        else:
            if recipe is None and name == "small" and not base:
                _say("Training on the CPU, so at a smaller size: --recipe full gives the size that a GPU trains.")
            report_assumed_metres(problem.unitless if launch.rank == 0 else [])
            _fit_network(model, problem, config, plan, base, out, target, launch)
    if launch.launcher and not finished:
        torch.distributed.barrier()  # the other ranks must not load the run before rank 0 has saved it
    own_gpu = launch.launcher and target.type == "cuda"
    return load_run(out, f"cuda:{(target.index or 0) + launch.local_rank}" if own_gpu else device)


def _fit_network(
    model: str,
    problem: Problem,
    config: RunConfig,
    plan: Recipe,
    base: Run | None,
    out: Path,
    device: torch.device,
    launch: Launch,
) -> None:
    from pointattn.tasks.loop import fit  # Lightning takes seconds to import, and only training needs it

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.training["seed"])
        network = models.from_dict(config.network)
        if base:
            fine_tuning.copy_weights(base, network, config)
        _say(_describe(model, network, config, plan, base))
        fit(network, problem.samples, config, plan, out, device, launch)
    if launch.rank == 0:
        save_weights(network, out)
        (out / CHECKPOINT).unlink()


def _count_processes(devices: int, device: torch.device, launch: Launch) -> int:
    """The number of processes that train together, on all machines."""
    local = launch.world_size // launch.nodes if launch.launcher else devices
    if devices not in (1, local):
        raise ValueError(f"{launch.launcher} starts {local} of the processes on each machine, so leave out --devices")
    check_range("devices", local, 1, torch.cuda.device_count() - (device.index or 0) if device.type == "cuda" else 64)
    return launch.world_size if launch.launcher else devices


def _load_base(run: PathLike, out: Path, task: str, model: str | None, fields: Sequence[str] | None) -> Run:
    base = load_run(run, "cpu")
    config = base.config
    if out.resolve() in (Path(run).resolve(), base.folder.resolve()):
        raise ValueError(f"fine-tuning writes a new run, so --out must be another folder than {out}")
    if config.task != task:
        raise ValueError(f"{base.folder} was trained for {config.task}, and this data is for {task}")
    if model is not None and not model.startswith(config.network["architecture"]):
        raise ValueError(f"fine-tuning keeps the run's network, {config.network['architecture']}: leave out --model")
    if fields is not None and check_fields(fields, [*FIELD_COLUMNS, "normals"]) != config.fields:
        raise ValueError(f"fine-tuning keeps the run's fields, {','.join(config.fields) or 'none'}: leave out --fields")
    return base


def _earlier_training(out: Path) -> RunConfig | None:
    """The training whose weights or checkpoint a folder holds. Another program's files there raise an error."""
    config = RunConfig.load(out) if any((out / name).exists() for name in FILES) else None
    return config if any((out / name).exists() for name in (WEIGHTS, CHECKPOINT)) else None


def _configure(model: str, task: Any, problem: Problem, plan: Recipe, **settings: Any) -> RunConfig:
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
def _claim_folder(out: Path, launch: Launch) -> Iterator[None]:
    """Keep other trainings out of `out`, and afterwards remove what is of no more use. Rank 0 does this for all."""
    if launch.rank > 0:
        yield
        return
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    lock = make_writable_folder(out) / LOCK
    try:
        held = filelock.FileLock(lock).acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"another training is running in {out}: choose another --out") from None
    interrupted = False
    try:
        with held:
            try:
                yield
            except KeyboardInterrupt:
                interrupted = True
                raise
            finally:
                if not (interrupted or (out / CHECKPOINT).exists()):  # otherwise the repeated command needs them
                    shutil.rmtree(out / PREPARED_TILES, ignore_errors=True)
    finally:
        lock.unlink(missing_ok=True)
        with suppress(OSError):  # only empty folders go, which a refused training would leave behind
            for folder in created:
                folder.rmdir()


def _check_same_training(out: Path, earlier: RunConfig, config: RunConfig) -> None:
    """Nothing that cost time to make is overwritten."""
    before, now = _settings(earlier), _settings(config)
    if changed := [name for name in now if before.get(name) != now[name]]:
        raise ValueError(
            f"{out} holds another training, whose {changed[0]} is {before.get(changed[0])} and not "
            f"{now[changed[0]]}. Choose another --out, or delete that folder"
        )


def _settings(config: RunConfig) -> dict[str, Any]:
    flat: dict[str, Any] = asdict(config) | {"classes": list(config.classes.items())}
    network, training = flat.pop("network"), flat.pop("training")
    return flat | training | {name: training.get(name, False) for name in ("robust", "start_checksum")} | network


def _describe(model: str, network: torch.nn.Module, config: RunConfig, plan: Recipe, base: Run | None) -> str:
    options = "".join(f", {name} {value}" for name, value in plan.options.items())
    start = f"Fine-tuning {base.folder.name}" if base else f"{model}{options}"
    return (
        f"{start}: {sum(map(torch.numel, network.parameters())):,} parameters, {len(config.classes)} classes, "
        f"inputs {', '.join(['geometry', *config.fields])}. {plan.steps:,} steps of {plan.batch_size} x "
        f"{plan.points:,} points."
    )


def _say(message: str) -> None:
    if find_launch().rank == 0:
        print(message, file=sys.stderr, flush=True)
