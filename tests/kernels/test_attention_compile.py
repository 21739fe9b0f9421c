"""The interpreter accepts code that the compiler rejects, so the kernels are also built for real GPUs.

By default that covers the table's widest rows, where shared memory is tight, on one card of each tier.
POINTATTN_COMPILE_ALL=1 builds every row for every card.
"""

import json
import os

import pytest

from tests.support import run_python

pytest.importorskip("triton")

SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448, 120: 101_376}
ROWS = [(86, 256), (90, 256)]
if os.environ.get("POINTATTN_COMPILE_ALL"):
    ROWS = [(capability, width) for capability in SHARED_BYTES for width in (32, 64, 128, 256)]


def compiled(*arguments):
    return json.loads(run_python("-m", "tests.kernels.compile_attention", *map(str, arguments)))


@pytest.mark.parametrize(("capability", "width"), ROWS)
def test_the_tile_table_fits_shared_memory_and_never_refills_it_early(capability, width):
    for row, kernels in compiled("table", capability, width).items():
        assert kernels or "one_tile" in row, row
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_BYTES[capability], row
            assert not kernel["races"], row


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_builds_with_tensor_cores_and_wide_loads_and_without_atomics(capability):
    kernels = compiled("operators", capability)
    streaming = {"_forward", "_backward", "_assign", "_pool", "_spread", "_backward_one_tile", "_gram"}
    assert {kernel["name"] for kernel in kernels} == streaming | {"_merge", "_gather", "_write_value_map", "_mix"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel
        assert not kernel["atom."], kernel
        assert not kernel["races"], kernel
        if kernel["name"] in streaming:
            assert kernel["mma"], kernel
            assert kernel["cp.async.cg"], kernel
        if kernel["name"] in ("_forward", "_backward"):
            assert kernel["wgmma"] == (capability == 90), kernel


def test_a_new_number_of_points_compiles_nothing():
    first, more = compiled("new_sizes")
    assert first > 0
    assert more == 0


def test_a_relaunch_never_takes_a_kernel_compiled_for_other_arguments():
    tritons, ours, pairs = compiled("relaunch_keys")
    assert tritons > 100
    assert ours == pairs
