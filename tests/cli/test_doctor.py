import importlib
import itertools
import pkgutil
import re
from collections import Counter

import pytest
import torch
from typer.testing import CliRunner

from pointattn import functional as F
from pointattn import use_backend
from pointattn.backend import resolve_backend
from pointattn.cli import app
from pointattn.profiling import doctor
from tests.support import DEVICE


@pytest.fixture(autouse=True)
def _one_process(monkeypatch):
    """Other processes would not see the faults that these tests plant."""
    monkeypatch.setattr(doctor, "_count_processes", lambda device: 1)


def rows_of(output):
    return {
        line.split()[0]: line.split()
        for line in output.splitlines()
        if re.search(r"^ *\S+ +float32 +(numba|triton|torch) ", line)
    }


def test_doctor_names_each_operators_backend_and_the_reason():
    done = CliRunner().invoke(app, "doctor")
    assert done.exit_code == 0, done.output
    rows = rows_of(done.stdout)
    assert {"point", "wca", "channel", "pool-hard", "offset", "fps", "knn"} <= set(rows)
    assert {row[-1] for row in rows.values()} == {"ok"}
    assert rows["point-bias"][2] == (resolve_backend("auto", DEVICE, torch.float32)[0])
    assert f"Why {rows['point-bias'][2]}: " in done.stdout
    says_how = re.search(r"The CPU kernels use (AVX-512|AVX2|NEON), on \d+ thread", done.stdout)
    assert bool(says_how) == (rows["point-bias"][2] == "numba")


def test_doctor_finds_a_slightly_wrong_operator_and_a_broken_one(monkeypatch):
    def broken(*arguments, **options):
        raise RuntimeError("no compiler")

    right = F.offset_attention
    monkeypatch.setattr(F, "offset_attention", lambda *tensors, **options: right(*tensors, **options) * 1.0001)
    monkeypatch.setattr(F, "channel_attention", broken)
    done = CliRunner().invoke(app, "doctor")
    assert (done.exit_code, done.stderr) == (1, "error: the parity check failed for channel, offset\n")
    assert rows_of(done.stdout)["channel"][-2:] == ["no", "compiler"]


@pytest.mark.parametrize("spoiled", [1.001, torch.nan])
def test_doctor_finds_a_fault_that_only_a_repeated_call_has(monkeypatch, spoiled):
    right, factors = F.offset_attention, itertools.cycle([1, spoiled])
    monkeypatch.setattr(F, "offset_attention", lambda *tensors, **options: right(*tensors, **options) * next(factors))
    monkeypatch.setattr(doctor, "_OPERATORS", ["offset"])
    monkeypatch.setattr(doctor, "_OTHER_PATHS", {})
    assert not next(doctor.examine(DEVICE)).passed


def triton_kernels():
    """The Triton functions of the package that no other one calls."""
    from triton.runtime import KernelInterface

    from pointattn.kernels import gpu

    modules = [importlib.import_module(f"{gpu.__name__}.{each.name}") for each in pkgutil.iter_modules(gpu.__path__)]
    functions = {x.fn for module in modules for x in vars(module).values() if isinstance(x, KernelInterface)}
    called = {getattr(each.__globals__.get(name), "fn", None) for each in functions for name in each.__code__.co_names}
    return functions - called


@pytest.fixture
def zeroed_buffers(monkeypatch):
    """A kernel that is skipped then leaves valid indices behind."""
    monkeypatch.setattr(torch, "empty", torch.zeros)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)


def test_doctor_launches_every_triton_kernel_twice(monkeypatch, zeroed_buffers):
    pytest.importorskip("triton")
    from pointattn.kernels.gpu import device

    kernels, launches = triton_kernels() - {device._write_one.fn}, Counter()
    assert device.obstacle(DEVICE) is None
    # Only the launches count here. The parity suite runs the kernels, which takes the interpreter minutes.
    monkeypatch.setattr(device, "launch", lambda kernel, *arguments, **options: launches.update([kernel.fn]))
    with use_backend("triton"):
        checks = list(doctor.examine(DEVICE))
    assert {check.backend for check in checks} == {"triton"}
    assert {"float32", "bfloat16", "float16"} == {check.dtype for check in checks}
    assert len(kernels) > 15
    assert [kernel.__qualname__ for kernel in kernels if launches[kernel] < 2] == []
