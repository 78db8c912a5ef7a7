"""ONNX Runtime as the oracle of quantized models, and its quantizer as their source."""

import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnxruntime import quantization

import qnn


def session(model, *, exact_sums=True, optimized_path=None):
    """A session in the settings whose results qnn reproduces."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", str(int(exact_sums)))
    options.add_session_config_entry("session.disable_double_qdq_remover", "1")
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_ort_on(model, feeds):
    try:
        oracle = session(model)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:
        # The option leaves int8 x int8 operators without a kernel. They are exact without it.
        oracle = session(model, exact_sums=False)
    return [oracle.run(None, feed) for feed in feeds]


def run_ort(model, feed):
    return run_ort_on(model, [feed])[0]


def interpret(graph, feed):
    outputs = qnn.interpret(graph, *(feed[value.name] for value in graph.inputs))
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


class Net:
    """Builds an ONNX model. An array among a node's inputs becomes an initializer."""

    def __init__(self, opset=19):
        self.opset, self.nodes, self.constants, self.inputs, self.feed = opset, [], [], [], {}

    def input(self, data):
        name = f"x{len(self.inputs)}"
        kind = helper.np_dtype_to_tensor_dtype(data.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, data.shape))
        self.feed[name] = data
        return name

    def constant(self, data):
        name = f"c{len(self.constants)}"
        data = np.float32(data) if type(data) is float else data
        self.constants.append(numpy_helper.from_array(np.asarray(data), name))
        return name

    def __call__(self, op, *inputs, outputs=1, **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        domain, _, op = op.rpartition(".")
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, results, name, None, domain, **attributes))
        return results[0] if outputs == 1 else results

    def pair(self, x, scale, zero_point):
        """QuantizeLinear, then DequantizeLinear."""
        parameters = self.constant(scale), self.constant(zero_point)
        return self("DequantizeLinear", self("QuantizeLinear", x, *parameters), *parameters)

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return onnx.shape_inference.infer_shapes(model)


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def quantized_by_ort(model, feed=None, **options):
    """Quantize statically over `feed`, or dynamically without one."""
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(model, source)
            if feed is None:
                quantization.quantize_dynamic(source, result, **options)
            else:
                quantization.quantize_static(source, result, _Batches(feed), **options)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)
