"""Vectors of 16 lanes, which LLVM lowers to one AVX-512 register, two of AVX2 or four of NEON.

They take Python's arithmetic, comparisons and bit operators, lane by lane. A number stands for a vector of copies,
and a comparison gives a mask: a vector of booleans. Nothing is fused or reordered unless the source says so, which
makes every instruction set give the same bits.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from pointattn.kernels.cpu.compiler import I32, I64, Emitter, Operand, define_operator, primitive
from pointattn.kernels.cpu.pointers import address_of

LANES = 16
_NUMBERS = ir.VectorType(I32, LANES)


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


Vector = Any  # for annotations
FLOATS, MASK = VectorType(types.float32), VectorType(types.boolean)


@register_model(VectorType)
def _vector_model(manager: Any, kind: VectorType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def broadcast(emit: Emitter, number: Any) -> Any:
    one = emit.builder.insert_element(ir.VectorType(number.type, LANES)(ir.Undefined), number, I32(0))
    return emit.builder.shuffle_vector(one, one, _NUMBERS(None))


def call_lanewise(emit: Emitter, name: str, *vectors: Any) -> Any:
    """One of LLVM's intrinsics whose result is like its arguments."""
    return emit.call(f"llvm.{name}.{_suffix(vectors[0].type)}", vectors[0].type, *vectors)


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _common(*kinds: Any) -> VectorType:
    """The type of the operands that are vectors. Numbers alone count as float32."""
    vectors = {kind for kind in kinds if isinstance(kind, VectorType)} or {FLOATS}
    if len(vectors) > 1:
        raise TypeError(f"vectors of different types do not mix: {vectors}")
    return vectors.pop()


def _as_vectors(emit: Emitter, *operands: Operand, kind: VectorType | None = None) -> list[Any]:
    kind = _common(*(x.kind for x in operands), *([kind] if kind else []))
    return [x.value if x.kind == kind else broadcast(emit, emit.cast(x, kind.dtype)) for x in operands]


def _arithmetic(on_floats: str, on_integers: str, emit: Emitter, a: Operand, b: Operand) -> Any:
    is_float = isinstance(_common(a.kind, b.kind).dtype, types.Float)
    return getattr(emit.builder, on_floats if is_float else on_integers)(*_as_vectors(emit, a, b))


def _compare(relation: str, emit: Emitter, a: Operand, b: Operand) -> Any:
    builder, dtype = emit.builder, _common(a.kind, b.kind).dtype
    if isinstance(dtype, types.Float):
        compare = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
    else:
        compare = builder.icmp_signed if getattr(dtype, "signed", False) else builder.icmp_unsigned
    return compare(relation, *_as_vectors(emit, a, b))


_SCALARS = types.Number, types.Boolean
_PAIRS = [(VectorType, VectorType), *((VectorType, x) for x in _SCALARS), *((x, VectorType) for x in _SCALARS)]
for _name, _on_floats, _on_integers in [
    ("add", "fadd", "add"), ("sub", "fsub", "sub"), ("mul", "fmul", "mul"), ("truediv", "fdiv", ""),
    ("and", "", "and_"), ("or", "", "or_"), ("xor", "", "xor"), ("lshift", "", "shl"), ("rshift", "", "ashr"),
]:  # fmt: skip
    for _form in (f"__{_name}__", f"__i{_name}__"):
        define_operator(
            getattr(operator, _form), _PAIRS, _common, functools.partial(_arithmetic, _on_floats, _on_integers)
        )
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    define_operator(getattr(operator, _name), _PAIRS, lambda *_: MASK, functools.partial(_compare, _relation))
define_operator(operator.invert, [(VectorType,)], _common, lambda emit, x: emit.builder.not_(x.value))
define_operator(
    operator.getitem,
    [(VectorType, types.Integer)],
    lambda vector, _: vector.dtype,
    lambda emit, vector, lane: emit.builder.extract_element(vector.value, lane.value),
)


@primitive(lambda _, dtype: VectorType(dtype.instance_type))
def full(emit: Emitter, number: Operand, dtype: Operand) -> Any:
    """A number in every lane. `dtype` is one of NumPy's, such as `np.float32`."""
    return broadcast(emit, emit.cast(number, dtype.kind.instance_type))


@primitive(VectorType(types.int32))
def lane_numbers(emit: Emitter) -> Any:
    return _NUMBERS(list(range(LANES)))


