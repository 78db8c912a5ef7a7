import pytest

import qnn
from tests.support.language_models import write_model


@pytest.fixture(scope="session")
def tiny_file(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llm") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny(tiny_file):
    return qnn.llm.load(tiny_file)
