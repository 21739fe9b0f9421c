"""Contenders take short turns, so that whatever slows the machine for a while slows them all alike."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pointattn.profiling.meters import Turn
from pointattn.profiling.results import MOST_WAITING
from pointattn.profiling.trial import Trial, is_ours

_WANTED_TURNS, _MOST_ROUNDS = 4, 8
# A contest that has lasted this long makes do with fewer turns, and gives a disturbed contender only a second one.
_PATIENCE_SECONDS, _FEWEST_TURNS = 1.5, 3
# A rival that is this many times slower than another cannot set the bar, so it is timed only once.
_OUT_OF_REACH = 3


def alternate(turns: dict[Trial, list[Turn]], take: Callable[[Trial], Turn | None], started: float) -> None:
    """Add to each trial's first turn, round after round. A trial for which `take` gives None drops out."""
    running = list(turns)
    for _ in range(_MOST_ROUNDS - 1):
        is_late = time.monotonic() > started + _PATIENCE_SECONDS
        for trial in [trial for trial in running if _needs_more(trial, turns, is_late)]:
            if turn := take(trial):
                turns[trial].append(turn)
            else:
                running.remove(trial)


def figures(turns: Sequence[Turn]) -> dict[str, Any]:
    """The timing fields of a `Measurement`, from the undisturbed turns if there are any."""
    kept = _undisturbed(turns) or turns
    median, low, high = np.quantile([ms for turn in kept for ms in turn.blocks_ms], [0.5, 0.25, 0.75]).tolist()
    waits = [turn.waiting for turn in kept if turn.waiting is not None]
    return {
        "median_ms": median,
        "low_ms": low,
        "high_ms": high,
        "calls": sum(turn.calls for turn in kept),
        "waiting": max(waits, default=None),
        "first_call_ms": turns[0].first_call_ms,
    }


def _needs_more(trial: Trial, turns: dict[Trial, list[Turn]], is_late: bool) -> bool:
    if not (undisturbed := len(_undisturbed(turns[trial]))):
        return not is_late or len(turns[trial]) == 1
    rivals = {
        other: min(min(turn.blocks_ms) for turn in taken)
        for other, taken in turns.items()
        if other.case == trial.case and not is_ours(other.contender)
    }
    if trial in rivals and rivals[trial] > _OUT_OF_REACH * min(rivals.values()):
        return False
    return len(turns[trial]) < _FEWEST_TURNS if is_late else undisturbed < _WANTED_TURNS


def _undisturbed(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if (turn.waiting or 0) <= MOST_WAITING]
