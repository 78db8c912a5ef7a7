"""Elementwise primitives, with their results at the edges of each type."""

import numpy as np

from qnn import dtypes
from qnn.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.ops.float_bits import bits_of_float, float_from_bits
from qnn.export.onnx.writer import FileTensor, Writer
from qnn.ir import Node, Op, Value
from qnn.op import prim

_OPERATORS: dict[type[Op], str] = {
    prim.Abs: "Abs",
    prim.Add: "Add",
    prim.Div: "Div",
    prim.Max: "Max",
    prim.Min: "Min",
    prim.Mul: "Mul",
    prim.Sqrt: "Sqrt",
    prim.Sub: "Sub",
}
_RELATIONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual"}
_POWERS_OF_TWO = np.array([1 << count for count in range(64)] + [0], np.uint64).view(INT64)


def working_type(dtype: DType) -> DType:
    """A dtype that holds this one, and that ONNX Runtime has all its kernels for."""
    if dtype.kind == "f" or dtype.itemsize == 8:
        return dtype
    return INT32 if np.can_cast(dtype, INT32) else INT64


def _widened(w: Writer, op_type: str, node: Node, skip: int = 0) -> FileTensor:
    """Apply an operator in the working type. The first `skip` operands keep their own."""
    names, order = w.aligned(*node.inputs)
    dtype, result = node.inputs[-1].dtype, node.outputs[0]
    wide = working_type(dtype)
    names[skip:] = [w.add.cast(name, dtype, wide) for name in names[skip:]]
    if wide == dtype or op_type in _RELATIONS.values():
        return FileTensor(w.add(op_type, *names, name=result.name), order)
    return FileTensor(w.add.cast(w.add(op_type, *names), wide, dtype), order)


@emits(prim.Abs, prim.Add, prim.Mul, prim.Sqrt, prim.Sub)
def arithmetic(w: Writer, op: Op, node: Node) -> Answer:
    return _widened(w, _OPERATORS[type(op)], node)


@emits(prim.Min, prim.Max)
def extreme(w: Writer, op: Op, node: Node) -> Answer:
    x, y = node.inputs
    if x.dtype.kind == "f" and (y.data is None or np.isnan(y.data).any()):
        # ONNX passes a NaN from either side.
        return b.select(b.lt(y, x) if isinstance(op, prim.Min) else b.gt(y, x), y, x)
    return _widened(w, _OPERATORS[type(op)], node)


@emits(prim.Div)
def divide(w: Writer, op: Op, node: Node) -> Answer:
    x, y = node.inputs
    if x.dtype.kind == "f" or (y.data is not None and (y.data > 0).all()):
        return _widened(w, "Div", node)
    names, order = w.aligned(x, y)
    wide = INT64 if x.dtype.itemsize < 8 else x.dtype
    top, bottom = (w.add.cast(name, x.dtype, wide) for name in names)
    # Dividing by 0, or the least integer by -1, would trap. The product is the result there.
    shifted = w.add("Add", bottom, w.add.constant(int(x.dtype.kind == "i"), wide))
    regular = w.add("Greater", w.add.cast(shifted, wide, np.uint64), w.add.constant(1, np.uint64))
    regular = w.add.cast(regular, BOOL, wide)
    trivial = w.add("Sub", w.add.constant(1, wide), regular)
    divisor = w.add("Add", w.add("Mul", bottom, regular), trivial)
    factor = w.add("Add", w.add("Mul", bottom, trivial), regular)
    quotient = w.add("Mul", w.add("Div", top, divisor), factor)
    return FileTensor(w.add.cast(quotient, wide, x.dtype), order)


@emits(prim.And, prim.Or, prim.Xor)
def bitwise(w: Writer, op: Op, node: Node) -> Answer:
    names, order = w.aligned(*node.inputs)
    prefix = "" if node.outputs[0].dtype == BOOL else "Bitwise"
    return FileTensor(w.add(prefix + type(op).__name__, *names, name=node.name), order)


@emits(prim.Compare)
def compare(w: Writer, op: prim.Compare, node: Node) -> Answer:
    held = _widened(w, _RELATIONS[op.relation], node)
    return FileTensor(w.add("Not", held.name), held.order) if op.relation == "ne" else held


@emits(prim.Select)
def select(w: Writer, op: Op, node: Node) -> Answer:
    condition, x, y = node.inputs
    if x.dtype == np.uint64:
        return b.cast(b.select(condition, b.cast(x, INT64), b.cast(y, INT64)), x.dtype)
    return _widened(w, "Where", node, skip=1)


