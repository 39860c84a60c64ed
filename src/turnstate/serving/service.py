"""A service's life in one worker: what it checks, starts and hands over."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from turnstate.driver.hand_over import Custody
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import StoreError, UsageError
from turnstate.observe.instruments import OpenWaits, instruments, observing_waits
from turnstate.serving.dispatcher import Dispatcher
from turnstate.serving.notices import OnChange
from turnstate.serving.retention import keep_erasing
from turnstate.store.chores import Chores
from turnstate.store.sql import SqlStore
from turnstate.support.logs import show_warnings
from turnstate.tools.declare import is_async

COUNT_SECONDS = 15.0


@asynccontextmanager
async def serving(
    runtime: Runtime, on_change: OnChange | None, erase_after: timedelta | None, max_runs: int
) -> AsyncIterator[None]:
    if type(max_runs) is not int or max_runs < 1:
        raise UsageError("max_runs= takes a whole number above zero.")
    if runtime.deps_for is None and runtime.always_needs_deps():
        raise UsageError(
            "serving() carries runs on with no caller to bring their deps, and this agent's tools "
            "need some. Give the agent a deps_for=."
        )
    async with (
        doing_chores(runtime, on_change, erase_after, max_runs) as dispatcher,
        in_custody(runtime),
    ):
        try:
            yield
        finally:
            dispatcher.max_runs = 0


@asynccontextmanager
async def in_custody(runtime: Runtime) -> AsyncIterator[None]:
    """Keep the agent's runs going when their callers leave, and hand them over at the end."""
    custodies, agent = presence_in(runtime.store).custodies, runtime.plan.agent
    custody = Custody(runtime.plan.limits.grace_seconds, partial(_require_alike, runtime))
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


def _require_alike(served: Runtime, other: Runtime) -> None:
    """Refuse an agent whose runs would get further tools, or go elsewhere, after a deploy."""
    if other.toolbox is served.toolbox and other.endpoint is served.endpoint:
        return
    if _destination(other) != _destination(served):
        difference = "another model, server or key"
    elif not other.toolbox.covers(served.toolbox):
        difference = "fewer tools"
    else:
        return
    raise UsageError(
        f"This process serves an agent named {served.plan.agent!r}, which would carry this one's "
        f"runs on after a deploy, but this one has {difference}. Give it a name= and a serving() "
        "of its own."
    )


def _destination(runtime: Runtime) -> object:
    return runtime.plan.model.name, runtime.endpoint and runtime.endpoint.destination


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
