from dataclasses import replace

import pytest
import torch

from pointattn.profiling.goals import Target, faster, judge, stages_of
from pointattn.profiling.targets import HALF_MEMORY, LINEAR_MEMORY, targets_for
from pointattn.profiling.trial import Case, Trial
from pointattn.profiling.workloads import WORKLOADS
from tests.profiling.samples import measured, results_of

CUDA = torch.device("cuda", 0)
CASE = Case("channel", 16, heads=8, points=4096, width=32, dtype="bfloat16")
OURS, EAGER, COMPILED = (Trial(CASE, name) for name in ("pointattn", "eager", "compile"))


def verdict(goal, *fields):
    measurements = [measured(trial, **each) for trial, each in zip((OURS, EAGER, COMPILED), fields, strict=False)]
    results = results_of(*measurements, ceilings={"copy GB/s": 3000.0})
    return judge([Target("group", OURS, goal, (EAGER, COMPILED))], results)[0]


@pytest.mark.parametrize(
    ("ours", "compiled", "outcome", "value"),
    [
        ({"median_ms": 1}, {"median_ms": 2}, "met", 2),
        ({"median_ms": 1}, {"median_ms": 1.99}, "missed", 1.99),
        ({"median_ms": 1}, {"status": "out of memory"}, "met", 5),
        ({"median_ms": 1}, {"status": "timed out"}, "not measured", 5),
        ({"median_ms": 1}, {"status": "not run"}, "not measured", 5),
        ({"median_ms": 1}, {"status": "failed"}, "not measured", 5),
        ({"median_ms": 4}, {"status": "failed"}, "missed", 1.25),
        ({"median_ms": 4}, {"status": "not run"}, "missed", 1.25),
        ({"status": "failed"}, {"median_ms": 2}, "missed", None),
        ({"status": "not run"}, {"median_ms": 2}, "not measured", None),
    ],
)
def test_speed_is_judged_against_the_fastest_rival(ours, compiled, outcome, value):
    found = verdict(faster(2), ours, {"median_ms": 5}, compiled)
    assert (found.outcome, found.value) == (outcome, value)


@pytest.mark.parametrize(
    ("error", "theirs", "outcome", "found"),
    [(0.3, 0.01, "missed", "wrong result"), (0.3, 0.2, "met", "error 3e-01"), (1e-3, 1e-6, "met", "error 1e-03")],
)
def test_a_wrong_result_meets_no_target(error, theirs, outcome, found):
    rival = {"median_ms": 9, "error": theirs}
    judged = verdict(faster(2), {"median_ms": 1, "error": error}, rival, rival)
    assert judged.outcome == outcome
    assert found in judged.found


@pytest.mark.parametrize(("rate", "outcome"), [(2400, "met"), (2390, "missed")])
def test_bandwidth_can_stand_in_for_speed(rate, outcome):
    rival = {"median_ms": 1.5}
    assert verdict(faster(2, 0.8), {"median_ms": 1, "gb_per_s": rate}, rival, rival).outcome == outcome


@pytest.mark.parametrize(("peak", "outcome"), [(330, "met"), (331, "missed")])
def test_memory_goals(peak, outcome):
    ours = {"median_ms": 1, "peak_bytes": peak, "input_bytes": 100, "result_bytes": 130}
    rivals = [{"median_ms": 1, "peak_bytes": size} for size in (9000, 660)]
    assert verdict(LINEAR_MEMORY, ours, *rivals).outcome == verdict(HALF_MEMORY, ours, *rivals).outcome == outcome


@pytest.mark.parametrize("device", [torch.device("cpu"), CUDA])
def test_every_target_can_be_run_and_starts_out_unmeasured(device):
    targets = targets_for(device)
    trials = [trial for stage in stages_of(targets) for contest in stage for trial in contest]
    assert sorted(map(repr, trials)) == sorted({repr(x) for target in targets for x in (target.trial, *target.rivals)})
    for trial in trials:
        workload = WORKLOADS[trial.case.workload]
        assert workload.contenders[trial.contender].can_run(trial, device), trial
        assert trial.case.dtype in workload.dtypes
        assert workload.differentiable or trial.mode != "step"
        for size in ("heads", "queries", "width", "neighbors"):
            assert bool(getattr(trial.case, size)) == bool(getattr(workload.gpu, size)), trial
    assert {each.outcome for each in judge(targets, results_of())} == {"not measured"}


@pytest.mark.parametrize("device", [torch.device("cpu"), CUDA])
def test_operators_come_first_and_take_turns_with_their_rivals(device):
    targets = targets_for(device)
    operators = stages_of(targets)[0]
    steps = [target for target in targets if target.group == "Training step"]
    assert steps
    for target in steps:
        assert any({target.trial, *target.rivals} <= set(contest) for contest in operators)


def test_the_cpu_table_faces_compiled_rivals_and_our_own_other_forms():
    stages = stages_of(targets_for(torch.device("cpu")))
    contests = [contest for stage in stages for contest in stage]
    assert any({"compile", "sdpa-bias-compile"} <= {each.contender for each in contest} for contest in contests)
    for name, values in (("packed", [True, False]), ("dtype", ["bfloat16", "float32", "float16"])):
        assert values in [[getattr(each.case, name) for each in contest] for contest in contests]
    assert {tuple(each.mode for each in contest) for contest in contests if contest[0].mode in ("cold", "warm")} == {
        ("cold", "warm")
    }


def test_the_gpu_table_faces_every_rival_that_applies():
    def rivals(case):
        target = next(each for each in targets_for(CUDA) if each.trial == Trial(case))
        return target.goal.speedup, {rival.contender for rival in target.rivals}

    plain = Case("point", 8, heads=4, points=4096, width=64)
    always = {"eager", "compile", "flex"}
    assert rivals(plain) == (2, always | {"sdpa-efficient"})
    assert rivals(replace(plain, dtype="bfloat16")) == (0.95, always | {"sdpa-efficient", "sdpa-flash", "sdpa-cudnn"})
    assert rivals(replace(plain, workload="point-bias")) == (2, always | {"sdpa-bias", "sdpa-bias-compile"})
    _, packed = rivals(Case("patches", 100, heads=4, points=1024, width=18, dtype="bfloat16"))
    assert packed >= {"sdpa-varlen", "sdpa-varlen-flash", "sdpa-flash"}
