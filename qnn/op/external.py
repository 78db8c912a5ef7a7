"""External kernels: a back end takes an op whole, and runs a C function in its place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from qnn import plugins
from qnn.dtypes import FLOAT32, INT32, UINT8
from qnn.errors import GraphError
from qnn.ir import Op, Tensor, Value, const, retype
from qnn.op.builder import Builder
from qnn.op.lowering import Function, Lowering, lowerable
from qnn.op.prim.external import Call, CFunction

KERNELS: plugins.Registry[Lowering] = plugins.Registry()


@attrs.frozen
class KernelBuilder(Builder):
    """The `b` that an external kernel is handed."""

    #: The types of the results of the op that is being taken.
    result_types: tuple[Tensor, ...] = ()

    def call(
        self,
        function: CFunction,
        *arguments: object,
        results: Sequence[Tensor] | None = None,
        scratch: int = 0,
    ) -> tuple[Value, ...]:
        """Call a C function with the arguments, the results' addresses, and any scratch memory's.

        A value, an array or bytes goes by address, dense and in row-major order. An int goes as
        an `int32_t`, a float as a `float`, and a NumPy number as its own type. `results` are the
        op's unless given. `scratch` counts bytes.
        """
        if not isinstance(function, CFunction):
            raise GraphError(f"call: got a {type(function).__name__}; expected a qnn.CFunction")
        types = self.result_types if results is None else tuple(results)
        if not (types and all(isinstance(each, Tensor) for each in types)):
            raise GraphError(f"call: results is {results!r}; expected a list of qnn.Tensor")
        if not (isinstance(scratch, int | np.integer) and scratch >= 0):
            raise GraphError(f"call: scratch is {scratch!r}; expected a number of bytes")
        written = [Tensor(each.shape, each.dtype) for each in types]
        written += [Tensor((int(scratch),), UINT8)] if scratch else []
        by_value = tuple(isinstance(each, int | float | np.number) for each in arguments)
        values = Call(function, by_value, tuple(written)).apply(*map(_as_value, arguments))
        pairs = zip(values, types, strict=False)
        return tuple(retype(y, type_.qtype) if type_.qtype else y for y, type_ in pairs)


def _as_value(argument: object) -> Value:
    if isinstance(argument, Value):
        return argument
    if isinstance(argument, bytes):
        return const(np.frombuffer(argument, UINT8))
    if isinstance(argument, np.number) and argument.itemsize < 4:
        # C would widen it, by rules that differ among platforms.
        raise GraphError(f"call: {argument!r} has under 32 bits; pass an int or a float")
    if isinstance(argument, np.ndarray | np.number):
        return const(argument)
    if isinstance(argument, int | float):
        return const(argument, INT32 if isinstance(argument, int) else FLOAT32)
    raise GraphError(
        f"call: an argument is a {type(argument).__name__}; "
        "expected a value, an array, bytes or a number"
    )


def external_kernel(
    op: type[Op] | str, *, target: str | None = None
) -> Callable[[Function], Function]:
    """Offer each node of an op to `function(b, op, *operands)`, ahead of the op's lowerings.

    It returns the results of `b.call`, or declines. Only native code is offered to it, so the
    interpreter, quantization and export still use the lowerings.
    """
    cls = lowerable("external_kernel", op, target)

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def offer(b: Builder, op: Op, *operands: Value) -> Any:
            types = op.infer(*(each.type for each in operands))
            results = (types,) if isinstance(types, Tensor) else tuple(types)
            return function(KernelBuilder(b.target, results), op, *operands)

        KERNELS.add(cls, Lowering(offer, target), function)
        return function

    return register


def kernels_for(op: Op, target: str | None) -> list[Lowering]:
    """The kernels to try, in the order of lowerings."""
    found = [each for each in KERNELS.find(type(op)) if each.target in (None, target)]
    return sorted(found, key=lambda each: each.target is None)
