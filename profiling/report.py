"""A whole run, and the files that it leaves."""

import shlex
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pointattn.output.files import atomic_path, make_writable_folder
from pointattn.profiling import charts, coordinates, machine, tables
from pointattn.profiling.results import Results, read_json, write_csv, write_json
from pointattn.profiling.runner import Limits, Runner
from pointattn.profiling.trial import COLD, Contest, Site


def begin(device: torch.device, threads: int, cloud: Path | None, earlier: Path | None = None) -> Results:
    """Empty results, or those in the folder `earlier` if they were measured in the same conditions."""
    command = shlex.join(["pointattn", *sys.argv[1:]])
    source = cloud.name if cloud else "generated terrain"
    results = Results(command, f"{datetime.now():%Y-%m-%d %H:%M}", machine.describe(device, threads), source)
    if earlier is None:
        return results
    stored = read_json(earlier / "results.json")
    if not stored.verdicts:
        raise ValueError(f"{earlier} cannot be resumed: it was not made by --targets")
    then, now = ({"cloud": each.cloud} | each.machine for each in (stored, results))
    for name in now:
        if then.get(name) != now[name]:
            raise ValueError(f"{earlier} cannot be resumed: its {name} was {then.get(name)}, and is now {now[name]}")
    return stored


def collect(
    results: Results,
    stages: Sequence[Sequence[Contest]],
    device: torch.device,
    limits: Limits,
    cloud: Path | None,
    out: Path,
    console: Console,
    save: Callable[[], None] = lambda: None,
) -> None:
    """Run the contests under a progress bar. After Ctrl-C, the results hold what was measured until then.

    The cloud is read and the folder `out` is tried first, so that neither fails after the work.
    """
    trials = [trial for stage in stages for contest in stage for trial in contest]
    with tempfile.TemporaryDirectory() as scratch:
        site = Site(device, cloud and Path(scratch, "xyz.npy"))
        if cloud and site.cloud and trials:
            from pointattn.data import read_cloud

            # A pack holds clouds above its mean, and a cold start goes on to twice its size.
            largest = max(trial.case.points * (2 if trial.case.packed or trial.mode == COLD else 1) for trial in trials)
            coordinates.store_cloud(read_cloud(cloud).xyz, largest, site.cloud)
        make_writable_folder(out)
        console.print(f"Running {len(trials)} trials on {results.machine['hardware']}.", markup=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
        # Redrawing takes a core from the trial in hand, so it is rare.
        progress = Progress(*columns, console=console, refresh_per_second=2, transient=True)
        results.interrupted = True  # for whatever is saved on the way
        with suppress(KeyboardInterrupt), _terminated_as_interrupted(), progress:
            Runner(results, site, limits, progress, save).run(stages)
            results.interrupted = False


def save(results: Results, folder: Path) -> None:
    """The figures themselves, as results.json and results.csv."""
    write_json(results, folder / "results.json")
    write_csv(results, folder / "results.csv")


def present(results: Results, folder: Path, console: Console) -> None:
    """Print the summary, and write all tables as results.md beside the charts."""
    with atomic_path(folder / "results.md") as partial:
        partial.write_text(tables.markdown(results), encoding="utf-8")
    drawn = charts.draw(results, folder)
    tables.print_results(results, console)
    summary = f"Wrote the tables and {len(drawn)} chart{'s' * (len(drawn) != 1)} to {folder}"
    console.print(summary, markup=False, soft_wrap=True)


@contextmanager
def _terminated_as_interrupted() -> Iterator[None]:
    """A job scheduler's time limit keeps the results too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
