"""Runs trials: workers compile side by side, then take turns at being timed while the others rest."""

import math
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch
from rich.progress import Progress

from pointattn.profiling import machine, measure, turns
from pointattn.profiling.meters import Turn
from pointattn.profiling.results import FAILED, NOT_RUN, OK, OUT_OF_MEMORY, TIMED_OUT, Measurement, Results
from pointattn.profiling.trial import COLD, FIRST_CALLS, Contest, Site, Trial, is_ours
from pointattn.profiling.worker import Job, Worker
from pointattn.profiling.workloads import WORKLOADS

_BYTES_PER_JOB = {"cpu": 2 * 10**9, "cuda": 5 * 10**9}  # of main memory and of GPU memory
_MOST_CPU_JOBS = 4
# The share of the time limit by which timing and tracing end. What is left is for writing the results.
_TIMING_SHARE, _LAUNCH_SHARE = 0.92, 0.96
# The share of the time left that a stage may spend on compiling. Stopping a worker loses all that it has compiled,
# so none starts on more when that time is nearly up.
_COMPILE_SHARE, _LAST_START_SHARE = 0.7, 0.6
_OUT_OF_TIME = {"status": NOT_RUN, "note": "the time limit was reached"}


@dataclass(frozen=True)
class Limits:
    """What a run may use.

    Attributes:
        jobs: processes that compile side by side.
        memory_bytes, threads: main memory and CPU threads for each.
        trial_seconds, total_seconds: time for one trial and for the run.
        hurry_seconds: after this time, a sweep that has a figure gets no more.
    """

    jobs: int
    memory_bytes: int
    threads: int = 1
    trial_seconds: float = 600
    total_seconds: float = math.inf
    hurry_seconds: float = math.inf

    @classmethod
    def of(cls, device: torch.device, jobs: int | None = None, threads: int | None = None) -> "Limits":
        """As much as this machine can spare."""
        available, cores = machine.available_bytes(), machine.cores()
        if threads and threads > cores:
            raise ValueError(f"--threads can be at most {cores}, the cores that this process may use; got {threads}")
        room, most = available, min(cores, _MOST_CPU_JOBS)
        if device.type == "cuda":
            room, most = min(available, torch.cuda.get_device_properties(device).total_memory), cores - 2
        jobs = jobs or max(min(most, room // _BYTES_PER_JOB[device.type]), 1)
        # One worker is timed at a time, so the cap on memory need only catch one that runs away.
        return cls(jobs, available * 3 // 4, threads or min(torch.get_num_threads(), cores))


class Runner:
    """Adds to `results` and calls `save` after each contest, so that an interrupt loses only the contest in hand."""

    def __init__(
        self, results: Results, site: Site, limits: Limits, progress: Progress, save: Callable[[], None] = lambda: None
    ) -> None:
        self.results, self.site, self.limits, self.progress, self._save = results, site, limits, progress, save
        self._start = time.monotonic()
        self._end = self._start + _TIMING_SHARE * limits.total_seconds
        # On a CPU the compiler's helper processes would take cores from the other workers, and from the timing.
        helpers = min(4, machine.cores()) if site.device.type == "cuda" else 1
        self._environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(helpers)}
        self._environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(limits.threads))
        if site.device.type == "cuda":  # a worker sees only its card, so rivals that ignore devices use it too
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
            index = site.device.index
            self._environment["CUDA_VISIBLE_DEVICES"] = visible[index] if visible[0] else str(index)
            self.site = replace(site, device=torch.device("cuda", 0))
        self._pool = [Worker(limits.memory_bytes, **self._environment) for _ in range(limits.jobs)]
        self._started = list(self._pool)
        self._homes: dict[Trial, Worker] = {}  # where each trial's compiled code is loaded
        self._first_calls: dict[Trial, dict[str, Any]] = {}
        self._recording = threading.Lock()

    def run(self, stages: Sequence[Sequence[Contest]]) -> None:
        """Each stage is compiled and timed before the next begins, so the time limit costs only the last ones."""
        self._timed = self.progress.add_task("Timing", total=sum(len(contest) for each in stages for contest in each))
        try:
            for stage in stages:
                starts = [contest for contest in stage if contest[0].mode in FIRST_CALLS]
                self._side_by_side("First calls", starts, self._time_first_calls)
                timed = self._compile([contest for contest in stage if contest not in starts])
                if not self.results.ceilings:
                    self._find_ceilings(sorted({contest[0].case.dtype for each in stages for contest in each}))
                for contest in timed:
                    case = contest[0].case
                    self.progress.update(self._timed, description=f"Timing {case.workload}, N = {case.points:,}")
                    self._record(contest, self._time(contest))
            if self.site.device.type == "cuda":  # last, because a process launches more slowly once it is traced
                self._count_launches()
        finally:
            self._close()

    def _compile(self, contests: list[Contest]) -> list[Contest]:
        """Returns the contests with those last that are still to be compiled, lest they use up the others' time."""
        if self.limits.jobs == 1:
            return contests
        now = time.monotonic()
        last_start, end = (now + share * (self._end - now) for share in (_LAST_START_SHARE, _COMPILE_SHARE))

        def warm_up(worker: Worker, trials: list[Trial]) -> None:
            for trial in trials:
                if time.monotonic() >= last_start or self._is_too_late_for(trial):
                    return
                self._homes[trial] = worker
                fields = self._ask(worker, measure.warm_up, trial, end)
                if "status" in fields:  # a larger size would fare no better
                    if fields["status"] != OUT_OF_MEMORY:  # which may be the company's doing, and comes after compiling
                        self._homes.pop(trial, None)
                    return
                self._first_calls[trial] = {"first_call_ms": fields.get("first_call_ms")}

        # Trials that share our kernels go to one worker, so that no kernel is compiled twice.
        batches: dict[object, list[Trial]] = {}
        for trial in (trial for contest in contests for trial in contest):
            if _compiles(trial) or is_ours(trial.contender):
                shared = trial.case.workload, trial.case.dtype, trial.contender
                batches.setdefault(trial if _compiles(trial) else shared, []).append(trial)
        self._side_by_side("Compiling", list(batches.values()), warm_up)
        return sorted(contests, key=lambda each: any(_compiles(trial) and trial not in self._homes for trial in each))

    def _find_ceilings(self, dtypes: list[str]) -> None:
        reached = self._ask(self._any_worker(), measure.ceilings, dtypes, self._end)
        self.results.ceilings = {name: value for name, value in reached.items() if isinstance(value, float)}

    def _time_first_calls(self, _: Worker, contest: Contest) -> None:
        """Each trial gets a new process. They share a kernel cache, which the first finds empty."""
        found = []
        with tempfile.TemporaryDirectory() as cache:
            for trial in contest:
                if not self._started:  # the run was interrupted
                    return
                caches = dict.fromkeys(measure.KERNEL_CACHES, cache)
                worker = Worker(self.limits.memory_bytes, **self._environment, **caches)
                self._started.append(worker)
                try:
                    job = measure.start_cold if trial.mode == COLD else measure.warm_up
                    found.append(self._ask(worker, job, trial, self._end))
                finally:
                    worker.close()
        if worker in self._started:
            self._record(contest, found)

    def _time(self, contest: Contest) -> list[dict[str, Any]]:
        """The fields of each trial's measurement."""

        def take_turn(trial: Trial) -> Turn | None:
            return self._ask(self._home_of(trial), measure.take_turn, trial, self._end).get("turn")

        started = time.monotonic()
        if self._is_too_late_for(contest[0]):
            return [_OUT_OF_TIME] * len(contest)
        found = {trial: self._first_turn(trial) for trial in contest}
        taken = {trial: [fields.pop("turn")] for trial, fields in found.items() if "turn" in fields}
        turns.alternate(taken, take_turn, started)
        for trial in taken:
            fields = found[trial]
            # What went wrong after the timing leaves a note and a gap.
            fields |= {"status": OK} | turns.figures(taken[trial]) | self._first_calls.get(trial, {})
            for rate, work, unit in (("gb_per_s", "moved_bytes", 1e6), ("tflop_per_s", "flops", 1e9)):
                amount = fields.pop(work, None)
                fields[rate] = amount and amount / fields["median_ms"] / unit
        return list(found.values())

    def _first_turn(self, trial: Trial) -> dict[str, Any]:
        for earlier in self.results.measurements:
            if earlier.status in (OUT_OF_MEMORY, TIMED_OUT) and _outgrows(trial, earlier.trial):
                note = f"not tried: {earlier.status} at N = {earlier.case.points:,} already"
                return {"status": earlier.status, "note": note}
        fields = self._ask(self._home_of(trial), measure.measure, trial, self._end)
        is_finite = math.isfinite(fields.get("error", 0))
        return fields if is_finite else {"status": FAILED, "note": "the result is not finite"}

    def _record(self, contest: Contest, found: list[dict[str, Any]]) -> None:
        """In a resumed run, it replaces the earlier attempt unless that got further."""
        made = [Measurement(x.case, x.contender, x.mode, **fields) for x, fields in zip(contest, found, strict=True)]
        with self._recording:
            earlier = [each for each in self.results.measurements if each.trial in contest]
            best = max(made, earlier, key=lambda attempt: sum(each.status == OK for each in attempt))
            self.results.measurements = [each for each in self.results.measurements if each not in earlier] + best
            self._save()
        self.progress.advance(self._timed, len(contest))

    def _count_launches(self) -> None:
        def count(worker: Worker) -> None:
            for measurement in measured:
                if self._homes.get(measurement.trial) is worker:
                    fields = self._ask(worker, measure.count_launches, measurement.trial, end)
                    measurement.launches = fields.get("launches") or None
                    self.progress.advance(bar)

        end = self._start + _LAUNCH_SHARE * self.limits.total_seconds
        measured = [each for each in self.results.measurements if each.median_ms and each.trial in self._homes]
        bar = self.progress.add_task("Counting launches", total=len(measured))
        self._on_every_worker(count)

    def _is_too_late_for(self, trial: Trial) -> bool:
        return time.monotonic() > self._start + self.limits.hurry_seconds and any(
            each.median_ms and each.case.series == trial.case.series for each in self.results.measurements
        )

    def _home_of(self, trial: Trial) -> Worker:
        return self._homes.setdefault(trial, self._any_worker())

    def _any_worker(self) -> Worker:
        return max(self._pool, key=lambda each: each.running)

    def _ask(self, worker: Worker, job: Job, subject: Any, end: float) -> dict[str, Any]:
        if (left := end - time.monotonic()) <= 0:
            return dict(_OUT_OF_TIME)
        fields = worker.run(job, subject, self.site, timeout=min(left, self.limits.trial_seconds))
        if not worker.running:
            for trial, home in self._homes.copy().items():
                if home is worker:
                    del self._homes[trial]
        return fields

    def _side_by_side(self, title: str, batches: list[list[Trial]], do: Callable[[Worker, list[Trial]], None]) -> None:
        def work(worker: Worker) -> None:
            while self._started:
                try:
                    batch = waiting.popleft()
                except IndexError:
                    return
                do(worker, batch)
                self.progress.advance(bar)

        if waiting := deque(batches):
            bar = self.progress.add_task(title, total=len(batches))
            self._on_every_worker(work)
            self.progress.remove_task(bar)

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
