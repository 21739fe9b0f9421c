"""A run in brief: one row for each operator, shared by the printed summary and its chart."""

from collections.abc import Sequence
from typing import NamedTuple

from pointattn.profiling.results import Measurement, Results, best_rival, too_noisy
from pointattn.profiling.trial import STEP, Case, is_ours
from pointattn.profiling.workloads import WORKLOADS


class Row(NamedTuple):
    """One form of this package on one case, and the fastest rival there."""

    ours: Measurement
    rival: Measurement | None
    noisy: bool

    @property
    def speedup(self) -> float | None:
        """The rival's time over ours, if both are known and can be trusted."""
        if self.noisy or not (self.rival and self.rival.median_ms and self.ours.median_ms):
            return None
        return self.rival.median_ms / self.ours.median_ms

    @property
    def memory_saved(self) -> float | None:
        """The share of the rival's peak memory that we do without. It is negative where we need more."""
        if self.noisy or not (self.rival and self.rival.peak_bytes and self.ours.peak_bytes):
            return None
        return 1 - self.ours.peak_bytes / self.rival.peak_bytes


def title(results: Results) -> str:
    """It says so if no rival went through torch.compile."""
    names = {each.contender for each in results.measurements if not is_ours(each.contender)}
    compiled = {name for each in WORKLOADS.values() for name, rival in each.contenders.items() if rival.compiled}
    return f"pointattn against the fastest {'rival' if names & compiled else 'uncompiled rival'}"


def row_of(ours: Measurement, contest: Sequence[Measurement]) -> Row:
    rivals = [each for each in contest if not is_ours(each.contender)]
    return Row(ours, best_rival(rivals), too_noisy(ours, rivals))


def sweeps(results: Results) -> list[list[Row]]:
    """For each sweep and each form of this package, a row for each N: of the step, or else of the forward pass."""
    contests = results.contests()
    trained = {(each.case.series, each.contender) for each in results.measurements if each.mode == STEP}
    rows: dict[tuple[Case, str], list[Row]] = {}
    for each in results.measurements:
        key = each.case.series, each.contender
        if is_ours(each.contender) and (each.mode == STEP or key not in trained):
            rows.setdefault(key, []).append(row_of(each, contests[each.case, each.mode]))
    return [sorted(sweep, key=lambda row: row.ours.case.points) for sweep in rows.values()]


def headline(sweep: Sequence[Row]) -> Row:
    """The largest N that has a speed-up, or failing that a time."""
    return max(sweep, key=lambda row: (bool(row.speedup), bool(row.ours.median_ms), row.ours.case.points))
