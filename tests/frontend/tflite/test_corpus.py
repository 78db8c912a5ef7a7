"""Real models, compiled, against LiteRT's reference kernels and tflite-micro."""

import os
from pathlib import Path

import pytest

from tests.support.tflite.corpus import compare

FOLDER = os.environ.get("QNN_CORPUS")
FILES = sorted(Path(FOLDER).glob("models/*.tflite")) if FOLDER else []
NAMES = [path.stem for path in FILES if not path.stem.endswith("_repaired")]
#: As shares of the largest output. A hybrid layer may round an activation to the next step.
TOLERANCES = {"float": 1e-4, "hybrid": 1e-2}


@pytest.mark.parametrize("name", NAMES)
def test_a_real_model_matches_litert(corpus, name):
    agreement = compare(corpus / "models" / f"{name}.tflite", 1)
    assert agreement.error <= TOLERANCES.get(name.rpartition("_")[2], 0), agreement


@pytest.mark.parametrize("name", ["mlperf_ad01_int8", "tflm_mnist_lstm_int8", "tflm_dtln_int8"])
def test_a_real_model_on_which_the_runtimes_differ_matches_tflite_micro(corpus, name):
    assert compare(corpus / "models" / f"{name}.tflite", 3, "tflite-micro").differing == 0
