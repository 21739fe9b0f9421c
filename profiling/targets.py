"""The speed and memory targets of the package, for a GPU and for a CPU. The most important come first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch

from pointattn.profiling import machine
from pointattn.profiling.goals import Goal, Target, at_most, faster, relative, scratch_over_inputs
from pointattn.profiling.results import Measurement
from pointattn.profiling.sweep import ATTENTION_WORKLOADS, DEFAULT_WORKLOADS, default_contenders
from pointattn.profiling.trial import COLD, FORWARD, OURS, STEP, WARM, Case, Trial, is_ours
from pointattn.profiling.workload import COMPILE, EAGER, OURS_COMPILED
from pointattn.profiling.workloads import MODULES, NETWORKS, WORKLOADS
from pointattn.profiling.workloads.convolution import SPCONV
from pointattn.profiling.workloads.geometry import POINTNET2, STRONGEST_ON_CPU
from pointattn.profiling.workloads.networks import OURS_GRAPHED

FP32 = "float32"
OUR_KERNELS, OUR_FALLBACK = f"{OURS}-triton", f"{OURS}-torch"

LEVEL = faster(1)
TWICE = faster(2)
NEAR_LINEAR = at_most("time over that of a tenth", 15, "x", relative("median_ms"))
LINEAR_MEMORY = at_most("scratch", 2, "x inputs", scratch_over_inputs)._replace(is_timed=False)
HALF_MEMORY = at_most("memory", 0.5, "x", relative("peak_bytes"))._replace(is_timed=False)

# Clouds, heads, queries (0 where the points are the queries), points and width.
_SELF = [(16, 8, 0, 1024, 40), (8, 4, 0, 4096, 64)]
_POOLED = [(16, 1, 256, 4096, 128), (1, 8, 64, 524_288, 32)]
_OPERATOR_SHAPES = {
    "point": _SELF,
    "patches": [(100, 4, 0, 1024, 16), (100, 4, 0, 1024, 18)],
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

_CPU_POOLED = [(4, 1, 256, 4096, 128), (1, 4, 64, 32_768, 32)]
_CPU_SHAPES = {
    "point": [(2, 4, 0, 1024, 16), (1, 1, 0, 4096, 32), (1, 3, 0, 1500, 64), (2, 1, 0, 1024, 128)],
    "point-bias": [(1, 1, 0, 1024, 32), (1, 4, 0, 2000, 40)],
    "offset": [(1, 1, 0, 1024, 32), (2, 1, 0, 3000, 64)],
    "wca": _CPU_POOLED[:1],
    "pool-soft": _CPU_POOLED,
    "pool-hard": _CPU_POOLED,
    "unpool": _CPU_POOLED[1:],
    "channel": [(1, 1, 0, 65_536, 64), (4, 8, 0, 4096, 32)],
}
_CPU_GOALS = {"point-bias": faster(3), "offset": faster(3), "channel": faster(2, 0.8)}
_SMALL = (16, 4, 64, 256, 32)
# The voxels and the width of each stage of Point Transformer V3.
_STAGES = [(30_000, 32), (15_000, 64), (5000, 128), (1500, 256), (400, 512)]


def targets_for(device: torch.device) -> list[Target]:
    if device.type == "cpu":
        return [
            *_cpu_operators(device),
            *_cpu_geometry(device),
            *_searches_by_matrix(device, batch=2),
            *_convolution(device, FP32, batch=1),
            *_serialized(device, FP32, batch=1, goal=faster(2.5), network_points=100_000),
            *_cpu_layouts(),
            *_first_calls(DEFAULT_WORKLOADS, FP32, cold=10, warm=1),
            *_cpu_small_inputs(device),
            *_claims(batch=1, dtype=FP32),
        ]
    half = machine.usual_dtype(device)
    return [
        *_operators(device, half),
        *_geometry(device),
        *_searches_by_matrix(device, batch=32),
        *_convolution(device, half, batch=8),
        *_serialized(device, half, batch=8, goal=LEVEL, network_points=1_000_000),
        *_small_inputs([half, FP32]),
        *_auto(half),
        *_first_calls(ATTENTION_WORKLOADS, half, cold=5),
        *_claims(batch=16, dtype=half),
        *_large_layers(half),
        *_networks(half),
    ]


def _target(
    group: str, case: Case, goal: Goal, rivals: Sequence[str] = (), ours: str = OURS, mode: str = STEP
) -> Target:
    return Target(group, Trial(case, ours, mode), goal, tuple(Trial(case, rival, mode) for rival in rivals))


def _sized(name: str, batch: int, heads: int, tokens: int, points: int, width: int, dtype: str = FP32) -> Case:
    """A case with heads, tokens, width and neighbours only if its workload has them."""
    has = WORKLOADS[name].cpu
    sizes = has.heads and heads, has.queries and tokens, points, has.width and width, has.neighbors
    return Case(name, batch, *sizes, dtype=dtype)


def _rivals(case: Case, device: torch.device, mode: str = STEP) -> list[str]:
    return [name for name in default_contenders(case, mode, device, compiled=True) if not is_ours(name)]


def _operators(device: torch.device, half: str) -> Iterator[Target]:
    cases = [
        _sized(name, *shape, dtype)
        for name, shapes in _OPERATOR_SHAPES.items()
        for shape, dtype in product(shapes, (half, FP32))
    ]
    for case in cases:
        group, rivals = "Training step", _rivals(case, device)
        if (case.workload, case.dtype) == ("point", half):  # NVIDIA's own kernels are near the card's limit
            yield _target(group, case, faster(0.95), rivals)
            yield _target(group, case, faster(0.75), rivals, OUR_KERNELS)
        else:
            yield _target(group, case, faster(2, 0.8) if case.workload == "channel" else TWICE, rivals)
    yield from (_target("Memory", case, LINEAR_MEMORY) for case in cases if case.workload not in MODULES)


def _small_inputs(dtypes: Sequence[str]) -> Iterator[Target]:
    for name, dtype in product((*ATTENTION_WORKLOADS, *MODULES), dtypes):
        yield _target("Small inputs", _sized(name, *_SMALL, dtype), LEVEL, [EAGER])
    for (_, _, small), dtype in product(_LAYERS, dtypes):
        yield _target("Small inputs", replace(small, dtype=dtype), LEVEL, [EAGER])


def _auto(half: str) -> Iterator[Target]:
    for name, points in product(ATTENTION_WORKLOADS, (256, 2048)):
        case = _sized(name, 16, 4, 64, points, 32, half)
        yield _target("Choice of backend", case, faster(0.95), [OUR_KERNELS, OUR_FALLBACK])


def _first_calls(names: Sequence[str], dtype: str, cold: float, warm: float | None = None) -> Iterator[Target]:
    """`cold` and `warm` are the seconds allowed with an empty kernel cache and with a full one."""

    def seconds(ours: Measurement, _: Sequence[Measurement]) -> float | None:
        return ours.first_call_ms and ours.first_call_ms / 1e3

    reused = at_most("a new N compiles", 0, " kernels", lambda ours, _: ours.recompiled)._replace(is_timed=False)
    for name in names:
        # On a CPU the case is small, so that the call itself adds little to the time.
        sizes = (1, 2, 64, 1024, 32) if warm else (4, 4, 64, 4096, 64)
        start = Trial(_sized(name, *sizes, dtype), mode=COLD)
        yield Target("Cold start", start, at_most("first call", cold, " s", seconds))
        if warm:
            goal = at_most("first call once cached", warm, " s", seconds)
            yield Target("Cold start", replace(start, mode=WARM), goal, (start,))
        else:
            yield Target("Cold start", start, reused)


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
            if POINTNET2 in _rivals(case, device, mode):
                yield _target(group, case, TWICE, [POINTNET2], mode=mode)
    yield _target(group, Case("knn", 1, points=250_000, neighbors=32), _within_ms(5), mode=FORWARD)
    for name in ("knn", "ball-query"):
        large, small = (Trial(Case(name, 1, points=n, neighbors=32), mode=FORWARD) for n in (1_000_000, 100_000))
        yield Target(group, large, NEAR_LINEAR, (small,))


def _searches_by_matrix(device: torch.device, batch: int) -> Iterator[Target]:
    """DGCNN's search among features and the Chamfer distance, against the matrix of all distances."""
    for points in (1024, 4096):
        search, chamfer = (_sized(name, batch, 0, 0, points, 64) for name in ("feature-knn", "chamfer"))
        yield _target("Geometry", search, TWICE, _rivals(search, device, FORWARD), mode=FORWARD)
        yield _target("Geometry", chamfer, TWICE, _rivals(chamfer, device))


