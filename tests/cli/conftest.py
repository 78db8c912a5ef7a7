import json

import pytest

from qnn.cli import main


@pytest.fixture
def command(capsys):
    def run(line, code=0):
        found = main(line.split())
        out, err = capsys.readouterr()
        assert found == code, err
        if code:
            assert out == "" and err.startswith("qnn: error: ") and err.count("\n") == 1
            return err
        return json.loads(out) if "--json" in line else out

    return run
