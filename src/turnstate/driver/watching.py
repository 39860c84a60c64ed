"""A run as a stream of events: for the caller who drives it, or for anyone who looks on."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from turnstate.driver.owner import keep_alive
from turnstate.driver.presence import presence_in
from turnstate.driver.runtime import Runtime
from turnstate.driver.session import Session
from turnstate.errors import HandedOver
from turnstate.observe.viewer import Progress, Viewer
from turnstate.run.folding import apply, fold
from turnstate.run.state import Run

_LOCAL_POLL_SECONDS = 0.03
_STORE_POLL_SECONDS = 0.25


async def stream(
    runtime: Runtime, work: Callable[[Session], Awaitable[Run]], deps: Any, *, detach: bool
) -> AsyncGenerator[Progress | Run, None]:
    events: asyncio.Queue[Progress | None] = asyncio.Queue()
    viewer = Viewer(events.put_nowait)
    session = Session(runtime, deps, viewer, is_detached=detach)
    task = keep_alive(session.guarded(lambda: work(session)))
    task.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while event := await events.get():
            yield event
    finally:
        if detach:
            viewer.emit = lambda _: None
        elif task.cancel():
            await asyncio.wait([task])
    yield task.result()


async def attach(runtime: Runtime, run_id: str) -> AsyncGenerator[Progress | Run, None]:
    while True:
        try:
            async for event in _replayed(runtime, run_id):
                yield event
            return
        except HandedOver as message:
            run_id = message.receiver


async def _replayed(runtime: Runtime, run_id: str) -> AsyncGenerator[Progress | Run, None]:
    """Replay the journal, then follow it. It polls, so the run pays nothing for its viewers."""
    events: list[Progress] = []
    viewer, store = Viewer(events.append), runtime.store
    start, *records = await store.read(run_id)
    run, session, has_no_owner = fold([start]), None, False
    while True:
        for record in records:
            apply(run, record)
            viewer.show_records(run, [record])
        model = session.model if session and run.state in ("generating", "retrieving") else None
        if model and (reader := model.reader_at(len(run.journal))):
            viewer.show_chunk(reader)
        while events:
            batch, events[:] = events[:], []
            for event in batch:
                yield event
        if has_no_owner or run.is_over:
            yield run
            return
        if not records:
            await asyncio.sleep(_LOCAL_POLL_SECONDS if session else _STORE_POLL_SECONDS)
        if session and (records := session.recorded[len(run.journal) :]):
            continue
        if session := presence_in(store).live.get(run_id):
            records = session.recorded[len(run.journal) :]
        else:
            has_no_owner = not (await store.summary(run_id)).has_owner
            records = await store.read(run_id, len(run.journal))
