"""LLVM intrinsics: prefetching, and two operations on contiguous float32 arrays.

The arrays' length must be a multiple of `VECTOR_WIDTH`.

Numba does not vectorize short loops or sums of floats. These intrinsics fix the grouping of the
operands, so they are several times faster, and still round identically on every CPU.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..jit import Array, kernel

VECTOR_WIDTH = 8
_VECTOR_TYPE = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
_ELEMENT_INDICES = [ir.IntType(32)(index) for index in range(VECTOR_WIDTH)]
_CACHE_LINE_BYTES = 64


def _cast_to_vectors(context: Any, builder: Any, array_type: Any, array: Any) -> tuple[Any, Any]:
    """Return `array` as a pointer to vectors, and the vector count."""
    if (array_type.dtype, array_type.ndim, array_type.layout) != (types.float32, 1, "C"):
        raise TypeError(f"expected a contiguous float32 array, not {array_type}")
    fields = context.make_array(array_type)(context, builder, array)
    count = builder.udiv(fields.nitems, fields.nitems.type(VECTOR_WIDTH))
    return builder.bitcast(fields.data, _VECTOR_TYPE.as_pointer()), count


def _load_vector(builder: Any, vectors: Any, index: Any) -> Any:
    return builder.load(builder.gep(vectors, [index]), align=4)


def _add_scaled(_: Any, y: Any, factor: Any, x: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        ys, count = _cast_to_vectors(context, builder, y, arguments[0])
        xs, _ = _cast_to_vectors(context, builder, x, arguments[2])
        factors = _VECTOR_TYPE(None)
        for index in _ELEMENT_INDICES:
            factors = builder.insert_element(factors, arguments[1], index)
        with cgutils.for_range(builder, count) as loop:
            scaled = builder.fmul(factors, _load_vector(builder, xs, loop.index))
            total = builder.fadd(_load_vector(builder, ys, loop.index), scaled)
            builder.store(total, builder.gep(ys, [loop.index]), align=4)

    return types.void(y, types.float32, x), generate_code


def _compute_dot(_: Any, x: Any, y: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        xs, count = _cast_to_vectors(context, builder, x, arguments[0])
        ys, _ = _cast_to_vectors(context, builder, y, arguments[1])
        sums = cgutils.alloca_once_value(builder, _VECTOR_TYPE(None))
        with cgutils.for_range(builder, count) as loop:
            product = builder.fmul(
                _load_vector(builder, xs, loop.index), _load_vector(builder, ys, loop.index)
            )
            builder.store(builder.fadd(builder.load(sums), product), sums)
        partial_sums = [
            builder.extract_element(builder.load(sums), index) for index in _ELEMENT_INDICES
        ]
        while len(partial_sums) > 1:
            partial_sums = [
                builder.fadd(a, b)
                for a, b in zip(partial_sums[::2], partial_sums[1::2], strict=True)
            ]
        return builder.fpext(partial_sums[0], ir.DoubleType())

    return types.float64(x, y), generate_code


add_scaled: Any = intrinsic(_add_scaled)
"""Inside a kernel, `add_scaled(y, factor, x)` is `y += factor * x`."""
compute_dot: Any = intrinsic(_compute_dot)
"""Inside a kernel, `compute_dot(x, y)` is `x @ y`."""


@intrinsic
def _prefetch_address(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.PointerType(ir.IntType(8))
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        # The constants request a read, moderate temporal locality, and the data cache.
        builder.call(
            prefetch, [builder.inttoptr(arguments[0], pointer), int32(0), int32(2), int32(1)]
        )

    return types.void(types.uintp), generate_code


@kernel
def prefetch_row(array: Array, row_index: int, byte_count: int) -> None:
    """Start loading the first `byte_count` bytes of `array[row_index]` into the CPU cache."""
    start = array.ctypes.data + numba.uintp(row_index * array.strides[0])
    for offset in range(0, byte_count, _CACHE_LINE_BYTES):
        _prefetch_address(start + numba.uintp(offset))  # pyright: ignore[reportCallIssue]
