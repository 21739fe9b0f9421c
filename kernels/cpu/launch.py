"""Launching a kernel: its threads, their scratch memory, and the tasks that they share out.

Every thread runs the whole kernel, which has this form:

    worker = join(call)
    tile = take(worker, 4096, np.float32)
    for task in tasks(worker, count):
        ...

A launch first runs it once with no task to give, which adds up the memory that it takes. So a kernel must touch its
scratch only inside the loop, and all its threads must take the same amounts.
"""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch
from numba import types
from torch import Tensor

from pointattn.kernels.cpu import threads
from pointattn.kernels.cpu.compiler import I32, I64, Emitter, Operand, compile_entry, define_iterator, jit, primitive
from pointattn.kernels.cpu.pages import prefer_huge_pages
from pointattn.kernels.cpu.pointers import Pointer, PointerType, address_of, make_pointer
from pointattn.kernels.cpu.records import RecordType, add_words, format_of

BAD_BOUNDS, BAD_INDEX = 1, 2
_FAILURES = {
    BAD_BOUNDS: (ValueError, "the bounds of a Packing must rise from 0 to its number of rows; they have been changed"),
    BAD_INDEX: (IndexError, "an index is out of range"),
}
# Roughly the cycles of work that repay waking one more thread.
_WORK_PER_THREAD = 60_000
# Where each thread needs much scratch, fewer threads run, so that the memory does not grow with the number of cores.
_MOST_SCRATCH_BYTES = 1 << 29
_LINE_BYTES = 64

# The words that precede a kernel's arguments. The busy counter of tasks has a cache line to itself.
_NEXT_TASK, _JOINED, _THREADS, _FAILURE, _SCRATCH, _SCRATCH_BYTES, _COUNTERS, _COUNTER_BYTES = 0, *range(8, 15)
_HEADER = 16
# The words of a worker.
_OWN_HEADER, _OWN_NUMBER, _OWN_BYTES = range(3)


class Kernel:
    """Decorates a function of one argument, annotated with a named tuple that `records` can pack."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self.function, self.record = function, function.__annotations__["call"]
        self._packer = struct.Struct("q" * _HEADER + format_of(self.record))
        self._words = ctypes.c_int64 * (self._packer.size // 8)

    @functools.cached_property
    def compiled(self) -> Any:
        return compile_entry(self.function, RecordType(self.record))

    @functools.cached_property
    def _entry(self) -> Any:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.compiled.address)

    def __call__(self, call: Any, work: int, *results: Tensor | None) -> None:
        """Runs the kernel, without the GIL.

        Args:
            work: a guess at its cycles, which only chooses the number of threads.
            results: the fresh tensors in `call` that may be large.
        """
        values = [0] * _HEADER
        add_words(values, call)
        words = self._words.from_buffer_copy(self._packer.pack(*values))
        arguments = ctypes.addressof(words) + 8 * _HEADER
        self._entry(arguments)
        if not words[_FAILURE]:
            each = words[_SCRATCH_BYTES]
            count = max(1, min(threads.available(), work // _WORK_PER_THREAD, _MOST_SCRATCH_BYTES // max(each, 1)))
            scratch = torch.empty(count * each, dtype=torch.uint8, device="cpu")
            prefer_huge_pages(scratch, *results)
            counters = (ctypes.c_byte * words[_COUNTER_BYTES])() if count > 1 else None
            words[_JOINED], words[_THREADS], words[_SCRATCH] = 0, count, scratch.data_ptr()
            words[_COUNTERS] = 0 if counters is None else ctypes.addressof(counters)
            threads.run(self._entry, arguments, count)
        if failure := words[_FAILURE]:
            kind, message = _FAILURES[failure]
            raise kind(message)


_WORKER = PointerType(types.int64)
Worker = Any  # for annotations


def _own(emit: Emitter, worker: Operand, word: int) -> Any:
    return address_of(emit, worker, I64(word), I64(1))


def _shared(emit: Emitter, worker: Operand, word: int) -> Any:
    b = emit.builder
    return b.gep(b.inttoptr(b.load(_own(emit, worker, _OWN_HEADER)), I64.as_pointer()), [I64(word)])


@primitive(_WORKER)
def join(emit: Emitter, call: Operand) -> Any:
    """This thread's part in the launch. Call it once, in the kernel itself."""
    b = emit.builder
    header, own = b.gep(call.value, [I64(-_HEADER)]), b.alloca(I64, 3)
    number = b.atomic_rmw("add", b.gep(header, [I64(_JOINED)]), I64(1), "monotonic")
    for word, value in {_OWN_HEADER: b.ptrtoint(header, I64), _OWN_NUMBER: number, _OWN_BYTES: I64(0)}.items():
        b.store(value, b.gep(own, [I64(word)]))
    return make_pointer(emit, types.int64, b.ptrtoint(own, I64), I64(3 * 8))


