"""Replaying a backend function's launches when it is called again with tensors of the same layout.

On a fast GPU, planning a launch in Python takes longer than many kernels do. The plan depends only on the layout of the
arguments, so once a layout has come up a few times, its PyTorch calls and launches are recorded and then just repeated.
Unlike a CUDA graph, a recording holds no memory and works on tensors at any address.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

# Recording costs about as much as this many replays save, so clouds whose sizes keep changing are never recorded.
CALLS_BEFORE_RECORDING: float = 8
_MOST_LAYOUTS = 1024


class Slot:
    """Stands for a tensor in a recording, and holds the real one during a replay. Triton takes it as a pointer."""

    __slots__ = ("tensor",)
    tensor: Any

    def data_ptr(self) -> int:
        return self.tensor.data_ptr()

    def clear(self) -> None:
        self.tensor = None


def filled(x: Any) -> Any:
    """Recorded arguments, with the present tensors in place of their slots."""
    return x.tensor if type(x) is Slot else _like(x, map(filled, x)) if isinstance(x, (tuple, list)) else x


class _Recorder(TorchFunctionMode):
    """Notes every PyTorch call that gives tensors, and when each of those tensors is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.slots: list[Slot] = []
        self._living: dict[int, tuple[Slot, weakref.ref[Tensor]]] = {}

    def slot_for(self, tensor: Tensor) -> Slot:
        name = id(tensor)

        def on_free(_: object) -> None:  # so a replay needs no more memory than the call did
            self.steps.append(self._living.pop(name)[0].clear)

        if name not in self._living:
            self.slots.append(Slot())
            self._living[name] = self.slots[-1], weakref.ref(tensor, on_free)
        return self._living[name][0]

    def with_slots(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self._living[id(x)][0]
        return _like(x, map(self.with_slots, x)) if isinstance(x, (tuple, list)) else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = _tensors_in([result])
        if _state.recorder is self and (tensors or result is None):  # an assignment to a slice returns None
            arguments = self.with_slots(args), {name: self.with_slots(x) for name, x in (kwargs or {}).items()}
            self.steps.append(functools.partial(_repeat, func, *arguments, [self.slot_for(x) for x in tensors]))
        return result

    def finish(self) -> None:
        self._living.clear()


def _repeat(function: Any, arguments: tuple[Any, ...], named: dict[str, Any], targets: list[Slot]) -> None:
    result = function(*map(filled, arguments), **{name: filled(x) for name, x in named.items()})
    if isinstance(result, Tensor):
        targets[0].tensor = result
    else:
        for slot, tensor in zip(targets, result or (), strict=True):
            slot.tensor = tensor


class _Recording:
    """The calls of one function on one layout. Its slots are shared, so each thread has its own recordings."""

    def __init__(self) -> None:
        self.calls = 0
        self.inputs: list[Slot] = []

    def record(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        # One tensor may be given twice now, as q and as k, and two different ones in a later call.
        arguments, recorder = _aliased(arguments), _Recorder()
        inputs = [recorder.slot_for(tensor) for tensor in _tensors_in(arguments)]
        _state.recorder = recorder
        try:
            with recorder:
                sees_calls = has_torch_function(_tensors_in(arguments))
                if not sees_calls:  # a caller has turned `__torch_function__` off, so steps would be missing
                    _state.recorder = None
                function(*arguments)
        finally:
            _state.recorder = None
            recorder.finish()
        if sees_calls:
            self.inputs, self.steps, self.slots = inputs, recorder.steps, recorder.slots

    def replay(self, tensors: list[Tensor]) -> None:
        for slot, tensor in zip(self.inputs, tensors, strict=True):
            slot.tensor = tensor
        try:
            for step in self.steps:
                step()
        finally:
            for slot in self.slots:
                slot.tensor = None


class _State(threading.local):
    recorder: _Recorder | None = None

    def __init__(self) -> None:
        self.recording_for = functools.lru_cache(_MOST_LAYOUTS)(lambda *layout: _Recording())


_state = _State()


def replayed[**P](function: Callable[P, None]) -> Callable[P, None]:
    """For a backend function that fills tensors, and whose launches follow from the layout of its arguments alone.

    It must be called by position, must not read a tensor's values on the host, and must not keep tensors of its own.
    """

    run: Callable[..., None] = function

    @functools.wraps(function)
    def call(*arguments: Any) -> None:
        if _state.recorder is not None:
            return run(*arguments)
        tensors: list[Tensor] = []
        layout, device = _layout_of(arguments, tensors), tensors[0].device
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return call(*arguments)
        recording = _state.recording_for(function, device, torch.backends.cuda.matmul.fp32_precision, *layout)
        recording.calls += 1
        if recording.calls <= CALLS_BEFORE_RECORDING:
            return run(*arguments)
        return recording.replay(tensors) if recording.inputs else recording.record(run, arguments)

    return call  # type: ignore[return-value]


def note_launch(launch_again: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Adds a launch to the recording that is being made, if there is one. It will be given slots for its tensors."""
    if (recorder := _state.recorder) is not None:
        recorder.steps.append(functools.partial(launch_again, *recorder.with_slots(arguments)))


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hides the PyTorch calls inside it from the recording."""
    recorder, _state.recorder = _state.recorder, None
    try:
        yield
    finally:
        _state.recorder = recorder


def _layout_of(arguments: Any, tensors: list[Tensor]) -> list[Any]:
    """All that a plan can depend on. The tensors are appended to `tensors`."""
    layout: list[Any] = []
    for x in arguments:
        if x is None:
            layout.append(x)
        elif isinstance(x, Tensor):
            layout += x.shape, x.stride(), x.dtype, x.data_ptr() % 16
            tensors.append(x)
        elif isinstance(x, (tuple, list)):
            layout += len(x), *_layout_of(x, tensors)
        else:
            layout.append(x)
    return layout


def _tensors_in(arguments: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    for x in arguments:
        tensors += [x] if isinstance(x, Tensor) else _tensors_in(x) if isinstance(x, (tuple, list)) else []
    return tensors


def _aliased(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else _like(x, map(_aliased, x)) if isinstance(x, (tuple, list)) else x


def _like(sequence: Any, items: Any) -> Any:
    """The items in a list, tuple or named tuple of the sequence's kind."""
    return getattr(sequence, "_make", type(sequence))(items)
