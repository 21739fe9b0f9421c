import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointattn.backend import BACKENDS
from pointattn.profiling import coordinates
from pointattn.profiling.sweep import choose_workloads, largest_first, plan

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def contenders(device, **choices):
    return {trial.contender for contest in plan(["point"], device, **choices) for trial in contest}


def test_rivals_by_default_and_by_name():
    assert contenders(CPU) == {"pointattn", "eager", "sdpa-cpu"}
    assert contenders(CPU, rivals=["compile"]) == {"pointattn", "compile"}
    assert contenders(CUDA, rivals=["none"]) == {"pointattn"}
    assert contenders(CUDA, rivals=["sdpa"], dtypes=["float32"]) == {"pointattn", "sdpa-efficient"}
    assert "sdpa-varlen" in contenders(CUDA, packed=True) - contenders(CUDA)


def test_no_cpu_trial_asks_for_the_kernels():
    assert "pointattn-triton" in contenders(CUDA, rivals=["all"]) - contenders(CPU, rivals=["all"])


def test_each_cpu_backend_can_be_asked_for():
    wanted = [f"pointattn-{name}" for name in set(BACKENDS) - {"auto", "reference", "triton"}]
    assert contenders(CPU, rivals=wanted) == {"pointattn", *wanted}


def test_a_gpu_without_bfloat16_gets_float16_and_no_rival_that_would_stay_eager(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert plan(["point"], CUDA)[0][0].case.dtype == "float16"
    assert contenders(CUDA) == {"pointattn", "eager", "compile", "flex", "sdpa-efficient"}
    assert not contenders(CUDA, dtypes=["bfloat16"]) & {"compile", "flex"}


def test_the_summarys_contests_come_first():
    contests = plan(["point", "fps"], CPU, points=[64, 128])
    first, rest = largest_first(contests)
    assert [(each[0].case.workload, each[0].case.points, each[0].mode) for each in first] == [
        ("point", 128, "step"),
        ("fps", 128, "forward"),
    ]
    assert sorted(first + rest, key=contests.index) == contests


def test_a_size_reaches_only_the_workloads_that_have_it():
    contests = plan(["point", "pool-soft", "fps"], CUDA, points=[512, 64, 512], queries=7, heads=3)
    assert list(dict.fromkeys(contest[0].case.label for contest in contests)) == [
        *(f"4x3x{points}x64 bfloat16" for points in (64, 512)),
        *(f"4x3x7x{points}x128 bfloat16" for points in (64, 512)),
        *(f"16x{points} float32" for points in (64, 512)),
    ]


def test_groups_expand_without_repeats():
    names = choose_workloads(["knn", "geometry"])
    assert names[:2] == ["knn", "fps"]
    assert names.count("knn") == 1


@given(st.lists(st.integers(16, 300), min_size=1, max_size=4))
def test_terrain_blocks_fill_the_unit_sphere(lengths):
    for block in np.split(coordinates.blocks(tuple(lengths), None), np.cumsum(lengths)[:-1]):
        assert np.linalg.norm(block, axis=1).max() == pytest.approx(1)
        assert np.abs(block.mean(axis=0)).max() < 1e-6


@pytest.mark.parametrize("points", [100, 1000])
def test_blocks_of_a_survey_keep_its_centimetres_and_never_repeat_a_point(tmp_path, points):
    survey = np.random.default_rng(0).uniform(0, 0.2, (300, 3)) + np.array([512_695, 6_841_948, 30])
    coordinates.store_cloud(survey, points, tmp_path / "xyz.npy")
    block = coordinates.blocks((points,), tmp_path / "xyz.npy")
    assert len(np.unique(block[:, :2], axis=0)) == points
