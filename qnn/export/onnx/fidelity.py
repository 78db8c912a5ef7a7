"""Decides whether a quantized op is written as ONNX's own operator, and notes what that costs."""

from qnn.dtypes import INT8
from qnn.export.onnx.writer import Writer, is_activation, unsigned_constant
from qnn.ir import Node, Op, Value
from qnn.op.builder import qtype_of
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.op.rounding import Rounding

IN_FLOAT = "ONNX Runtime computes these ops in float"


def note_rounding(w: Writer, node: Node, rounding: Rounding) -> None:
    w.job.note(f"ONNX cannot express the rounding rule {rounding.name}", node)


def takes_operator(w: Writer, node: Node, rounding: Rounding, faithful: bool) -> bool:
    """Whether to write the operator, and not the op's integer arithmetic step by step.

    `faithful` says that ONNX Runtime's operator gives the op's results under its own rounding.
    """
    if rounding is not EVEN:
        note_rounding(w, node, rounding)
    elif not faithful:
        if w.job.exact:
            return False
        w.job.note(IN_FLOAT, node)
    return True


def has_activations(node: Node) -> bool:
    """Whether each operand and result has 8 or 16 bits, and one scale."""
    return all(is_activation(x.qtype) for x in (*node.inputs, *node.outputs))


def real(w: Writer, x: Value) -> Value:
    """An activation, dequantized. A constant has to be stored as the others are."""
    if x.data is not None and x.dtype == INT8:
        w.job.stays_signed = True
        x = unsigned_constant(x) if w.job.unsigned else x
    return Dequantize()(x)


def between_pairs(w: Writer, node: Node, op: Op, *operands: Value) -> Value:
    """The node as a float op, on dequantized operands and with its result quantized."""
    reals = [real(w, x) for x in operands or node.inputs]
    return Quantize(qtype_of(node.outputs[0]), EVEN)(op(*reals))
