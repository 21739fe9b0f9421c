"""Pointers to numbers: `p[i]`, `p[i] = x` and `p + i`, counted in elements. With bounds checks on, they have limits."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from pointattn.kernels.cpu.compiler import I8, I32, I64, Emitter, Operand, define_operator, primitive
from pointattn.kernels.cpu.target import IS_CHECKED


class PointerType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Pointer({dtype})")


Pointer = Any  # for annotations


@register_model(PointerType)
class _PointerModel(models.StructModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        limits = [("begin", types.int64), ("end", types.int64)] if IS_CHECKED else []
        super().__init__(manager, kind, [("address", types.CPointer(kind.dtype)), *limits])


def make_pointer(emit: Emitter, dtype: Any, address: Any, size: Any) -> Any:
    """A pointer to `size` bytes at an address, both given as integers."""
    b, pointer = emit.builder, emit.type_of(PointerType(dtype))(None)
    members = [b.inttoptr(address, emit.type_of(dtype).as_pointer()), address, b.add(address, size)]
    for position, member in enumerate(members if IS_CHECKED else members[:1]):
        pointer = b.insert_value(pointer, member, position)
    return pointer


def shifted(emit: Emitter, pointer: Operand, offset: Any) -> Operand:
    b = emit.builder
    return Operand(pointer.kind, b.insert_value(pointer.value, b.gep(b.extract_value(pointer.value, 0), [offset]), 0))


def address_of(emit: Emitter, pointer: Operand, offset: Any, count: Any) -> Any:
    """The LLVM pointer for an access to `count` elements. Every access to memory gets its address here."""
    b = emit.builder
    address = b.gep(b.extract_value(pointer.value, 0), [offset])
    if IS_CHECKED:
        first, last = b.ptrtoint(address, I64), b.ptrtoint(b.gep(address, [count]), I64)
        begin, end = (b.extract_value(pointer.value, member) for member in (1, 2))
        is_outside = b.or_(b.icmp_signed("<", first, begin), b.icmp_signed(">", last, end))
        emit.abort_if(b.and_(is_outside, b.icmp_signed(">", count, I64(0))), "an access out of bounds")
    return address


def _add(emit: Emitter, pointer: Operand, offset: Operand) -> Any:
    return shifted(emit, pointer, emit.cast(offset)).value


def _get(emit: Emitter, pointer: Operand, offset: Operand) -> Any:
    return emit.builder.load(address_of(emit, pointer, emit.cast(offset), I64(1)))


def _set(emit: Emitter, pointer: Operand, offset: Operand, value: Operand) -> None:
    emit.builder.store(emit.cast(value, pointer.kind.dtype), address_of(emit, pointer, emit.cast(offset), I64(1)))


_INDEXED = PointerType, types.Integer
define_operator(operator.add, [_INDEXED], lambda pointer, _: pointer, _add)
define_operator(operator.iadd, [_INDEXED], lambda pointer, _: pointer, _add)
define_operator(operator.getitem, [_INDEXED], lambda pointer, _: pointer.dtype, _get)
define_operator(operator.setitem, [(*_INDEXED, types.Number)], lambda *_: types.void, _set)


@primitive(types.void)
def prefetch(emit: Emitter, pointer: Operand, offset: Operand) -> None:
    """Asks for a cache line that will be read soon. Any address will do, since this never faults."""
    b = emit.builder
    address = b.bitcast(b.gep(b.extract_value(pointer.value, 0), [emit.cast(offset)]), I8.as_pointer())
    emit.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))  # a read, into the L2 cache


@primitive(lambda _, dtype: PointerType(dtype.instance_type))
def reinterpret(emit: Emitter, pointer: Operand, dtype: Operand) -> Any:
    """A pointer to the same memory, as numbers of another of NumPy's dtypes."""
    b, kind = emit.builder, dtype.kind.instance_type
    address = b.bitcast(b.extract_value(pointer.value, 0), emit.type_of(kind).as_pointer())
    result = b.insert_value(emit.type_of(PointerType(kind))(None), address, 0)
    for member in (1, 2) if IS_CHECKED else ():
        result = b.insert_value(result, b.extract_value(pointer.value, member), member)
    return result
