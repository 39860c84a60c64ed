import asyncio
from collections import Counter

import pytest

from tests.support.faulty_store import FaultyStore, entering
from turnstate import Limits, StoreError, tool
from turnstate.serving import dispatcher, notices
from turnstate.store.locate import open_store
from turnstate.store.sql import SqlStore


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(dispatcher, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(notices, "FIRST_WAIT_SECONDS", 0.02)


class Site:
    """Makes workers that share only a database. Their tools wait until they are let go."""

    def __init__(self, model, source):
        self.model, self.source = model, source
        self.started, self.ended = Counter(), Counter()
        self.may_end = asyncio.Event()
        self.told = []

        async def work(name):
            self.started[name] += 1
            await self.may_end.wait()
            self.ended[name] += 1
            return "done"

        @tool(effect="read")
        async def look() -> str:
            return await work("look")

        @tool(effect="write")
        async def pay(to: str = "pay") -> str:
            return await work(to)

        @tool(effect="write", approval=True)
        async def refund() -> str:
            return await work("refund")

        self.tools = [look, pay, refund]

    def worker(self, *, limits=None, **settings):
        store = SqlStore(open_store(self.source)._make_database)
        # No lease lapses and no retry is to spare, so a run goes on only if it is handed over.
        limits = Limits(
            **{"lease_seconds": 3600, "retries": 0, "grace_seconds": 60, **(limits or {})}
        )
        settings = {"name": "desk", "tools": self.tools, **settings}
        return self.model.agent(store=store, limits=limits, **settings)

    async def note(self, outcome):
        self.told.append((outcome.run_id, outcome.state))


@pytest.fixture
def site(chat, durable):
    return Site(chat, durable)


async def interrupt(site, run_id, prompt="Hi.", settings=(), **options):
    agent = site.worker(**dict(settings)).with_store(
        FaultyStore(site.source, entering("generating"))
    )
    with pytest.raises(StoreError):
        await agent.run(prompt, run_id=run_id, **options)


async def reaching(agent, run_id, state):
    async with asyncio.timeout(60):
        while run_id not in [run.run_id for run in await agent.runs.find(state, limit=None)]:
            await asyncio.sleep(0.01)
    return await agent.runs.get(run_id)


async def until(holds):
    async with asyncio.timeout(30):
        while not holds():
            await asyncio.sleep(0.01)
