"""The nodes and initializers of one ONNX graph: the model's own, a branch or the body of a loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from qnn.dtypes import INT64
from qnn.errors import UnsupportedError
from qnn.ir import Dim, Size, Value, dims

MICROSOFT = "com.microsoft"


def type_code(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def declaration(name: str, like: Value) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in like.shape]
    return helper.make_tensor_value_info(name, type_code(like.dtype), shape)


@attrs.define
class Names:
    """Hands out tensor names, which must be unique across all the graphs of a model."""

    taken: set[str]
    _counts: dict[str, int] = attrs.Factory(dict)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self.taken.add(name)
        return name


@attrs.define
class Scope:
    names: Names
    #: For each open size, a tensor that has it and on which axis, or a scalar that holds it.
    open_sizes: dict[str, tuple[str, int | None]]
    is_loop: bool = False
    #: What unnamed tensors are named after.
    hint: str = ""
    nodes: list[NodeProto] = attrs.Factory(list)
    initializers: list[TensorProto] = attrs.Factory(list)
    _made: dict[Hashable, str] = attrs.Factory(dict)

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def results(
        self, op_type: str, inputs: Sequence[str], names: Sequence[str], **attributes: Any
    ) -> list[str]:
        """Add a node with an output for each of `names`, of which an empty one is made up."""
        domain, _, op_type = op_type.rpartition(".")
        outputs = [self.names.fresh(name or f"{self.hint}/{op_type}".lstrip("/")) for name in names]
        node = helper.make_node(op_type, inputs, outputs, outputs[0], None, domain, **attributes)
        self.nodes.append(node)
        return outputs

    def __call__(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        return self.results(op_type, inputs, [name], **attributes)[0]

    def constant(self, data: ArrayLike, dtype: DTypeLike | None = None, name: str = "") -> str:
        """An initializer. Small ones without a name are shared."""
        array = np.asarray(data, dtype)

        def add() -> str:
            unique = self.names.fresh(name or "constant")
            self.initializers.append(numpy_helper.from_array(array, unique))
            return unique

        if name or array.size > 16:
            return add()
        return self.once((array.dtype, array.shape, array.tobytes()), add)

    def cast(self, x: str, have: DTypeLike, want: DTypeLike) -> str:
        return x if np.dtype(have) == np.dtype(want) else self("Cast", x, to=type_code(want))

    def barrier(self, x: str, dtype: DTypeLike) -> str:
        """The floats x, behind an operator that changes nothing and that no optimizer removes."""
        return self("Max", x, self.constant(-np.inf, dtype))

    def sizes(self, sizes: Sequence[Size]) -> str:
        """A list of int64, computed from the shapes of the inputs where a size is open."""
        if dims.is_static(sizes):
            return self.constant(dims.static(sizes), INT64)
        if len(sizes) == 1 and isinstance(size := sizes[0], Dim):
            return self.once(size, lambda: self._polynomial(size))
        return self.once(tuple(sizes), lambda: self("Concat", *map(self._size, sizes), axis=0))

    def floats(self, reals: Sequence[float | dims.Formula]) -> str:
        """The same for a list of float32."""
        if not any(isinstance(real, dims.Formula) for real in reals):
            return self.constant(np.array(reals), np.float32)
        return self("Concat", *(self._real(real, np.float32) for real in reals), axis=0)

    def _size(self, size: Size) -> str:
        return self.sizes([size])

    def _polynomial(self, size: Dim) -> str:
        total = ""
        for factors, coefficient in size.terms:
            term = "" if coefficient == 1 and factors else self._size(coefficient)
            for factor in map(self._factor, factors):
                term = self("Mul", term, factor) if term else factor
            total = self("Add", total, term) if total else term
        return total

    def _real(self, real: dims.Real, dtype: DTypeLike) -> str:
        if isinstance(real, dims.Formula):
            operands = [self._real(operand, real.dtype) for operand in real.operands]
            op_type = "Identity" if real.function == "cast" else real.function.title()
            result = self(op_type, *operands)
            # ONNX Runtime would turn 1 / x * y into y / x.
            result = self.barrier(result, real.dtype) if op_type == "Div" else result
            return self.cast(result, real.dtype, dtype)
        if isinstance(real, Dim):
            return self.cast(self._size(real), INT64, dtype)
        return self.constant([real], dtype)

    def _factor(self, factor: dims.Factor) -> str:
        if isinstance(factor, dims.Formula):
            return self._real(factor, INT64)
        if isinstance(factor, dims.Piecewise):
            left, right = self._size(factor.left), self._size(factor.right)
            if factor.function != "floordiv":
                return self(factor.function.title(), left, right)
            return self("Div", self("Sub", left, self("Mod", left, right)), right)
        if factor not in self.open_sizes:
            raise UnsupportedError(f"the open size {factor!r} is not an axis of any input")
        tensor, axis = self.open_sizes[factor]
        if axis is None:
            return self.once(factor, lambda: self("Unsqueeze", tensor, self.sizes([0])))
        return self.once(factor, lambda: self("Shape", tensor, start=axis, end=axis + 1))
