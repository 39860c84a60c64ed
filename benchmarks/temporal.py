"""What a run costs on Temporal: one worker, PostgreSQL and the dev server, all on this machine."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import psycopg
from temporalio.client import Client

from benchmarks.contenders import print_table
from benchmarks.runners.ours import agent_for
from benchmarks.server import instant_model
from benchmarks.workloads import Job, lookup
from devtools.local_postgres import local_postgres
from devtools.local_temporal import local_temporal
from turnstate.temporal import TemporalAgent

RUNS, AT_ONCE, JOB = 500, 20, Job(turns=5, deltas=200, result_size=2000)

if "BENCH_STORE" in os.environ:
    agent = agent_for("messages", os.environ["BENCH_URL"], lookup, store=os.environ["BENCH_STORE"])


def _cpu_ms(process: psutil.Process, with_children: bool) -> float:
    if not with_children:
        return sum(process.cpu_times()[:2]) * 1000
    return sum(sum(x.cpu_times()[:4]) for x in [process, *process.children()]) * 1000


async def _measure(url: str, store: str, address: str, worker: psutil.Process) -> list[list[str]]:
    remote = TemporalAgent(
        agent_for("messages", url, lookup, store=store), await Client.connect(address)
    )

    async def caller(count: int) -> str:
        for _ in range(count):
            run_id = await remote.start(JOB.prompt)
            assert (await remote.handle(run_id).result()).state == "completed"
        return run_id

    sample = await caller(3)
    with psycopg.connect(store, autocommit=True) as database:
        processes = {
            "the worker": (worker, False),
            "the caller": (psutil.Process(), False),
            "PostgreSQL": (psutil.Process(database.info.backend_pid).parent(), True),
            "Temporal's dev server": (
                next(x for x in psutil.Process().children() if x.name() == "temporal"),
                False,
            ),
        }
        before, start = [_cpu_ms(*x) for x in processes.values()], time.perf_counter()
        await asyncio.gather(*(caller(RUNS // AT_ONCE) for _ in range(AT_ONCE)))
        seconds, after = time.perf_counter() - start, [_cpu_ms(*x) for x in processes.values()]
        [(size, commits)] = database.execute(
            "SELECT pg_total_relation_size('turnstate_records') + "
            "pg_total_relation_size('turnstate_runs'), count(*) FROM turnstate_records"
        )
    assert (await remote.outcome(sample)).output == JOB.answer
    events = (await remote.handle(sample).fetch_history()).events
    return [
        ["Runs a second", f"{RUNS / seconds:.1f}"],
        *(
            [f"CPU ms in {name}", f"{(b - a) / RUNS:.1f}"]
            for name, a, b in zip(processes, before, after, strict=True)
        ),
        [
            "Journal: writes, kB on disk",
            f"{commits / (RUNS + 3):.0f}, {size / (RUNS + 3) / 1000:.0f}",
        ],
        [
            "Workflow history: events, kB",
            f"{len(events)}, {sum(x.ByteSize() for x in events) / 1000:.1f}",
        ],
        ["The worker's memory, MB", f"{worker.memory_info().rss / 1e6:.0f}"],
    ]


def main() -> None:
    with instant_model() as url, local_postgres() as postgres, local_temporal() as address:
        store = postgres.new_database()
        command = [Path(sys.executable).with_name("turnstate"), "worker", "--address", address]
        variables = {"BENCH_URL": url, "BENCH_STORE": store, "PYTHONPATH": str(Path.cwd())}
        with subprocess.Popen(
            [*command, "--agent", f"{__file__}:agent"], env=os.environ | variables
        ) as worker:
            try:
                rows = asyncio.run(_measure(url, store, address, psutil.Process(worker.pid)))
            finally:
                worker.terminate()
    print_table(f"Temporal, for each of {RUNS} five-turn runs", ["Measure", "Figure"], rows)
