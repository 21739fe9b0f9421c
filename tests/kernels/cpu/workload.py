"""A fixed workload that reaches every CPU kernel, at sizes that fill no tile. As a script it saves its results."""

import importlib
import json
import pkgutil
import re
import sys

import llvmlite.binding
import torch

from pointattn import Packing
from pointattn import functional as F
from pointattn.kernels import cpu
from pointattn.kernels.cpu import target
from pointattn.kernels.cpu.launch import Kernel
from tests.convolution import convolution, voxels
from tests.parity import OPERATORS, Sizes

SIZES = [
    (Sizes(points=333, queries=290, clouds=1, heads=2, dim=18, value_dim=70), torch.float32),
    (Sizes(points=[1100, 0, 1, 37], queries=[9, 3, 0, 20], heads=1, dim=48), torch.bfloat16),
    (Sizes(points=[*range(40)], queries=5, heads=3, dim=3), torch.float16),
    (Sizes(points=300, queries=17, clouds=2, heads=2, dim=32), torch.float32),
]


def kernels():
    modules = [
        importlib.import_module(f"{cpu.__name__}.{module.name}") for module in pkgutil.iter_modules(cpu.__path__)
    ]
    return {value for module in modules for value in vars(module).values() if isinstance(value, Kernel)}


def results():
    torch.manual_seed(0)
    found = {}
    for number, (sizes, dtype) in enumerate(SIZES):
        for name, problem in OPERATORS.items():
            found[f"{name} {number}"] = problem(sizes).to(dtype).run()
        found[f"projected {number}"] = projected(dtype)
    for lengths in ([5000], [700, 0, 3, 40], [*range(1, 30)]):
        for dtype in (torch.float32, torch.float64):
            found[f"geometry {lengths} {dtype}"] = geometry(Packing.from_lengths(lengths), dtype)
    for points, inputs, outputs, dtype in ((9001, 6, 35, torch.float32), (301, 150, 131, torch.bfloat16)):
        found[f"convolution {points}"] = convolution(voxels(1, points, extent=20), inputs, outputs).to(dtype).run()
    found["frozen"] = frozen_network()
    return found


def frozen_network():
    """The two kernels of a network that is frozen for labelling."""
    from pointattn.kernels.cpu.layer import Call, Weights, layer
    from pointattn.kernels.cpu.neighborhoods import describe

    xyz, x = torch.randint(64, (2, 77, 3)) / 64, torch.rand(154, 21)
    graph, out = F.knn(xyz, xyz, 7).index, torch.empty(154, 19)
    shapes, weights = describe(xyz, graph), Weights(torch.rand(34, 32) - 0.5, torch.rand(32), torch.rand(32))
    layer(Call(weights, x, shapes.flatten(1).T, torch.rand(154, 19), torch.rand(154, 32), graph, True, out))
    return shapes, out


def projected(dtype):
    """The two products of channel attention on their own."""
    from pointattn.ops.channel import gram, mix

    x = torch.randn(2, 300, 2, 20).to(dtype).requires_grad_()
    moments = gram(x, None, 2, None, "numba")
    out = mix(x, moments[:, :, :-2].mT / 300, moments[:, :, -1] / 300, None, "numba")
    return out.detach(), torch.autograd.grad(out, x, x.detach())


def geometry(packing, dtype):
    xyz = (torch.randint(64, (packing.total, 3)) / 64).to(dtype)
    xyz[-1] = torch.nan
    features = torch.randn(packing.total, 21, requires_grad=True)
    samples = F.farthest_point_sample(xyz, Packing.from_lengths(packing.lengths // 2), packing=packing)
    nearest = [F.knn(xyz, queries, k, packing=packing).index for k, queries in ((3, xyz), (16, xyz + 0.01), (70, xyz))]
    nearest.append(F.knn(xyz.repeat(1, 3), xyz.repeat(1, 3), 20, packing=packing).index)
    ball = F.ball_query(xyz, xyz, 0.2, 9, packing=packing)
    out = F.neighbor_max(features, ball) + F.interpolate(features, xyz.float(), xyz.float() + 0.25, packing=packing)
    return samples, nearest, ball, out.detach(), torch.autograd.grad(out, features, features.detach())


def assembly_for_neon(kernel):
    """NEON takes the same blocks as AVX2, so the AVX2 build's code is what it would compile."""
    llvmlite.binding.initialize_all_targets()
    llvmlite.binding.initialize_all_asmprinters()
    triple = "aarch64-unknown-linux-gnu"
    machine = llvmlite.binding.Target.from_triple(triple).create_target_machine(features="+neon", opt=2)
    module = llvmlite.binding.parse_assembly(kernel.compiled.inspect_llvm())
    module.triple, module.data_layout = triple, str(machine.target_data)
    return machine.emit_assembly(module)


if __name__ == "__main__":
    torch.save(results(), sys.argv[1])
    facts = {"build": [target.INSTRUCTION_SET, target.IS_CHECKED], "source": cpu.__file__}
    facts["idle"] = [kernel.function.__name__ for kernel in kernels() if "compiled" not in vars(kernel)]
    if "neon" in sys.argv:
        code = "".join(map(assembly_for_neon, kernels()))
        facts["x86"] = sorted(
            {name for kernel in kernels() for name in re.findall(r"%([yz]mm)", kernel.compiled._library.get_asm_str())}
        )
        facts["neon"] = {
            "multiplies": len(re.findall(r"fmla\s+v\d+\.4s", code)),
            "calls": sorted(set(re.findall(r"\bbl\s+(\w+)", code))),
        }
    print(json.dumps(facts))
