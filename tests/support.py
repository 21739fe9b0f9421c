"""What many tests share."""

import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ROOT = Path(__file__).parent.parent


def run_python(*arguments):
    """Runs Python in a process without the interpreter switch, and returns what it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def far_apart_rows(rows, width, dtype=torch.float16):
    """An unfilled matrix whose rows lie 2^20 elements apart. It skips the test if a GPU has no room for it."""
    size = (rows - 1) * 2**20 + width
    if DEVICE.type == "cpu":  # only the touched pages take memory
        storage = torch.frombuffer(mmap.mmap(-1, dtype.itemsize * size), dtype=dtype)
    else:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(DEVICE)[0] < dtype.itemsize * size + 2**29:
            pytest.skip(f"needs {dtype.itemsize * size / 2**30:.0f} GiB of free GPU memory")
        storage = torch.empty(size, dtype=dtype, device=DEVICE)
    return storage.as_strided((rows, width), (2**20, 1))