@primitive(lambda _, a, b: _common(a, b))
def where(emit: Emitter, mask: Operand, a: Operand, b: Operand) -> Any:
    return emit.builder.select(mask.value, *_as_vectors(emit, a, b))


def _select(relation: str, emit: Emitter, a: Operand, b: Operand) -> Any:
    a, b = (Operand(_common(a.kind, b.kind), x) for x in _as_vectors(emit, a, b))
    return emit.builder.select(_compare(relation, emit, a, b), a.value, b.value)


@primitive(_common)
def maximum(emit: Emitter, a: Operand, b: Operand) -> Any:
    """The larger in each lane. Where either is NaN, the result is b."""
    return _select(">", emit, a, b)


@primitive(_common)
def minimum(emit: Emitter, a: Operand, b: Operand) -> Any:
    """The smaller in each lane. Where either is NaN, the result is b."""
    return _select("<", emit, a, b)


@primitive(_common)
def fma(emit: Emitter, a: Operand, b: Operand, c: Operand) -> Any:
    """`a * b + c`, rounded once."""
    return call_lanewise(emit, "fma", *_as_vectors(emit, a, b, c))


@primitive(_common)
def square_root(emit: Emitter, x: Operand) -> Any:
    return call_lanewise(emit, "sqrt", x.value)


def _fold(emit: Emitter, x: Operand, combine: Callable[[Emitter, Operand, Operand], Any]) -> Any:
    """Combines each lane with the one 8, 4, 2 and 1 further on, so that the order is fixed."""
    for distance in (8, 4, 2, 1):
        further = emit.builder.shuffle_vector(x.value, x.value, _NUMBERS([lane ^ distance for lane in range(LANES)]))
        x = Operand(x.kind, combine(emit, x, Operand(x.kind, further)))
    return emit.builder.extract_element(x.value, I32(0))


@primitive(lambda x: x.dtype)
def sum_of_lanes(emit: Emitter, x: Operand) -> Any:
    return _fold(emit, x, functools.partial(_arithmetic, "fadd", "add"))


@primitive(lambda x: x.dtype)
def largest_lane(emit: Emitter, x: Operand) -> Any:
    return _fold(emit, x, functools.partial(_select, ">"))


@primitive(lambda x: x.dtype)
def smallest_lane(emit: Emitter, x: Operand) -> Any:
    return _fold(emit, x, functools.partial(_select, "<"))


@primitive(types.int64)
def mask_bits(emit: Emitter, mask: Operand) -> Any:
    """An integer whose bit i is lane i."""
    return emit.builder.zext(emit.builder.bitcast(mask.value, ir.IntType(LANES)), I64)


@primitive(lambda _, dtype: VectorType(dtype.instance_type))
def bitcast(emit: Emitter, x: Operand, dtype: Operand) -> Any:
    return emit.builder.bitcast(x.value, emit.type_of(VectorType(dtype.kind.instance_type)))


@primitive(lambda _, dtype: VectorType(dtype.instance_type))
def resize(emit: Emitter, x: Operand, dtype: Operand) -> Any:
    """Integers as wider or narrower ones."""
    b, source, target = emit.builder, x.kind.dtype, dtype.kind.instance_type
    convert = b.trunc if target.bitwidth < source.bitwidth else b.sext if source.signed else b.zext
    return convert(x.value, emit.type_of(VectorType(target)))


_HALVES = ir.VectorType(ir.HalfType(), LANES)


@primitive(FLOATS)
def from_float16(emit: Emitter, bits: Operand) -> Any:
    return emit.builder.fpext(emit.builder.bitcast(bits.value, _HALVES), emit.type_of(FLOATS))


@primitive(VectorType(types.uint16))
def to_float16(emit: Emitter, x: Operand) -> Any:
    return emit.builder.bitcast(emit.builder.fptrunc(x.value, _HALVES), emit.type_of(VectorType(types.uint16)))


def _vector_address(emit: Emitter, pointer: Operand, offset: Any, count: Any) -> Any:
    kind = emit.type_of(VectorType(pointer.kind.dtype))
    return emit.builder.bitcast(address_of(emit, pointer, offset, count), kind.as_pointer())


def emit_load(emit: Emitter, pointer: Operand, offset: Any) -> Any:
    return emit.builder.load(_vector_address(emit, pointer, offset, I64(LANES)), align=1)


def emit_store(emit: Emitter, pointer: Operand, offset: Any, vector: Any) -> None:
    emit.builder.store(vector, _vector_address(emit, pointer, offset, I64(LANES)), align=1)


