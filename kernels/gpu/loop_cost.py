"""An estimate of the cycles that one pass through a compiled kernel's main loop takes, from its machine code.

It applies nominal rates to counts, so it can rank tiles for a GPU that is not there. It does not predict a time.
"""

import re
from typing import Any, NamedTuple

from pointattn.kernels.gpu import device, offline, triton_internals

# For one processor and cycle, by compute capability: 16-bit FLOP on tensor cores, with sums in float32.
TENSOR_FLOP = {80: 2048, 86: 512, 89: 512, 90: 4096, 120: 512}
_SCHEDULERS, _REGISTERS, _WARP = 4, 65_536, 32
_SHARED_BYTES_PER_CYCLE, _CACHE_BYTES_PER_CYCLE = 128, 32
_RESERVED_BYTES = 1024  # of shared memory, for each program
_EXP_CYCLES, _WAIT_CYCLES = 8, 40


class Instruction(NamedTuple):
    address: int
    is_guarded: bool
    name: str
    operands: str

    @property
    def target(self) -> int | None:
        """Where a branch leads."""
        return int(self.operands.rpartition("0x")[2], 16) if self.name.startswith("BRA") else None

    @property
    def flop(self) -> int:
        """One warp's work on tensor cores."""
        if shape := re.match(r"HGMMA\.64x(\d+)x(\d+)|HMMA\.16(8)(\d+)", self.name):
            columns, depth = (int(size) for size in shape.groups() if size)
            return 2 * 16 * columns * depth
        return 0

    @property
    def moved_bytes(self) -> int:
        """What one warp's load or store moves."""
        if self.name.startswith(("LDSM", "STSM")):
            return 128 * (int(self.name[-1]) if self.name.endswith((".2", ".4")) else 1)
        return _WARP * (16 if ".128" in self.name else 8 if ".64" in self.name else 4)

    @property
    def shared_bytes(self) -> int:
        """One warp's traffic with shared memory and the first cache, where spilled registers go."""
        if self.name.startswith("HGMMA"):  # four warps share the right operand, and the left may be in registers
            return self.flop // 64 + (512 if re.match(r"\s*R\d+, gdesc", self.operands) else 0)
        if re.match(r"LDS\b", self.name):  # the rows of a tile read the same few numbers
            return _SHARED_BYTES_PER_CYCLE
        return self.moved_bytes if re.match(r"LDSM|STS|LDL|STL|SHFL|LDGSTS", self.name) else 0


class Loop(NamedTuple):
    """The usual path through a kernel's main loop, which leaves out the branches for the last tile."""

    kernel: Any
    instructions: list[Instruction]

    def count(self, pattern: str) -> int:
        return sum(bool(re.match(pattern, instruction.name)) for instruction in self.instructions)

    @property
    def spills(self) -> int:
        return self.count("LDL|STL")

    @property
    def barriers(self) -> int:
        return self.count("BAR")

    def cycles(self, capability: int) -> float:
        """The busiest resource sets a floor. Above it lies what the other resident programs and warps cannot hide."""
        warps, programs = self.kernel.metadata.num_warps, resident_programs(self.kernel, capability)
        tensor = warps * sum(x.flop for x in self.instructions) / TENSOR_FLOP[capability]
        issue = warps / _SCHEDULERS * max(len(self.instructions), _EXP_CYCLES * self.count("MUFU"))
        shared = warps * sum(x.shared_bytes for x in self.instructions) / _SHARED_BYTES_PER_CYCLE
        fetched = warps * sum(x.moved_bytes for x in self.instructions if re.match(r"LDG\b|LDGSTS", x.name))
        waits = _WAIT_CYCLES * (self.barriers + self.spills + self.count(r"WARPGROUP\.DEPBAR|LDG\b"))
        # Barriers keep a program's warps in step, so only another program overlaps its products with its arithmetic.
        exposed = min(tensor, issue) / programs + waits / max(1, programs * warps / _SCHEDULERS)
        return max(tensor, issue, shared, fetched / _CACHE_BYTES_PER_CYCLE) + exposed


def resident_programs(kernel: Any, capability: int) -> int:
    """How many programs of a kernel share a processor."""
    shared_bytes, registers, _ = offline.footprint(kernel)
    by_registers = _REGISTERS // (_WARP * kernel.metadata.num_warps * 8 * -(-registers // 8))
    room = device.SHARED_BYTES.get(capability, device.SHARED_BYTES[86])
    return max(1, min(by_registers, (room + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)))


def register_cap(kernel: Any, programs: int) -> int:
    """The most registers for each thread with which so many programs share a processor."""
    return _REGISTERS // (_WARP * kernel.metadata.num_warps * programs) // 8 * 8


def main_loop(kernel: Any) -> Loop:
    """The innermost loop with the most work on tensor cores, or the whole kernel if it has no such loop."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+)?\s*([\w.]+)(.*?);", triton_internals.disassemble(kernel))
    code = [
        Instruction(int(address, 16), bool(guard), "NOP" if guard == "@!PT" else name, operands)
        for address, guard, name, operands in lines
    ]
    loops = [[x for x in code if end.target <= x.address <= end.address] for end in code if end.target is not None]
    loops = [loop for loop in loops if any(x.flop for x in loop)]
    innermost = [a for a in loops if not any(b is not a and a[0] <= b[0] and b[-1] <= a[-1] for b in loops)]
    body = max(innermost, key=_work, default=code)
    # From the loop's end backwards, the best path onwards from each address.
    onwards: dict[int | None, list[Instruction]] = {}
    following: list[Instruction] = []
    for x in reversed(body):
        choices = [onwards[x.target]] if x.target in onwards else []
        if not choices or x.is_guarded or "P" in x.operands:
            choices.append(following)
        following = onwards[x.address] = [x, *max(choices, key=_work)]
    return Loop(kernel, following)


def _work(path: list[Instruction]) -> tuple[int, int]:
    return sum(x.flop for x in path), -len(path)
