"""A kernel's arguments: a named tuple that Python packs into words of 8 bytes, and that the kernel reads by name.

A field is an int, a bool, a float, a tensor of up to four axes, None in place of a tensor, or another such tuple.
Dtypes, shapes and strides are all read at run time, so each kernel is compiled once for all inputs.
"""

import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from torch import Tensor

from pointattn.kernels.cpu.compiler import I64, Emitter, Operand, primitive
from pointattn.kernels.cpu.pointers import PointerType, make_pointer

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.uint8
# A dtype's code holds its size in bytes in the low four bits. A missing tensor has the code 0.
_CODES = {dtype: number << 4 | dtype.itemsize for number, dtype in enumerate(_DTYPES)}
FLOAT32, BFLOAT16, FLOAT16, FLOAT64, INT64, INT32, UINT8 = _CODES.values()

# The words of a tensor. Axes that it lacks have size 1.
_ADDRESS, _DTYPE, _SIZES, _STRIDES, _AXES = 0, 1, 2, 6, 4
_MISSING = (0,) * (_STRIDES + _AXES)
_ONES = [(1,) * (_AXES - axes) for axes in range(_AXES + 1)]
_SCALARS = {int: (types.int64, "q"), bool: (types.boolean, "q"), float: (types.float32, "d")}


class RecordType(types.Type):
    """Inside a kernel, a pointer to the words of a named tuple or of a tensor."""

    def __init__(self, record: Any) -> None:
        self.record: Any = record if hasattr(record, "_fields") else Tensor
        super().__init__(f"Record({self.record.__module__}.{self.record.__name__})")


register_model(RecordType)(lambda manager, kind: models.PrimitiveModel(manager, kind, I64.as_pointer()))


@functools.cache
def format_of(kind: Any) -> str:
    """For `struct`: one letter for each word."""
    if hasattr(kind, "_fields"):
        return "".join(map(format_of, kind.__annotations__.values()))
    return _SCALARS[kind][1] if kind in _SCALARS else "q" * len(_MISSING)


def add_words(words: list[Any], record: Any) -> None:
    """Appends the record's words. Its tensors must stay alive while a kernel reads them."""
    for field in record:
        if field is None:
            words += _MISSING
        elif type(field) in _SCALARS:
            words.append(field)
        elif isinstance(field, tuple):
            add_words(words, field)
        elif isinstance(field, Tensor):
            address, strides = field.data_ptr(), field.stride()
            if not (address and field.is_cpu) and field.numel():
                raise RuntimeError(f"the CPU kernels need tensors with memory on the CPU; got a {type(field).__name__}")
            ones = _ONES[len(strides)]
            words += (address, _CODES[field.dtype], *field.shape, *ones, *strides, *ones)
        else:  # such as a number of NumPy's
            words.append(field)


def _field_type(record: RecordType, name: str) -> Any:
    kind = record.record.__annotations__[name]
    return _SCALARS[kind][0] if kind in _SCALARS else RecordType(kind)


@infer_getattr
class _Fields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return _field_type(record, name) if name in getattr(record.record, "_fields", ()) else None


@lower_getattr_generic(RecordType)
def _read_field(context: Any, builder: Any, record: RecordType, words: Any, name: str) -> Any:
    emit, kind = Emitter(context, builder), _field_type(record, name)
    before = list(record.record.__annotations__.values())[: record.record._fields.index(name)]
    offset = I64(sum(len(format_of(field)) for field in before))
    if isinstance(kind, RecordType):
        return builder.gep(words, [offset])
    stored = types.float64 if isinstance(kind, types.Float) else types.int64
    return emit.cast(Operand(stored, builder.bitcast(_word(emit, words, offset), emit.type_of(stored))), kind)


def _word(emit: Emitter, words: Any, offset: Any) -> Any:
    word = emit.builder.load(emit.builder.gep(words, [offset]))
    word.set_metadata("invariant.load", emit.builder.module.add_metadata([]))  # LLVM may then hoist it past stores
    return word


@primitive(RecordType(Tensor))
def missing(emit: Emitter) -> Any:
    """What a kernel sees in place of None."""
    words = emit.constant("missing_tensor", ir.ArrayType(I64, len(_MISSING))(None))
    return emit.builder.bitcast(words, I64.as_pointer())


@primitive(types.int64)
def size(emit: Emitter, tensor: Operand, axis: Operand) -> Any:
    """The length of an axis, or 0 for a missing tensor."""
    return _word(emit, tensor.value, emit.builder.add(I64(_SIZES), emit.cast(axis)))


@primitive(types.int64)
def stride(emit: Emitter, tensor: Operand, axis: Operand) -> Any:
    return _word(emit, tensor.value, emit.builder.add(I64(_STRIDES), emit.cast(axis)))


@primitive(types.int64)
def dtype_of(emit: Emitter, tensor: Operand) -> Any:
    """FLOAT32, BFLOAT16 and so on."""
    return _word(emit, tensor.value, I64(_DTYPE))


@primitive(types.boolean)
def is_given(emit: Emitter, tensor: Operand) -> Any:
    return emit.builder.icmp_signed("!=", _word(emit, tensor.value, I64(_DTYPE)), I64(0))


@primitive(lambda _, dtype: PointerType(dtype.instance_type))
def elements(emit: Emitter, tensor: Operand, dtype: Operand) -> Any:
    """A pointer to the tensor's first element. `dtype` is one of NumPy's, such as `np.float32`."""
    b, words = emit.builder, tensor.value
    span, count = I64(1), I64(1)
    for axis in range(_AXES):
        length, step = (_word(emit, words, I64(first + axis)) for first in (_SIZES, _STRIDES))
        span, count = b.add(span, b.mul(b.sub(length, I64(1)), step)), b.mul(count, length)
    extent = b.mul(span, b.and_(_word(emit, words, I64(_DTYPE)), I64(15)))
    extent = b.select(b.icmp_signed(">", count, I64(0)), extent, I64(0))
    return make_pointer(emit, dtype.kind.instance_type, _word(emit, words, I64(_ADDRESS)), extent)