@primitive(lambda pointer, _: VectorType(pointer.dtype))
def load(emit: Emitter, pointer: Operand, offset: Operand) -> Any:
    return emit_load(emit, pointer, emit.cast(offset))


@primitive(types.void)
def store(emit: Emitter, pointer: Operand, offset: Operand, x: Operand) -> None:
    emit_store(emit, pointer, emit.cast(offset), *_as_vectors(emit, x, kind=VectorType(pointer.kind.dtype)))


def _first_lanes(emit: Emitter, count: Any) -> Any:
    return emit.builder.icmp_signed("<", _NUMBERS(list(range(LANES))), broadcast(emit, emit.builder.trunc(count, I32)))


@primitive(lambda pointer, *_: VectorType(pointer.dtype))
def load_first(emit: Emitter, pointer: Operand, offset: Operand, count: Operand) -> Any:
    """Reads at most `count` elements. The other lanes are 0."""
    b, at, lanes = emit.builder, emit.cast(offset), emit.cast(count)
    kind = emit.type_of(VectorType(pointer.kind.dtype))
    result = emit.variable(kind(None))
    # Only AVX-512 masks an access for free.
    with b.if_else(b.icmp_signed(">=", lanes, I64(LANES))) as (whole, part):
        with whole:
            b.store(emit_load(emit, pointer, at), result)
        with part:
            arguments = _vector_address(emit, pointer, at, lanes), I32(1), _first_lanes(emit, lanes), kind(None)
            b.store(emit.call(f"llvm.masked.load.{_suffix(kind)}.p0", kind, *arguments), result)
    return b.load(result)


@primitive(types.void)
def store_first(emit: Emitter, pointer: Operand, offset: Operand, count: Operand, x: Operand) -> None:
    """Writes at most `count` elements."""
    b, at, lanes = emit.builder, emit.cast(offset), emit.cast(count)
    (vector,) = _as_vectors(emit, x, kind=VectorType(pointer.kind.dtype))
    with b.if_else(b.icmp_signed(">=", lanes, I64(LANES))) as (whole, part):
        with whole:
            emit_store(emit, pointer, at, vector)
        with part:
            arguments = vector, _vector_address(emit, pointer, at, lanes), I32(1), _first_lanes(emit, lanes)
            emit.call(f"llvm.masked.store.{_suffix(vector.type)}.p0", ir.VoidType(), *arguments)


@primitive(types.void)
def transpose_square(emit: Emitter, target: Operand, target_stride: Operand, source: Operand, stride: Operand) -> None:
    """Copies 16 x 16 elements, rows to columns."""
    b, half = emit.builder, LANES // 2
    rows = [emit_load(emit, source, b.mul(I64(row), emit.cast(stride))) for row in range(LANES)]
    zips = [_NUMBERS([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
    for _ in range(4):  # each round of interleaving moves one bit of the row number into the lane number
        rows = [b.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in zips]
    for row, vector in enumerate(rows):
        emit_store(emit, target, b.mul(I64(row), emit.cast(target_stride)), vector)


@primitive(types.int64)
def padded(emit: Emitter, count: Operand) -> Any:
    """The count, rounded up to whole vectors."""
    return emit.builder.and_(emit.builder.add(emit.cast(count), I64(LANES - 1)), I64(-LANES))


@primitive(lambda _, dtype: VectorType(dtype.instance_type))
def convert(emit: Emitter, x: Operand, dtype: Operand) -> Any:
    """Integers as the nearest floats, or floats as integers, rounded towards 0. The floats must fit."""
    instruction = emit.builder.fptosi if isinstance(x.kind.dtype, types.Float) else emit.builder.sitofp
    return instruction(x.value, emit.type_of(VectorType(dtype.kind.instance_type)))


@primitive(_common)
def shift_in(emit: Emitter, before: Operand, x: Operand) -> Any:
    """`x` moved up by one lane, with the last lane of `before` in lane 0."""
    return emit.builder.shuffle_vector(*_as_vectors(emit, before, x), _NUMBERS(list(range(LANES - 1, 2 * LANES - 1))))


@primitive(types.int64)
def lowest_bit(emit: Emitter, bits: Operand) -> Any:
    """The position of the lowest bit that is set, or 64."""
    return emit.call("llvm.cttz.i64", I64, emit.cast(bits), ir.IntType(1)(0))


@primitive(types.int64)
def count_bits(emit: Emitter, bits: Operand) -> Any:
    return emit.call("llvm.ctpop.i64", I64, emit.cast(bits))
