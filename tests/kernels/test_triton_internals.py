"""What the package assumes of Triton's private parts. A new release of Triton that changes one fails here first."""

import json

import pytest
import torch

from tests.support import run_python

internals = pytest.importorskip("pointattn.kernels.gpu.triton_internals")


@pytest.fixture(scope="module")
def seen():
    return json.loads(run_python("-m", "tests.kernels.probe_triton"))


def test_the_interpreter_is_seen(seen):
    assert not seen["interpreted"]
    assert torch.cuda.is_available() != internals.INTERPRETED


def test_parameters_come_in_order_and_say_which_are_constant(seen):
    assert seen["parameters"] == [["x", False], ["count", False], ["SIZE", True]]


@pytest.mark.parametrize("kind", ["tensor", "integer"])
def test_arguments_of_one_variant_take_one_compiled_kernel(seen, kind):
    pairs = set(map(tuple, seen["variants"][kind]))
    assert len({ours for ours, _ in pairs}) == len(pairs)
    assert len({tritons for _, tritons in pairs}) >= 4


def test_all_encoded_sizes_take_one_compiled_kernel(seen):
    assert len({tritons for _, tritons in seen["variants"]["encoded"]}) == 1


def test_a_kernel_compiles_for_an_absent_gpu_without_running(seen):
    compiled = seen["compiled"]
    assert compiled["is untouched"]
    assert "cuda:86" in compiled["ir"]
    assert ".target sm_86" in compiled["ptx"]
    assert "sm_86" in compiled["machine code"]
    shared_bytes, registers, spilled_bytes = compiled["footprint"]
    assert shared_bytes == spilled_bytes == 0
    assert 0 < registers < 32


def test_multiplications_fuse_with_additions(seen):
    assert "FFMA" in seen["compiled"]["machine code"]
    assert "FMUL" not in seen["compiled"]["machine code"]


def test_a_relaunch_skips_tritons_search_and_hands_the_driver_the_same(seen):
    first, again, through_triton, *later = seen["relaunches"]
    assert [first["searches"], again["searches"], through_triton["searches"]] == [2, 0, 2]
    assert len(again["launches"]) == 2
    assert again["launches"] == through_triton["launches"] != first["launches"]
    assert later == [again] * 10  # the last ones are replays
