import pytest

import qnn
from qnn.op import nn
from qnn.rewrite import constant, either, match, once, where

x, y = (qnn.input(name, (2, 2), "float32") for name in "xy")
two = qnn.const(2, "float32")


def test_a_name_used_twice_matches_one_value():
    square = match(nn.Mul, "a", "a")
    assert square.find(nn.Mul()(x, x)) == {"a": x}
    assert square.find(nn.Mul()(x, y)) is None
    assert square.find(nn.Add()(x, x)) is None


def test_operands_match_backwards_only_if_asked():
    assert match("nn.mul", "a", 2).find(nn.Mul()(two, x)) is None
    assert match("nn.mul", "a", 2, any_order=True).find(nn.Mul()(two, x)) == {"a": x}
    assert match("nn.mul", "a", 3, any_order=True).find(nn.Mul()(two, x)) is None


def test_a_number_matches_the_nearest_that_the_constant_can_hold():
    tenth = nn.Mul()(x, qnn.const(0.1, "float32"))
    assert match(nn.Mul, "a", 0.1).find(tenth) == {"a": x}
    assert match(nn.Mul, "a", 0.1000001).find(tenth) is None


def test_a_later_operand_can_undo_an_earlier_choice():
    pattern = match(nn.Sub, match(nn.Add, "a", "b", any_order=True), "a")
    assert pattern.find(nn.Sub()(nn.Add()(x, y), y)) == {"a": y, "b": x}


def test_attrs_further_operands_and_results():
    norm = nn.LayerNorm(center=False)(x, y, two)
    found = match(nn.LayerNorm, "a", "*rest", center=False, name="norm").find(norm)
    assert found == {"a": x, "rest": (y, two), "norm": norm}
    assert match(nn.LayerNorm, "a", "*rest", center=True).find(norm) is None
    assert match(nn.LayerNorm, "a").find(norm) is None


def test_choices_constants_and_tests():
    pattern = either(constant("c", max_rank=0), where("v", lambda value: value.name == "y"))
    assert [pattern.find(each) for each in (two, y, x)] == [{"c": two}, {"v": y}, None]
    assert pattern.find(qnn.const([2.0])) is None


def register(pattern, function=lambda b, op: None, exact=True, **options):
    qnn.rule(pattern, exact=exact, **options)(function)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: match("nn.nothing"), "'nn.nothing' is not an op class"),
        (lambda: match(nn.Mul(), "a"), "is not an op class"),
        (lambda: match(nn.Mul, "*a", "b"), "is no pattern"),
        (lambda: match(nn.Mean, "a", keep=True), "Mean has no attr 'keep'"),
        (lambda: register(once(match(nn.Relu, "a"))), "outermost pattern must match an op"),
        (lambda: register(match(nn.Relu, "a"), lambda b, op, c: c), "the parameter 'c'"),
        (lambda: register(nn.Relu, stage="simplify"), "expected one of .*optimize, peephole"),
        (lambda: register(nn.Relu, exact="no"), "expected True or False"),
    ],
)
def test_mistakes_are_refused_where_they_are_made(mistake, message):
    with pytest.raises(qnn.GraphError, match=message):
        mistake()
