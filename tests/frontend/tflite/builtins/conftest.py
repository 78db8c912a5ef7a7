import os

import numpy as np
import pytest


@pytest.fixture(params=range(int(os.environ.get("QNN_TEST_SEEDS", "1"))))
def rng(request):
    """Set QNN_TEST_SEEDS to repeat each test with more seeds."""
    return np.random.default_rng([request.param, *request.node.name.encode()])
