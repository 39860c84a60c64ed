"""Erase an agent's idle conversations, a few at a time."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import timedelta

from turnstate.conversations import conversations_of
from turnstate.driver.runtime import Runtime
from turnstate.errors import NotErased, RunBusy, UnknownConversation, UsageError
from turnstate.store.sql import SqlStore
from turnstate.store.summaries import Query, position_of
from turnstate.support.logs import logged, warn

_BATCH = 100
_SHORTEST_ROUND, _LONGEST_ROUND = 1.0, 3600.0


async def keep_erasing(runtime: Runtime, store: SqlStore, after: timedelta) -> None:
    seconds = after.total_seconds()
    while True:
        with logged("idle_conversations_not_erased", Exception, agent=runtime.plan.agent):
            await erase_idle(runtime, store, time.time() - seconds)
        # Workers that were started together drift apart.
        pause = min(max(seconds / 10, _SHORTEST_ROUND), _LONGEST_ROUND)
        await asyncio.sleep(pause * random.uniform(0.5, 1))


async def erase_idle(runtime: Runtime, store: SqlStore, since: float) -> None:
    """Erase the conversations in which nothing has changed since then, but for those in doubt."""
    conversations = conversations_of(runtime)
    async for name in _idle_conversations(store, str(runtime.plan.agent), since):
        began = time.monotonic()
        try:
            if not (await store.has_write_in_doubt(name) or await _will_go_on(store, name)):
                await conversations._delete(
                    name, force=True, leave_on_server=False, idle_since=since
                )
        except (RunBusy, UnknownConversation):
            pass  # It is in use after all, or another worker was quicker.
        except (NotErased, UsageError) as error:
            warn("idle_conversation_not_erased", error, conversation=name)
        # Other processes get at least half of the store's time.
        await asyncio.sleep(time.monotonic() - began)
    await store.scrub()


async def _idle_conversations(store: SqlStore, agent: str, since: float) -> AsyncIterator[str]:
    query, before = Query(updated_before=since, agent=agent, limit=_BATCH), (since, "")
    while batch := await store.find_conversations(replace(query, before=before)):
        for conversation in batch:
            yield conversation.id
        before = position_of(batch[-1].cursor)
    for name in await store.chores(agent).left_on_servers():
        yield name


async def _will_go_on(store: SqlStore, conversation: str) -> bool:
    """Return whether a run only lacks a worker, as after a long time in which none was up."""
    runs = await store.find(Query(conversation=conversation, limit=None))
    unended = [run for run in runs if run.kind != "final"]
    return bool(unended) and not any(run.kind == "waiting" or run.obstacle for run in unended)