@emits(prim.Cast, prim.Bitcast)
def cast(w: Writer, op: prim.Cast | prim.Bitcast, node: Node) -> Answer:
    (x,) = node.inputs
    order, kinds = w.order(x), x.dtype.kind + op.dtype.kind
    if isinstance(op, prim.Bitcast) and "f" in kinds and x.dtype != op.dtype:
        return bits_of_float(x, op.dtype) if kinds[0] == "f" else float_from_bits(x, op.dtype)
    name = w.get(x, order)
    if kinds not in ("fi", "fu"):
        return FileTensor(w.add.cast(name, x.dtype, op.dtype), order)
    # ONNX leaves NaN, and what is out of range, undefined.
    low, high = dtypes.int_range(op.dtype)
    name = w.add.cast(name, x.dtype, FLOAT64)
    bounds = low, min(float(high), np.nextafter(float(high + 1), 0))
    clipped = w.add("Clip", name, *(w.add.constant(bound, FLOAT64) for bound in bounds))
    number = w.add("Where", w.add("IsNaN", name), w.add.constant(0, FLOAT64), clipped)
    whole = w.add.cast(number, FLOAT64, op.dtype)
    if int(bounds[1]) < high:
        beyond = w.add.cast(w.add("Greater", name, w.add.constant(bounds[1])), BOOL, op.dtype)
        rest = w.add.constant(high - int(bounds[1]), op.dtype)
        whole = w.add("Add", whole, w.add("Mul", beyond, rest))
    return FileTensor(whole, order)


@emits(prim.Round)
def round_floats(w: Writer, op: prim.Round, node: Node) -> Answer:
    (x,) = node.inputs
    if op.mode == "trunc":
        return b.select(b.lt(x, 0), b.round(x, "ceil"), b.round(x, "floor"))
    if op.mode == "away":
        whole = b.round(x, "trunc")
        return b.select(b.eq(b.abs(x - whole), 0.5), x + (x - whole), b.round(x, "even"))
    op_type = "Round" if op.mode == "even" else op.mode.title()
    return FileTensor(w.add(op_type, w.get(x, w.order(x)), name=node.name), w.order(x))


@emits(prim.Fma)
def multiply_add(w: Writer, op: Op, node: Node) -> Answer:
    """The product is exact in float64. The sum is rounded twice, which seldom shows."""
    x, y, z = (b.cast(operand, FLOAT64) for operand in node.inputs)
    return b.cast(x * y + z, FLOAT32)


@emits(prim.Lut)
def look_up(w: Writer, op: Op, node: Node) -> Answer:
    index, table = node.inputs
    order, (length,) = w.order(index), table.shape
    positions = w.add.cast(w.get(index, order), index.dtype, INT64)
    low, high = dtypes.int_range(index.dtype)
    if low < 0 or not isinstance(length, int) or high >= length:
        last = w.add("Min", positions, w.add("Squeeze", w.add.sizes([length - 1])))
        positions = w.add("Max", last, w.add.constant(0, INT64))
    return FileTensor(w.add("Gather", w.get(table), positions, name=node.name), order)


def _power_of_two(count: Value) -> Value:
    """2^count in int64, and 0 for a count that is negative or over 63."""
    wide = b.cast(count, INT64)
    return b.lut(b.select(b.lt(wide, 0), 64, wide), _POWERS_OF_TWO)


@emits(prim.Shl)
def shift_left(w: Writer, op: Op, node: Node) -> Answer:
    x, count = node.inputs
    return b.cast(b.cast(x, INT64) * _power_of_two(count), x.dtype)


@emits(prim.Shr)
def shift_right(w: Writer, op: Op, node: Node) -> Answer:
    x, count = node.inputs
    if x.dtype == np.uint64:
        names, order = w.aligned(x, count)
        return FileTensor(w.add("BitShift", *names, direction="RIGHT"), order)
    wide, power = b.cast(x, INT64), _power_of_two(count)
    # Clearing the low bits first makes the division exact, so that it floors.
    shifted = (wide & -power) / b.max(power, 1)
    if count.data is None or ((count.data < 0) | (count.data > 62)).any():
        shifted = b.select(b.gt(power, 0), shifted, -b.cast(b.lt(wide, 0), INT64))
    return b.cast(shifted, x.dtype)


@emits(prim.ShrRound)
def shift_rounding(w: Writer, op: Op, node: Node) -> Answer:
    x, count = map(b.raw, node.inputs)
    count = b.clamp(count, 0, 8 * x.dtype.itemsize - 1)
    mask = (-1 << count) ^ -1
    rounds_up = b.gt(x & mask, (mask >> 1) + b.cast(b.lt(x, 0), x.dtype))
    return (x >> count) + b.cast(rounds_up, x.dtype)


@emits(prim.MulhRound)
def multiply_high(w: Writer, op: Op, node: Node) -> Answer:
    x, y = node.inputs
    point = 8 * x.dtype.itemsize - 1
    product = (b.cast(x, INT64) * b.cast(y, INT64) + (1 << (point - 1))) >> point
    return b.cast(b.min(product, dtypes.qmax(x.dtype)), x.dtype)


@emits(prim.Clz)
def leading_zeros(w: Writer, op: Op, node: Node) -> Answer:
    x = b.raw(node.inputs[0])
    bits = 8 * x.dtype.itemsize
    powers = np.array([1 << at for at in range(bits - (x.dtype.kind == "i"))], x.dtype)
    reached = b.cast(b.ge(b.reshape(x, (*x.shape, 1)), powers), INT32)
    count = bits - b.reshape(b.reduce("sum", reached, [-1]), x.shape)
    return b.cast(b.select(b.lt(x, 0), 0, count), x.dtype)
