"""A service's life in one worker: what it checks, starts and hands over."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from turnstate.driver.hand_over import Custody
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import StoreError, UsageError
from turnstate.observe.instruments import OpenWaits, instruments, observing_waits
from turnstate.serving.admission import NEEDS_DEPS_FOR, require_servable
from turnstate.serving.dispatcher import Dispatcher
from turnstate.serving.notices import OnChange
from turnstate.serving.retention import keep_erasing
from turnstate.store.chores import Chores
from turnstate.store.sql import SqlStore
from turnstate.support.logs import show_warnings
from turnstate.tools.declare import is_async

COUNT_SECONDS = 15.0
_MOST_RUNS = 1_000_000


@asynccontextmanager
async def serving(
    runtime: Runtime, on_change: OnChange | None, erase_after: timedelta | None, max_runs: int
) -> AsyncIterator[None]:
    if type(max_runs) is not int or not 1 <= max_runs <= _MOST_RUNS:
        raise UsageError(f"max_runs= takes a whole number from 1 to {_MOST_RUNS:,}.")
    _check(on_change, erase_after)
    if runtime.deps_for is None and any(x.always_needs_deps() for x in runtime.everyone()):
        raise UsageError(NEEDS_DEPS_FOR)
    async with (
        in_custody(runtime, partial(require_servable, runtime)),
        doing_chores(runtime, on_change, erase_after, max_runs) as dispatcher,
    ):
        try:
            yield
        finally:
            dispatcher.max_runs = 0
            # The last notices come after this. A run that one of them resumes is handed over too.
            await presence_in(runtime.store).custodies[runtime.plan.agent].hand_over()


@asynccontextmanager
async def in_custody(
    runtime: Runtime, admit: Callable[[Runtime, object], None] = lambda runtime, deps: None
) -> AsyncIterator[None]:
    """Keep the agent's runs going when their callers leave, and hand them over at the end."""
    custodies, agent = presence_in(runtime.store).custodies, runtime.plan.agent
    custody = Custody(runtime.plan.limits.grace_seconds, admit)
    if custodies.setdefault(agent, custody) is not custody:
        raise UsageError(f"This process is serving the agent {agent!r} on that store already.")
    try:
        yield
    finally:
        try:
            await custody.hand_over()
        finally:
            del custodies[agent]


@asynccontextmanager
async def doing_chores(
    runtime: Runtime, on_change: OnChange | None, erase_after: timedelta | None, max_runs: int
) -> AsyncIterator[Dispatcher]:
    """Do this worker's share in the background. With `max_runs` of 0, no run is resumed."""
    store, agent = runtime.store, runtime.plan.agent
    if not isinstance(store, SqlStore):
        raise UsageError("A service needs an agent with a store=, from which others can go on.")
    if agent is None:
        raise UsageError("A service needs an agent with a name=, by which it knows its runs.")
    _check(on_change, erase_after)
    show_warnings()  # No caller hears of what fails in the background.
    chores = store.chores(agent)
    if on_change:
        await chores.listen()
    dispatcher = Dispatcher(replace(runtime, is_unattended=True), chores, on_change, max_runs)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(dispatcher.finish)
        stack.push_async_callback(_end, asyncio.create_task(dispatcher.keep_dispatching()))
        stack.push_async_callback(_end, asyncio.create_task(_keep_counting_waits(chores)))
        if erase_after:
            erasing = asyncio.create_task(keep_erasing(runtime, store, erase_after))
            stack.push_async_callback(_end, erasing)
        yield dispatcher


async def _keep_counting_waits(chores: Chores) -> None:
    latest: list[OpenWaits] = []
    with observing_waits(chores.agent, lambda: latest):
        while True:
            if instruments():
                with suppress(StoreError):  # The dispatcher reports that.
                    latest = [OpenWaits(*waits) for waits in await chores.waits()]
            await asyncio.sleep(COUNT_SECONDS)


def _check(on_change: object, erase_after: object) -> None:
    if on_change is not None and not (callable(on_change) and is_async(on_change)):
        raise UsageError("on_change= takes an async function of an outcome.")
    if erase_after is not None and not (
        isinstance(erase_after, timedelta) and erase_after > timedelta()
    ):
        raise UsageError("erase_after= takes a timedelta above zero, such as timedelta(days=90).")


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
