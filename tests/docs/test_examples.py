"""Runs the examples of the README and of docs/, on stand-ins for the files that they name."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

import qnn
from tests.docs.stand_ins import write_stand_ins
from tests.support.c_programs import STRICT, run
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
#: Commands that set up an environment, run these tests, or measure for minutes.
NOT_RUN = re.compile(r"(make|pip|git|cd) |python -m (pytest|tests\.|benchmarks\.)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line and line[0] != "#" and not NOT_RUN.match(line)]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins()
    Path("examples").symlink_to(ROOT / "examples")
    Path("bin").mkdir()
    for name, arguments in (("python", ""), ("qnn", "-m qnn")):
        Path("bin", name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pages_with(lambda page: blocks(page, "python"))
def test_python(page):
    # The example that downloads a model has a test of its own, which skips when offline.
    offline = [block for block in blocks(page, "python") if "huggingface_hub" not in block]
    Path("page.py").write_text("\n".join(offline))
    run(["python", "page.py"])


@pages_with(commands)
def test_shell(page):
    for command in commands(page):
        program = re.sub(r"^(\w+=\S* )*", "", command).split()[0]
        if "/" not in program and not shutil.which(program):
            pytest.skip(f"{program} is not installed")
        run(["bash", "-c", command])


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
@pages_with(lambda page: blocks(page, "c"))
def test_c(page):
    qnn.build("model.tflite", ".")
    for block in blocks(page, "c"):
        Path("page.c").write_text(block)
        run(["gcc", "-std=c99", *STRICT, "page.c", "model.o"])
        run(["./a.out"])
