"""The interpreter accepts code that the compiler rejects, so the kernels are also built for real GPUs.

POINTATTN_COMPILE_ALL=1 builds every kernel, and every entry of the table in every precision, for every card.
"""

import json
import os

import pytest

from tests.support import run_python

pytest.importorskip("triton")

CARDS = [80, 86, 89, 90, 100, 120]
IS_WHOLE = int(bool(os.environ.get("POINTATTN_COMPILE_ALL")))


def compiled(*arguments):
    return json.loads(run_python("-m", "tests.kernels.compile_attention", *map(str, arguments)))


@pytest.fixture(scope="module")
def loops():
    return compiled("loops")


@pytest.mark.parametrize("capability", CARDS if IS_WHOLE else [90])
def test_the_tile_table_fits_the_card_and_neither_races_nor_serialises(capability):
    for row, kernels in compiled("table", capability, IS_WHOLE).items():
        assert {kernel["flaw"] for kernel in kernels} == {None}, row


@pytest.mark.parametrize("capability", CARDS)
def test_kernels_build_with_tensor_cores_and_wide_loads_and_without_atomics(capability):
    is_whole = IS_WHOLE or capability == 90
    kernels = compiled("operators", capability, int(is_whole))
    streaming = {"_forward", "_backward", "_assign", "_pool", "_spread", "_backward_one_tile", "_gram"}
    names = streaming | {"_gather", "_write_value_map", "_mix"} if is_whole else {"_forward", "_backward"}
    assert {kernel["name"] for kernel in kernels} == names | {"_merge"}
    for kernel in kernels:
        assert kernel["flaw"] is None, kernel
        assert not kernel["atom."], kernel
        if kernel["name"] in streaming:
            assert kernel["mma"], kernel
            assert kernel["cp.async.cg"], kernel
        if kernel["name"] in ("_forward", "_backward"):
            assert kernel["wgmma"] == (capability == 90), kernel
            assert bool(kernel["tensor memory"]) == (capability == 100), kernel
        if kernel["name"] == "_backward" and capability != 100:
            assert kernel["barriers"] <= 6, kernel  # dozens, if the position bias's sums leave their threads


def test_the_position_bias_sums_stay_within_their_threads(loops):
    assert loops["bias"]["shuffles"] == loops["bias"]["spills"] == 0
    assert loops["bias"]["barriers"] <= 2


def test_a_loop_over_presplit_halves_needs_no_more_barriers_than_one_in_16_bits(loops):
    assert loops["presplit"]["barriers"] <= 2


def test_tf32_operands_are_rounded(loops):
    assert loops["tf32"]["cvt.rna.tf32"]


def test_the_tuner_rejects_tiles_that_race(loops):
    assert "overwrites shared memory" in loops["racing"]
    assert {tuple(tiles[:4]) for tiles in loops["kept"]} == {(64, 64, 4, 3)}


def test_serialised_products_are_seen(loops):
    assert loops["starved"] == "ptxas serialises its products"


def test_the_tuner_caps_registers_where_that_adds_warps_and_spills_nothing(loops):
    assert loops["chosen"] == [[128, 64, 8, 3, 128]]
    assert loops["capped"]["spills"] == 0


def test_a_new_number_of_points_compiles_nothing():
    first, more = compiled("new_sizes")
    assert first > 0
    assert more == 0


def test_a_relaunch_never_takes_a_kernel_compiled_for_other_arguments():
    tritons, ours, pairs = compiled("relaunch_keys")
    assert tritons > 100
    assert ours == pairs
