"""LiteRT's reference kernels and tflite-micro. Both can abort, so they run in a child process."""

import atexit
import functools
import os
import pickle
import subprocess
import sys

import numpy as np


class Refused(Exception):
    """The oracle refused the model, or aborted on it."""


@functools.cache
def _child():
    child = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    atexit.register(child.communicate)
    return child


def run_calls(data, calls, reference="litert"):
    """Return the list of outputs for each list of inputs. State carries over between calls."""
    child = _child()
    pickle.dump((data, calls, reference), child.stdin)
    child.stdin.flush()
    try:
        answer = pickle.load(child.stdout)
    except EOFError:
        _child.cache_clear()
        atexit.unregister(child.communicate)
        child.communicate()
        raise Refused(f"{reference} died with status {child.returncode}") from None
    if isinstance(answer, str):
        raise Refused(answer)
    return answer


def run(data, inputs, reference="litert"):
    """Return the list of outputs of one call."""
    return run_calls(data, [inputs], reference)[0]


def _litert(data, calls, kernels="BUILTIN_REF"):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    model = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType[kernels])
    for detail, array in zip(model.get_input_details(), calls[0], strict=True):
        if tuple(detail["shape"]) != np.shape(array):
            model.resize_tensor_input(detail["index"], np.shape(array))
    model.allocate_tensors()
    for inputs in calls:
        for detail, array in zip(model.get_input_details(), inputs, strict=True):
            model.set_tensor(detail["index"], array)
        model.invoke()
        yield [model.get_tensor(detail["index"]) for detail in model.get_output_details()]


def _micro(data, calls):
    from ai_edge_litert.schema_py_generated import Model
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    model = Interpreter.from_bytes(data, arena_size=32 << 20)
    count = Model.GetRootAs(data, 0).Subgraphs(0).OutputsLength()
    for inputs in calls:
        for index, array in enumerate(inputs):
            model.set_input(array, index)
        model.invoke()
        yield [np.array(model.get_output(index)) for index in range(count)]


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The runtimes print to stdout.
    # As it comes, LiteRT uses XNNPACK, which has some operators that the reference kernels lack.
    stock = functools.partial(_litert, kernels="AUTO")
    runtimes = {"litert": _litert, "stock-litert": stock, "tflite-micro": _micro}
    while sys.stdin.buffer.peek(1):
        data, calls, reference = pickle.load(sys.stdin.buffer)
        try:
            answer = list(runtimes[reference](data, calls))
        except (RuntimeError, ValueError) as error:
            answer = f"{reference}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
