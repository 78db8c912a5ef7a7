"""Recognises layer normalization and GELU where an exporter has spelled them out in float ops.

Results change only by float rounding.
"""

import math
from typing import Any

from qnn.dtypes import FLOAT32
from qnn.ir import Op, Value
from qnn.op import nn
from qnn.rewrite import Pattern, constant, either, match, once, where
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.rewrite.pattern import Captures, PatternLike, as_pattern, bind_all, names_in

IDIOMS = Pass("idioms", is_open=True)


def _number(value: Value) -> float:
    """The value of a scalar constant, and NaN for anything else."""
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else math.nan


def _factors(value: Value, depth: int = 4) -> tuple[list[Value], float]:
    """Write a value as a product of values and a number."""
    if value.node is None:
        return ([value], 1) if math.isnan(_number(value)) else ([], _number(value))
    op, operands = value.node.op, value.node.inputs
    if depth and isinstance(op, nn.Mul):
        (left, m), (right, n) = (_factors(each, depth - 1) for each in operands)
        return left + right, m * n
    if depth and isinstance(op, nn.Div) and abs(_number(operands[1])) > 0:
        factors, number = _factors(operands[0], depth - 1)
        return factors, number / _number(operands[1])
    if isinstance(op, nn.Pow) and _number(operands[1]) in (2, 3):
        return [operands[0]] * int(_number(operands[1])), 1
    return [operands[0]] * 2 if isinstance(op, nn.Square) else [value], 1


def _product(coefficient: float, *factors: PatternLike) -> Pattern:
    """The factors times the coefficient, however that is bracketed or spelled."""
    parts = [as_pattern(factor) for factor in factors]

    def bind(value: Value, captures: Captures) -> list[Captures]:
        found, number = _factors(value)
        if len(found) != len(parts) or not math.isclose(number, coefficient, rel_tol=2e-7):
            return []
        return bind_all(parts, found, captures) + bind_all(parts, found[::-1], captures)

    return Pattern(bind, names_in(parts), (nn.Mul, nn.Div, nn.Pow, nn.Square))


def _sum(left: PatternLike, right: PatternLike) -> Pattern:
    return match(nn.Add, left, right, any_order=True)


def _in_place(b: Rewriter, op: Op, *operands: Value) -> Answer:
    if operands[0].dtype != FLOAT32:
        return b.decline("the data is not float32")
    if operands[0].shape != b.node.outputs[0].shape:
        return b.decline("a constant changes the shape")
    return op(*operands)


@IDIOMS.rule(_product(0.5, "x", _sum(1, match(nn.Erf, _product(math.sqrt(0.5), "x")))))
def gelu_by_erf(b: Rewriter, op: Op, x: Value) -> Answer:
    return _in_place(b, nn.Gelu(), x)


_CUBIC = _product(math.sqrt(2 / math.pi), _sum("x", _product(0.044715, "x", "x", "x")))


@IDIOMS.rule(_product(0.5, "x", _sum(1, match(nn.Tanh, _CUBIC))))
def gelu_by_tanh(b: Rewriter, op: Op, x: Value) -> Answer:
    return _in_place(b, nn.Gelu(approximate=True), x)


_VARIANCE = match(nn.Mean, _product(1, "d", "d"), keepdims=True, name="variance")
_DEVIATION = match(nn.Sqrt, _sum(_VARIANCE, where("epsilon", lambda x: math.isfinite(_number(x)))))
_INVERSE = either(match(nn.Div, 1, _DEVIATION), match(nn.Reciprocal, _DEVIATION))


@IDIOMS.rule(either(match(nn.Div, "d", _DEVIATION), match(nn.Mul, "d", _INVERSE, any_order=True)))
def layer_norm(b: Rewriter, op: Op, d: Value, variance: Value, epsilon: Value) -> Answer:
    """It is RMS normalization unless d is x less its mean."""
    mean: Any = variance.node and variance.node.op
    centered = match(nn.Sub, "x", match(nn.Mean, "x", axes=mean.axes, keepdims=True)).find(d)
    norm = nn.LayerNorm(mean.axes, _number(epsilon), centered is not None)
    return _in_place(b, norm, centered["x"] if centered else d)


_BARE = once(match(nn.LayerNorm, "x", name="norm"))
_SCALED = once(match(nn.LayerNorm, "x", "scale", name="norm"))


@IDIOMS.rule(match(nn.Mul, _BARE, constant("c"), any_order=True))
@IDIOMS.rule(match(nn.Add, _SCALED, constant("c"), any_order=True))
def affine_layer_norm(b: Rewriter, op: Op, norm: Value, c: Value) -> Answer:
    """Take a constant scale, and then a bias, into the layer norm before them."""
    assert norm.node is not None
    return _in_place(b, norm.node.op, *norm.node.inputs, c)
