"""Ops, the nodes that apply them, and the values that flow between nodes."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qnn import dtypes, plugins
from qnn.dtypes import Array, DType
from qnn.errors import GraphError, UnsupportedError
from qnn.ir.dims import Shape
from qnn.ir.ownership import adopt, snapshot
from qnn.ir.registry import registered_ops
from qnn.ir.types import QType, Tensor

next_serial = itertools.count().__next__


class Op:
    """The base of every op. A subclass is a frozen attrs class whose fields are its attrs."""

    __slots__ = ()

    name: ClassVar[str]
    #: The op has an `out: QType` attr that may be set freely, so a rescale can merge into it.
    free_output: ClassVar[bool] = False
    #: The op only picks or moves values, so its data operands and results share one QType.
    shares_parameters: ClassVar[bool] = False

    @property
    def arithmetic(self) -> str | None:
        """The runtime that the op follows, where its `rounding` does not say so."""
        return None

    @property
    def defines(self) -> tuple[str, ...]:
        """The open sizes to which running the op gives a value. Any later node may use them."""
        return ()

    def infer(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        """The type rule: take the operands' `Tensor` types, and raise `GraphError` to refuse."""
        raise GraphError("has no type rule; define infer()")

    def reference(self, *args: Any, **kwargs: Any) -> Array | tuple[Array, ...]:
        """What the op means, in NumPy. Quantized operands arrive as real numbers."""
        raise UnsupportedError(f"{self.name} has no reference")

    def in_float(self) -> Op | None:
        """The float op that a quantized op approximates, on the same operands."""
        return None

    def apply(self, *operands: Value) -> tuple[Value, ...]:
        """Add a node, and return all of its results."""
        if not hasattr(self, "name"):
            raise GraphError(f"{type(self).__name__} is not registered; use @qnn.define_op")
        names, least, most = _operand_names(type(self).infer)
        if not least <= len(operands) <= most:
            raise GraphError(f"{self.name}: got {len(operands)} operands; takes {', '.join(names)}")
        for index, operand in enumerate(operands):
            if not isinstance(operand, Value):
                raise GraphError(
                    f"{self.name}: {names[min(index, len(names) - 1)]} is a "
                    f"{type(operand).__name__}; takes a value from qnn.input, qnn.const or an op"
                )
        try:
            types = self.infer(*[operand.type for operand in operands])
        except GraphError as error:
            raise GraphError(f"{self.name}: {error}") from None
        return Node(self, operands, [types] if isinstance(types, Tensor) else types).outputs

    def __call__(self, *operands: Value) -> Value:
        """Add a node that has one result."""
        results = self.apply(*operands)
        if len(results) != 1:
            raise GraphError(f"{self.name} has {len(results)} results; use apply()")
        return results[0]


@functools.cache
def _operand_names(infer: Callable[..., object]) -> tuple[list[str], int, float]:
    parameters = list(inspect.signature(infer).parameters.values())[1:]
    variadic = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    required = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    return [p.name for p in parameters], required, float("inf") if variadic else len(parameters)


