"""Operators that run other subgraphs once: composites, branches and window reductions."""

from qnn.dtypes import BOOL
from qnn.frontend.common import control
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims
from qnn.op.prim.anchor import Reduction
from qnn.transform.canonicalization import constant_value

_REDUCERS: dict[str, Reduction] = {"ADD": "sum", "MAXIMUM": "max", "MINIMUM": "min"}


@converter("STABLEHLO_COMPOSITE")
def composite(call: TfliteOperator) -> list[Value]:
    call.ignore("name", "version", "composite_attributes", "composite_attributes_format")
    return call.inline(call.callee("decomposition_subgraph_index"), call.inputs())


@converter("IF")
def branch(call: TfliteOperator) -> list[Value]:
    call.require(call.input().dtype == BOOL, f"the condition is {call.input().type}; expected bool")
    condition, operands = b.reshape(call.input(), ()), call.inputs()[1:]
    branches = [call.callee(f"{name}_subgraph_index") for name in ("else", "then")]
    if (known := constant_value(condition)) is not None:
        return call.inline(branches[bool(known)], operands)
    return control.branch(
        condition, lambda taken: call.inline(branches[taken], operands), call.data_sizes
    )


@converter("STABLEHLO_REDUCE_WINDOW")
def reduce_window(call: TfliteOperator) -> Value:
    """PyTorch's pools become this where TFLite's own padding does not fit them."""
    x, start = b.raw(call.input(0)), b.reshape(b.raw(call.input(1)), ())
    body = call.callee("body_subgraph_index").operators
    names = [each.name.removeprefix("STABLEHLO_") for each in body]
    if len(names) != 1 or names[0] not in _REDUCERS:
        call.unsupported(f"its body is {names}; expected one of {', '.join(_REDUCERS)}")
    if body[0].options.get("fused_activation_function"):
        call.unsupported("its body has a fused_activation_function")
    size, strides, dilation, spread = (
        call.option(name, ()) or (1,) * x.rank
        for name in ("window_dimensions", "window_strides", "window_dilations", "base_dilations")
    )
    padding = call.option("padding", ()) or (0, 0) * x.rank
    lengths = {len(size), len(strides), len(dilation), len(padding) / 2}
    call.require(lengths == {x.rank}, f"expected a window with the axes of {x.type}")
    call.require(min((*size, *strides, *dilation), default=1) > 0, "the window is not positive")
    if set(spread) - {1} or min(padding, default=0) < 0:
        call.unsupported("it dilates or crops its input")
    kind = _REDUCERS[names[0]]
    x = b.pad(x, list(zip(padding[::2], padding[1::2], strict=True)), start)
    for axis, (taps, stride, gap) in enumerate(zip(size, strides, dilation, strict=True)):
        if (taps, stride) != (1, 1):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            rows = b.reshape(x, (dims.product(before), x.shape[axis], 1, dims.product(after)))
            rows = b.reduce_window(kind, rows, (taps, 1), (stride, 1), (gap, 1))
            x = b.reshape(rows, (*before, rows.shape[1], *after))
    return x + start if kind == "sum" else (b.max if kind == "max" else b.min)(x, start)
