"""qnn, its peers and the references, behind one interface.

An engine takes a `Job` and returns a function that makes one whole call, NumPy arrays in and out.
Peers run with their defaults but for the thread count.
"""

import sys
from pathlib import Path

import attrs
import numpy as np

import qnn
from qnn.api.step_clock import random_input
from qnn.ir import dims

# Without this module OpenVINO falls back on a stub, so it sends no telemetry.
sys.modules["openvino_telemetry"] = None


@attrs.frozen(eq=False)
class Job:
    path: Path
    feeds: dict
    output_names: list
    #: Whether the feeds change a size that the file fixes.
    resized: bool = False
    threads: int = 1
    target: str = "native"
    tune: bool = False

    @property
    def is_tflite(self):
        with self.path.open("rb") as file:
            return file.read(8)[4:] == b"TFL3"

    @property
    def shapes(self):
        return {name: array.shape for name, array in self.feeds.items()}


def make_job(path, *, batch=None, length=128, shapes=None, **options):
    """Random inputs for a model. An open first axis is the batch, and any other is `length`."""
    graph, random = qnn.load(path), np.random.default_rng(0)
    feeds, resized = {}, False
    for value in graph.inputs:
        shape = [size if isinstance(size, int) else length for size in value.shape]
        if shape and (batch or not isinstance(value.shape[0], int)):
            shape[0] = batch or 1
        shape = (shapes or {}).get(value.name, shape)
        sizes = zip(value.shape, shape, strict=False)
        resized |= any(isinstance(old, int) and old != new for old, new in sizes)
        feeds[value.name] = random_input(qnn.input("", shape, value.type.element), random)
    return Job(Path(path), feeds, [value.name for value in graph.outputs], resized, **options)


def qnn_engine(job):
    source = qnn.load(job.path, shapes=job.shapes) if job.resized else job.path
    model = qnn.compile(source, target=job.target, threads=job.threads, tune=job.tune)
    arrays = list(job.feeds.values())
    if not all(dims.is_static(value.shape) for value in model.inputs):
        model(*arrays)  # which is when open dimensions are compiled
        model.reset()
    return lambda: model(*arrays)


def litert_engine(job, resolver="AUTO"):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        str(job.path),
        num_threads=job.threads,
        experimental_op_resolver_type=OpResolverType[resolver],
    )
    details = interpreter.get_input_details()
    inputs = [(each["index"], x) for each, x in zip(details, job.feeds.values(), strict=True)]
    for each, (index, array) in zip(details, inputs, strict=True):
        if tuple(each["shape"]) != array.shape:
            interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def call():
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def onnxruntime_engine(job, settings=()):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    options.log_severity_level = 3
    for setting in settings:
        options.add_session_config_entry(setting, "1")
    session = onnxruntime.InferenceSession(job.path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, job.feeds)


def openvino_engine(job):
    import openvino

    core = openvino.Core()
    model = core.read_model(job.path)
    names = [port.get_any_name() for port in model.inputs]
    by_name = set(names) == set(job.feeds)
    arrays = [job.feeds[name] for name in names] if by_name else list(job.feeds.values())
    if job.resized or model.is_dynamic():
        model.reshape({index: list(array.shape) for index, array in enumerate(arrays)})
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": job.threads})
    request = compiled.create_infer_request()
    known = {name for port in compiled.outputs for name in port.get_names()}
    keys = job.output_names if known >= set(job.output_names) else range(len(compiled.outputs))
    ports = [compiled.output(key) for key in keys]

    def call():
        results = request.infer(arrays)
        return [results[port] for port in ports]

    return call


def reference_engine(job):
    """The engine whose integers qnn reproduces."""
    if job.is_tflite:
        return litert_engine(job, "BUILTIN_REF")
    return onnxruntime_engine(
        job, ["session.x64quantprecision", "session.disable_double_qdq_remover"]
    )


ENGINES = {
    "qnn": qnn_engine,
    "xnnpack": litert_engine,
    "onnxruntime": onnxruntime_engine,
    "openvino": openvino_engine,
}
_MODULES = {"xnnpack": "ai_edge_litert.interpreter"}


def engines_for(job):
    """The names of the engines that read the job's format."""
    return ["qnn", "xnnpack" if job.is_tflite else "onnxruntime", "openvino"]


def package_of(name):
    return _MODULES.get(name, name)
