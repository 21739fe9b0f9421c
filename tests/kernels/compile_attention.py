"""Compiles attention kernels for an absent GPU and prints what they need, as JSON. It must run uninterpreted."""

import itertools
import json
import sys
from unittest import mock

import torch
import triton

from pointattn import use_backend
from pointattn.kernels.gpu import offline, relaunch
from pointattn.profiling import tune
from tests.parity import OPERATORS, Sizes
from tests.support import DTYPES


def on_cpu(problem, dtype):
    return problem.with_inputs(**{name: x.cpu() for name, x in problem.to(dtype).inputs.items()})


def run(capability, operators, sizes, dtype):
    with offline.compiling_for(capability) as compiled, use_backend("triton"):
        for operator in operators:
            on_cpu(OPERATORS[operator](sizes), dtype).run()
    return {kernel.hash: kernel for kernel in compiled}


def table(capability, *widths):
    """The needs of each row's heaviest variant."""
    rows = [tune.Row(*row) for row in itertools.product(tune.KERNELS, (torch.float16, torch.float32), widths)]
    return {str(row): list(map(needs, tune.compile_row(row, None, capability, True))) for row in rows}


def needs(kernel):
    facts = {"name": kernel.name, "shared": kernel.metadata.shared, "races": offline.refills_too_early(kernel)}
    return facts | {word: word in kernel.asm["ptx"] for word in ("atom.", "mma", "wgmma", "cp.async.cg")}


def operators(capability):
    """Every kernel, on a pack whose width fills no tile."""
    kernels = run(capability, ["weighted, softmax", "channel, unit norm"], Sizes([3000], 5, dim=40), torch.bfloat16)
    for tokens in (5, 200):
        kernels |= run(capability, ["hard pooling"], Sizes([3000], tokens, dim=40), torch.bfloat16)
    return list(map(needs, kernels.values()))


def variants(problems):
    """For each launch, our key and the one that Triton would compile for. Nothing is compiled."""
    pairs, launch = [], relaunch.run

    def note_ours(kernel, programs, device, arguments, options):
        pairs.append([relaunch.variant_key(kernel, arguments, options)])
        launch(kernel, programs, device, arguments, options)

    def note_tritons(key, fn, **_):
        pairs[-1].append((fn.name, str(key)))
        return True

    with (
        mock.patch.object(relaunch, "run", note_ours),
        mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note_tritons),
        offline.compiling_for(90),
        use_backend("triton"),
    ):
        for problem in problems:
            problem.run()
    return {tuple(pair) for pair in pairs}


def new_sizes():
    """How many kernels a first sweep of N compiles, and how many more a second."""

    def sweep(sizes):
        for points, name, is_packed in itertools.product(sizes, OPERATORS, (False, True)):
            lengths = [points // 3, points - points // 3] if is_packed else points
            queries = lengths if name.startswith("point") else 50
            yield on_cpu(OPERATORS[name](Sizes(lengths, queries, heads=3, dim=18)), torch.float16)

    first, second = ({key for _, key in variants(sweep(sizes))} for sizes in ([1000, 1200], [1201, 1280, 1399, 9000]))
    return [len(first), len(second - first)]


def relaunch_keys():
    """How many variants Triton tells apart, how many we do, and how many pairs of both there are."""

    def problems():
        for name, dim, heads, shift, dtype in itertools.product(OPERATORS, (1, 16, 18), (1, 16), (0, 1), DTYPES[:2]):
            problem = on_cpu(OPERATORS[name](Sizes(points=dim + 15, heads=heads, dim=dim)), dtype)
            for moved in ("k", "v"):
                x = problem.inputs[moved]
                yield problem.with_inputs(**{moved: x.new_empty(x.numel() + shift)[shift:].view_as(x)})

    pairs = variants(problems())
    return [len({key for _, key in pairs}), len({key for key, _ in pairs}), len(pairs)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(int, sys.argv[2:]))))
