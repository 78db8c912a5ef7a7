"""Runs ONNX's own node tests. `python -m tests.support.onnx.node_tests` runs them all compiled."""

import dataclasses
import functools
import re
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import qnn
from qnn.frontend.onnx import operator_support

#: The exceptions, as docs/onnx.md names them: by the message of the refusal, or by the test's name.
REFUSALS = {
    "A 16-bit float result": "the result is a 16-bit float",
    "An element type that qnn lacks": "the element type .* is not supported|2-bit inputs are not",
    "An input or output that is no tensor": "is not a tensor",
    "Training mode": "training mode",
    "`Resize` with `tf_crop_and_resize`": "is 'tf_crop_and_resize'",
    "Scatters with the `mean` reduction": "reduction is 'mean'",
    "`Mod` of float64": "^Mod .* float64",
    "The indices of `MaxPool`": "output 1 of MaxPool",
    "`Scan` before opset 9": "before opset 9",
}
DIFFERENCES = {
    "Random numbers": "test_bernoulli.*",
    "`LogSoftmax` spelled out in other operators": "test_logsoftmax_small_log_prob.*expanded.*",
    "The inverse `DFT`": "test_dft_inverse(_opset19)?",
    "`AveragePool` that counts the cells of `ceil_mode`": (
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    ),
}


@functools.cache
def claimed_cases():
    """The tests whose operators all have a converter."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [case for case in cases if _is_claimed(case.model)]


def _is_claimed(model):
    return all(known for _, _, known in operator_support(model.SerializeToString()))


def _as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else data


def _with_constants(model, arrays, names):
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    frozen.graph.initializer.extend(numpy_helper.from_array(arrays[n], n) for n in names)
    return frozen.SerializeToString()


def _sources(model, name):
    """The graph inputs that a tensor depends on, other than through their shapes."""
    names = {name}
    for node in reversed(model.graph.node):
        if names.intersection(node.output) and node.op_type not in ("Shape", "Size"):
            names.update(node.input)
    return names & {entry.name for entry in model.graph.input}


def _load(model, arrays):
    """The tests pass axes and scales as inputs, where real models have constants."""
    constants = set()
    while True:
        try:
            return qnn.load(_with_constants(model, arrays, constants))
        except qnn.UnsupportedError as error:
            found = re.search(r"\('(.*?)'\) is known only at run time", str(error))
            needed = _sources(model, found[1]) if found else set()
            if needed <= constants:
                needed = {name for name, x in arrays.items() if x.dtype.kind in "ib"}
            if "only at run time" not in str(error) or needed <= constants:
                raise
            constants |= needed


def disguised(case):
    """The same test, on inputs whose first size is open and whose axes are stored in any order."""
    model, rng = onnx.ModelProto(), np.random.default_rng(list(case.name.encode()))
    model.CopyFrom(case.model)
    inputs, outputs = case.data_sets[0]
    inputs, nodes = list(map(_as_array, inputs)), []
    for at, (entry, x) in enumerate(zip(model.graph.input, inputs, strict=False)):
        if isinstance(x, np.ndarray) and x.ndim > 1:
            order = rng.permutation(x.ndim)
            back, inputs[at] = np.argsort(order).tolist(), x.transpose(order)
            nodes.append(helper.make_node("Transpose", [f"{entry.name}'"], [entry.name], perm=back))
            shape = [f"n{at}" if axis == at == 0 else x.shape[axis] for axis in order]
            kind = entry.type.tensor_type.elem_type
            entry.CopyFrom(helper.make_tensor_value_info(f"{entry.name}'", kind, shape))
    for node in nodes:
        model.graph.node.insert(0, node)
    return dataclasses.replace(case, model=model, data_sets=[(inputs, outputs)])


def check(case, compiled):
    """Raise if the test fails. A refusal is an `UnsupportedError`."""
    for inputs, outputs in case.data_sets:
        names = [entry.name for entry in case.model.graph.input]
        given = zip(names, map(_as_array, inputs), strict=False)
        arrays = {n: np.asarray(x) for n, x in given if isinstance(x, np.ndarray | np.generic)}
        graph = _load(case.model, arrays)
        feed = [arrays[value.name].astype(value.dtype) for value in graph.inputs]
        results = qnn.compile(graph, threads=1)(*feed) if compiled else qnn.interpret(graph, *feed)
        results = results if isinstance(results, tuple) else (results,)
        for got, expected in zip(results, map(_as_array, outputs), strict=True):
            _compare(got, np.asarray(expected), case)


def _compare(got, expected, case):
    assert got.shape == expected.shape
    if expected.dtype.name in ("float16", "bfloat16"):
        raise qnn.UnsupportedError("the result is a 16-bit float, which is returned as float32")
    if expected.dtype.name in qnn.dtypes.NARROW:
        expected = expected.astype(qnn.dtypes.NARROW[expected.dtype.name][0])
    assert got.dtype == expected.dtype
    if got.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(got, expected)


def outcome(case, compiled):
    """Return "passed", or the listed exception that applies. Any other failure is raised."""
    try:
        check(case, compiled)
    except (qnn.UnsupportedError, AssertionError) as error:
        refusal = str(error) if isinstance(error, qnn.UnsupportedError) else ""
        for reason, pattern in REFUSALS.items():
            if re.search(pattern, refusal):
                return reason
        for reason, pattern in DIFFERENCES.items():
            if not refusal and re.fullmatch(pattern, case.name):
                return reason
        error.add_note(f"in {case.name}")
        raise
    return "passed"


if __name__ == "__main__":
    for reason, count in Counter(outcome(case, True) for case in claimed_cases()).most_common():
        print(f"{count:5}  {reason}")
