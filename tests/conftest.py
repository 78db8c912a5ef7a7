import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def corpus():
    """The folder of real models and data, which is not part of the project."""
    folder = os.environ.get("QNN_CORPUS")
    if not folder:
        pytest.skip("QNN_CORPUS is not set")
    return Path(folder)
