"""The one matrix product of the CPU kernels. It keeps a block of the result in registers while it sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types

from pointattn.kernels.cpu.compiler import I64, Emitter, Operand, outlined, primitive
from pointattn.kernels.cpu.pointers import address_of, shifted
from pointattn.kernels.cpu.target import INSTRUCTION_SET
from pointattn.kernels.cpu.vectors import FLOATS, LANES, broadcast, call_lanewise, emit_load, emit_store

# Shorter sums round less, and leave a run's rows of b in the L1 cache.
SUM_RUN = 64
# For each width of a block in vectors, its heights in rows. They fill three quarters of the registers, or fewer.
_BLOCKS = {4: (6, 4), 3: (8,), 2: (8,), 1: (8,)} if INSTRUCTION_SET == "AVX-512" else {1: (6, 4)}


@primitive(types.void)
@outlined
def product(
    emit: Emitter, c: Operand, c_stride: Operand, a: Operand, a_stride: Operand, a_step: Operand,
    b: Operand, b_stride: Operand, rows: Operand, columns: Operand, depth: Operand, adds: Operand,
) -> None:  # fmt: skip
    """`c = a @ b`, or with `adds` `c += a @ b`, for c of `rows` x `columns`.

    Element (i, k) of a is at `i * a_stride + k * a_step`, so a may be transposed. The rows of b and c must be padded
    to whole vectors. Each sum runs in the order of k, in runs of SUM_RUN terms that are then added up, whatever the
    shape of the block that holds it.
    """
    term = partial(call_lanewise, emit, "fma")
    _emit_sums(emit, term, c, c_stride, a, a_stride, a_step.value, b, b_stride, rows, columns, depth, adds.value)


@primitive(types.void)
@outlined
def add_product_at(
    emit: Emitter, c: Operand, c_stride: Operand, c_rows: Operand, a: Operand, a_stride: Operand,
    b: Operand, b_stride: Operand, rows: Operand, columns: Operand, depth: Operand,
) -> None:  # fmt: skip
    """Like `product`, but `c[c_rows] += a @ b`, for int32 row numbers."""
    term, always = partial(call_lanewise, emit, "fma"), emit.context.get_constant(types.boolean, True)
    _emit_sums(emit, term, c, c_stride, a, a_stride, I64(1), b, b_stride, rows, columns, depth, always, c_rows)


@primitive(types.void)
@outlined
def squared_distances(
    emit: Emitter, c: Operand, c_stride: Operand, a: Operand, a_stride: Operand, b: Operand, b_stride: Operand,
    rows: Operand, columns: Operand, depth: Operand,
) -> None:  # fmt: skip
    """Like `product`, but c holds the squared distance from each row of a to each column of b."""

    def term(x: Any, y: Any, total: Any) -> Any:
        offset = emit.builder.fsub(x, y)
        return call_lanewise(emit, "fma", offset, offset, total)

    never = emit.context.get_constant(types.boolean, False)
    _emit_sums(emit, term, c, c_stride, a, a_stride, I64(1), b, b_stride, rows, columns, depth, never)


def _emit_sums(
    emit: Emitter, add_term: Callable[[Any, Any, Any], Any], c: Operand, c_stride: Operand, a: Operand,
    a_stride: Operand, a_step: Any, b: Operand, b_stride: Operand, rows: Operand, columns: Operand, depth: Operand,
    adds: Any, c_rows: Operand | None = None,
) -> None:  # fmt: skip
    code, widest = emit.builder, max(_BLOCKS)
    vectors = code.udiv(code.add(columns.value, I64(LANES - 1)), I64(LANES))

    def panel(first_term: Any, first_vector: Any, width: int) -> None:
        column = code.mul(first_vector, I64(LANES))
        terms = emit.call("llvm.smin.i64", I64, code.sub(depth.value, first_term), I64(SUM_RUN))
        is_adding = code.or_(adds, code.icmp_signed(">", first_term, I64(0)))
        tall, short = _BLOCKS[width][0], _BLOCKS[width][-1]
        with emit.advancing(rows.value) as (row, step):
            left = code.sub(rows.value, row)
            of_a = shifted(emit, a, code.add(code.mul(row, a_stride.value), code.mul(first_term, a_step)))
            of_b = shifted(emit, b, code.add(code.mul(first_term, b_stride.value), column))
            # Two short blocks waste less than a tall one and a nearly empty one.
            is_short = code.or_(code.icmp_signed("<=", left, I64(short)), code.icmp_signed("==", left, I64(2 * short)))
            code.store(code.select(is_short, I64(short), I64(tall)), step)
            for height in emit.cases(code.load(step), _BLOCKS[width]):
                write(shifted(emit, c, column), row, left, block(of_a, of_b, left, terms, height, width), is_adding)

    def block(left: Operand, right: Operand, count: Any, terms: Any, height: int, width: int) -> list[list[Any]]:
        sums = [[emit.variable(emit.type_of(FLOATS)(0.0)) for _ in range(width)] for _ in range(height)]
        # Rows past the end repeat the last one, and are not written.
        numbers = [emit.call("llvm.smin.i64", I64, I64(row), code.sub(count, I64(1))) for row in range(height)]
        starts = [shifted(emit, left, code.mul(number, a_stride.value)) for number in numbers]
        with emit.loop(terms) as loop:
            along, across = code.mul(loop.index, a_step), code.mul(loop.index, b_stride.value)
            factors = [emit_load(emit, right, code.add(across, I64(vector * LANES))) for vector in range(width)]
            for start, row_sums in zip(starts, sums, strict=True):
                factor = broadcast(emit, code.load(address_of(emit, start, along, I64(1))))
                for other, total in zip(factors, row_sums, strict=True):
                    code.store(add_term(factor, other, code.load(total)), total)
        return sums

    def write(target: Operand, first: Any, count: Any, sums: list[list[Any]], is_adding: Any) -> None:
        for keeps in emit.cases(code.zext(is_adding, I64), (0, 1)):
            for row, row_sums in enumerate(sums):
                with code.if_then(code.icmp_signed(">", count, I64(row)), likely=True):
                    number = code.add(first, I64(row))
                    if c_rows is not None:
                        number = code.sext(code.load(address_of(emit, c_rows, number, I64(1))), I64)
                    for vector, total in enumerate(row_sums):
                        at, value = code.add(code.mul(number, c_stride.value), I64(vector * LANES)), code.load(total)
                        emit_store(emit, target, at, code.fadd(emit_load(emit, target, at), value) if keeps else value)

    with emit.advancing(vectors) as (vector, step):
        code.store(emit.call("llvm.smin.i64", I64, code.sub(vectors, vector), I64(widest)), step)
        for width in emit.cases(code.load(step), tuple(_BLOCKS)):
            # A depth of 0 still takes one run, which writes the zeros.
            with emit.advancing(emit.call("llvm.smax.i64", I64, depth.value, I64(1))) as (term, run):
                code.store(I64(SUM_RUN), run)
                panel(term, vector, width)
