"""Functions that several kernels call, so that LLVM compiles them once."""

import functools
from collections.abc import Callable, Hashable, Mapping

from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.target import Isa
from qnn.ir import Size

Argument = Pointer | Index | Size


def call_routine(
    fn: Function,
    isa: Isa,
    name: str,
    body: Callable[..., None],
    owner: Hashable,
    arguments: Mapping[str, Argument],
) -> None:
    """Call the function that `body(owner, fn, isa, **arguments)` writes.

    The name must tell apart all owners for which its code differs.
    """
    parameters = tuple((key, isinstance(each, Pointer)) for key, each in arguments.items())
    fn.declarations |= _define(isa, name, body, owner, parameters)
    given = [
        f"ptr {fn.address(x)}" if isinstance(x, Pointer) else f"{fn.index_type} {fn.index(x)}"
        for x in arguments.values()
    ]
    fn.do(f"call void @{name}({', '.join(given)})")


@functools.lru_cache(128)
def _define(
    isa: Isa,
    name: str,
    body: Callable[..., None],
    owner: Hashable,
    parameters: tuple[tuple[str, bool], ...],
) -> frozenset[str]:
    """A function's text, and the declarations that it needs."""
    fn = isa.function()
    given = {key: Pointer(f"%{key}") if pointer else f"%{key}" for key, pointer in parameters}
    body(owner, fn, isa, **given)
    fn.do("ret void")
    head = ", ".join(f"{'ptr' if pointer else fn.index_type} %{key}" for key, pointer in parameters)
    text = f"define internal void @{name}({head}) nounwind noinline {{\n{fn.body()}\n}}"
    return frozenset({*fn.declarations, text})
