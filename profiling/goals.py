"""The kinds of goal that a target can set, and how measurements are judged against them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pointattn.profiling.results import (
    FAILED,
    MET,
    MISSED,
    NOT_MEASURED,
    NOT_RUN,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    TOO_NOISY,
    Measurement,
    Results,
    Verdict,
    rounded,
    too_noisy,
)
from pointattn.profiling.trial import OURS, WARM, Contest, Trial

# A rounding that flips a choice, as in hard pooling, stays well below this relative error.
_GROSS_ERROR = 0.1


class Finding(NamedTuple):
    value: float
    met: bool
    text: str


class Goal(NamedTuple):
    """`judge` takes our measurement, the rivals' and the ceilings, and gives None if a figure is lacking.

    A goal that `is_timed` is not judged on a noisy machine.
    """

    text: str
    judge: Callable[[Measurement, Sequence[Measurement], dict[str, float]], Finding | None]
    speedup: float | None = None
    is_timed: bool = True


@dataclass(frozen=True)
class Target:
    group: str
    trial: Trial
    goal: Goal
    rivals: tuple[Trial, ...] = ()


def faster(ratio: float, or_share_of_copy: float | None = None) -> Goal:
    """The fastest rival's time over ours is at least `ratio`, or our traffic is near the copy bandwidth."""

    def judge(ours: Measurement, rivals: Sequence[Measurement], ceilings: dict[str, float]) -> Finding | None:
        timed = [(rival.median_ms, _name(rival, ours)) for rival in rivals if rival.median_ms]
        if not timed or not ours.median_ms:
            return None
        best_ms, name = min(timed)
        speedup = best_ms / ours.median_ms
        error = "" if ours.error is None else f", error {ours.error:.0e}"
        met, text = speedup >= ratio, f"{speedup:.2f}x {name} (ours {rounded(ours.median_ms)} ms{error})"
        if or_share_of_copy and ours.gb_per_s and (copy := ceilings.get("copy GB/s")):
            met |= ours.gb_per_s >= or_share_of_copy * copy
            text += f", {ours.gb_per_s / copy:.0%} of copy"
        return Finding(speedup, met, text)

    alternative = f" or {or_share_of_copy:.0%} of copy" if or_share_of_copy else ""
    return Goal(f"speed >= {ratio:g}x{alternative}", judge, ratio)


def at_most(
    name: str, bound: float, unit: str, figure: Callable[[Measurement, Sequence[Measurement]], float | None]
) -> Goal:
    def judge(ours: Measurement, rivals: Sequence[Measurement], ceilings: dict[str, float]) -> Finding | None:
        value = figure(ours, rivals)
        return None if value is None else Finding(value, value <= bound, f"{rounded(value)}{unit}")

    return Goal(f"{name} <= {bound:g}{unit}", judge)


def relative(quantity: str) -> Callable[[Measurement, Sequence[Measurement]], float | None]:
    """Our quantity over the least of the rivals'."""

    def figure(ours: Measurement, rivals: Sequence[Measurement]) -> float | None:
        least = min(filter(None, (getattr(rival, quantity) for rival in rivals)), default=None)
        return least and getattr(ours, quantity) and getattr(ours, quantity) / least

    return figure


def scratch_over_inputs(ours: Measurement, _: Sequence[Measurement]) -> float | None:
    """What a step allocates beyond its output and gradients, in units of its inputs."""
    if ours.peak_bytes is None or ours.result_bytes is None or not ours.input_bytes:
        return None
    return max(ours.peak_bytes - ours.result_bytes, 0) / ours.input_bytes


def stages_of(targets: Sequence[Target]) -> list[list[Contest]]:
    """The contests of each group. A trial is run once, so targets that share a trial share a contest."""
    stages: dict[str, list[Contest]] = {}
    contest_of: dict[Trial, Contest] = {}
    for target in targets:
        trials = (target.trial, *target.rivals)
        if not (contest := next((contest_of[trial] for trial in trials if trial in contest_of), [])):
            stages.setdefault(target.group, []).append(contest)
        for trial in sorted(trials, key=lambda trial: trial.mode == WARM):  # a cold start must fill the cache first
            if trial not in contest_of:
                contest.append(trial)
                contest_of[trial] = contest
    return list(stages.values())


def unfinished(targets: Sequence[Target], results: Results) -> list[list[Contest]]:
    """By stage, the contests that the results lack, wholly or in part, or whose targets could not be judged."""
    settled = {each.trial for each in results.measurements if each.status in (OK, OUT_OF_MEMORY)}
    for target, verdict in zip(targets, judge(targets, results), strict=True):
        if verdict.outcome == NOT_MEASURED:
            settled -= {target.trial, *target.rivals}
    return [[contest for contest in stage if not settled.issuperset(contest)] for stage in stages_of(targets)]


def judge(targets: Sequence[Target], results: Results) -> list[Verdict]:
    measured = {measurement.trial: measurement for measurement in results.measurements}

    def look_up(trial: Trial) -> Measurement:
        return measured.get(trial) or Measurement(trial.case, trial.contender, trial.mode, NOT_RUN)

    return [
        _verdict(target, look_up(target.trial), [look_up(rival) for rival in target.rivals], results.ceilings)
        for target in targets
    ]


def _verdict(target: Target, ours: Measurement, rivals: list[Measurement], ceilings: dict[str, float]) -> Verdict:
    variant = ours.contender.removeprefix(OURS).replace("-", ", ")
    subject = f"{ours.case.workload} {ours.case.label}{variant}"
    gaps = [f"{_name(rival, ours)}: {rival.status}" for rival in rivals if rival.status != OK]
    finding = target.goal.judge(ours, rivals, ceilings)
    if finding is None:
        has_lost = ours.status in (FAILED, OUT_OF_MEMORY)
        outcome, found = (MISSED if has_lost else NOT_MEASURED), "; ".join(gaps if ours.median_ms else [ours.status])
        return Verdict(target.group, subject, target.goal.text, outcome, found=found)
    errors = [rival.error for rival in rivals if rival.error is not None]
    if errors and ours.error and ours.error > max(_GROSS_ERROR, 2 * max(errors)):
        return Verdict(target.group, subject, target.goal.text, MISSED, found=f"wrong result (error {ours.error:.0e})")
    if target.goal.is_timed and too_noisy(ours, rivals):
        return Verdict(target.group, subject, target.goal.text, NOT_MEASURED, found=TOO_NOISY)
    # A rival that does not fit is beaten. One that failed, or had no time to run, might have won.
    is_open = any(rival.status in (FAILED, NOT_RUN, TIMED_OUT) for rival in rivals)
    outcome = (NOT_MEASURED if is_open else MET) if finding.met else MISSED
    found = "; ".join([finding.text, *gaps])
    return Verdict(target.group, subject, target.goal.text, outcome, finding.value, target.goal.speedup, found)


def _name(rival: Measurement, ours: Measurement) -> str:
    if rival.case.dtype != ours.case.dtype:
        return f"our {rival.case.dtype}"
    if rival.case.packed != ours.case.packed:
        return "equal clouds"
    if rival.case.workload == ours.case.workload:
        return rival.contender
    return rival.case.workload if rival.contender == OURS else f"{rival.case.workload} {rival.contender}"
