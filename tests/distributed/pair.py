"""Two processes in one gloo group on the loopback interface, which run whatever function they are given."""

import datetime
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import torch


class Pair:
    def __init__(self, store):
        self.processes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
        for joined in [process.submit(join_group, store, rank) for rank, process in enumerate(self.processes)]:
            joined.result()

    def __call__(self, function, *arguments, **options):
        """The function's result on each process."""
        calls = [process.submit(function, *arguments, **options) for process in self.processes]
        return [call.result() for call in calls]

    def close(self):
        self(torch.distributed.destroy_process_group)
        for process in self.processes:
            process.shutdown()


def join_group(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group("gloo", store.as_uri(), timeout, world_size=2, rank=rank)
