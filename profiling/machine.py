"""The hardware and software that figures belong to."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from pointattn.backend import resolve_backend
from pointattn.version import __version__

NOT_INSTALLED = "not installed"
FULL_PRECISION = "ieee"
FALLBACK = "the PyTorch fallback"
# The compiler of our kernels, and the rivals that come from other packages.
_PACKAGES = {"cpu": ("numba", "fpsample", "pykdtree"), "cuda": ("triton",)}


def describe(device: torch.device, threads: int | None = None) -> dict[str, str]:
    """Hardware, versions, and the precision of PyTorch's float32 matrix products."""
    model = _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.processor() or platform.machine()
    threads = threads or torch.get_num_threads()
    processor = f"{model}, {threads} thread{'s' * (threads > 1)}"
    facts = {"device": device.type, "hardware": processor}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["hardware"] = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        facts |= {"host": processor, "cuda": str(torch.version.cuda)}
    facts |= {"pointattn": __version__, "torch": str(torch.__version__)}
    for name in _PACKAGES[device.type]:
        facts[name] = next((package.version for package in metadata.distributions(name=name)), NOT_INSTALLED)
    if device.type == "cpu":
        facts |= _cpu_kernels()
    products = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    facts["matmul"] = products.fp32_precision.replace("none", FULL_PRECISION)
    return facts | {"python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}"}


def has_bfloat16(device: torch.device) -> bool:
    """False for GPUs before sm_80, which only emulate it, and for which torch.compile gives up without an error."""
    return not (device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] < 8)


def usual_dtype(device: torch.device) -> str:
    """The dtype that people train in on a device."""
    return "float32" if device.type == "cpu" else "bfloat16" if has_bfloat16(device) else "float16"


def cores() -> int:
    """The cores that this process may use."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = (_find("/sys/fs/cgroup/cpu.max", r"^(\d+ \d+)") or f"{visible} 1").split()
    return max(1, min(visible, int(quota[0]) // int(quota[1])))


def available_bytes() -> int:
    """The main memory that is free, within a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    if free := _find("/proc/meminfo", r"MemAvailable:\s*(\d+)"):
        limits.append(1024 * int(free))
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if limit := _find(path, r"^(\d+)"):
            limits.append(int(limit))
    return min(limits)


def resident_bytes() -> int:
    """The main memory that this process holds; on macOS, the most that it has held."""
    if pages := _find("/proc/self/statm", r"\d+ (\d+)"):
        return int(pages) * os.sysconf("SC_PAGE_SIZE")
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def thread_seconds() -> dict[str, tuple[float, float]]:
    """How long each thread of this process has run, and how long it has waited for a core. Only Linux tells."""
    paths = map(str, Path("/proc/self/task").glob("*/schedstat"))
    counts = {path: found.split() for path in paths if (found := _find(path, r"(\d+ \d+)"))}
    return {path: (int(ran) / 1e9, int(waited) / 1e9) for path, (ran, waited) in counts.items()}


def _cpu_kernels() -> dict[str, str]:
    """The instructions that the CPU kernels are compiled to, or else that they do not run."""
    if resolve_backend("auto", torch.device("cpu"), torch.float32)[0] == "torch":
        return {"backend": FALLBACK}
    from pointattn.kernels.cpu.target import INSTRUCTION_SET

    return {"backend": f"the {INSTRUCTION_SET} kernels"}


def _find(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
