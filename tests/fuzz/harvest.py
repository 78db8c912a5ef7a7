"""A pytest plug-in that keeps the small models which tests build, for the fuzzer to start from.

python -m pytest -p tests.fuzz.harvest tests/frontend
"""

import collections
import hashlib
from pathlib import Path

from qnn.frontend import onnx, tflite

FOLDER = Path("build/seeds")
MOST_BYTES = 16_384
#: For each set of ops and dtypes, so that tests with many cases do not crowd out the others.
MOST_ALIKE = 2

_kept = collections.Counter()


def keeping(importer, suffix):
    def import_and_keep(data, **options):
        graph = importer(data, **options)
        ops = frozenset((node.op.name, node.outputs[0].dtype) for node in graph.nodes)
        if len(data) <= MOST_BYTES and _kept[suffix, ops] < MOST_ALIKE:
            _kept[suffix, ops] += 1
            (FOLDER / f"{hashlib.sha256(data).hexdigest()[:16]}{suffix}").write_bytes(data)
        return graph

    return import_and_keep


def pytest_configure():
    FOLDER.mkdir(parents=True, exist_ok=True)
    tflite.import_tflite = keeping(tflite.import_tflite, ".tflite")
    onnx.import_onnx = keeping(onnx.import_onnx, ".onnx")
