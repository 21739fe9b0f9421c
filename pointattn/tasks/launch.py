"""This process's place among those that torchrun or SLURM's srun started."""

import os
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Launch:
    """How a job was started. The defaults describe a single process that no launcher started.

    Attributes:
        launcher: the program that started the processes.
        rank: this process's number in the whole job, from 0.
        local_rank: its number on its own machine.
        world_size: the number of processes in the job.
        nodes: the number of machines in the job.
    """

    launcher: Literal["torchrun", "srun"] | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    nodes: int = 1


def find_launch() -> Launch:
    """Read the launcher's environment variables. torchrun comes first, because srun may start one on each node."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return Launch("torchrun", *_numbers("RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE"))
    # SLURM_NTASKS would not do: a batch script has it too, and runs alone unless it calls srun.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return Launch(
            "srun", *_numbers("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES")
        )
    return Launch()


def _numbers(*variables: str) -> list[int]:
    return [int(os.environ[name]) for name in variables]
