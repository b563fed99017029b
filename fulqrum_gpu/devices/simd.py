"""Vectors of eight numbers for numba, which LLVM maps to whatever registers the CPU has.

Indices are not checked, and negative ones do not wrap.
"""

from collections.abc import Callable, Sequence
from typing import NewType

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from fulqrum_gpu.tables.bits import leaf

LANES = 8
#: Eight numbers of an array's type, which exist only inside compiled functions.
Vector = NewType("Vector", object)
#: The signature of an intrinsic, and what generates its code.
Lowering = tuple[Signature, Callable[..., ir.Value]]
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        super().__init__(f"fulqrum_vector({dtype})")
        self.dtype = dtype
        self.llvm = ir.VectorType(
            ir.DoubleType() if dtype.bitwidth == 64 else ir.FloatType(), LANES
        )


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _address(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    args: Sequence[ir.Value],
    pointee: ir.Type,
) -> ir.Value:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee.as_pointer())


def _zero(typing_context: Context, array: types.Array) -> Lowering:
    vector = _VectorType(array.dtype)
    return vector(array), lambda *_: vector.llvm(None)


def _load(typing_context: Context, array: types.Array, index: types.Type) -> Lowering:
    vector = _VectorType(array.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.load(_address(context, builder, signature, args, vector.llvm), align=4)

    return vector(array, types.int64), generate


def _spread(typing_context: Context, array: types.Array, index: types.Type) -> Lowering:
    vector = _VectorType(array.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        value = builder.load(_address(context, builder, signature, args, vector.llvm.element))
        first = builder.insert_element(ir.Constant(vector.llvm, None), value, _INT32(0))
        lanes = ir.Constant(ir.VectorType(_INT32, LANES), None)
        return builder.shuffle_vector(first, first, lanes)

    return vector(array, types.int64), generate


def _add_to(
    typing_context: Context, array: types.Array, index: types.Type, value: types.Type
) -> Lowering:
    vector = _VectorType(array.dtype)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        address = _address(context, builder, signature, args, vector.llvm)
        builder.store(builder.fadd(builder.load(address, align=4), args[2]), address, align=4)

    return types.void(array, types.int64, vector), generate


def _transposed(typing_context: Context, rows: types.Type) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        old, lanes = cgutils.unpack_tuple(builder, args[0]), ir.VectorType(_INT32, LANES)
        for bit in (1, 2, 4):  # exchange this bit of the row's number with that of the lane's
            old = [
                builder.shuffle_vector(
                    old[i & ~bit],
                    old[i | bit],
                    lanes([LANES * bool(c & bit) + (c & ~bit | i & bit) for c in range(LANES)]),
                )
                for i in range(LANES)
            ]
        return context.make_tuple(builder, rows, old)

    return rows(rows), generate


def _fma(typing_context: Context, vector: _VectorType, b: types.Type, c: types.Type) -> Lowering:
    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        kind = ir.FunctionType(vector.llvm, [vector.llvm] * 3)
        name = f"llvm.fmuladd.v{LANES}f{vector.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)

    return vector(vector, vector, vector), generate


def _lane(typing_context: Context, vector: _VectorType, index: types.Type) -> Lowering:
    return vector.dtype(vector, types.int64), lambda _, b, __, args: b.extract_element(*args)


#: zeros of the array's type
zero: Callable[[np.ndarray], Vector] = intrinsic(_zero)
#: array[index : index + 8]
load: Callable[[np.ndarray, int], Vector] = intrinsic(_load)
#: array[index] in every lane
spread: Callable[[np.ndarray, int], Vector] = intrinsic(_spread)
#: array[index : index + 8] += value
add_to: Callable[[np.ndarray, int, Vector], None] = intrinsic(_add_to)
#: a * b + c
fma: Callable[[Vector, Vector, Vector], Vector] = intrinsic(_fma)
#: value[index]
lane: Callable[[Vector, int], float] = intrinsic(_lane)
#: eight vectors as the rows of a square, transposed
transposed: Callable[[tuple[Vector, ...]], tuple[Vector, ...]] = intrinsic(_transposed)


@leaf
def add_first(array: np.ndarray, index: int, count: int, value: Vector) -> None:
    """`add_to` for the first `count` lanes."""
    if count >= LANES:
        add_to(array, index, value)
    else:
        for c in range(count):
            array[index + c] += lane(value, c)
