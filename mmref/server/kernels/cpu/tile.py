"""The one product that all others are made of: up to 6 rows times 64 columns, summed in 24 vector registers.

The inner dimension is counted in 32-bit words. A word is one float32 or two bfloat16s, and a single instruction
multiplies and adds either, so both dtypes share this code.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mmref.server.kernels.cpu.jit import kernel
from mmref.server.kernels.cpu.simd import (
    BFLOAT,
    F32,
    FLOATS,
    I64,
    LANES,
    address,
    call,
    instruction,
    read,
    spread,
    write,
)

ROWS, VECTORS = 6, 4
COLUMNS = VECTORS * LANES
ZERO = np.zeros(1, np.int64)


def _multiply_add(builder: Any, is_float32: bool, total: Any, left: Any, right: Any) -> Any:
    if is_float32:
        return call(builder, "llvm.fma.v16f32", FLOATS, left, right, total)
    pairs = [builder.bitcast(vector, ir.VectorType(BFLOAT, 2 * LANES)) for vector in (left, right)]
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)


@instruction(types.none)
def _tile(builder: Any, rows: Any, out: Any, left: Any, right: Any, runs: Any) -> None:
    out, out_stride, add = cgutils.unpack_tuple(builder, out)
    left, left_stride = cgutils.unpack_tuple(builder, left)
    right, columns, right_stride = cgutils.unpack_tuple(builder, right)
    starts, run_stride, run_count, words = cgutils.unpack_tuple(builder, runs)
    is_float32 = left.type.pointee == F32
    for attribute in ("noinline", "optsize"):  # inlining or unrolling would push the sums out of the registers
        builder.function.attributes.add(attribute)

    def at(pointer: Any, index: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(index, stride)])

    for count in range(1, ROWS + 1):  # a loop of its own for each number of rows
        with builder.if_then(builder.icmp_signed("==", rows, I64(count))):
            cells = [(row, vector) for row in range(count) for vector in range(VECTORS)]
            places = {(r, v): builder.gep(at(out, I64(r), out_stride), [I64(v * LANES)]) for r, v in cells}
            sums = {cell: cgutils.alloca_once_value(builder, FLOATS(None)) for cell in cells}
            with builder.if_then(add):
                for cell in cells:
                    builder.store(read(builder, places[cell]), sums[cell])
            with cgutils.for_range(builder, run_count) as run, cgutils.for_range(builder, words) as word:
                line = at(
                    at(right, builder.load(builder.gep(starts, [run.index])), run_stride), word.index, right_stride
                )
                vectors = [
                    read(builder, builder.gep(line, [column])) for column in cgutils.unpack_tuple(builder, columns)
                ]
                position = builder.add(builder.mul(run.index, words), word.index)
                for row in range(count):
                    own = builder.bitcast(at(left, I64(row), left_stride), F32.as_pointer())
                    factor = spread(builder, builder.load(builder.gep(own, [position])))
                    for vector in range(VECTORS):
                        total = builder.load(sums[row, vector])
                        builder.store(
                            _multiply_add(builder, is_float32, total, factor, vectors[vector]), sums[row, vector]
                        )
            for cell in cells:
                write(builder, places[cell], builder.load(sums[cell]))


@kernel
def tile(rows: int, out: Any, left: Any, right: Any, runs: Any) -> None:
    """out[rows, 64] = left[rows, K] @ right[K, 64]. Strides and offsets count elements.

    out:   pointer to float32, row stride, and whether to add to what is there
    left:  pointer, row stride
    right: pointer, the offset of each vector of 16 columns, and the stride from one word of K to the next
    runs:  K may be scattered, as pages are. A pointer to their numbers, their stride, their count, and words in each.
    """
    _tile(rows, out, left, right, runs)


@kernel
def one_run(words: int) -> Any:
    """The `runs` of an inner dimension that is in one piece."""
    return address(ZERO), 0, 1, words
