"""Vectors of 64 bytes for numba, which LLVM maps to whatever registers the CPU has.

A vector has its array's type, and so 8 lanes in FP64 and 16 in FP32. Indices are not checked, and
negative ones do not wrap.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NewType

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

from fulqrum_gpu.tables.bits import compiled, leaf

LANES = 8  # in FP64
#: The columns that `load_columns` and `add_columns` take.
COLUMNS_AT_ONCE = 8
#: It exists only inside compiled functions.
Vector = NewType("Vector", object)
#: The signature of an intrinsic, and what generates its code.
Lowering = tuple[Signature, Callable[..., ir.Value]]
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class _VectorType(types.Type):
    def __init__(self, dtype: types.Float) -> None:
        super().__init__(f"fulqrum_vector({dtype})")
        self.dtype = dtype
        self.lanes = LANES * 64 // dtype.bitwidth
        number = ir.DoubleType() if dtype.bitwidth == 64 else ir.FloatType()
        self.llvm = ir.VectorType(number, self.lanes)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: _VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


def _lowering(signature: Signature, write: Callable[..., ir.Value]) -> Lowering:
    """write(builder, *arguments), in which an array is the address of its data."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, args: Sequence[ir.Value]
    ) -> ir.Value:
        values = [
            context.make_array(kind)(context, builder, arg).data
            if isinstance(kind, types.Array)
            else arg
            for kind, arg in zip(signature.args, args, strict=True)
        ]
        return write(builder, *values)

    return signature, generate


def _shuffled(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, picks: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(picks))(list(picks)))


def _address(
    builder: ir.IRBuilder, data: ir.Value, index: ir.Value, kind: ir.VectorType
) -> ir.Value:
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def _mask(builder: ir.IRBuilder, count: ir.Value, kind: ir.VectorType) -> ir.Value:
    """True in the first `count` lanes."""
    numbers = ir.VectorType(_INT32, kind.count)
    first = builder.insert_element(numbers(None), builder.trunc(count, _INT32), _INT32(0))
    counts = _shuffled(builder, first, first, [0] * kind.count)
    return builder.icmp_signed("<", numbers(list(range(kind.count))), counts)


def _masked(builder: ir.IRBuilder, verb: str, kind: ir.VectorType, *args: ir.Value) -> ir.Value:
    result = kind if verb == "load" else ir.VoidType()
    return _call(builder, f"llvm.masked.{verb}.{_suffix(kind)}.p0", result, *args)


def _read(
    builder: ir.IRBuilder, data: ir.Value, index: ir.Value, count: ir.Value, kind: ir.VectorType
) -> ir.Value:
    address, mask = _address(builder, data, index, kind), _mask(builder, count, kind)
    return _masked(builder, "load", kind, address, _INT32(4), mask, kind(None))


def _write(
    builder: ir.IRBuilder,
    data: ir.Value,
    index: ir.Value,
    count: ir.Value,
    value: ir.Value,
    *,
    add: bool,
) -> None:
    """Only the end of a row is written under a mask, which is slow on some CPUs."""
    kind = value.type
    address = _address(builder, data, index, kind)
    whole = builder.icmp_signed(">=", count, _INT64(kind.count))
    with builder.if_else(whole, likely=True) as (then, otherwise):
        with then:
            new = builder.fadd(builder.load(address, align=4), value) if add else value
            builder.store(new, address, align=4)
        with otherwise, builder.if_then(builder.icmp_signed(">", count, _INT64(0))):
            new = builder.fadd(_read(builder, data, index, count, kind), value) if add else value
            _masked(builder, "store", kind, new, address, _INT32(4), _mask(builder, count, kind))


