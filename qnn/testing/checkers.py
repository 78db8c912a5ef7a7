"""The two checks that every op should pass.

The interpreter shares the bugs of a lowering, so it is held to the op's real-valued reference.
Native code is then held to the interpreter.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from qnn.api.compilation import compile
from qnn.api.compilation import targets as runnable_targets
from qnn.api.interpretation import interpret
from qnn.codegen.target.host import resolve
from qnn.dtypes import Array
from qnn.ir import Graph, Value
from qnn.target import Target, target_names
from qnn.testing.call import Call


def assert_near_reference(
    call: Call, *, steps: float = 1, rtol: float = 1e-5, atol: float = 1e-6
) -> None:
    """Check the op's lowering, as the interpreter runs it, against the op's reference.

    A quantized result may be `steps` away from the reference, which is saturated but not rounded:
    correct rounding is 0.5. A float result may differ by `rtol` and `atol`, any other not at all.
    """
    graph = call.graph
    results = _as_tuple(interpret(graph, *call.inputs))
    for value, found, wanted in zip(graph.outputs, results, call.reference(), strict=True):
        if value.qtype is None:
            _compare(value, "the lowering", found, "the reference", wanted, rtol, atol)
            continue
        exact = value.qtype.steps(wanted) + value.qtype.parameters(found.shape)[1]
        saturated = np.asarray(np.clip(exact, *value.qtype.range))
        # The slack is for the float64 division above.
        reals = found.astype(np.float64)
        _compare(value, "the lowering", reals, "the reference", saturated, 1e-12, steps + 1e-9)


def assert_native_equals_interpreter(
    subject: Call | Graph,
    *inputs: ArrayLike,
    targets: Sequence[str | Target] | None = None,
    twins: bool = False,
    rtol: float = 1e-5,
    atol: float = 1e-6,
) -> None:
    """Check a call, or a graph on `inputs`, on each of `targets`: by default, all that can run.

    `twins` adds the portable twin of each target that this CPU lacks, which tests its tiling and
    packing. Integers must be equal. Floats, whose sums are reordered, may differ by the tolerances.
    """
    graph, arrays = (
        (subject.graph, subject.inputs) if isinstance(subject, Call) else (subject, inputs)
    )
    runnable = runnable_targets()
    chosen = [resolve(name) for name in (runnable if targets is None else targets)]
    if twins:
        chosen += [resolve(name).twin() for name in target_names() if name not in runnable]
    expected = _as_tuple(interpret(graph, *arrays))
    for target in chosen:
        results = _as_tuple(compile(graph, target=target, threads=1)(*arrays))
        label = f"the twin of {target.name}" if target.portable else target.name
        for value, found, wanted in zip(graph.outputs, results, expected, strict=True):
            if found.dtype != wanted.dtype:
                raise AssertionError(f"{value}: {label} gives {found.dtype}")
            _compare(value, label, found, "the interpreter", wanted, rtol, atol)


def _as_tuple(results: Array | tuple[Array, ...]) -> tuple[Array, ...]:
    return results if isinstance(results, tuple) else (results,)


def _compare(
    value: Value, subject: str, found: Array, judge: str, wanted: Array, rtol: float, atol: float
) -> None:
    if found.shape != wanted.shape:
        raise AssertionError(f"{value}: {subject} gives {found.shape}, and {judge} {wanted.shape}")
    if found.dtype.kind == "f":
        wrong = ~np.isclose(found, wanted, rtol, atol, equal_nan=True)
    else:
        wrong = np.asarray(found != wanted)
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        raise AssertionError(
            f"{value}: {subject} differs from {judge} in {wrong.sum()} of {wrong.size} values; "
            f"at {at} it gives {found[at]}, not {wanted[at]}"
        )
