"""The threads of labelling: those that run the network, and those that read and write meanwhile."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from pointattn.backend import current_backend, use_backend

# Each thread holds a batch in memory, and all of them share Python's lock between kernels.
MAX_THREADS = 16


@contextmanager
def batch_workers(device: torch.device) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` for batches of inference, whose results do not depend on the number of CPU threads.

    PyTorch rounds differently when it splits an operation among threads, and a launcher changes their number. So each
    batch runs on one thread, and several run at once.
    """
    threads, backend = torch.get_num_threads(), current_backend()
    if device.type != "cpu" or threads == 1:
        yield map
        return

    def call(function: Callable[[Any], Any], batch: Any) -> Any:
        with torch.inference_mode(), use_backend(backend):
            return function(batch)

    torch.set_num_threads(1)
    try:
        with background(min(threads, MAX_THREADS), partial(torch.set_num_threads, 1)) as pool:
            yield lambda function, batches: pool.map(partial(call, function), batches)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def background(threads: int = 1, start: Callable[[], None] | None = None) -> Iterator[ThreadPoolExecutor]:
    """Threads for the length of a block. After Ctrl-C they finish what they have begun, and drop the rest."""
    pool = ThreadPoolExecutor(threads, "pointattn", start)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead[Item, Result](
    read: Callable[[Item], Result], items: Sequence[Item]
) -> Generator[Future[Result], None, None]:
    """Each item's finished `read`. The next one is read while the caller works on this one, and no further one."""
    with background() as reader:
        futures = [reader.submit(read, item) for item in items[:1]]
        for number in range(len(items)):
            futures[0].exception()
            futures += [reader.submit(read, item) for item in items[number + 1 : number + 2]]
            yield futures.pop(0)
