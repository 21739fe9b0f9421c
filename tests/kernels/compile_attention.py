"""Compiles attention kernels for an absent GPU and prints what they need, as JSON. It must run uninterpreted."""

import itertools
import json
import sys

import torch

from pointattn import use_backend
from pointattn.kernels import offline
from pointattn.profiling import tune
from tests.parity import OPERATORS, Sizes


def run(capability, operators, sizes, dtype):
    with offline.compiling_for(capability) as compiled, use_backend("triton"):
        for operator in operators:
            problem = OPERATORS[operator](sizes).to(dtype)
            problem.with_inputs(**{name: x.cpu() for name, x in problem.inputs.items()}).run()
    return {kernel.hash: kernel for kernel in compiled}


def table(capability, *widths):
    """The shared memory of each row's heaviest variant."""
    rows = [tune.Row(*row) for row in itertools.product(tune.KERNELS, (torch.float16, torch.float32), widths)]
    return {
        str(row): [built.metadata.shared for built in tune.compile_row(row, None, capability, True)] for row in rows
    }


def operators(capability):
    """Every kernel, on a pack whose width fills no tile."""
    kernels = run(capability, ["weighted, softmax", "channel, unit norm"], Sizes([3000], 5, dim=40), torch.bfloat16)
    for tokens in (5, 200):
        kernels |= run(capability, ["hard pooling"], Sizes([3000], tokens, dim=40), torch.bfloat16)
    return [
        {"name": kernel.name, "shared": kernel.metadata.shared}
        | {word: word in kernel.asm["ptx"] for word in ("atom.", "mma", "wgmma", "cp.async.cg")}
        for kernel in kernels.values()
    ]


def new_sizes(capability):
    """How many kernels a first sweep of N compiles, and how many more a second."""
    names, sweeps = ["point with biases", "soft pooling", "channel"], []
    for sizes in ([1000], [1, 16, 1024, 1201, 1280, 1399, 2500]):
        sweeps.append({})
        for points in sizes:
            for name in names:
                queries = 7 if name == "soft pooling" else points
                sweeps[-1] |= run(capability, [name], Sizes(points, queries, heads=3, dim=18), torch.float16)
    return [len(sweeps[0]), len(sweeps[1].keys() - sweeps[0].keys())]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
