"""A write is not started again while its thread lives, whatever the journal knows of it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.shop import quick
from turnstate import NotApplied, RunBusy, StoreError, UsageError, tool
from turnstate.conversation.opening import Opening
from turnstate.driver.creation import RunRequest
from turnstate.driver.hand_over import OwnerLeft
from turnstate.driver.owner import Owner
from turnstate.store.locate import open_store
from turnstate.store.sql import SqlStore
from turnstate.testing import call, say

LIMITS = quick(lease_seconds=1)


class Outage(SqlStore):
    """The same database, as one process sees it while it cannot reach it."""

    def __init__(self, source):
        super().__init__(open_store(source)._make_database)
        self.is_down, database = False, self._process.database
        transaction = database.transaction

        @contextmanager
        def unless_down(**options):
            if self.is_down:
                raise StoreError("The store is away.")
            with transaction(**options) as execute:
                yield execute

        database.transaction = unless_down


@pytest.fixture
def bank(chat):
    chat.play(lambda request: say("Paid.") if request.results else call("pay"))

    class Bank:
        starts, entered, may_end = 0, threading.Event(), threading.Event()

        def agent(self, store, **options):
            @tool(reconcile=lambda: NotApplied(), **options)
            def pay():
                self.starts += 1
                self.entered.set()
                self.may_end.wait(60)
                return "paid"

            return chat.agent(tools=[pay], store=store, limits=LIMITS)

    yield Bank()
    Bank.may_end.set()


async def until(condition):
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.02)


async def resumed(agent):
    while True:
        try:
            return await agent.resume("r")
        except RunBusy:
            await asyncio.sleep(0.02)


async def check_that_it_waits_for_the_thread(bank, other):
    outcome = await resumed(other)
    assert (outcome.state, bank.starts) == ("unknown_effect", 1)
    with pytest.raises(UsageError, match="still running"):
        await other.resume("r", settle={outcome.waiting[0].id: NotApplied()})
    bank.may_end.set()

    async def has_receipt():
        return (await other.runs.get("r")).receipts

    await until(has_receipt)
    assert ((await resumed(other)).ok, bank.starts) == (True, 1)


@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize("outlasts_the_lease", [False, True])
async def test_the_store_was_down_when_it_timed_out(bank, durable, effect, outlasts_the_lease):
    store, other = Outage(durable), bank.agent(durable, effect=effect)
    running = asyncio.create_task(
        bank.agent(store, effect=effect, timeout=0.5).run("Go.", run_id="r")
    )
    await asyncio.to_thread(bank.entered.wait)
    store.is_down = True
    with pytest.raises(StoreError):
        await running
    if outlasts_the_lease:
        # The other process is first to reach the store again, and finds no sign of the thread.
        sleep_on = open_store(durable).listen_for_tool

        async def come_back(lease):
            store.is_down = False
            await sleep_on(lease)

        open_store(durable).listen_for_tool = come_back
    else:
        store.is_down = False
    await check_that_it_waits_for_the_thread(bank, other)


@pytest.mark.parametrize("effect", ["write", "idempotent"])
async def test_its_owner_handed_the_run_over(bank, durable, effect):
    runtime = bank.agent(durable, effect=effect)._runtime
    owner = Owner(runtime)
    running = asyncio.create_task(owner.start(RunRequest(Opening(["Go."]), "r")))
    await asyncio.to_thread(bank.entered.wait)
    owner.hand_over.begin(0)
    with pytest.raises(OwnerLeft):
        await running
    await check_that_it_waits_for_the_thread(bank, bank.agent(durable, effect=effect))


@pytest.mark.parametrize("way", ["future", "to_thread", "beside a failure"])
async def test_a_thread_that_the_tool_started(chat, way):
    starts, may_end, pool = [], threading.Event(), ThreadPoolExecutor()

    def transfer():
        starts.append(1)
        may_end.wait(60)

    @tool(timeout=0.1, reconcile=lambda: NotApplied())
    async def pay():
        if way == "to_thread":
            return await asyncio.to_thread(transfer)
        if way == "future":
            return pool.submit(transfer)
        return [pool.submit(int, "no number"), pool.submit(transfer)]

    chat.play([call("pay"), say("Paid.")])
    try:
        outcome = await chat.agent(tools=[pay], limits=LIMITS).run("Pay.")
    finally:
        may_end.set()
    assert (outcome.state, starts) == ("unknown_effect", [1])
