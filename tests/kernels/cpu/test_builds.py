"""The same source, built for other processors and with bounds checks, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

from pointattn.kernels.cpu import target
from tests.kernels.cpu import workload
from tests.support import ROOT, run_python


def run_workload(tmp_path, *arguments):
    facts = json.loads(run_python("-m", workload.__name__, str(tmp_path / "results.pt"), *arguments))
    assert facts["idle"] == []
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), workload.results(), atol=0, rtol=0, equal_nan=True)
    return facts


@pytest.fixture
def read_only_install(tmp_path, monkeypatch):
    """A copy of the package for which Numba finds no folder to cache in. Permissions would not stop root."""
    package = shutil.copytree(ROOT / "pointattn", tmp_path / "pointattn", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels" / "cpu" / "__pycache__").touch()
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    return package


@pytest.mark.skipif(target.INSTRUCTION_SET == "NEON", reason="needs an x86 processor")
def test_checked_avx2_gives_the_same_bits_when_read_only_and_neon_compiles(tmp_path, monkeypatch, read_only_install):
    monkeypatch.setenv("NUMBA_CPU_NAME", "haswell")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "+avx,+avx2,+fma,+f16c")
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    facts = run_workload(tmp_path, "neon")
    assert facts["source"].startswith(str(read_only_install))
    assert (facts["build"], facts["x86"]) == (["AVX2", True], ["ymm"])
    assert facts["neon"]["multiplies"] > 24 * 8
    # A call into the compiler's own library, such as for float16, would not link.
    allowed = ("_ZN", "pointattn_", "sched_yield", "mem", "Py", "numba_", "NRT_", "abort", "printf", "fflush", "puts")
    assert [name for name in facts["neon"]["calls"] if not name.startswith(allowed)] == []


@pytest.mark.skipif(target.INSTRUCTION_SET == "AVX2", reason="the test above runs that build with bounds checks")
def test_no_access_is_out_of_bounds(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    assert run_workload(tmp_path)["build"] == [target.INSTRUCTION_SET, True]


@pytest.mark.parametrize(
    "access", ["elements(call.x, np.float32)[20] = 0", "store(take(worker, 30, np.float32), 15, 0)"]
)
def test_the_bounds_checks_catch_an_access_one_element_too_far(tmp_path, access):
    (tmp_path / "faulty.py").write_text(f"""
from typing import NamedTuple
import numpy as np, torch
from pointattn.kernels.cpu.launch import Kernel, join, take, tasks
from pointattn.kernels.cpu.records import elements
from pointattn.kernels.cpu.vectors import store

class Call(NamedTuple):
    x: torch.Tensor

@Kernel
def faulty(call: Call):
    worker = join(call)
    for _ in tasks(worker, 1):
        {access}

faulty(Call(torch.zeros(64)[:20]), 1)
""")
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    done = subprocess.run([sys.executable, "faulty.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGABRT, "pointattn: an access out of bounds\n")


def test_numba_loads_on_first_use_and_an_old_processor_gets_the_fallback(monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    script = """
import platform, sys, warnings, torch
from pointattn import functional as F, models, nn
print("numba" in sys.modules)
platform.machine = lambda: "x86_64"
x = torch.ones(1, 4, 1, 8)
with warnings.catch_warnings(record=True) as caught:
    assert F.point_attention(x, x, x).allclose(x)
print(caught[-1].message)
"""
    is_loaded, warning = run_python("-c", script).splitlines()
    assert is_loaded == "False"
    assert warning.endswith("PyTorch fallback: the CPU kernels need a processor with AVX2 or NEON")
