import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from qnn.codegen.jit.call import Binding, Executable
from qnn.codegen.target import host
from tests.support.processes import finish, passes_in_a_fork, start_python
from tests.support.programs import ITEMS, SCRATCH, tally_binary

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def tally_on(threads):
    function = Binding(Executable(tally_binary(), threads), {}).function(np.zeros(0, np.uint8))

    def tally(jobs, items, delay=0):
        """Check that each job ran each item once, and return the workers that ran the last."""
        counts, places = function(np.array([jobs, items, delay], np.int32))
        assert counts.tolist() == [jobs] * items + [0] * (ITEMS - items)
        # An arena starts on a page, and in this program the scratch memory comes first.
        return set((places[:items] % 4096 // SCRATCH).tolist())

    return tally


def some_worker_helps(tally):
    return any(tally(1, ITEMS, 50_000) != {0} for _ in range(500))


@pytest.mark.parametrize("threads", [1, 2, 3, 9])
def test_every_item_runs_once(threads):
    tally = tally_on(threads)
    for items in (1, 2, 3, 8, 9, 10, 17, 100, ITEMS):
        assert tally(300, items) <= set(range(threads))
        assert tally(3, items, 2000) <= set(range(threads))


def test_workers_take_part_after_they_have_slept():
    tally = tally_on(2)
    for _ in range(2):
        assert some_worker_helps(tally)
        time.sleep(0.05)


def test_callers_of_several_models_share_the_pool():
    tallies = [tally_on(threads) for threads in (2, 2, 3)]
    with ThreadPoolExecutor(6) as executor:
        calls = [executor.submit(tallies[n % 3], 20, 1 + n, 100) for n in range(ITEMS)]
    assert all(call.result() for call in calls)


@linux_only
def test_a_fork_starts_workers_of_its_own():
    tally = tally_on(2)
    tally(1, ITEMS)

    def check():
        assert some_worker_helps(tally)
        assert len(os.listdir("/proc/self/task")) == 2

    assert passes_in_a_fork(check)


@linux_only
def test_idle_workers_sleep():
    def check():
        tally_on(4)(10, ITEMS)
        others = [
            task for task in Path("/proc/self/task").iterdir() if int(task.name) != os.getpid()
        ]
        assert len(others) == 3
        while any("State:\tS" not in (task / "status").read_text() for task in others):
            time.sleep(0.01)

    assert passes_in_a_fork(check)


@linux_only
def test_the_caller_needs_no_worker_to_get_a_core():
    def check():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert host.thread_count(None) == 1
        tally_on(7)(2000, 50, 10)

    assert passes_in_a_fork(check)


def test_python_exits_while_a_model_runs():
    script = """
        import threading
        from tests.codegen.jit.test_pool import tally_on
        tally, running = tally_on(2), threading.Event()
        def forever(jobs):
            while True:
                running.set()
                tally(jobs, 100, 100)
        for jobs in (1, 10**6):
            running.clear()
            threading.Thread(target=forever, args=[jobs], daemon=True).start()
            running.wait()
        print("done")
    """
    assert finish(start_python(script)) == "done\n"
