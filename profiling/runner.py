"""Runs trials: workers compile side by side, then are timed one at a time while the others rest."""

import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.progress import Progress

from pointattn.profiling import machine, measure
from pointattn.profiling.results import FAILED, NOT_RUN, OK, OUT_OF_MEMORY, TIMED_OUT, Measurement, Results
from pointattn.profiling.trial import COLD, Site, Trial, is_ours
from pointattn.profiling.worker import Job, Worker
from pointattn.profiling.workloads import NETWORKS, WORKLOADS

_BYTES_PER_JOB = 5 * 10**9  # of main memory and of GPU memory
# The share of the time limit by which each stage ends. What is left is for writing the results.
_COMPILE_SHARE, _TIMING_SHARE, _LAUNCH_SHARE = 0.6, 0.92, 0.96
# Stopping a worker loses all that it has compiled, so none starts on more when time is nearly up.
_LAST_START_SHARE = 0.5


@dataclass(frozen=True)
class Limits:
    """What a run may use.

    Attributes:
        jobs: processes that compile side by side.
        memory_bytes: main memory for each.
        trial_seconds, total_seconds: time for one trial and for the run.
    """

    jobs: int
    memory_bytes: int
    trial_seconds: float = 600
    total_seconds: float = math.inf

    @classmethod
    def of(cls, device: torch.device, jobs: int | None = None) -> "Limits":
        """As much as this machine can spare."""
        available = machine.available_bytes()
        if jobs is None and device.type == "cuda":
            room = min(available, torch.cuda.get_device_properties(device).total_memory)
            jobs = min(machine.cores() - 2, room // _BYTES_PER_JOB)
        jobs = max(jobs or 1, 1)
        # On a GPU the tensors are elsewhere, so the cap need only catch one runaway worker.
        return cls(jobs, available * 3 // 4 // (1 if device.type == "cuda" else jobs))


class Runner:
    """Adds to `results` as it goes, so that an interrupt loses only the trial in hand."""

    def __init__(self, results: Results, site: Site, limits: Limits, progress: Progress) -> None:
        self.results, self.site, self.limits, self.progress = results, site, limits, progress
        self._start = time.monotonic()
        self._environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(min(4, machine.cores()))}
        if site.device.type == "cuda":  # a worker sees only its card, so rivals that ignore devices use it too
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            index = site.device.index
            self._environment["CUDA_VISIBLE_DEVICES"] = visible[index] if visible[0] else str(index)
            self.site = replace(site, device=torch.device("cuda", 0))
        self._pool = [Worker(limits.memory_bytes, **self._environment) for _ in range(limits.jobs)]
        self._started = list(self._pool)
        self._homes: dict[Trial, Worker] = {}  # where each trial's compiled code is loaded
        self._first_calls: dict[Trial, dict[str, Any]] = {}

    def run(self, trials: Sequence[Trial]) -> None:
        timed = [trial for trial in trials if trial.mode != COLD]
        try:
            dtypes = sorted({trial.case.dtype for trial in trials})
            reached = self._ask(self._pool[0], measure.ceilings, dtypes, _COMPILE_SHARE)
            self.results.ceilings = {name: value for name, value in reached.items() if isinstance(value, float)}
            cold = [trial for trial in trials if trial.mode == COLD]
            self._side_by_side("Cold starts", cold, self._start_cold)
            if self.limits.jobs > 1:
                timed = self._compile(timed)
            for trial in self._tracked("Timing", timed):
                self.results.measurements.append(self._measure(trial))
            if self.site.device.type == "cuda":  # last, because a process launches more slowly once it is traced
                self.count_launches()
        finally:
            self._close()

    def count_launches(self) -> None:
        def count(worker: Worker) -> None:
            for measurement in measured:
                if self._homes.get(measurement.trial) is worker:
                    fields = self._ask(worker, measure.count_launches, measurement.trial, _LAUNCH_SHARE)
                    measurement.launches = fields.get("launches") or None
                    self.progress.advance(bar)

        measured = [each for each in self.results.measurements if each.median_ms]
        bar = self.progress.add_task("Counting launches", total=len(measured))
        self._on_every_worker(count)

    def _compile(self, trials: list[Trial]) -> list[Trial]:
        """Returns the trials with those last that are still to be compiled, lest they use up the others' time."""

        def warm_up(worker: Worker, trial: Trial) -> None:
            if self._left(_LAST_START_SHARE) <= 0:
                return
            self._homes[trial] = worker
            fields = self._ask(worker, measure.warm_up, trial, _COMPILE_SHARE)
            if "status" not in fields:
                self._first_calls[trial] = fields
            elif fields["status"] != OUT_OF_MEMORY:  # which may be the company's doing, and comes after compiling
                self._homes.pop(trial, None)

        compiling = [trial for trial in trials if _compiles(trial) or is_ours(trial.contender)]
        slowest_first = sorted(compiling, key=lambda trial: not (_compiles(trial) and trial.case.workload in NETWORKS))
        self._side_by_side("Compiling", slowest_first, warm_up)
        return sorted(trials, key=lambda trial: _compiles(trial) and trial not in self._homes)

    def _start_cold(self, _: Worker, trial: Trial) -> None:
        with tempfile.TemporaryDirectory() as cache:
            worker = Worker(self.limits.memory_bytes, **self._environment, TRITON_CACHE_DIR=cache)
            self._started.append(worker)
            try:
                fields = self._ask(worker, measure.start_cold, trial, _COMPILE_SHARE)
            finally:
                worker.close()
        if worker in self._started:  # otherwise the run was interrupted
            self.results.measurements.append(Measurement(trial.case, trial.contender, trial.mode, **fields))

    def _measure(self, trial: Trial) -> Measurement:
        for earlier in self.results.measurements:
            if earlier.status in (OUT_OF_MEMORY, TIMED_OUT) and _outgrows(trial, earlier.trial):
                note = f"not tried: {earlier.status} at N = {earlier.case.points:,} already"
                return Measurement(trial.case, trial.contender, trial.mode, earlier.status, note=note)
        worker = self._homes.setdefault(trial, max(self._pool, key=lambda each: each.running))
        fields = self._ask(worker, measure.measure, trial, _TIMING_SHARE) | self._first_calls.get(trial, {})
        if not math.isfinite(fields.get("error", 0)):
            fields = {"status": FAILED, "note": "the result is not finite"}
        elif "median_ms" in fields:  # what went wrong after the timing leaves a note and a gap
            fields["status"] = OK
        return Measurement(trial.case, trial.contender, trial.mode, **fields)

    def _ask(self, worker: Worker, job: Job, subject: Any, share: float) -> dict[str, Any]:
        if (left := self._left(share)) <= 0:
            return {"status": NOT_RUN, "note": "the time limit was reached"}
        fields = worker.run(job, subject, self.site, timeout=min(left, self.limits.trial_seconds))
        if not worker.running:
            for trial, home in self._homes.copy().items():
                if home is worker:
                    del self._homes[trial]
        return fields

    def _left(self, share: float) -> float:
        return self._start + share * self.limits.total_seconds - time.monotonic()

    def _tracked(self, stage: str, trials: Sequence[Trial]) -> Iterator[Trial]:
        bar = self.progress.add_task(stage, total=len(trials))
        for trial in trials:
            self.progress.update(bar, description=f"{stage} {trial.case.workload}, N = {trial.case.points:,}")
            yield trial
            self.progress.advance(bar)

    def _side_by_side(self, stage: str, trials: list[Trial], do: Callable[[Worker, Trial], None]) -> None:
        def take_turns(worker: Worker) -> None:
            while self._started:
                try:
                    trial = waiting.popleft()
                except IndexError:
                    return
                do(worker, trial)
                self.progress.advance(bar)

        if waiting := deque(trials):
            bar = self.progress.add_task(stage, total=len(trials))
            self._on_every_worker(take_turns)

    def _on_every_worker(self, do: Callable[[Worker], None]) -> None:
        with ThreadPoolExecutor(len(self._pool)) as threads:
            try:
                list(threads.map(do, self._pool))
            except BaseException:
                self._close()  # or the threads would be waited for
                raise

    def _close(self) -> None:
        started, self._started = self._started, []
        for worker in started:
            worker.close()


def _compiles(trial: Trial) -> bool:
    return WORKLOADS[trial.case.workload].contenders[trial.contender].compiled


def _outgrows(trial: Trial, other: Trial) -> bool:
    """Whether two trials differ only in that the first has more points."""
    return trial.case.points > other.case.points and replace(trial, case=trial.case.series) == replace(
        other, case=other.case.series
    )
