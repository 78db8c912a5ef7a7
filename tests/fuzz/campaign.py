"""Runs numbered cases in child processes, so that a crash or a hang is a finding like any other."""

import collections
import contextlib
import json
import os
import resource
import signal
import tempfile
import traceback
import warnings
from pathlib import Path
from random import Random

import attrs
import numpy as np

import qnn
from qnn.api.step_clock import random_input
from qnn.cli.arguments import with_usual_sizes
from qnn.cli.digits import load_digits
from qnn.export import archive
from qnn.export.onnx import export_onnx
from qnn.ir.flat import fingerprint
from qnn.op import prim
from qnn.transform import canonicalize
from tests.fuzz.mutations import mutate
from tests.support.language_models import write_model
from tests.support.native import TARGETS

KINDS = ("tflite", "onnx", "qnn", "profile", "gguf")
CASES = Path(__file__).parents[1] / "cases"
#: This CPU's best for half of the files, and for the rest any target's portable twin.
TARGET_CHOICES = ["native"] * len(TARGETS) + [target.twin() for target in TARGETS.values()]

#: Well under the usual limit, so that a model that only grew is refused instead of run.
ARENA_BYTES = 2**22
MEMORY_BYTES = 2**33
CPU_SECONDS = 60


def gather_seeds(kind, others=()):
    """The files of one kind to start from: the test cases, and any other models."""
    if kind == "profile":
        digits = load_digits()
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            qnn.ptq.profile(digits.graph, [digits.calibration]).save(file.name)
            return [Path(file.name).read_bytes()]
    if kind == "gguf":
        with tempfile.TemporaryDirectory() as folder:
            return [
                write_model(Path(folder, name), name, stored, layers=1).read_bytes()
                for name, stored in {"llama": "Q4_0", "qwen2": "Q5_1", "qwen3": "F16"}.items()
            ]
    models = [*sorted(CASES.rglob("*.tflite")), *sorted(CASES.rglob("*.onnx")), *others]
    seeds = [path.read_bytes() for path in models if path.suffix == f".{kind}"]
    if kind == "onnx":
        seeds.append(export_onnx(load_digits().graph))
    if kind != "qnn":
        return seeds
    seeds.append((CASES.parent / "export/version1.qnn").read_bytes())
    for index, path in enumerate(models):
        with contextlib.suppress(qnn.QnnError):
            graph = qnn.load(path)
            seeds.append(archive.to_bytes(graph if index % 3 else canonicalize(graph)))
    return seeds


@attrs.define
class Campaign:
    kind: str
    seeds: list
    #: The graphs that have run. Many mutations change nothing that the importer keeps.
    seen: set = attrs.Factory(set)

    def case(self, number):
        random = Random(f"{self.kind} {number}")
        return mutate(self.kind, random.choice(self.seeds), random)

    def run(self, numbers):
        """Yield each number with its outcome: "refused", "ran", "repeated", or a finding."""
        pending = collections.deque(numbers)
        while pending:
            reader, writer = os.pipe()
            if (child := os.fork()) == 0:
                self._work(pending, writer)
            os.close(writer)
            with open(reader) as lines:
                for line in lines:
                    yield pending.popleft(), json.loads(line)
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            if pending:
                yield pending.popleft(), "hang" if code == -signal.SIGPROF else f"crash {code}"

    def _work(self, numbers, writer):
        try:
            os.environ["QNN_CACHE"] = "off"
            qnn.limits.arena_bytes = ARENA_BYTES
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
            for number in numbers:
                signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
                outcome = self.outcome(self.case(number))
                os.write(writer, f"{json.dumps(outcome)}\n".encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def outcome(self, data):
        try:
            with warnings.catch_warnings(action="ignore"):
                if self.kind == "gguf":
                    return exercise_language_model(data)
                graph = with_usual_sizes(read(self.kind, data))
                if (key := fingerprint(graph)) in self.seen:
                    return "repeated"
                self.seen.add(key)
                exercise(graph, Random(data).choice(TARGET_CHOICES))
        except qnn.QnnError as error:
            # Invalid code and a missed limit are qnn's faults, however politely they are told.
            is_fault = "generated code" in str(error) or "out of memory" in str(error)
            return f"{error} {where(error.__cause__ or error)}" if is_fault else "refused"
        except Exception as error:
            return f"{type(error).__name__} {where(error)}: {error}"
        return "ran"


def where(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [each for each in frames if "site-packages" not in each.filename][-1]
    return f"at {ours.filename}:{ours.lineno}"


def read(kind, data):
    if kind != "profile":
        return qnn.load(data)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        Path(file.name).write_bytes(data)
        profile = qnn.ptq.Profile.load(file.name)
    calibration = Random(data).choice(["minmax", "percentile", "kl", "mse"])
    return qnn.ptq.quantize(load_digits().graph, profile.merge(profile), calibration=calibration)


def exercise_language_model(data):
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        Path(file.name).write_bytes(data)
        model = qnn.llm.load(file.name, Random(data).choice(TARGET_CHOICES), threads=1, context=8)
        list(model.generate("in é", max_tokens=2, seed=0))
    return "ran"


def exercise(graph, target):
    """Compile and run. Where no float is summed, the interpreter must give the same results."""
    random = np.random.default_rng(0)
    model = qnn.compile(graph, target=target, threads=1)
    inputs = [random_input(value, random) for value in graph.inputs]
    found, expected = model(*inputs), qnn.interpret(graph, *inputs)
    if not sums_floats(canonicalize(graph)):
        np.testing.assert_equal(found, expected)


def sums_floats(graph):
    summing = prim.Conv | prim.MatMul | prim.Reduce | prim.ReduceWindow
    return any(
        sums_floats(node.op.body)
        if isinstance(node.op, prim.Scan)
        else isinstance(node.op, summing) and node.outputs[0].dtype.kind == "f"
        for node in graph.nodes
    )
