"""Profiling on an executor: threads, processes or a cluster."""

import collections
import os
import pickle
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future

from qnn.errors import QnnError
from qnn.ptq import engines
from qnn.ptq.batches import CallInputs
from qnn.ptq.profiler.observation import Observer
from qnn.ptq.profiler.profiles import Profile

#: A task ends at whichever it reaches first.
_TASK_SAMPLES, _TASK_BYTES = 16, 2**22
#: The tasks under way, which bounds the memory that they hold.
_WINDOW = max(32, 2 * (os.cpu_count() or 1))

#: The model that a worker last compiled. It has state, so threads do not share it.
_worker = threading.local()


def profile_on(
    executor: Executor, observer: Observer, engine: str, calls: Iterable[CallInputs]
) -> Profile:
    """Merge the profiles of all calls. A worker is sent the model only once it reports a lack."""
    job, model = os.urandom(16), pickle.dumps((observer, engine))
    pending: collections.deque[tuple[Future[Profile | None], list[CallInputs]]] = (
        collections.deque()
    )
    total: Profile | None = None

    def submit(task: list[CallInputs], sent: bytes | None) -> None:
        try:
            pending.append((executor.submit(_work, job, sent, task), task))
        except RuntimeError as error:
            raise QnnError(f"the executor takes no work: {error}") from error

    def collect() -> None:
        nonlocal total
        future, task = pending.popleft()
        try:
            part = future.result()
        except BrokenExecutor as error:
            raise QnnError(f"a worker died at batch {task[0].batch}: {error}") from error
        if part is None:
            submit(task, model)
        else:
            total = part if total is None else total.merge(part)

    try:
        for index, task in enumerate(_tasks(calls)):
            submit(task, None if index else model)
            # The window opens slowly, so that few tasks are turned back before workers are ready.
            while len(pending) > min(_WINDOW, 4 + index // 2):
                collect()
        while pending:
            collect()
    finally:
        for future, _ in pending:
            future.cancel()
    assert total is not None
    return total


def _tasks(calls: Iterable[CallInputs]) -> Iterator[list[CallInputs]]:
    task: list[CallInputs] = []
    for call in calls:
        task.append(call.copy())
        size = sum(array.nbytes for each in task for array in each.arrays)
        if sum(each.samples for each in task) >= _TASK_SAMPLES or size >= _TASK_BYTES:
            yield task
            task = []
    if task:
        yield task


def _work(job: bytes, model: bytes | None, task: list[CallInputs]) -> Profile | None:
    if getattr(_worker, "job", None) != job:
        if model is None:
            return None
        observer, engine = pickle.loads(model)
        _worker.observer, _worker.run = observer, engines.runner(observer.graph, engine)
        _worker.job = job
    result: Profile = _worker.observer.profile(_worker.run, task)
    return result
