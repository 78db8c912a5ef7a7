"""A checker that cannot fail checks nothing."""

import attrs
import numpy as np
import pytest
from hypothesis import given

import qnn
from qnn import testing
from qnn.op.quantized.quantization import Dequantize, Requantize

Q = qnn.QType("int8", 0.5)


@qnn.define_op("test_checkers.copy")
@attrs.frozen
class Copy(qnn.Op):
    error: int = 0
    generic_error: int = 0

    def infer(self, x):
        return x

    def reference(self, x):
        return x


@qnn.lowering(Copy)
def with_error(b, op, x):
    return b.raw(x) + op.error


@qnn.lowering(Copy, target="generic")
def with_generic_error(b, op, x):
    return b.raw(x) + op.generic_error


def test_a_lowering_too_far_from_the_reference_fails():
    call = testing.Call.of(Copy(error=2), ([1, 2, 3], Q))
    testing.assert_near_reference(call, steps=2)
    with pytest.raises(AssertionError, match=r"in 3 of 3 values; at \(0,\) it gives 3.0, not 1.0"):
        testing.assert_near_reference(call, steps=1)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_steps_do_not_excuse_an_unquantized_result(dtype):
    with pytest.raises(AssertionError, match="differs from the reference"):
        testing.assert_near_reference(testing.Call.of(Copy(error=1), np.ones((), dtype)))


def test_the_target_that_differs_is_named():
    call = testing.Call.of(Copy(generic_error=1), ([1, 2, 3], Q))
    with pytest.raises(AssertionError, match="generic differs from the interpreter"):
        testing.assert_native_equals_interpreter(call)


def test_a_graph_is_checked_on_the_twins():
    x = qnn.input("x", (2, 5), Q)
    graph = qnn.Graph([x], [qnn.op.dense(x, qnn.const(np.arange(15).reshape(3, 5), Q))])
    testing.assert_native_equals_interpreter(
        graph, np.ones((2, 5), np.int8), targets=[], twins=True
    )


@given(testing.calls(Requantize, dtypes=["int8", "uint16", "int32"]))
def test_calls_choose_an_output_that_holds_most_of_the_result(call):
    (reals,) = call.reference()
    low, high = call.op.out.to_real(qnn.dtypes.int_range(call.op.out.dtype))
    assert high - low >= 0.74 * np.abs(reals).max()
    testing.assert_near_reference(call, steps=0.5)


@given(testing.calls(Dequantize, shape=testing.shapes(0, 2), symmetric=True))
def test_calls_take_an_op_without_attrs(call):
    assert call.operands[0].qtype.zero_point == 0
    testing.assert_near_reference(call)
