"""Saves a graph as ONNX and runs the file in ONNX Runtime."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx

import qnn
from tests.support.onnx.quantized import assert_same, interpret, session

FORMS = ("qdq", "qoperator")
SCHEMAS = ("asymmetric", "symmetric", "symmetric_with_uint8", "symmetric_with_power2_scale")


def exported(graph, **options):
    """The saved model, which has passed the checker."""
    with tempfile.TemporaryDirectory() as folder:
        qnn.save(graph, Path(folder, "model.onnx"), **options)
        model = onnx.load(Path(folder, "model.onnx"))
    onnx.checker.check_model(model, full_check=True)
    return model


def operators(model):
    return [node.op_type for node in model.graph.node]


def assert_reproduced(graph, *feeds, forms=FORMS, tolerance=0):
    """ONNX Runtime gives the graph's results from each form, and saving warns of nothing."""
    expected = [interpret(graph, feed) for feed in feeds]
    for form in forms:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            runner = session(exported(graph, form=form))
        for feed, wanted in zip(feeds, expected, strict=True):
            if not tolerance:
                assert_same(runner.run(None, feed), wanted)
                continue
            for got, want in zip(runner.run(None, feed), wanted, strict=True):
                np.testing.assert_allclose(got, want, tolerance, tolerance, strict=True)


def random_feed(graph, rng, **sizes):
    """Normal floats, and integers over their whole range."""
    feed = {}
    for x in graph.inputs:
        shape = [sizes.get(str(size), size) for size in x.shape]
        if x.dtype.kind == "f":
            feed[x.name] = rng.standard_normal(shape).astype(x.dtype)
        else:
            limits = np.iinfo(x.dtype)
            feed[x.name] = rng.integers(limits.min, limits.max, shape, x.dtype, endpoint=True)
    return feed
