import os
import shutil
import signal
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

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _leave_the_users_cache_alone():
    """For fixtures that outlive one test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QNN_CACHE", "off")
        yield


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """An empty cache for each test, so that none runs code that another compiled."""
    folder = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.delenv("QNN_CACHE")
    monkeypatch.setenv("QNN_CACHE_DIR", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def corpus():
    """The folder of real models and data, which is not part of the project."""
    folder = os.environ.get("QNN_CORPUS")
    if not folder:
        pytest.skip("QNN_CORPUS is not set")
    return Path(folder)
