"""Jobs run in a process of their own, so that one that crashes, hangs or exhausts memory costs only itself."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from pointattn.profiling import machine
from pointattn.profiling.results import FAILED, OUT_OF_MEMORY, TIMED_OUT

Job = Callable[..., Iterator[dict[str, Any]]]

_OVER_MEMORY_STATUS = 77
_WATCH_SECONDS = 0.05
_DYING_SECONDS = 5
# Where glibc's thresholds end up in a long job. Left to rise, they would spare later contenders page faults.
_SETTLED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}


class Worker:
    """A process that starts when first needed, and again after it has died.

    Args:
        memory_bytes: the resident memory past which it ends itself.
        environment: variables to set in it.
    """

    def __init__(self, memory_bytes: int, **environment: str) -> None:
        self._memory_bytes = memory_bytes
        # The interpreter is never timed.
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self._environment = {**_SETTLED_ALLOCATOR, **inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        self._closed = False

    @property
    def running(self) -> bool:
        return self._process is not None

    def run(self, job: Job, *arguments: Any, timeout: float) -> dict[str, Any]:
        """All that `job(*arguments)` yields, merged, with a "status" and a "note" if it did not end well."""
        deadline = time.monotonic() + timeout
        fields: dict[str, Any] = {}
        try:
            self.start()
            if not self.running:
                return self._stop()
            self._connection.send((job, arguments))
            while self._connection.poll(max(deadline - time.monotonic(), 0)):
                if (update := self._connection.recv()) is None:
                    return fields
                fields |= update
        except (EOFError, OSError):
            return self._stop(_DYING_SECONDS) | fields  # an error that the job reported is the cause of death
        self._stop()
        return fields | {"status": TIMED_OUT, "note": f"stopped after {timeout:.0f} s"}

    def start(self) -> None:
        with self._lock:
            if self.running or self._closed:
                return
            self._connection, theirs = Pipe()
            self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
            program = f"from {__name__} import serve; serve({theirs.fileno()}, {self._memory_bytes})"
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", program],
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the parent, and its compilers end with it
                )

    def close(self) -> None:
        """End the process for good. Another thread's `run` then returns."""
        with self._lock:
            self._closed = True
            self._stop()

    def _stop(self, patience: float = 0) -> dict[str, str]:
        """Kill the process after `patience` seconds, and say why it had died if it had."""
        with self._lock:
            process, self._process = self._process, None
            if process is None:
                return {"status": FAILED, "note": "the worker is not running"}
            was_killed = False
            with contextlib.suppress(subprocess.TimeoutExpired):
                was_killed = process.wait(patience) == -signal.SIGKILL
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            status = process.wait()
            with self._log:
                self._log.seek(0)
                last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        if status == _OVER_MEMORY_STATUS:
            return {"status": OUT_OF_MEMORY, "note": f"passed {self._memory_bytes / 1e9:.1f} GB of main memory"}
        if was_killed:
            return {"status": OUT_OF_MEMORY, "note": "the worker was killed, as the system does when memory runs out"}
        return {"status": FAILED, "note": f"the worker ended with status {status}: {last_words[:200]}"}


def serve(descriptor: int, memory_bytes: int) -> None:
    """The worker's side."""
    threading.Thread(target=_watch, args=(memory_bytes, os.getppid()), daemon=True).start()
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # PyTorch would stop at the physical cores
        torch.set_num_threads(int(threads))
    connection = Connection(descriptor)
    while True:
        job, arguments = connection.recv()
        try:
            for update in job(*arguments):
                connection.send(update)
        except Exception as error:
            connection.send(_describe(error))
        gc.collect()
        gc.freeze()  # later collections, some of them in timed calls, then have little to look through
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after a fault on the GPU this raises, and a new worker takes over
            torch.cuda.empty_cache()
        connection.send(None)


def _describe(error: Exception) -> dict[str, str]:
    message = " ".join(str(error).split())
    exhausted = isinstance(error, MemoryError) or "out of memory" in message or "allocate memory" in message
    return {"status": OUT_OF_MEMORY if exhausted else FAILED, "note": f"{type(error).__name__}: {message[:200]}"}


def _watch(memory_bytes: int, parent: int) -> None:
    """Operating systems grant more memory than they have, so no allocation fails in time."""
    while os.getppid() == parent and machine.resident_bytes() < memory_bytes:
        time.sleep(_WATCH_SECONDS)
    os._exit(_OVER_MEMORY_STATUS)
