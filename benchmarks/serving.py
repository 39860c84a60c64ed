"""What a service costs while idle, how soon it takes a run over, and how it fares when large."""

import asyncio
import signal
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from datetime import timedelta
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psycopg

from benchmarks.contenders import print_table
from benchmarks.waiting import counting
from devtools.deploys import after_deploys
from devtools.local_postgres import local_postgres
from turnstate import Agent, Runs
from turnstate.journal.records import Recovered, Released
from turnstate.store.locate import is_postgres
from turnstate.testing import ScriptedModel, say

_ENDED, _IDLE_SECONDS, _ERASING_SECONDS = 1_000_000, 5, 10
_DUE = ["interrupted", "overdue", "expired"]
# The copies have no journals, which no search reads.
_COPIES = f"""
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {_ENDED})
    INSERT INTO turnstate_runs (id, state, kind, model, prompt, started_at, updated_at, length,
        owned_until, conversation, place, agent)
    SELECT 'copy-' || i, state, kind, model, prompt, started_at - i, updated_at, length, 0,
        'copy-' || i, 1, agent FROM n, turnstate_runs WHERE id = 'first'
"""


def _agent(base_url: str, store: str, name: str = "desk") -> Agent[Any]:
    return Agent("chat:scripted", base_url=base_url, name=name, store=store)


async def _ignore(_: object) -> None:
    pass


async def _ms(work: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await work()
    return 1000 * (time.perf_counter() - began)


async def _with_a_million(base_url: str, store: str) -> list[str]:
    await _agent(base_url, store).run("Hello.", run_id="first")
    connect: Any = psycopg.connect if is_postgres(store) else sqlite3.connect
    with closing(connect(store)) as connection:
        connection.execute(_COPIES)
        connection.execute("ANALYZE" if is_postgres(store) else "SELECT 1")
        connection.commit()
    trips = [0]
    async with counting(store, trips) as relayed:
        agent = _agent(base_url, relayed)
        finds = [await _ms(lambda: agent.runs.find(due=_DUE)) for _ in range(9)]
        async with agent.serving(on_change=_ignore):
            await asyncio.sleep(1)
            trips_before, cpu_before = trips[0], time.process_time()
            await asyncio.sleep(_IDLE_SECONDS)
            rate = (trips[0] - trips_before) / _IDLE_SECONDS
            share = 100 * (time.process_time() - cpu_before) / _IDLE_SECONDS
    return [f"{statistics.median(finds):.1f}", f"{share:.1f}", f"{rate:.1f}" if rate else "-"]


def _erase(base_url: str, store: str) -> None:
    async def serve() -> None:
        async with _agent(base_url, store, "old").serving(erase_after=timedelta(seconds=1)):
            await asyncio.sleep(_ERASING_SECONDS)

    asyncio.run(serve())


async def _beside_erasing(pool: Any, base_url: str, store: str) -> list[str]:
    old, agent = _agent(base_url, store, "old"), _agent(base_url, store)
    for _ in range(150):
        await asyncio.gather(*(old.run("Hello.") for _ in range(20)))
    alone = [await _ms(lambda: agent.run("Hello.")) for _ in range(300)]
    erasing, beside = pool.submit(_erase, base_url, store), []
    while not erasing.done():
        beside.append(await _ms(lambda: agent.run("Hello.")))
        await asyncio.sleep(0.01)
    erasing.result()
    erased = 3000 - len(await old.runs.find(agent="old", limit=None))
    times = [f"{statistics.median(x):.0f}, {max(x):.0f}" for x in (alone, beside)]
    return [*times, f"{erased / _ERASING_SECONDS:.0f}"]


def _takeovers(store: str, folder: Path) -> str:
    """Return the median and the worst seconds from a SIGTERM to a run's next owner."""
    folder.mkdir()
    with after_deploys(store, folder) as deploys:
        runs = Runs(store)
        journals = [runs.get_sync(x.run_id).journal for x in runs.find_sync(limit=None)]
    signals, gaps = [at for at, by in deploys.signals if by == signal.SIGTERM], []
    for journal in journals:
        owners = [x for x in journal if isinstance(x, Released | Recovered)]
        for released, recovered in pairwise(owners):
            if isinstance(released, Released):
                gaps.append(recovered.at - max(at for at in signals if at < released.at))
    return f"{statistics.median(gaps):.2f}, {max(gaps):.2f} ({len(gaps)} runs)"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        local_postgres() as postgres,
        ScriptedModel("chat", lambda _: say("Hello.")) as model,
        ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool,
    ):
        files = (str(Path(folder, f"{number}.db")) for number in range(3))
        columns = [
            [
                _takeovers(new_store(), Path(folder, name)),
                *asyncio.run(_with_a_million(model.base_url, new_store())),
                *asyncio.run(_beside_erasing(pool, model.base_url, new_store())),
            ]
            for name, new_store in [("file", files.__next__), ("server", postgres.new_database)]
        ]
    measures = [
        "s from SIGTERM until another worker has the run: median, worst",
        "ms to find what is due, among a million ended runs",
        "An idle worker on that store: % of a core",
        "An idle worker on that store: round trips a second",
        "ms for a run: median, worst",
        "The same while another process erases",
        "Conversations erased in a second",
    ]
    rows = [list(row) for row in zip(measures, *columns, strict=True)]
    print_table("Serving", ["Measure", "SQLite", "PostgreSQL"], rows)
