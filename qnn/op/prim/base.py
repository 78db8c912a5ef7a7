"""What all primitives share."""

from typing import Any

from qnn.dtypes import Array
from qnn.ir import Op


class Primitive(Op):
    """An op that the interpreter and the code generator implement. It ignores scales."""

    __slots__ = ()

    def evaluate(self, *args: Any, **kwargs: Any) -> Array:
        """The exact result, on the stored integers or floats."""
        raise NotImplementedError

    def reference(self, *operands: Array) -> Array:
        return self.evaluate(*operands)