def _convolution(device: torch.device, dtype: str, batch: int) -> Iterator[Target]:
    """The compiled formula is no rival here: its 27 slots would take most of a run's time to compile."""
    group = "Convolution"
    for (points, width), mode in product(_STAGES, (FORWARD, STEP)):
        case = Case("convolution", batch, points=points, width=width, dtype=dtype)
        yield _target(group, case, TWICE, [EAGER], mode=mode)
        case = case if dtype == FP32 else replace(case, dtype="float16")  # spconv has no bfloat16
        if SPCONV in _rivals(case, device, mode):
            yield _target(group, case, TWICE, [SPCONV], mode=mode)
    large, small = (Trial(Case("convolution", 1, points=n, width=32, dtype=dtype)) for n in (1_000_000, 100_000))
    yield Target(group, large, NEAR_LINEAR, (small,))
    yield _target(group, replace(small.case, width=64), LINEAR_MEMORY)


def _serialized(device: torch.device, dtype: str, batch: int, goal: Goal, network_points: int) -> Iterator[Target]:
    """Patch attention against PyTorch's fused attention on the same patches, and how it and its network grow with N."""
    group = "Point Transformer V3"
    for (points, width), mode in product(_STAGES[:3], (FORWARD, STEP)):
        case = Case("serialized", batch, width // 16, points=points, width=16, dtype=dtype)
        if rivals := [name for name in _rivals(case, device, mode) if name.startswith("sdpa")]:
            yield _target(group, case, goal, rivals, mode=mode)
    linear_memory = at_most("memory over that of a tenth", 12, "x", relative("peak_bytes"))._replace(is_timed=False)
    for case in (
        _sized("serialized", 1, 1, 0, 1_000_000, 16, dtype),
        _sized("ptv3", 1, 0, 0, network_points, 0, dtype),
    ):
        tenth = Trial(replace(case, points=case.points // 10))
        yield from (Target(group, Trial(case), growth, (tenth,)) for growth in (NEAR_LINEAR, linear_memory))


def _networks(half: str) -> Iterator[Target]:
    for name in (name for name in NETWORKS if name != "ptv3"):  # its patches are small enough for the dense formula
        case = Case(name, 16, points=4096, dtype=half)
        for goal in (LEVEL,) if name.startswith("sca") else (TWICE, HALF_MEMORY):
            yield _target("Network training step", case, goal, [COMPILE])
    fits = at_most("memory", 24, " GB", lambda ours, _: ours.peak_bytes and ours.peak_bytes / 1e9)
    fits = fits._replace(is_timed=False)
    yield _target("Network training step", Case("3dlst", 1, points=1_000_000, dtype=half), fits)
    for name, bound in _INFERENCE_MS.items():
        case = Case(name, 1, points=4096, dtype=half)
        yield _target("Network inference", case, _within_ms(bound), ours=OURS_GRAPHED, mode=FORWARD)


def _large_layers(half: str) -> Iterator[Target]:
    for (case, ratio, _), dtype in product(_LAYERS, (half, FP32)):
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


def _cpu_operators(device: torch.device) -> Iterator[Target]:
    for name, shapes in _CPU_SHAPES.items():
        for case in (_sized(name, *shape) for shape in shapes):
            yield _target("Training step", case, _CPU_GOALS.get(name, TWICE), _rivals(case, device))


def _cpu_geometry(device: torch.device) -> Iterator[Target]:
    for (name, rival), points in product(STRONGEST_ON_CPU.items(), (1024, 8192, 70_000, 1_000_000)):
        case = _sized(name, 1, 0, 0, points, 0)
        if rival in _rivals(case, device, FORWARD):
            yield _target("Geometry", case, TWICE, [rival], mode=FORWARD)


def _cpu_layouts() -> Iterator[Target]:
    """Packs against as many equal clouds, and 16 bits against float32."""
    for name in ATTENTION_WORKLOADS:
        equal = _sized(name, 3000, 1, 8, 32, 32)
        yield Target("Packs of tiny clouds", Trial(replace(equal, packed=True)), LEVEL, (Trial(equal),))
    for name, dtype in product(ATTENTION_WORKLOADS, ("bfloat16", "float16")):
        case = _sized(name, 2, 2, 64, 1024 if WORKLOADS[name].quadratic else 16_384, 32)
        yield Target("16 bits", Trial(replace(case, dtype=dtype)), LEVEL, (Trial(case),))


def _cpu_small_inputs(device: torch.device) -> Iterator[Target]:
    for group, cases, goal in (
        ("16 small clouds", [_sized(name, *_SMALL) for name in ATTENTION_WORKLOADS], TWICE),
        ("One small cloud", [_sized(name, 1, *_SMALL[1:]) for name in ATTENTION_WORKLOADS], LEVEL),
        ("Modules", [_sized(name, *_SMALL) for name in MODULES], TWICE),
    ):
        yield from (_target(group, case, goal, _rivals(case, device)) for case in cases)
    yield from (_target("Drop-in layers", small, LEVEL, [EAGER]) for _, _, small in _LAYERS)


def _within_ms(bound: float) -> Goal:
    return at_most("time", bound, " ms", lambda ours, _: ours.median_ms)