@primitive(lambda _, count, dtype: PointerType(dtype.instance_type))
def take(emit: Emitter, worker: Operand, count: Operand, dtype: Operand) -> Any:
    """This thread's own buffer of `count` elements. It starts on a cache line, and holds anything."""
    b, kind = emit.builder, dtype.kind.instance_type
    size, start = b.mul(emit.cast(count), I64(kind.bitwidth // 8)), b.load(_own(emit, worker, _OWN_BYTES))
    end = b.add(start, b.and_(b.add(size, I64(_LINE_BYTES - 1)), I64(-_LINE_BYTES)))
    b.store(end, _own(emit, worker, _OWN_BYTES))
    with b.if_then(_is_measuring(emit, worker)):
        b.store(end, _shared(emit, worker, _SCRATCH_BYTES))
    before = b.mul(b.load(_own(emit, worker, _OWN_NUMBER)), b.load(_shared(emit, worker, _SCRATCH_BYTES)))
    return make_pointer(emit, kind, b.add(b.load(_shared(emit, worker, _SCRATCH)), b.add(before, start)), size)


def _is_measuring(emit: Emitter, worker: Operand) -> Any:
    return emit.builder.icmp_signed("==", emit.builder.load(_shared(emit, worker, _THREADS)), I64(0))


@primitive(types.int64)
def count_threads(emit: Emitter, worker: Operand) -> Any:
    """How many threads share the tasks, or 0 in the run that measures. No result may depend on it."""
    return emit.builder.load(_shared(emit, worker, _THREADS))


def _next_task(emit: Emitter, state: Any) -> tuple[Any, Any]:
    b = emit.builder
    worker, count = Operand(_WORKER, b.extract_value(state, 0)), b.extract_value(state, 1)
    task, number = emit.variable(count), b.load(_own(emit, worker, _OWN_NUMBER))
    with b.if_then(b.icmp_signed("<", number, b.load(_shared(emit, worker, _THREADS)))):
        b.store(b.atomic_rmw("add", _shared(emit, worker, _NEXT_TASK), I64(1), "monotonic"), task)
    return b.load(task), b.icmp_signed("<", b.load(task), count)


_TASKS = define_iterator("Tasks", [_WORKER, types.int64], _next_task)


@primitive(_TASKS)
def tasks(emit: Emitter, worker: Operand, count: Operand) -> Any:
    """Iterates over this thread's share of `range(count)`: each time, the lowest number that no thread has had."""
    b = emit.builder
    return b.insert_value(b.insert_value(emit.type_of(_TASKS)(None), worker.value, 0), emit.cast(count), 1)


@primitive(types.void)
def fail(emit: Emitter, worker: Operand, failure: Operand) -> None:
    """Makes the launch raise once it has ended. The kernel goes on, and must skip what was wrong."""
    emit.builder.store_atomic(emit.cast(failure), _shared(emit, worker, _FAILURE), "monotonic", 8)


@primitive(PointerType(types.int64))
def take_turns(emit: Emitter, worker: Operand, queues: Operand) -> Any:
    """Counters that all threads share, for `await_turn` and `pass_turn`. A kernel takes them once at most."""
    b = emit.builder
    size = b.mul(emit.cast(queues), I64(8))
    with b.if_then(_is_measuring(emit, worker)):
        b.store(size, _shared(emit, worker, _COUNTER_BYTES))
    return make_pointer(emit, types.int64, b.load(_shared(emit, worker, _COUNTERS)), size)


def _has_counters(emit: Emitter, turns: Operand) -> Any:
    """A single thread gets none, since it is always its turn."""
    return emit.builder.icmp_signed(
        "!=", emit.builder.ptrtoint(emit.builder.extract_value(turns.value, 0), I64), I64(0)
    )


@primitive(types.boolean)
def _is_turn(emit: Emitter, turns: Operand, queue: Operand, turn: Operand) -> Any:
    b, now = emit.builder, emit.variable(emit.cast(turn))
    with b.if_then(_has_counters(emit, turns)):
        b.store(b.load_atomic(address_of(emit, turns, emit.cast(queue), I64(1)), "acquire", 8), now)
    return b.icmp_signed("==", b.load(now), emit.cast(turn))


@primitive(types.void)
def _yield_core(emit: Emitter) -> None:
    emit.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@jit
def await_turn(turns: Pointer, queue: int, turn: int) -> None:
    """Waits until turns 0 to `turn - 1` of a queue have been passed on.

    Tasks that add to the same sums do so in turn, which fixes the order of the additions whatever the threads do. The
    earlier turns must belong to lower tasks: those are already running, so the wait ends.
    """
    spins = 0
    while not _is_turn(turns, queue, turn):
        spins += 1
        if spins > 4096:  # the thread before may be waiting for this very core
            _yield_core()


@primitive(types.void)
def pass_turn(emit: Emitter, turns: Operand, queue: Operand, turn: Operand) -> None:
    b = emit.builder
    with b.if_then(_has_counters(emit, turns)):
        b.store_atomic(b.add(emit.cast(turn), I64(1)), address_of(emit, turns, emit.cast(queue), I64(1)), "release", 8)
