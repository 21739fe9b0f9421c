"""The speed and memory targets of the package: in full for a GPU, and scaled down for a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch

from pointattn.profiling.goals import Goal, Target, at_most, faster, relative, scratch_over_inputs
from pointattn.profiling.sweep import DEFAULT_WORKLOADS, default_contenders
from pointattn.profiling.trial import COLD, FORWARD, OURS, STEP, Case, Trial, is_ours
from pointattn.profiling.workload import COMPILE, EAGER, OURS_COMPILED
from pointattn.profiling.workloads import MODULES, NETWORKS, WORKLOADS
from pointattn.profiling.workloads.geometry import POINTNET2
from pointattn.profiling.workloads.networks import OURS_GRAPHED

BF16, FP32 = "bfloat16", "float32"
OUR_KERNELS, OUR_FALLBACK = f"{OURS}-triton", f"{OURS}-torch"

LEVEL = faster(1)
TWICE = faster(2)
LINEAR_MEMORY = at_most("scratch", 2, "x inputs", scratch_over_inputs)
HALF_MEMORY = at_most("memory", 0.5, "x", relative("peak_bytes"))

# Clouds, heads, queries (0 where the points are the queries), points and width.
_SELF = [(16, 8, 0, 1024, 40), (8, 4, 0, 4096, 64)]
_POOLED = [(16, 1, 256, 4096, 128), (1, 8, 64, 524_288, 32)]
_OPERATOR_SHAPES = {
    "point": _SELF,
    "point-bias": _SELF,
    "cross-bias": [(16, 1, 1024, 4096, 128)],
    "cross": [(1, 4, 256, 262_144, 64)],
    "wca": [(16, 1, 1024, 4096, 128)],
    "pool-soft": _POOLED,
    "pool-hard": _POOLED,
    "channel": [(16, 8, 0, 4096, 32), (1, 8, 0, 524_288, 32)],
    "channel-module": [(16, 8, 0, 16_384, 32)],
}
# Each drop-in layer at a large size with its goal, and at a small one.
_LAYERS = [
    (Case("pct", 16, points=4096, width=256), 2, Case("pct", 32, points=256, width=256)),
    (Case("xca", 16, 8, 0, 16_384, 32), 2, Case("xca", 32, 4, 0, 196, 48)),
    (Case("transolver", 1, 8, 64, 262_144, 32), 1.5, Case("transolver", 1, 8, 64, 1024, 16)),
    (
        Case("point-transformer", 1, points=100_000, width=64, neighbors=16),
        1.5,
        Case("point-transformer", 1, points=4096, width=32, neighbors=8),
    ),
]
_INFERENCE_MS = {"3dgtn": 4, "dtaformer-s": 2, "dtaformer-l": 2, "3dlst": 2}


def targets_for(device: torch.device) -> list[Target]:
    if device.type == "cpu":
        return [*_fallback(), *_small_inputs([FP32]), *_claims(batch=1, dtype=FP32)]
    return [
        *_operators(device),
        *_small_inputs([BF16, FP32]),
        *_auto(),
        *_first_calls(),
        *_geometry(device),
        *_networks(),
        *_large_layers(),
        *_claims(batch=16, dtype=BF16),
    ]


def _target(
    group: str, case: Case, goal: Goal, rivals: Sequence[str] = (), ours: str = OURS, mode: str = STEP
) -> Target:
    return Target(group, Trial(case, ours, mode), goal, tuple(Trial(case, rival, mode) for rival in rivals))


def _sized(name: str, batch: int, heads: int, tokens: int, points: int, width: int, dtype: str) -> Case:
    """A case with tokens only if its workload has them."""
    return Case(name, batch, heads, tokens if WORKLOADS[name].gpu.queries else 0, points, width, dtype=dtype)


def _operators(device: torch.device) -> Iterator[Target]:
    cases = [
        _sized(name, *shape, dtype)
        for name, shapes in _OPERATOR_SHAPES.items()
        for shape, dtype in product(shapes, (BF16, FP32))
    ]
    for case in cases:
        group, rivals = "Training step", [name for name in default_contenders(case, STEP, device) if not is_ours(name)]
        if (case.workload, case.dtype) == ("point", BF16):  # NVIDIA's own kernels are near the card's limit
            yield _target(group, case, faster(0.95), rivals)
            yield _target(group, case, faster(0.75), rivals, OUR_KERNELS)
        else:
            yield _target(group, case, faster(2, 0.8) if case.workload == "channel" else TWICE, rivals)
    yield from (_target("Memory", case, LINEAR_MEMORY) for case in cases if case.workload not in MODULES)


def _small_inputs(dtypes: Sequence[str]) -> Iterator[Target]:
    for name, dtype in product((*DEFAULT_WORKLOADS, *MODULES), dtypes):
        yield _target("Small inputs", _sized(name, 16, 4, 64, 256, 32, dtype), LEVEL, [EAGER])
    for (_, _, small), dtype in product(_LAYERS, dtypes):
        yield _target("Small inputs", replace(small, dtype=dtype), LEVEL, [EAGER])


def _auto() -> Iterator[Target]:
    for name, points in product(DEFAULT_WORKLOADS, (256, 2048)):
        case = _sized(name, 16, 4, 64, points, 32, BF16)
        yield _target("Choice of backend", case, faster(0.95), [OUR_KERNELS, OUR_FALLBACK])


def _first_calls() -> Iterator[Target]:
    quick = at_most("first call", 5, " s", lambda ours, _: ours.first_call_ms and ours.first_call_ms / 1e3)
    reused = at_most("a new N compiles", 0, " kernels", lambda ours, _: ours.recompiled)
    for name, goal in product(DEFAULT_WORKLOADS, (quick, reused)):
        yield _target("Cold start", _sized(name, 4, 4, 64, 4096, 64, BF16), goal, mode=COLD)


def _geometry(device: torch.device) -> Iterator[Target]:
    group = "Geometry"
    for points in (1024, 4096, 16_384):
        sampling, search = Case("fps", 16, points=points), Case("knn", 16, points=points, neighbors=32)
        yield _target(group, sampling, faster(50), [EAGER], mode=FORWARD)
        yield _target(group, search, faster(5), [EAGER], mode=FORWARD)
        grouping = replace(search, workload="neighbor-max", width=128)
        interpolation = replace(grouping, workload="interpolate", neighbors=0)
        for case in (sampling, replace(search, workload="ball-query"), interpolation, grouping):
            mode = STEP if WORKLOADS[case.workload].differentiable else FORWARD
            if POINTNET2 in default_contenders(case, mode, device):
                yield _target(group, case, TWICE, [POINTNET2], mode=mode)
    yield _target(group, Case("knn", 1, points=250_000, neighbors=32), _within_ms(5), mode=FORWARD)
    near_linear = at_most("time over that of a tenth", 15, "x", relative("median_ms"))
    for name in ("knn", "ball-query"):
        large, small = (Trial(Case(name, 1, points=n, neighbors=32), mode=FORWARD) for n in (1_000_000, 100_000))
        yield Target(group, large, near_linear, (small,))


def _networks() -> Iterator[Target]:
    for name in NETWORKS:
        case = Case(name, 16, points=4096, dtype=BF16)
        for goal in (LEVEL,) if name.startswith("sca") else (TWICE, HALF_MEMORY):
            yield _target("Network training step", case, goal, [COMPILE])
    fits = at_most("memory", 24, " GB", lambda ours, _: ours.peak_bytes and ours.peak_bytes / 1e9)
    yield _target("Network training step", Case("3dlst", 1, points=1_000_000, dtype=BF16), fits)
    for name, bound in _INFERENCE_MS.items():
        case = Case(name, 1, points=4096, dtype=BF16)
        yield _target("Network inference", case, _within_ms(bound), ours=OURS_GRAPHED, mode=FORWARD)


def _large_layers() -> Iterator[Target]:
    for (case, ratio, _), dtype in product(_LAYERS, (BF16, FP32)):
        # Only the compiler fuses PointTransformerLayer's work on the edges.
        forms = (OURS, OURS_COMPILED) if case.workload == "point-transformer" else (OURS,)
        for ours, goal in product(forms, (faster(ratio), HALF_MEMORY)):
            yield _target("Drop-in layers", replace(case, dtype=dtype), goal, [COMPILE], ours)


def _claims(batch: int, dtype: str) -> Iterator[Target]:
    """What Lu's thesis reports of its own implementation, for inference."""
    group, case = "Claims of the thesis", Case("3dgtn", batch, points=4096, dtype=dtype)
    for name in ("dtaformer-s", "dtaformer-l"):
        yield Target(
            group, Trial(replace(case, workload=name), mode=FORWARD), faster(2.5), (Trial(case, mode=FORWARD),)
        )
    selection = Trial(replace(case, workload="lts", width=64), mode=FORWARD)
    for sampler in (OURS, EAGER):
        yield Target(group, selection, faster(60), (Trial(Case("fps", batch, points=4096), sampler, FORWARD),))


def _fallback() -> Iterator[Target]:
    for name in DEFAULT_WORKLOADS:
        for points in (2048, 4096) if WORKLOADS[name].quadratic else (2048, 16_384, 65_536):
            yield _target("Fallback", _sized(name, 1, 1, 128, points, 32, FP32), LEVEL, [EAGER])


def _within_ms(bound: float) -> Goal:
    return at_most("time", bound, " ms", lambda ours, _: ours.median_ms)