def _transposed(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Eight vectors as the rows of squares that lie side by side, with each square transposed."""
    lanes = vectors[0].type.count
    for bit in (1, 2, 4):  # exchange this bit of the row's number with that of the lane's
        vectors = [
            _shuffled(
                builder,
                vectors[i & ~bit],
                vectors[i | bit],
                [lanes * bool(c & bit) + (c & ~bit | i & bit) for c in range(lanes)],
            )
            for i in range(COLUMNS_AT_ONCE)
        ]
    return vectors


def _rest_of_row(
    builder: ir.IRBuilder, starts: ir.Value, lengths: ir.Value, row: int, column: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Its index and its count."""
    start, length = (builder.load(builder.gep(data, [_INT64(row)])) for data in (starts, lengths))
    return builder.add(start, column), builder.sub(length, column)


def _lanes(typing_context: Context, array: types.Array) -> Lowering:
    return types.int64(array), lambda *_: _INT64(_VectorType(array.dtype).lanes)


def _zero(typing_context: Context, array: types.Array) -> Lowering:
    vector = _VectorType(array.dtype)
    return vector(array), lambda *_: vector.llvm(None)


def _load(typing_context: Context, array: types.Array, index: types.Type) -> Lowering:
    vector = _VectorType(array.dtype)

    def write(builder: ir.IRBuilder, data: ir.Value, index: ir.Value) -> ir.Value:
        return builder.load(_address(builder, data, index, vector.llvm), align=4)

    return _lowering(vector(array, types.int64), write)


def _load_first(
    typing_context: Context, array: types.Array, index: types.Type, count: types.Type
) -> Lowering:
    vector = _VectorType(array.dtype)
    return _lowering(vector(array, types.int64, types.int64), partial(_read, kind=vector.llvm))


def _repeated(array: types.Array, count: int) -> Lowering:
    vector = _VectorType(array.dtype)
    some = ir.VectorType(vector.llvm.element, count)

    def write(builder: ir.IRBuilder, data: ir.Value, index: ir.Value) -> ir.Value:
        values = builder.load(_address(builder, data, index, some), align=4)
        return _shuffled(builder, values, values, [c % count for c in range(vector.lanes)])

    return _lowering(vector(array, types.int64), write)


def _spread(typing_context: Context, array: types.Array, index: types.Type) -> Lowering:
    return _repeated(array, 1)


def _spread_word(typing_context: Context, array: types.Array, index: types.Type) -> Lowering:
    return _repeated(array, _VectorType(array.dtype).lanes // LANES)


def _store_first(
    typing_context: Context,
    array: types.Array,
    index: types.Type,
    count: types.Type,
    value: types.Type,
) -> Lowering:
    signature = types.void(array, types.int64, types.int64, _VectorType(array.dtype))
    return _lowering(signature, partial(_write, add=False))


def _add_first(
    typing_context: Context,
    array: types.Array,
    index: types.Type,
    count: types.Type,
    value: types.Type,
) -> Lowering:
    signature = types.void(array, types.int64, types.int64, _VectorType(array.dtype))
    return _lowering(signature, partial(_write, add=True))


def _load_columns(
    typing_context: Context,
    array: types.Array,
    starts: types.Array,
    lengths: types.Array,
    column: types.Type,
) -> Lowering:
    vector = _VectorType(array.dtype)
    piece = ir.VectorType(vector.llvm.element, COLUMNS_AT_ONCE)

    def write(
        builder: ir.IRBuilder, data: ir.Value, starts: ir.Value, lengths: ir.Value, column: ir.Value
    ) -> ir.Value:
        rows = [
            _read(builder, data, *_rest_of_row(builder, starts, lengths, row, column), piece)
            for row in range(vector.lanes)
        ]
        halves = zip(rows[:COLUMNS_AT_ONCE], rows[-COLUMNS_AT_ONCE:], strict=True)
        joined = [_shuffled(builder, low, high, range(vector.lanes)) for low, high in halves]
        return cgutils.pack_array(builder, _transposed(builder, joined))

    columns = types.UniTuple(vector, COLUMNS_AT_ONCE)
    return _lowering(columns(array, starts, lengths, types.int64), write)


def _add_columns(
    typing_context: Context,
    array: types.Array,
    starts: types.Array,
    lengths: types.Array,
    column: types.Type,
    values: types.Type,
) -> Lowering:
    vector = _VectorType(array.dtype)

    def write(builder: ir.IRBuilder, *args: ir.Value) -> None:
        data, starts, lengths, column, values = args
        joined = _transposed(builder, cgutils.unpack_tuple(builder, values))
        for row in range(vector.lanes):
            i = row % COLUMNS_AT_ONCE
            piece = _shuffled(builder, joined[i], joined[i], range(row - i, row - i + len(joined)))
            place = _rest_of_row(builder, starts, lengths, row, column)
            _write(builder, data, *place, piece, add=True)

    return _lowering(types.void(array, starts, lengths, types.int64, values), write)


def _fma(typing_context: Context, vector: _VectorType, b: types.Type, c: types.Type) -> Lowering:
    def write(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        return _call(builder, f"llvm.fmuladd.{_suffix(vector.llvm)}", vector.llvm, *args)

    return _lowering(vector(vector, vector, vector), write)


def _lane(typing_context: Context, vector: _VectorType, index: types.Type) -> Lowering:
    return _lowering(vector.dtype(vector, types.int64), ir.IRBuilder.extract_element)


#: the lanes of the array's vectors, as a constant
lanes: Callable[[np.ndarray], int] = intrinsic(_lanes)
#: zeros of the array's type
zero: Callable[[np.ndarray], Vector] = intrinsic(_zero)
#: array[index : index + lanes]
load: Callable[[np.ndarray, int], Vector] = intrinsic(_load)
#: (array, index, count): the same in the first `count` lanes, and then zeros
load_first: Callable[[np.ndarray, int, int], Vector] = intrinsic(_load_first)
#: array[index] in every lane
spread: Callable[[np.ndarray, int], Vector] = intrinsic(_spread)
#: the 8 bytes from array[index] on, 8 times
spread_word: Callable[[np.ndarray, int], Vector] = intrinsic(_spread_word)
#: (array, index, count, value): array[index : index + lanes] = value, in the first `count` lanes
store_first: Callable[[np.ndarray, int, int, Vector], None] = intrinsic(_store_first)
#: the same with +=
add_first: Callable[[np.ndarray, int, int, Vector], None] = intrinsic(_add_first)
#: (array, starts, lengths, column): 8 columns of rows that lie one in each lane, with zeros after
#: their ends. Row i is array[starts[i] :][: lengths[i]], and both tables are int64.
load_columns: Callable[[np.ndarray, np.ndarray, np.ndarray, int], tuple[Vector, ...]] = intrinsic(
    _load_columns
)
#: add to those columns
add_columns: Callable[[np.ndarray, np.ndarray, np.ndarray, int, tuple[Vector, ...]], None] = (
    intrinsic(_add_columns)
)
#: a * b + c
fma: Callable[[Vector, Vector, Vector], Vector] = intrinsic(_fma)
#: value[index]
lane: Callable[[Vector, int], float] = intrinsic(_lane)


@compiled
def aligned_zeros(count: int, like: np.ndarray) -> np.ndarray:
    """At least so many of that array's type, from the start of a cache line."""
    room = np.zeros(count + lanes(like), like.dtype)
    return room[-room.ctypes.data // room.itemsize % lanes(like) :]


@leaf
def transpose(
    array: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    first: int,
    last: int,
    out: np.ndarray,
) -> None:
    """out = a vector for each of the columns [first, last), as from `load_columns`, in eights."""
    for left in range(first, last, COLUMNS_AT_ONCE):
        columns = load_columns(array, starts, lengths, left)
        for c in range(COLUMNS_AT_ONCE):
            store_first(out, (left - first + c) * lanes(out), lanes(out), columns[c])
