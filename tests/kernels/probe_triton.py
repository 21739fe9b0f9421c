"""Tries out what `triton_internals` assumes, and prints what it saw as JSON. It must run uninterpreted."""

import json
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl

from pointattn import functional as F
from pointattn import use_backend
from pointattn.kernels.gpu import device, offline, relaunch, replay, segments
from pointattn.kernels.gpu import triton_internals as internals


@triton.jit
def multiply_add(x, count, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(x + at, tl.load(x + at) * tl.load(x + SIZE + at) + 3, at < count)


class RecordingDriver(internals.AbsentDriver):
    """Keeps what Triton would hand to the GPU in each launch."""

    def __init__(self, capability):
        super().__init__(capability)
        self.launches = []
        self.utils = SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": device.SHARED_BYTES[capability]},
            load_binary=lambda name, binary, *_: (name, hash(binary), 0, 0, 1024),
            unload_module=lambda _: None,
        )

    def launcher_cls(self, source, _metadata):
        count = len(source.fn.params)
        # The grid, the stream and the loaded function come first, and the kernel's arguments last.
        return lambda *arguments: self.launches.append(describe((arguments[:5], arguments[-count:])))


def describe(argument):
    if isinstance(argument, tuple):
        return [describe(item) for item in argument]
    if isinstance(argument, replay.Slot):  # the driver asks any pointer argument for just its address
        assert argument.data_ptr() == argument.tensor.data_ptr()
        return describe(argument.tensor)
    return f"{argument.dtype} {argument.shape}" if isinstance(argument, torch.Tensor) else repr(argument)


def tritons_keys(arguments):
    """The key under which Triton would compile each launch. Nothing is compiled."""
    keys = []
    with (
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", lambda key, **_: keys.append(str(key)) or True),
        internals.compile_only(90),
    ):
        for x, count in arguments:
            multiply_add[(1,)](x, count, 32)
    return keys


def variants():
    """For each kind of argument, pairs of our variant and Triton's key."""
    tensors = [torch.empty(128, dtype=dtype)[shift:] for dtype in (torch.half, torch.float) for shift in range(17)]
    numbers = [*range(-17, 66), *(2**power + step for power in (8, 30, 31, 32, 40) for step in (-1, 0, 1))]
    encoded = [segments.encode(number) for number in range(100)]
    cases = {
        "tensor": (map(internals.tensor_variant, tensors), [(x, 5) for x in tensors]),
        "integer": (map(internals.integer_variant, numbers), [(tensors[0], number) for number in numbers]),
        "encoded": (encoded, [(tensors[0], number) for number in encoded]),
    }
    return {kind: list(zip(map(str, ours), tritons_keys(calls), strict=True)) for kind, (ours, calls) in cases.items()}


def compiled():
    x = torch.zeros(64)
    with offline.compiling_for(86) as kernels:
        device.launch(multiply_add, 1, x.device, x, 5, 32)
    (kernel,) = kernels
    return {
        "is untouched": not x.any(),
        "ir": internals.gpu_ir(kernel),
        "ptx": internals.ptx(kernel),
        "machine code": internals.disassemble(kernel),
        "footprint": offline.footprint(kernel),
    }


def relaunches():
    """The same operators compiled, launched again at a new size, through Triton at that size, and until replayed."""
    driver, rounds = RecordingDriver(86), []
    with (
        internals.use_driver(driver),
        mock.patch("pointattn.backend.triton_obstacle", return_value=None),
        mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as search,
        use_backend("triton"),
    ):
        for points, forgets in ((40, False), (300, False), (300, True), *[(300, False)] * 10):
            if forgets:
                relaunch._compiled.clear()
            x, index = torch.zeros(1, points, 2, 16, dtype=torch.half), torch.zeros(1, points, 3, dtype=torch.int64)
            F.point_attention(x, x, x)
            F.neighbor_max(x.flatten(2), index)  # this one passes its constants by name
            rounds.append({"searches": search.call_count, "launches": driver.launches.copy()})
            search.reset_mock()
            driver.launches.clear()
    return rounds


if __name__ == "__main__":
    seen = {"interpreted": internals.INTERPRETED, "parameters": list(internals.parameters(multiply_add).items())}
    print(json.dumps(seen | {probe.__name__: probe() for probe in (variants, compiled, relaunches)}))
