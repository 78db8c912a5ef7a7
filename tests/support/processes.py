"""Runs code in another process, for tests of what could hang, crash or outlive its own."""

import os
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)


def finish(process):
    """Return what a process printed, requiring that it ends well and says nothing on stderr."""
    try:
        printed, complaints = process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, complaints) == (0, "")
    return printed


def passes_in_a_fork(check):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # forking with threads is the point
        child = os.fork()
    if child == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
