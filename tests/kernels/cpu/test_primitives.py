"""The pieces that every kernel is built from, and with them what `compiler` assumes of Numba."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pointattn.kernels.cpu import compiler, target
from pointattn.kernels.cpu.exponentials import exp2, expm1, log2_in_parts
from pointattn.kernels.cpu.features import read_channels, write_channels
from pointattn.kernels.cpu.launch import Kernel, join, tasks
from pointattn.kernels.cpu.product import product
from pointattn.kernels.cpu.records import RecordType, elements, size, stride
from pointattn.kernels.cpu.vectors import LANES

COPY, EXP2, EXPM1, LOG2 = range(4)


class Lanewise(NamedTuple):
    x: torch.Tensor
    function: int
    out: torch.Tensor


@Kernel
def _lanewise(call: Lanewise):
    for task in tasks(join(call), -(-size(call.x, 0) // LANES)):
        at, left = task * LANES, size(call.x, 0) - task * LANES
        x = read_channels(call.x, at, left)
        whole, fraction = log2_in_parts(x)
        write_channels(call.out, at, left, (x, exp2(x), expm1(x), whole + fraction)[call.function])


def lanewise(function, x, dtype=torch.float32):
    out = torch.empty(len(x), dtype=dtype)
    _lanewise(Lanewise(x, function, out), 1)
    return out


@pytest.mark.parametrize(
    ("function", "exact", "x"),
    [
        (EXP2, torch.exp2, torch.linspace(-125, 20, 100_003)),
        (EXPM1, torch.expm1, torch.cat([torch.linspace(1e-3, 1, 100_003), torch.logspace(-30, -3, 99)])),
        (LOG2, torch.log2, torch.logspace(0.001, 9, 100_003)),
    ],
    ids=["exp2", "expm1", "log2"],
)
def test_exponentials_are_right_to_two_roundings(function, exact, x):
    torch.testing.assert_close(lanewise(function, x).double(), exact(x.double()), rtol=2 * torch.finfo().eps, atol=0)


def test_exponentials_at_their_ends():
    assert lanewise(EXP2, torch.tensor([0, -127, -1e30, -torch.inf])).tolist() == [1, 0, 0, 0]
    assert lanewise(LOG2, torch.tensor([1.0, 1024])).tolist() == [0, 10]
    assert all(lanewise(function, torch.tensor([torch.nan])).isnan() for function in (EXP2, EXPM1, LOG2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_numbers_convert_as_in_torch(dtype):
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = (narrow[:-1].double() + narrow[1:].double()).float() / 2
    wide = torch.cat([torch.randint(-(2**31), 2**31, (10**5,), dtype=torch.int32).view(torch.float32), ties])
    for x, to in ((narrow, torch.float32), (wide, dtype)):
        torch.testing.assert_close(lanewise(COPY, x, to), x.to(to), atol=0, rtol=0, equal_nan=True)


class Product(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor
    adds: bool


@Kernel
def _product(call: Product):
    for _ in tasks(join(call), 1):
        a, b, c = elements(call.a, np.float32), elements(call.b, np.float32), elements(call.c, np.float32)
        rows, columns, depth = size(call.a, 0), size(call.b, 1), size(call.a, 1)
        product(
            c, stride(call.c, 0), a, stride(call.a, 0), stride(call.a, 1), b, columns, rows, columns, depth, call.adds
        )


@given(st.integers(0, 20), st.integers(1, 9), st.integers(0, 150), st.booleans(), st.booleans())
@settings(max_examples=200)
def test_the_product_of_any_shape(rows, vectors, depth, is_transposed, adds):
    a, b, c = (
        torch.randint(9, shape).float()
        for shape in ((rows, depth), (depth, LANES * vectors), (rows + 1, LANES * vectors))
    )
    expected = torch.cat([a @ b + adds * c[:-1], c[-1:]])
    _product(Product(a.mT.contiguous().mT if is_transposed else a, b, c, adds), 1)
    assert torch.equal(c, expected)


def test_the_cache_serves_only_the_same_source_and_processor_and_mends_itself(monkeypatch, tmp_path):
    monkeypatch.setattr(compiler.numba.config, "CACHE_DIR", str(tmp_path))

    def is_cached():
        return compiler.compile_entry(_product.function, RecordType(Product)).cache_hits > 0

    assert [is_cached(), is_cached()] == [False, True]
    for pattern in ("*.nbc", "*.nbi"):
        next(tmp_path.rglob(pattern)).write_bytes(b"")
        assert [is_cached(), is_cached()] == [False, True]
    digest = compiler._build_digest()
    assert digest in _product.function.__qualname__
    for owner, name, other in ((target, "BUILD", "another processor"), (compiler.Path, "read_bytes", lambda _: b"")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, other)
            assert compiler._build_digest.__wrapped__() != digest
    monkeypatch.setattr(compiler, "_build_digest", lambda: "other")
    assert not is_cached()


def test_a_helper_is_compiled_once_and_stays_a_compact_call():
    @compiler.jit
    def put(pointer, number):
        pointer[number] = number

    def kernel(call):
        put(elements(call.a, np.float32), 1)
        put(elements(call.a, np.float32), 2)

    code = compiler.numba.cfunc(compiler.types.void(RecordType(Product)), **compiler._OPTIONS)(kernel).inspect_llvm()
    assert len([line for line in code.splitlines() if line.startswith("define") and "3put" in line]) == 1
    assert "noinline" in code
    assert "optsize" in code
