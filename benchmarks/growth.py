"""Ten times the usual size, on Messages."""

import asyncio
import gc
import sqlite3
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.contenders import print_table
from benchmarks.runners.ours import agent_for, make_live
from benchmarks.server import instant_model
from benchmarks.workloads import WORKLOADS, Job, lookup
from turnstate import Agent, tool

Rows = AsyncIterator[list[str]]


async def _cpu_seconds(agent: Agent[str], job: Job, at_once: int = 1) -> float:
    gc.collect()
    start = time.process_time()
    outcomes = await asyncio.gather(*(agent.run(job.prompt) for _ in range(at_once)))
    seconds = time.process_time() - start
    assert all(x.output == job.answer and len(x.turns) == job.turns for x in outcomes)
    return seconds


async def _wall_ms(work: Awaitable[Any]) -> float:
    start = time.perf_counter()
    await work
    return (time.perf_counter() - start) * 1000


async def _sizes(url: str) -> Rows:
    agent = agent_for("messages", url, lookup)
    await _cpu_seconds(agent, Job(turns=20))
    small, large = [await _cpu_seconds(agent, Job(turns=n)) / n * 1000 for n in (200, 2000)]
    yield ["CPU ms per turn: 200 turns, 2,000 turns", f"{small:.2f}, {large:.2f}"]
    small, large = [await _cpu_seconds(agent, Job(2, argument_size=n)) for n in (10**5, 10**6)]
    yield ["CPU s for arguments in 4-byte deltas: 100 kB, 1 MB", f"{small:.2f}, {large:.2f}"]


async def _at_once(url: str) -> Rows:
    agent, usual = agent_for("messages", url, lookup), gc.get_threshold()
    await _cpu_seconds(agent, Job(3), 20)
    for title, threshold in [
        ("CPU ms per run, none retried: 200 at once, 2,000 at once", usual[0]),
        ("The same after `gc.set_threshold(100_000)`", 100_000),
        ("The same with the garbage collector off", 0),
    ]:
        gc.set_threshold(threshold)
        small, large = [await _cpu_seconds(agent, Job(3), n) / n * 1000 for n in (200, 2000)]
        yield [title, f"{small:.1f}, {large:.1f}"]
    gc.set_threshold(*usual)


async def _full_core(url: str) -> Rows:
    run, job, streams = make_live("messages", url, lookup), WORKLOADS["live"].job, 700
    await run(Job().prompt)
    cpu, wall = time.process_time(), time.perf_counter()
    answers = await asyncio.gather(*(run(job.prompt) for _ in range(streams)))
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert answers == [job.answer] * streams
    title = f"{streams} paced streams of {job.deltas * job.pace_ms / 1000:g} s each: wall s, CPU s"
    yield [title, f"{wall:.1f}, {cpu:.1f}"]


async def _memory(url: str) -> Rows:
    agent, sizes = agent_for("messages", url, uncounted_lookup), []
    await agent.run(Job(2).prompt)
    for count in (1000, 9000):
        for _ in range(count):
            assert (await agent.run(Job(2).prompt)).ok
        gc.collect()
        sizes.append(f"{sys.getallocatedblocks():,}")
    yield ["Blocks on the Python heap: after 1,000 runs in a row, after 10,000", "; ".join(sizes)]


@tool(name="lookup")
def uncounted_lookup(number: int, size: int, note: str) -> str:
    """It keeps no count, which would grow."""
    return "r"


def _multiply(path: Path, copies: int) -> None:
    """Copies of the one finished run, under other ids."""
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {copies})"
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(
            f"{numbers} INSERT INTO turnstate_records SELECT 'copy-' || i, position, records "
            "FROM n, turnstate_records WHERE run_id = 'done'"
        )
        connection.execute(
            f"{numbers} INSERT INTO turnstate_runs (id, state, kind, model, prompt, started_at, "
            "updated_at, length, owned_until, conversation, place) "
            "SELECT 'copy-' || i, state, kind, model, prompt, started_at + i, updated_at, length, "
            "0, 'copy-' || i, 1 FROM n, turnstate_runs WHERE id = 'done'"
        )


async def _large_store(url: str) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "runs.db"
        agent = agent_for("messages", url, tool(approval=True)(lookup), store=path)
        done, waiting = [await agent.run(Job(2).prompt, run_id=x) for x in ("done", "waiting")]
        await agent.resume("done", approve=[done.waiting[0].id])
        await asyncio.to_thread(_multiply, path, 100_000)
        times = [
            await _wall_ms(agent.runs.find()),
            await _wall_ms(agent.runs.find("awaiting_approval")),
            await _wall_ms(agent.resume("waiting", approve=[waiting.waiting[0].id])),
        ]
        megabytes = path.stat().st_size / 1e6
        for_conversations = [
            await _wall_ms(agent.conversations.find()),
            await _wall_ms(agent.conversations.delete("copy-1")),
        ]
    title = "Wall ms with 100,000 runs in SQLite: newest 100, the one that waits, its `resume`"
    yield [title, ", ".join(f"{taken:.0f}" for taken in times)]
    title = f"Wall ms in that store, of {megabytes:.0f} MB: newest 100 conversations, erasing one"
    yield [title, ", ".join(f"{taken:.0f}" for taken in for_conversations)]


async def _early_reads(url: str) -> Rows:
    @tool(effect="read", name="lookup")
    async def slow(number: int, size: int, note: str) -> str:
        await asyncio.sleep(0.4)
        return "r"

    times = []
    for early_reads in (False, True):
        agent = agent_for("messages", url, slow, early_reads=early_reads)
        await agent.run(Job().prompt)
        times.append(f"{await _wall_ms(agent.run(Job(2, pause_ms=500).prompt)):.0f}")
    title = "Wall ms for two responses that end 500 ms late and a 400 ms read: plain, `early_reads`"
    yield [title, ", ".join(times)]


async def _rows(url: str) -> list[list[str]]:
    parts = _sizes, _at_once, _full_core, _memory, _large_store, _early_reads
    return [row for part in parts async for row in part(url)]


def main() -> None:
    with instant_model() as url:
        print_table("Growth", ["Measure", "Figures"], asyncio.run(_rows(url)))
