"""The primitive that leaves qnn: a call of a C function."""

import ctypes
import os
import re
from typing import Any

import attrs

from qnn.errors import GraphError, TargetError, UnsupportedError
from qnn.ir import Tensor
from qnn.op.prim.base import Primitive

#: The base of all ctypes functions, which has no public name.
_FOREIGN_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]


@attrs.frozen(eq=False, repr=False)
class CFunction:
    """A C function that returns an `int32_t`, which is 0 unless it failed.

    An object file leaves `name` undefined. The JIT calls `source` if that is a ctypes function,
    and otherwise finds `name` in it: a shared library, or the path of one.
    """

    name: str
    source: Any = None

    def __attrs_post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII)):
            raise GraphError(f"CFunction: the name {self.name!r} is no C identifier")
        kinds = (str, os.PathLike, ctypes.CDLL, _FOREIGN_FUNCTION, type(None))
        if not isinstance(self.source, kinds):
            raise GraphError(
                f"CFunction {self.name}: the source is a {type(self.source).__name__}; "
                "expected a ctypes function, a shared library or the path of one"
            )

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, ...]:
        # Code depends on the name alone, and an address means nothing to another process.
        return CFunction, (self.name,)

    def address(self, argument_count: int) -> int:
        """Where the function lies in this process, for as long as this object lasts."""
        found = self.source
        if found is None:
            raise TargetError(f"the C function {self.name} has no source, so only build can use it")
        try:
            if isinstance(found, str | os.PathLike):
                found = ctypes.CDLL(os.fspath(found))  # which is never unloaded
            found = getattr(found, self.name) if isinstance(found, ctypes.CDLL) else found
        except (OSError, AttributeError) as error:
            raise TargetError(f"cannot load the C function {self.name}: {error}") from None
        takes = argument_count if found.argtypes is None else len(found.argtypes)
        address = ctypes.cast(found, ctypes.c_void_p).value
        if address is None or found.restype is None or takes != argument_count:
            raise TargetError(
                f"the C function {self.name} must take {argument_count} arguments "
                "and return an int32_t, but its source says otherwise"
            )
        return address


@attrs.frozen
class Call(Primitive):
    """Call `function` with the operands, and then with the addresses of the results.

    It is not registered, since it exists only on the way to native code.
    """

    name = "prim.call"
    function: CFunction
    #: For each operand, whether it is a number that is passed by value, and not by address.
    by_value: tuple[bool, ...]
    results: tuple[Tensor, ...]

    def infer(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return self.results

    def evaluate(self, *operands: object) -> Any:
        raise UnsupportedError(f"only native code can call the C function {self.function.name}")
