"""Plans a sweep over N from the user's choices."""

from collections.abc import Iterable, Sequence

import torch

from pointattn.profiling import machine
from pointattn.profiling.trial import DTYPES, FORWARD, LIMITS, OURS, STEP, Case, Contest, Trial
from pointattn.profiling.workloads import GEOMETRY, LAYERS, MODULES, NETWORKS, OPERATORS, WORKLOADS

MAX_TRIALS = 5000
MAX_ELEMENTS = 2**34  # of one input
MAX_SCORES = {"cpu": 2**38, "cuda": 2**46}  # of attention among all points; more would only run into the time limit

GROUPS = {"attention": OPERATORS, "modules": MODULES, "geometry": GEOMETRY, "layers": LAYERS, "networks": NETWORKS}
# Each operator once. The others of the group are variations.
ATTENTION_WORKLOADS = ("point", "point-bias", "wca", "channel", "pool-soft", "pool-hard", "unpool", "offset")
DEFAULT_WORKLOADS = (*ATTENTION_WORKLOADS, "fps", "knn")


def choose_workloads(names: Iterable[str]) -> list[str]:
    """Workloads' names from names of workloads and of groups."""
    chosen: list[str] = []
    for name in names:
        if name not in WORKLOADS and name not in GROUPS:
            raise ValueError(f"there is no operator {name!r}; choose from {', '.join([*GROUPS, *WORKLOADS])}")
        chosen += GROUPS.get(name, [name])
    return list(dict.fromkeys(chosen))


def default_contenders(case: Case, mode: str, device: torch.device, compiled: bool) -> list[str]:
    """Ours and every rival that applies, with or without those that torch.compile must build."""
    return [
        name
        for name, contender in WORKLOADS[case.workload].contenders.items()
        if contender.by_default
        and contender.can_run(Trial(case, name, mode), device)
        and (compiled or not contender.compiled)
    ]


def plan(
    workloads: Sequence[str],
    device: torch.device,
    points: Sequence[int] = (),
    dtypes: Sequence[str] = (),
    rivals: Sequence[str] = (),
    packed: bool = False,
    **sizes: int | None,
) -> list[Contest]:
    """Every contest of a sweep, small sizes first. What is not given takes each workload's default for the device.

    Args:
        rivals: names of contenders, or their first words ("sdpa"); "all" or "none".
        sizes: batch, heads, queries, width and neighbors, each for the workloads that have it.
    """
    given = {name: size for name, size in sizes.items() if size is not None}
    _check(workloads, points, dtypes, rivals, packed, given)
    contests: list[Contest] = []
    for name in workloads:
        workload = WORKLOADS[name]
        defaults = (workload.gpu if device.type == "cuda" else workload.cpu)._asdict()
        defaults |= {size: value for size, value in given.items() if defaults[size]}
        wanted = dtypes or [machine.usual_dtype(device)]
        for dtype in [dtype for dtype in dict.fromkeys(wanted) if dtype in workload.dtypes] or ["float32"]:
            for count in sorted(set(points or defaults["points"])):
                case = Case(name, **defaults | {"points": count}, dtype=dtype, packed=packed)
                _check_case(case, device)
                for mode in (FORWARD, STEP) if workload.differentiable else (FORWARD,):
                    contests.append([Trial(case, each, mode) for each in _contenders(case, mode, device, rivals)])
                if sum(map(len, contests)) > MAX_TRIALS:
                    raise ValueError(f"a run takes at most {MAX_TRIALS:,} trials; choose fewer sizes or operators")
    contenders = {trial.contender for contest in contests for trial in contest}
    for rival in rivals:
        if rival not in ("all", "none") and not any(_is_named(name, rival) for name in contenders):
            raise ValueError(f"the rival {rival} applies to none of these operators and dtypes on {device.type}")
    return contests


def largest_first(contests: list[Contest]) -> list[list[Contest]]:
    """Two stages: the last contest of each sweep, then the rest. A run that is cut short thus has its summary."""
    last = list({contest[0].case.series: contest for contest in contests}.values())
    return [last, [contest for contest in contests if contest not in last]]


def _contenders(case: Case, mode: str, device: torch.device, rivals: Sequence[str]) -> list[str]:
    if not rivals:  # on a CPU, torch.compile would take many times as long as all the rest
        return default_contenders(case, mode, device, compiled=device.type == "cuda")
    return [
        name
        for name, contender in WORKLOADS[case.workload].contenders.items()
        if (name == OURS or any(rival == "all" or _is_named(name, rival) for rival in rivals))
        and contender.can_run(Trial(case, name, mode), device)
    ]


def _is_named(contender: str, rival: str) -> bool:
    return f"{contender}-".startswith(f"{rival}-")


def _check(
    workloads: Sequence[str],
    points: Sequence[int],
    dtypes: Sequence[str],
    rivals: Sequence[str],
    packed: bool,
    sizes: dict[str, int],
) -> None:
    for name, size in (*sizes.items(), *(("points", count) for count in points)):
        least, most = LIMITS[name]
        if not least <= size <= most:
            raise ValueError(f"{name} must be from {least} to {most:,}; got {size:,}")
    for name in sizes:
        if not any(getattr(WORKLOADS[workload].gpu, name) for workload in workloads):
            raise ValueError(f"{name} cannot be set for {', '.join(workloads)}")
    for dtype in dtypes:
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
    known = list(dict.fromkeys(name for workload in WORKLOADS.values() for name in workload.contenders))
    for rival in rivals:
        if rival not in ("all", "none") and not any(_is_named(name, rival) for name in known):
            raise ValueError(f"there is no rival {rival!r}; choose from all, none, sdpa, {', '.join(known[1:])}")
    if packed and (dense_only := [name for name in workloads if not WORKLOADS[name].packs]):
        raise ValueError(f"there is no packed workload for {', '.join(dense_only)}")


def _check_case(case: Case, device: torch.device) -> None:
    if case.batch * max(case.heads, 1) * case.points * max(case.width, case.neighbors, 3) > MAX_ELEMENTS:
        raise ValueError(f"{case.workload} at {case.label} has inputs of more than {MAX_ELEMENTS:,} elements")
    has_index = case.workload in GEOMETRY and case.workload != "feature-knn"
    is_quadratic = WORKLOADS[case.workload].quadratic and not has_index
    if is_quadratic and case.batch * max(case.heads, 1) * case.points**2 > MAX_SCORES[device.type]:
        raise ValueError(
            f"{case.workload} at {case.label} has more than {MAX_SCORES[device.type]:,} scores, too many to time on "
            f"{device.type}; choose smaller --sizes or other --operators"
        )
    if case.neighbors > case.points // (2 if case.packed else 1):  # the shortest cloud of a pack has half the mean
        raise ValueError(f"{case.workload} needs at least as many points as neighbors; got {case.label}")
