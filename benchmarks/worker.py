"""One runner in a process of its own. It takes a JSON order a line, and answers each."""

import asyncio
import gc
import importlib
import json
import os
import sys
import time
from functools import cache
from importlib.metadata import version
from typing import Any

from benchmarks import workloads
from benchmarks.runners import Run


async def _measure(run: Run, workload: workloads.Workload) -> float:
    job = workload.job
    workloads.looked_up.clear()
    gc.collect()
    start = time.process_time()
    for _ in range(workload.in_a_row):
        answers = await asyncio.gather(*(run(job.prompt) for _ in range(workload.at_once)))
        assert answers == [job.answer] * workload.at_once, "a wrong answer"
    seconds = time.process_time() - start
    runs = workload.at_once * workload.in_a_row
    assert sorted(workloads.looked_up) == sorted([*range(job.turns - 1)] * runs), "wrong calls"
    return seconds * workload.scale


async def _chat(run: Run, count: int) -> list[float]:
    """The CPU milliseconds of each message."""
    workloads.looked_up.clear()
    gc.collect()
    times = []
    for _ in range(count):
        start = time.process_time()
        assert await run(workloads.MESSAGE_TEXT) == workloads.MESSAGE.answer, "a wrong answer"
        times.append((time.process_time() - start) * 1000)
    assert len(workloads.looked_up) == count, "wrong calls"
    return times


async def _face_fault(run: Run) -> dict[str, Any]:
    workloads.paid.clear()
    try:
        answer = await run("Go.")
    except Exception:
        answer = None
    return {"answer": answer, "paid": workloads.paid}


def main(name: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    runner = importlib.import_module(f"benchmarks.runners.{name}")
    make, make_live = cache(runner.make), cache(getattr(runner, "make_live", runner.make))
    with asyncio.Runner() as loop:
        for line in sys.stdin:
            result: object
            match json.loads(line):
                case ["version"]:
                    result = version(runner.PACKAGE)
                case ["measure", protocol, url, workload]:
                    run = (make_live if workload == "live" else make)(
                        protocol, url, workloads.lookup
                    )
                    result = loop.run(_measure(run, workloads.WORKLOADS[workload]))
                case ["chat", url, path, count]:
                    chat = loop.run(runner.make_chat(url, workloads.lookup, path))
                    result = loop.run(_chat(chat, int(count)))
                case ["fault", protocol, url]:
                    result = loop.run(_face_fault(make(protocol, url, workloads.pay)))
            print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # A framework's database thread may be waiting for work for ever.
