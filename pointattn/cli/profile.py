"""`pointattn profile` and `pointattn plot`."""

import math
import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from pointattn.cli.console import console

DEFAULT_FOLDER = Path("pointattn-profile")
TARGET_MINUTES = {"cpu": 6, "cuda": 8}
# The default run. On a CPU it always completes its summary, and only leaves out other sizes when it is late.
GPU_MINUTES, CPU_HURRY_SECONDS = 5, 50


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, **settings)


def _what(text: str, *names: str, **settings: Any) -> Any:
    return _option("What to measure (lists take commas)", text, *names, **settings)


def _size(text: str, *names: str, **settings: Any) -> Any:
    return _option("Sizes (each workload has defaults for a CPU and for a GPU)", text, *names, **settings)


def _how(text: str, **settings: Any) -> Any:
    return _option("How to run", text, **settings)


Names = list[str] | None


def profile(
    operators: Annotated[
        Names,
        _what(
            "Such as point, point-bias, cross, wca, channel, pool-soft, pool-hard, unpool, offset, fps or knn; "
            "or a group: attention, modules, geometry, layers, networks. By default, each attention operator, "
            "fps and knn.",
            "--operators",
            "--operator",
            metavar="NAMES",
        ),
    ] = None,
    modules: Annotated[bool, _what("The attention modules, with their projections.", "--modules")] = False,
    model: Annotated[Names, _what("Whole networks, such as 3dlst, dtaformer-s or 3dgtn.", metavar="NAMES")] = None,
    targets: Annotated[bool, _what("The table of speed and memory targets, each met or missed.", "--targets")] = False,
    rivals: Annotated[
        Names,
        _what(
            "eager, compile, sdpa, flex, all or none. By default all that apply, on a CPU without the compiled ones.",
            metavar="NAMES",
        ),
    ] = None,
    sizes: Annotated[Names, _size("Points in a cloud, such as 1024,4096.", metavar="COUNTS")] = None,
    batch: Annotated[int | None, _size("Clouds.")] = None,
    heads: Annotated[int | None, _size("Heads.")] = None,
    width: Annotated[int | None, _size("Channels in a head, or of the features in geometry.")] = None,
    queries: Annotated[int | None, _size("Queries or supertokens of a cloud.", "--queries", "--tokens")] = None,
    neighbors: Annotated[int | None, _size("Neighbours of a query.")] = None,
    dtype: Annotated[Names, _size("float32 (on a CPU), bfloat16 (on a GPU) or float16.", metavar="NAMES")] = None,
    packed: Annotated[bool, _size("Packed clouds of 0.5 to 1.5 times each size.", "--packed")] = False,
    cloud: Annotated[Path | None, _size("A point-cloud file to take coordinates from.", metavar="FILE")] = None,
    out: Annotated[Path | None, _how(f"By default a new folder in {DEFAULT_FOLDER}.", metavar="FOLDER")] = None,
    device: Annotated[str | None, _how("cpu, cuda or cuda:INDEX. By default a GPU if there is one.")] = None,
    threads: Annotated[int | None, _how("CPU threads for every contender. By default PyTorch's number.", min=1)] = None,
    jobs: Annotated[int | None, _how("Processes that compile side by side.", min=1, max=64)] = None,
    memory: Annotated[float | None, _how("Main memory for each process, in GB.", min=0.5, max=1e6)] = None,
    minutes: Annotated[
        float | None,
        _how(
            f"Time limit. For --targets it is {TARGET_MINUTES['cpu']} on a CPU and {TARGET_MINUTES['cuda']} on a GPU.",
            min=0.1,
            max=1e6,
        ),
    ] = None,
    resume: Annotated[
        Path | None, _how("The folder of an earlier --targets, to measure what it left open.", metavar="FOLDER")
    ] = None,
) -> None:
    """Time the operators against their rivals, and write tables and charts of latency and memory against N."""
    from pointattn.backend import choose_device
    from pointattn.profiling import goals, report, sweep
    from pointattn.profiling.results import FAILED, NOT_MEASURED
    from pointattn.profiling.runner import Limits
    from pointattn.profiling.targets import targets_for
    from pointattn.profiling.trial import is_ours
    from pointattn.profiling.workloads import NETWORKS

    if os.name != "posix":
        raise RuntimeError("pointattn profile needs Linux or macOS; on Windows, run it in WSL")
    if math.isnan((minutes or 0) + (memory or 0)):
        raise ValueError("--minutes and --memory must be numbers; got nan")
    place = choose_device(device)
    if unknown := [name for name in _split(model) if name not in NETWORKS]:
        raise ValueError(f"there is no model {unknown[0]!r}; choose from {', '.join(NETWORKS)}")
    workloads = sweep.choose_workloads([*_split(operators), *["modules"] * modules, *_split(model)])
    shape = {"batch": batch, "heads": heads, "width": width, "queries": queries, "neighbors": neighbors}
    is_customized = sizes or dtype or rivals or packed or any(size is not None for size in shape.values())
    limits = Limits.of(place, jobs, threads)
    if memory:
        limits = replace(limits, memory_bytes=int(memory * 1e9))
    results = report.begin(place, limits.threads, cloud, resume)
    table = []
    if targets or resume:
        if is_customized:
            raise ValueError("--targets has its own sizes, dtypes and rivals; only the operators can be chosen")
        every = targets_for(place)
        chosen = [each for each in every if not workloads or each.trial.case.workload in workloads]
        if not chosen:
            raise ValueError(f"there is no target for {', '.join(workloads)} on {place.type}")
        kept = {each.trial for each in results.measurements}
        table = [each for each in every if each in chosen or each.trial in kept]
        stages = goals.unfinished(chosen, results)
        minutes = minutes or TARGET_MINUTES[place.type]
    else:
        names = workloads or sweep.DEFAULT_WORKLOADS
        stages = [sweep.plan(names, place, _counts(sizes), _split(dtype), _split(rivals), packed, **shape)]
        if not (workloads or is_customized):
            stages = sweep.largest_first(stages[0])
            if place.type == "cuda":
                minutes = minutes or GPU_MINUTES
            elif not minutes:
                limits = replace(limits, hurry_seconds=CPU_HURRY_SECONDS)
    limits = replace(limits, total_seconds=60 * (minutes or math.inf))

    folder = out or resume or DEFAULT_FOLDER / f"{datetime.now():%Y-%m-%d-%H%M%S}"

    def save() -> None:
        results.verdicts = goals.judge(table, results)
        report.save(results, folder)

    screen = console()
    parent = out or resume or DEFAULT_FOLDER
    report.collect(results, stages, place, limits, cloud, parent, screen, save if table else lambda: None)
    if not results.measurements:
        raise KeyboardInterrupt("nothing had been measured yet")
    save()
    try:
        report.present(results, folder, screen)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"the figures are kept; pointattn plot {folder} draws them") from None
    if any(verdict.outcome == NOT_MEASURED for verdict in results.verdicts):
        screen.print(f"To measure the rest, repeat the command with --resume {folder}", markup=False, soft_wrap=True)
    if results.interrupted:
        raise KeyboardInterrupt(f"{len(results.measurements)} trials are kept in {folder}")
    if failed := [each for each in results.measurements if each.status == FAILED and is_ours(each.contender)]:
        raise RuntimeError(
            f"pointattn failed in {len(failed)} trials, first {failed[0].case.workload}: {failed[0].note}"
        )
    if not any(each.median_ms for each in results.measurements):
        raise RuntimeError(f"nothing could be measured: {results.measurements[0].status}")


def plot(
    results: Annotated[Path, typer.Argument(help="A results.json from pointattn profile, or its folder.")],
    out: Annotated[Path | None, typer.Option(help="By default the folder of the results.", metavar="FOLDER")] = None,
) -> None:
    """Draw the charts and tables of an earlier profile again."""
    from pointattn.profiling import report
    from pointattn.profiling.results import read_json

    path = results / "results.json" if results.is_dir() else results
    report.present(read_json(path), out or path.parent, console())


def _split(lists: Names) -> list[str]:
    return [name for each in lists or [] for name in each.lower().replace(",", " ").split()]


def _counts(lists: Names) -> list[int]:
    for text in _split(lists):
        if not text.isdecimal() or (text.startswith("0") and len(text) > 1):
            raise ValueError(f"--sizes takes whole numbers between commas, such as 1024,4096; got {text!r}")
    return [int(text) for text in _split(lists)]