class Node:
    """One application of an op. Serial numbers grow, so they order nodes topologically."""

    __slots__ = ("inputs", "op", "outputs", "serial")

    def __init__(self, op: Op, inputs: Sequence[Value], types: Sequence[Tensor]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple([Value(type_, "", self) for type_ in types])
        self.serial = next_serial()
        plugins.meet(type(op))

    @property
    def name(self) -> str:
        """The name of the first result, which is how a node is known."""
        return self.outputs[0].name

    @property
    def label(self) -> str:
        """The node, as an error message names it."""
        return f"{self.op.name} {self.name!r}" if self.name else self.op.name

    def __repr__(self) -> str:
        return f"<{self.label}>"


class Value:
    """A graph input, a constant (`data` is set) or a node's result (`node` is set).

    The arithmetic operators build primitives, on values that carry no `QType`.
    """

    __slots__ = ("data", "dtype", "name", "node", "qtype", "serial", "shape", "type")
    __array_ufunc__ = None  # so that `array * value` comes to __rmul__

    def __init__(
        self, type: Tensor, name: str = "", node: Node | None = None, data: Array | None = None
    ) -> None:
        self.type = type
        # Copies, since every pass reads them at every node.
        self.shape: Shape = type.shape
        self.dtype: DType = type.dtype
        self.qtype: QType | None = type.qtype
        self.name = name
        self.node = node
        self.data = data
        self.serial = next_serial()

    @property
    def rank(self) -> int:
        return len(self.shape)

    def named(self, name: str) -> Value:
        """Name this value, or, if it has another name already, a copy of it."""
        value = self
        if self.name not in ("", name):
            if self.data is not None:
                return Value(self.type, name, data=self.data)
            value = retype(self, self.qtype)
        value.name = name
        return value

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.type}>"

    def _operator(self, name: str, left: Operand, right: Operand) -> Value:
        operands = [as_value(operand, self.dtype) for operand in (left, right)]
        if operands[0].qtype or operands[1].qtype:
            raise GraphError(
                f"prim.{name}: an operator would ignore the scale of a quantized value; "
                "use qnn.op, or b.centered() in a lowering"
            )
        return registered_ops()[f"prim.{name}"]()(*operands)

    def __add__(self, other: Operand) -> Value:
        return self._operator("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self._operator("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self._operator("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self._operator("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self._operator("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._operator("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return self._operator("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self._operator("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self._operator("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return self._operator("shl", self, other)

    def __rlshift__(self, other: Operand) -> Value:
        return self._operator("shl", other, self)

    def __rshift__(self, other: Operand) -> Value:
        return self._operator("shr", self, other)

    def __neg__(self) -> Value:
        return self * -1 if self.dtype.kind == "f" else 0 - self

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Value | Array | np.generic | float


def input(name: str, shape: Sequence[object], dtype: DTypeLike | QType) -> Value:
    """Declare a graph input. A string in `shape` names an open dimension."""
    if not isinstance(name, str):
        raise GraphError(f"input: the name is {name!r}; expected a string")
    try:
        return Value(Tensor(shape, dtype), name)
    except GraphError as error:
        raise GraphError(f"input {name!r}: {error}") from None


def const(data: ArrayLike, dtype: DTypeLike | QType | None = None, *, name: str = "") -> Value:
    """Make a constant. With a `QType`, `data` holds the integers, not the real numbers."""
    if type(data) is int and isinstance(dtype, np.dtype):
        known = _integer(data, dtype)
        return Value(known.type, name, data=known.data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise GraphError(f"const: the data is no array: {error}") from None
    try:
        type_ = Tensor(array.shape, array.dtype if dtype is None else dtype)
        if type_.qtype and type_.qtype.bits < 8:
            _require_narrow(array, type_.qtype)
        stored = _convert(array, type_.dtype)
    except GraphError as error:
        raise GraphError(f"const: {error}") from None
    return Value(type_, name, data=snapshot(array) if stored is array else adopt(stored))


@functools.lru_cache(1024)
def _integer(number: int, dtype: DType) -> Value:
    """Most constants are among a few small integers."""
    return const(np.asarray(number), dtype)


def _require_narrow(array: Array, qtype: QType) -> None:
    low, high = qtype.range
    if array.size and array.dtype.kind in "iuf":
        for end in (array.min(), array.max()):
            if not low <= end <= high:
                raise GraphError(
                    f"the data holds {end}; {qtype.name} takes integers from {low} to {high}"
                )


def _convert(array: Array, dtype: DType) -> Array:
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise GraphError(f"the data has dtype {array.dtype}; expected numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
    if dtype.kind in "iu" and not (fits := converted == array).all():
        low, high = dtypes.int_range(dtype)
        raise GraphError(
            f"the data holds {array[~fits][0]}; {dtype} takes integers from {low} to {high}"
        )
    return converted


def as_value(operand: Operand, dtype: DType) -> Value:
    """Return `operand`, turning a number or an array into a constant of `dtype`."""
    return operand if isinstance(operand, Value) else const(operand, dtype)


def retype(value: Value, qtype: QType | None) -> Value:
    """Return the same bits under another `QType`, or under none."""
    if value.data is not None and (qtype is None or qtype.dtype == value.dtype):
        return Value(Tensor(value.shape, qtype or value.dtype), data=value.data)
    identity: Any = registered_ops()["prim.identity"]
    result: Value = identity(qtype)(value)
    return result
