"""The processor that Numba compiles for."""

import platform

import llvmlite.binding
from numba import config


def _features() -> str:
    """As Numba chooses them: NUMBA_CPU_FEATURES and NUMBA_CPU_NAME override the host's."""
    return llvmlite.binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES


def _instruction_set() -> str | None:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON"
    features = set(_features().split(","))
    if not (config.ENABLE_AVX and {"+avx2", "+fma", "+f16c"} <= features):
        return None
    return "AVX-512" if "+avx512f" in features else "AVX2"


INSTRUCTION_SET = _instruction_set()
IS_AMD = "+sse4a" in _features().split(",")  # no other maker has these instructions
# NUMBA_BOUNDSCHECK=1 makes every pointer carry its limits. An access outside them ends the process.
IS_CHECKED = bool(config.BOUNDSCHECK)
# All that changes the machine code, apart from the source.
BUILD = f"{config.CPU_NAME or llvmlite.binding.get_host_cpu_name()} {_features()} {INSTRUCTION_SET} {IS_CHECKED}"


def obstacle() -> str | None:
    """Why the kernels cannot run on this processor, or None if they can."""
    if config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    return None if INSTRUCTION_SET else "the CPU kernels need a processor with AVX2 or NEON"
