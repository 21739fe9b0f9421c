"""A replay gives what the call would have given, for any tensors of the recorded layout."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from pointattn import functional as F
from pointattn import use_backend
from tests.parity import OPERATORS, Sizes
from tests.support import DEVICE

pytest.importorskip("triton")

from pointattn.kernels.gpu import device, replay


@pytest.fixture(autouse=True)
def _recording_at_once(monkeypatch, poisoned_buffers):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 0)
    with use_backend("triton"):
        yield


def directly(function):
    with mock.patch.object(replay, "CALLS_BEFORE_RECORDING", math.inf):
        return function()


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(Sizes(clouds=1, heads=1), torch.float32), (Sizes([40, 5], 3, heads=1), torch.bfloat16)],
    ids=["dense", "packed"],
)
def test_a_replay_plans_nothing_and_gives_the_same_bits(name, sizes, dtype):
    first, second = (OPERATORS[name](sizes).to(dtype) for _ in range(2))
    first.run()
    with mock.patch.object(device, "launch", side_effect=AssertionError("a launch was planned")):
        replayed = second.run()
    torch.testing.assert_close(replayed, directly(second.run), rtol=0, atol=0)


def test_a_split_softmax_is_replayed():
    first, second = (OPERATORS["point with biases"](Sizes(520, 3, clouds=1)).to(torch.float16) for _ in range(2))
    first.run()
    torch.testing.assert_close(second.run(), directly(second.run), rtol=0, atol=0)


def test_tensors_that_were_one_when_recorded_may_differ_later():
    q, k, v = torch.randn(3, 1, 20, 2, 16, device=DEVICE)
    F.point_attention(q, q, q)
    assert F.point_attention(q, k, v).equal(directly(lambda: F.point_attention(q, k, v)))


def test_another_stride_alignment_scale_or_precision_is_planned_anew():
    storage = torch.randn(2 * 20 * 32 + 1, device=DEVICE)

    def attend(offset=0, row_stride=32, scale=0.3):
        x = storage.as_strided((1, 20, 2, 16), (0, row_stride, 16, 1), offset)
        assert F.point_attention(x, x, x, scale=scale).equal(directly(lambda: F.point_attention(x, x, x, scale=scale)))

    for change in ({}, {"offset": 1}, {"row_stride": 64}, {"scale": 0.1}):
        attend(**change)
    torch.set_float32_matmul_precision("high")
    try:
        attend()
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_replay_frees_scratch_when_the_call_did_and_keeps_nothing():
    made, alive = [], []

    def look(tensor):
        alive.append([ref() is not None for ref in made])
        made.append(weakref.ref(replay.filled(tensor)))

    @replay.replayed
    def fill(x, out):
        for _ in range(2):
            scratch = x * 2
            look(scratch)
            replay.note_launch(look, (scratch,))
            out[1:] = scratch[1:]
            del scratch

    for value in (1.0, 3.0):
        made.clear()
        alive.clear()
        x, out = torch.full((3,), value), torch.zeros(3)
        fill(x, out)
        assert out.tolist() == [0, 2 * value, 2 * value]
        assert alive == [[], [False]]
        made += map(weakref.ref, (x, out))
        del x, out
        gc.collect(0)
        assert not any(ref() is not None for ref in made)


def test_nothing_is_recorded_while_torch_hides_its_calls():
    planned = []

    @replay.replayed
    def double(x, out):
        planned.append(True)
        out.copy_(x + x)

    x, outs = torch.ones(3), torch.zeros(4, 4)[:, :3]
    with torch._C.DisableTorchFunction():
        double(x, outs[0])
    for out in outs[1:]:
        double(x, out)
    assert outs.unique().tolist() == [2]
    assert len(planned) == 2


def test_threads_do_not_share_a_recording():
    @replay.replayed
    def double(x, out):
        out.copy_(x + x)

    def work(value):
        x, outs = torch.full((5000,), float(value)), torch.empty(200, 5000)
        for out in outs:
            double(x, out)
        return outs.unique().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[0], [2], [4], [6]]
