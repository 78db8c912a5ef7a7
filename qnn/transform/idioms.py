"""Recognises layer normalization and GELU where an exporter has spelled them out in float ops."""

import math

from qnn.dtypes import FLOAT32
from qnn.ir import Graph, Node, Op, Value, dims
from qnn.ir.rewrite import rewrite
from qnn.op import nn


def recognize_idioms(graph: Graph) -> Graph:
    """Return `graph` with each idiom as one op. Results change only by float rounding."""
    users, results = graph.users(), set(graph.results)

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, nn.Mul | nn.Div | nn.Add) or operands[0].dtype != FLOAT32:
            return None
        private = [len(users[value]) == 1 and value not in results for value in node.inputs]
        found = _affine_norm(node.op, operands, private)
        if found is None and not isinstance(node.op, nn.Add):
            value = node.op(*operands)
            found = _normalized(value) or _gelu(value)
        return found if found and found.shape == node.outputs[0].shape else None

    return rewrite(graph, rule)


def _operands(value: Value | None, op: type[Op]) -> tuple[Value, ...]:
    """The operands of the node that makes `value`, if it applies this op."""
    return value.node.inputs if value and value.node and isinstance(value.node.op, op) else ()


def _operand(value: Value | None, op: type[Op]) -> Value | None:
    return next(iter(_operands(value, op)), None)


def _number(value: Value) -> float:
    """The value of a scalar constant, and NaN for anything else."""
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else math.nan


def _near(number: float, wanted: float) -> bool:
    return math.isclose(number, wanted, rel_tol=2e-7)


def _with_number(value: Value | None, op: type[Op]) -> tuple[Value | None, float]:
    """The other operand of a commutative op on a scalar constant, and that constant."""
    operands = _operands(value, op)
    for other, constant in (operands, operands[::-1]) if operands else ():
        if not math.isnan(_number(constant)):
            return other, _number(constant)
    return None, math.nan


def _factors(value: Value | None, depth: int = 4) -> tuple[list[Value], float]:
    """Write a value as a product of values and a number."""
    if value is None or not math.isnan(_number(value)):
        return [], math.nan if value is None else _number(value)
    if depth and (pair := _operands(value, nn.Mul)):
        (left, m), (right, n) = (_factors(each, depth - 1) for each in pair)
        return left + right, m * n
    if depth and (pair := _operands(value, nn.Div)) and abs(_number(pair[1])) > 0:
        factors, number = _factors(pair[0], depth - 1)
        return factors, number / _number(pair[1])
    if (pair := _operands(value, nn.Pow)) and _number(pair[1]) in (2, 3):
        return [pair[0]] * int(_number(pair[1])), 1
    return ([x, x] if (x := _operand(value, nn.Square)) else [value]), 1


def _is_monomial(value: Value | None, x: Value, degree: int, coefficient: float) -> bool:
    """Whether `value` is `coefficient * x ** degree`, where x is not itself a product."""
    factors, number = _factors(value)
    return factors == [x] * degree and _near(number, coefficient)


def _gelu(value: Value) -> Value | None:
    factors, number = _factors(value)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 and number == 0.5 else ():
        curve, one = _with_number(gate, nn.Add)
        if one == 1 and _is_monomial(_operand(curve, nn.Erf), x, 1, math.sqrt(0.5)):
            return nn.Gelu()(x)
        inner, slope = _factors(_operand(curve, nn.Tanh))
        if one == 1 and len(inner) == 1 and _near(slope, math.sqrt(2 / math.pi)):
            terms = _operands(inner[0], nn.Add)
            if x in terms and any(_is_monomial(term, x, 3, 0.044715) for term in terms):
                return nn.Gelu(approximate=True)(x)
    return None


def _under_inverse_root(value: Value) -> Value | None:
    """v, if `value` is 1 / sqrt(v)."""
    pair = _operands(value, nn.Div)
    root = pair[1] if pair and _number(pair[0]) == 1 else _operand(value, nn.Reciprocal)
    return _operand(root, nn.Sqrt)


def _mean_axes(value: Value | None) -> tuple[int, ...] | None:
    op = value.node.op if value and value.node else None
    return op.axes if isinstance(op, nn.Mean) and op.keepdims else None


def _normalized(value: Value) -> Value | None:
    """Match `d / sqrt(mean(d * d) + epsilon)`, where d is commonly `x - mean(x)`."""
    if pair := _operands(value, nn.Div):
        candidates = [(pair[0], _operand(pair[1], nn.Sqrt))]
    else:
        pair = _operands(value, nn.Mul)
        candidates = [(d, _under_inverse_root(other)) for d, other in (pair, pair[::-1])]
    for d, padded in candidates:
        variance, epsilon = _with_number(padded, nn.Add)
        axes = _mean_axes(variance)
        if axes is None or not _is_monomial(_operand(variance, nn.Mean), d, 2, 1):
            continue
        x, mean = _operands(d, nn.Sub) or (d, None)
        center = _mean_axes(mean) == axes and _operand(mean, nn.Mean) is x
        return nn.LayerNorm(axes, epsilon, center)(x if center else d)
    return None


def _affine_norm(op: Op, operands: tuple[Value, ...], private: list[bool]) -> Value | None:
    """Take a constant scale, and then a bias, into the layer norm before them."""
    for index, (norm, constant) in enumerate((operands, operands[::-1])):
        given = _operands(norm, nn.LayerNorm)
        follows = isinstance(op, nn.Mul if len(given) == 1 else nn.Add) and 0 < len(given) < 3
        fits = (
            constant.data is not None and dims.broadcast(norm.shape, constant.shape) == norm.shape
        )
        if follows and fits and private[index] and norm.node:
            return norm.node.op(*given, constant)
    return None
