"""Runs a task on several processes that see the environment of a launcher, with gloo on the loopback interface."""

import multiprocessing
import os
import signal
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from pointattn import tasks, use_backend
from pointattn.data.scene_samples import SceneSamples
from pointattn.tasks import loop


def torchrun_node(rank, size):
    names = ("RANK", "GROUP_RANK"), ("WORLD_SIZE", "GROUP_WORLD_SIZE"), ("LOCAL_RANK", "TORCHELASTIC_RUN_ID")
    return {name: str(value) for group, value in zip(names, (rank, size, 0), strict=True) for name in group}


def srun_node(rank, size):
    names = ("PROCID", "NODEID"), ("NTASKS", "NNODES", "STEP_NUM_TASKS", "STEP_NUM_NODES"), ("LOCALID",)
    numbers = {f"SLURM_{name}": value for group, value in zip(names, (rank, size, 0), strict=True) for name in group}
    return {name: str(value) for name, value in numbers.items()} | {"SLURM_NTASKS_PER_NODE": "1"}


def train_on_nodes(node, tiles, folders, settings, fatal_sample=None):
    """Each rank's weights, or its exception. Rank i writes to `folders[i]`, and dies if it reads `fatal_sample`."""
    return on_nodes(node, [partial(_train, tiles, folder, settings, fatal_sample) for folder in folders])


def on_nodes(node, functions):
    """Each rank's result, or its exception. Rank i calls `functions[i]`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pointattn.tasks.loop"])  # so that the slow imports are paid once
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    meeting["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with ExitStack() as stack:
        calls = [
            # A rank's process must end with its task, as under a launcher, or the others would wait for it.
            stack.enter_context(ProcessPoolExecutor(1, context, max_tasks_per_child=1)).submit(
                _call, meeting | node(rank, len(functions)), function
            )
            for rank, function in enumerate(functions)
        ]
        return [call.exception() or call.result() for call in calls]


def _call(environment, function):
    os.environ.update(environment)
    torch.set_num_threads(1)
    with use_backend("torch"):  # a new process would have to load the CPU kernels
        return function()


def _train(tiles, out, settings, fatal_sample):
    read = SceneSamples.__getitem__

    def read_or_die(self, number):
        if number == fatal_sample:
            os.kill(os.getpid(), signal.SIGKILL)
        return read(self, number)

    SceneSamples.__getitem__, loop.draw_curves = read_or_die, lambda *_: None
    return torch.nn.utils.parameters_to_vector(tasks.train(tiles, out, **settings).network.parameters()).tolist()


def predict_or_die(*arguments, fatal_tile=None, **options):
    """`tasks.predict`, which is killed when it has written `fatal_tile` and its receipt, but not yet renamed it."""
    rename = Path.replace

    def rename_or_die(self, target):
        if target.name == fatal_tile:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(self, target)

    Path.replace = rename_or_die
    return tasks.predict(*arguments, **options)
