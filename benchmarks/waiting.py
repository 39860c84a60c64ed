"""What it costs to wait for a run that another process drives, and how soon the wait ends."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.contenders import print_table
from devtools.local_postgres import local_postgres
from turnstate import Agent, tool
from turnstate.testing import ScriptedModel, call, say

_WAITERS, _SECONDS, _HANDOVERS = 200, 5, 15


def _agent(base_url: str, store: str) -> Agent[Any]:
    @tool(effect="read")
    async def hold(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "held"

    return Agent("chat:scripted", base_url=base_url, tools=[hold], store=store)


def _script(request: Any) -> Any:
    words = str(request.history[-1]["content"]).split()
    return call("hold", seconds=float(words[1])) if words[0] == "hold" else say("Done.")


def _hold(base_url: str, store: str, names: list[str], seconds: float) -> None:
    async def hold_all() -> None:
        agent = _agent(base_url, store)
        await asyncio.gather(
            *(agent.run(f"hold {seconds}", conversation=x, run_id=x) for x in names)
        )

    asyncio.run(hold_all())


@asynccontextmanager
async def counting(store: str, trips: list[int]) -> AsyncIterator[str]:
    """Yield the store's URL behind a relay, which counts what the client sends."""
    if not (url := urlsplit(store)).port:
        yield store
        return

    async def copy(reader: Any, writer: Any, counts: bool) -> None:
        with suppress(OSError):
            while data := await reader.read(2**20):
                trips[0] += counts
                writer.write(data)
        writer.close()

    async def relay(reader: Any, writer: Any) -> None:
        their_reader, their_writer = await asyncio.open_connection(url.hostname, url.port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                copy(reader, their_writer, True), copy(their_reader, writer, False)
            )

    server = await asyncio.start_server(relay, url.hostname, 0)
    yield store.replace(f":{url.port}", f":{server.sockets[0].getsockname()[1]}")
    server.close()


async def _until_holding(agent: Agent[Any], count: int) -> None:
    while len(await agent.runs.find("pending_tool", limit=None)) < count:
        await asyncio.sleep(0.02)


async def _idle_cost(pool: Any, base_url: str, store: str, who: str, lines: int) -> str:
    names, trips = [f"{who} {lines} {number}" for number in range(lines)], [0]
    held = asyncio.wrap_future(pool.submit(_hold, base_url, store, names, 3 * _SECONDS))
    async with counting(store, trips) as relayed:
        agent = _agent(base_url, relayed)

        async def wait(name: str) -> None:
            if who == "messages":
                assert await agent.run("Hello.", conversation=name)
            else:
                assert [event async for event in agent.attach(name)][-1]

        await _until_holding(agent, lines)
        waiting = asyncio.gather(*(wait(names[n % lines]) for n in range(_WAITERS)))
        await asyncio.sleep(_SECONDS * 1.5)
        trips_before, cpu_before = trips[0], time.process_time()
        await asyncio.sleep(_SECONDS)
        rate, cpu = (trips[0] - trips_before) / _SECONDS, time.process_time() - cpu_before
        assert not held.done()
        await asyncio.gather(held, waiting)
    return f"{rate:.0f}" if rate else f"{100 * cpu / _SECONDS:.1f}"


async def _handover(pool: Any, base_url: str, store: str) -> str:
    """Return the median and the worst ms from one run's ending to the next one's request."""
    agent, gaps = _agent(base_url, store), []
    for number in range(_HANDOVERS):
        name, seconds = f"handover {bool(pool)} {number}", 0.2 + 0.011 * number
        if pool:
            held = asyncio.wrap_future(pool.submit(_hold, base_url, store, [name], seconds))
        else:
            held = asyncio.create_task(agent.run(f"hold {seconds}", conversation=name, run_id=name))
        await _until_holding(agent, 1)
        second = await agent.run("Hello.", conversation=name)
        await held
        gaps.append(1000 * (second.turns[0].started_at - (await agent.runs.get(name)).path[-1].at))
    return f"{statistics.median(gaps):.0f}, {max(gaps):.0f}"


async def _column(pool: Any, base_url: str, store: str) -> list[str]:
    cases = [(who, lines) for who in ("messages", "viewers") for lines in (1, _WAITERS)]
    costs = [await _idle_cost(pool, base_url, store, *case) for case in cases]
    return [*costs, await _handover(None, base_url, store), await _handover(pool, base_url, store)]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        local_postgres() as postgres,
        ScriptedModel("chat", _script) as model,
        ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool,
    ):
        stores = [str(Path(folder, "runs.db")), postgres.new_database()]
        columns = [asyncio.run(_column(pool, model.base_url, store)) for store in stores]
    measures = [
        "200 messages in one line",
        "200 messages in 200 lines",
        "200 viewers of one run",
        "200 viewers of 200 runs",
        "ms to the next message, in one process: median, worst",
        "ms to the next message, across processes: median, worst",
    ]
    heads = ["Measure", "SQLite: % of a core, or ms", "PostgreSQL: round trips a second, or ms"]
    print_table("Waiting", heads, [list(row) for row in zip(measures, *columns, strict=True)])
