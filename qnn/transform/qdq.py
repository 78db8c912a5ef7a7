"""Turns dequantize -> float op -> quantize into integer ops, with ONNX Runtime's arithmetic.

Each rewrite is local. A float op whose operands are dequantized becomes an integer op followed by
a dequantize, which the next op absorbs in turn, until a quantize cancels it. Where ONNX Runtime's
optimizer would leave an op in float and that changes the result, the op stays as written.
"""

import functools
from typing import Any

from qnn.ir import Graph, Op, Value, const, dims
from qnn.ir.graph import require_graph
from qnn.ir.node import next_serial
from qnn.op import nn
from qnn.op.builder import Declined
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.forms import stored
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.rewrite import constant, match, once, where
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.rewrite.pipeline import run
from qnn.transform.canonicalization import constant_value
from qnn.transform.pairing import Moved, Pairing


class _Recognizer(Rewriter):
    def analyze(self) -> None:
        self.start = next_serial()
        self.quantized: dict[tuple[Op, Value], Value] = {}
        #: New integers that bear a float's name, until a quantize gives them its own.
        self.stand_ins: set[Value] = set()

    @functools.cached_property
    def pairing(self) -> Pairing:
        return Pairing(self)


MERGE_QUANTIZES = Pass("merge_quantizes", _Recognizer)
JOIN_BIASES = Pass("join_biases", _Recognizer)
QDQ = Pass("qdq", _Recognizer)
#: Each needs to see the whole of what the one before it made.
RECOGNIZE_QDQ = (MERGE_QUANTIZES, JOIN_BIASES, QDQ)


def recognize_qdq(graph: Graph) -> Graph:
    """Turn float ops between a dequantize and a quantize into integer ops, as ONNX Runtime does."""
    require_graph("graph", graph)
    return run(RECOGNIZE_QDQ, graph)


@MERGE_QUANTIZES.rule(match(Quantize, "x", name="y"))
def merge_twins(b: _Recognizer, op: Op, x: Value, y: Value) -> Answer:
    """Some quantizers give each reader of a tensor a quantize of its own."""
    first = b.quantized.setdefault((op, x), y)
    return b.decline("no earlier quantize equals it") if first is y else first


_PRODUCT = once(match(nn.Dense, "x", "w", name="product"))


@JOIN_BIASES.rule(match(nn.Add, _PRODUCT, constant("bias"), any_order=True))
def join_bias(b: _Recognizer, op: Op, x: Value, w: Value, bias: Value, product: Value) -> Answer:
    """ONNX Runtime makes one Gemm of a MatMul and an Add, if it can see the data as a matrix."""
    if bias.shape != product.shape[-1:] or not (x.rank == 2 or dims.is_static(product.shape)):
        return b.decline("the two are no Gemm")
    if not any(old.node and b.pairing.follows_pair(old.node) for old in b.node.inputs):
        return b.decline("the product follows no dequantize")
    return nn.Dense()(x, w, bias)


@QDQ.rule(Moved)
def drop_mark(b: _Recognizer, op: Op, x: Value) -> Answer:
    return x


@QDQ.rule(match(Quantize, constant("x"), rounding=EVEN, name="y"))
def quantize_constant(b: _Recognizer, op: Op, y: Value) -> Answer:
    return _folded(y, b.node.name)


@QDQ.rule(match(Quantize, match(Dequantize, "x"), rounding=EVEN))
def cancel_pair(b: _Recognizer, op: Quantize, x: Value) -> Answer:
    if x.dtype not in NARROW or x.qtype != op.out:
        return b.decline("the two are not of one 8- or 16-bit type")
    if x in b.stand_ins and b.node.name:
        b.stand_ins.remove(x)
        x.name = b.node.name
    return x


def _reads_integers(y: Any) -> bool:
    return not isinstance(y.node.op, Quantize) and any(map(stored, y.node.inputs))


@QDQ.rule(where(match(Op, "*operands"), _reads_integers))
def integer_form(b: _Recognizer, op: Op, operands: tuple[Value, ...]) -> Answer:
    result = b.pairing.site(b.node).build(op, operands)
    if isinstance(result, Declined) or result.qtype is None:
        return result
    if result.node is not None and all(x.data is not None for x in result.node.inputs):
        result = _folded(result, result.node.inputs[0].name)
    elif result.serial > b.start and not result.name and result.dtype in NARROW:
        b.stand_ins.add(result.named(b.node.name))
    return Dequantize()(result)


def _folded(value: Value, name: str) -> Value:
    data = constant_value(value)
    return value if data is None else const(data, value.qtype, name=name)
