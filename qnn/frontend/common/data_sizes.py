"""Turns integers that are known only at run time into open sizes."""

import math

import attrs

from qnn.dtypes import INT64
from qnn.errors import ModelError
from qnn.ir import Dim, Shape, Size, Value, dims
from qnn.op import prim
from qnn.op.builder import Builder

b = Builder()


@attrs.define
class DataSizes:
    """Names the sizes that data decides in one model, and keeps the nodes that define them."""

    #: For `Graph`, which keeps those whose sizes are used.
    definitions: list[Value] = attrs.Factory(list)
    _count: int = 0

    def name(self, stem: str = "size") -> str:
        self._count += 1
        return f"{stem}{dims.FROM_DATA}{self._count}"

    def define(self, count: Value, most: Size | None = None) -> Size:
        """One integer as a size. It is an error at run time for it to be negative or over `most`.

        Give `most` wherever it is known: memory is then set aside once.
        """
        op, count = prim.DefineSize(self.name(), most), b.reshape(b.raw(count), ())
        if count.data is not None and not isinstance(most, Dim):
            return int(op.evaluate(count.data))
        self.definitions.append(op(count))
        return Dim.named(op.size)

    def entries(self, numbers: Value, natural: bool = False) -> Shape:
        """Each entry of an integer tensor as a size, which unless `natural` may be negative."""
        if numbers.dtype.kind not in "iu" or not dims.is_static(numbers.shape):
            raise ModelError(f"an operand is {numbers.type}; expected a fixed number of integers")
        count = math.prod(dims.static(numbers.shape))
        flat = b.cast(b.reshape(numbers, (count,)), INT64)
        entries = [b.slice(flat, 0, at, 1) for at in range(count)]
        if natural:
            return tuple(map(self.define, entries))
        # No named size is negative. The bound leaves room to add two without overflow.
        bounded = [b.clamp(x, -(2**61), 2**61) for x in entries]
        return tuple(self.define(b.max(x, 0)) - self.define(b.max(-x, 0)) for x in bounded)
