"""Finds attention where it is spelled out, and spells it out for quantization."""

import itertools
import math

from qnn.dtypes import BOOL, FLOAT32
from qnn.ir import Op, Value
from qnn.ir.graph import nodes_behind
from qnn.ir.node import next_serial
from qnn.op import nn, prim
from qnn.op.nn.layers.attention import Guard
from qnn.rewrite import either, match, once, where
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer

FIND_ATTENTION = Pass("attention")
OPEN_ATTENTION = Pass("open_attention")

#: How many scales and masks may lie between the product and the softmax.
_MOST_STEPS = 8


def _is_number(x: Value) -> bool:
    return x.data is not None and x.data.size == 1 and x.data.item() < math.inf


def _number(x: Value) -> float:
    assert x.data is not None
    return float(x.data.item())


_FACTOR = where("c", lambda x: _is_number(x) and 1e-20 < abs(_number(x)) < 1e20)
_FILL = where("c", _is_number)
_PRODUCT = match(nn.MatMul, "q", "k")
_SCALED = either(match(nn.Mul, "x", _FACTOR, any_order=True), match(nn.Div, "x", _FACTOR))
_CAPPED = match(nn.Mul, match(nn.Tanh, "x"), _FACTOR, any_order=True)
_KEPT = match(prim.Select, "mask", "x", _FILL)
_HIDDEN = match(prim.Select, "mask", _FILL, "x")
_SOFTMAX = match(nn.Softmax, "scores", name="weights")
_IS_NAN = match(prim.Compare, "weights", "weights", relation="ne")
_WEIGHTS = either(once(_SOFTMAX), once(match(prim.Select, _IS_NAN, 0, _SOFTMAX, name="guarded")))


class _Scores:
    """Follows scores back to their product. The steps are fills, biases, a cap and scales."""

    def __init__(self, b: Rewriter, scores: Value) -> None:
        self.scale, self.softcap, self.fills = 1.0, 0.0, set[float]()
        self.masks: list[Value] = []
        self._b, self._is_scaled = b, False
        self.operands = self._follow(scores)

    def _follow(self, x: Value) -> tuple[Value, Value] | None:
        for _ in range(_MOST_STEPS):
            if x.node is None or self._b.use_count(x) > 1:
                return None
            if found := _PRODUCT.find(x):
                return found["q"], found["k"]
            if (earlier := self._step(x)) is None:
                return None
            x = earlier
        return None

    def _step(self, x: Value) -> Value | None:
        assert x.node is not None
        op, earlier = x.node.op, None
        if (found := _CAPPED.find(x)) and not self._is_scaled and _number(found["c"]) > 0:
            self.softcap = self.scale = _number(found["c"])
            self._is_scaled, earlier = True, found["x"]
        elif found := _SCALED.find(x):
            self.scale *= _number(found["c"]) ** (-1 if isinstance(op, nn.Div) else 1)
            self._is_scaled, earlier = True, found["x"]
        elif self._is_scaled:
            return None
        elif isinstance(op, nn.Add):
            earlier, bias = sorted(x.node.inputs, key=_distance)
            self.masks.insert(0, bias)
        elif found := _KEPT.find(x) or _HIDDEN.find(x):
            fill, earlier = _number(found["c"]), found["x"]
            # A bias that comes later would change a finite fill.
            if fill > -math.inf and any(mask.dtype != BOOL for mask in self.masks):
                return None
            self.fills.add(fill)
            hides = x.node.inputs[2] is earlier
            self.masks.append(found["mask"] ^ True if hides else found["mask"])
        return earlier


def _distance(x: Value, left: int = _MOST_STEPS) -> float:
    """How many steps lie between x and a product."""
    if x.node is not None and isinstance(x.node.op, nn.MatMul):
        return 0
    steps = (nn.Add, nn.Mul, nn.Div, nn.Tanh, prim.Select)
    if x.node is None or not left or not isinstance(x.node.op, steps):
        return math.inf
    return 1 + min(_distance(each, left - 1) for each in x.node.inputs)


@FIND_ATTENTION.rule(match(nn.MatMul, _WEIGHTS, "v"))
def find_attention(
    b: Rewriter, op: Op, scores: Value, weights: Value, v: Value, guarded: Value | None = None
) -> Answer:
    """Results change only by float rounding."""
    assert weights.node is not None and isinstance(weights.node.op, nn.Softmax)
    if weights.node.op.axis % scores.rank != scores.rank - 1:
        return b.decline("the softmax is not along the keys")
    if b.options.target and b.options.target.small:
        return b.decline("a microcontroller has no kernel for attention")
    found = _Scores(b, scores)
    if found.operands is None or len(found.fills) > 1 or b.use_count(weights) > 3:
        return b.decline("the scores are no product, scaled and masked, that only this reads")
    (q, keys), shape = found.operands, b.node.outputs[0].shape
    if any(x.dtype != FLOAT32 or x.rank < 2 for x in (q, keys, v)):
        return b.decline("the operands are not float32 matrices")
    if keys.shape[-1] == 1 != scores.shape[-1]:
        return b.decline("a mask repeats the one key")
    if keys.data is not None or v.data is not None:
        return b.decline("constant keys and values are faster as packed weights")
    last = keys.rank - 1
    k = b.transpose(keys, (*range(last - 1), last, last - 1))
    k, v = (b.broadcast(x, (*shape[:-2], *x.shape[-2:])) for x in (k, v))
    guard: Guard = "nan" if guarded else "none"
    attention = nn.Attention(found.scale, found.softcap, min(found.fills, default=-math.inf), guard)
    return attention(b.broadcast(q, (*shape[:-1], q.shape[-1])), k, v, *found.masks)


@OPEN_ATTENTION.rule(match(nn.Attention, "*operands"))
def open_attention(b: Rewriter, op: nn.Attention, operands: tuple[Value, ...]) -> Answer:
    """Each layer is named as the ONNX importer names the steps of one operator."""
    mark, name = next_serial(), b.node.name
    result = op.stages(b, *operands).result
    stem = name.removesuffix("/attention").removesuffix("/stored")
    taken = {node.name for node in b.nodes if node.name.startswith(stem)}
    for node in nodes_behind([result], mark) if name else ():
        dialect, _, kind = node.op.name.partition(".")
        if dialect == "nn" and (node.outputs[0] is not result or name.endswith("/attention")):
            names = (f"{stem}/{kind}{count or ''}" for count in itertools.count())
            node.outputs[0].name = next(each for each in names if each not in taken)
            taken.add(node.name)
    return result
