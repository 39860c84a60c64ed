"""Threads for sync tools.

Not a fixed pool: a call must not queue behind others, nor a stuck one hold up the exit. An idle
thread is used again, since starting one costs more than many a tool does.
"""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 5

Job = Callable[[], Callable[[], object]]
"""It returns what is to be done once its thread is free again."""

_idle: dict[SimpleQueue[Job], None] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def run_in_thread(job: Job) -> None:
    try:
        jobs, _ = _idle.popitem()
    except KeyError:
        jobs = SimpleQueue()
        threading.Thread(target=_work, args=(jobs,), name="turnstate-tool", daemon=True).start()
    jobs.put(job)


def _work(jobs: SimpleQueue[Job]) -> None:
    while True:
        try:
            report = jobs.get(timeout=_IDLE_SECONDS)()
        except Empty:
            # If the queue is no longer listed, someone has just taken it, and a job is coming.
            if _idle.pop(jobs, False) is None:
                return
            continue
        _idle[jobs] = None
        report()
        del report
