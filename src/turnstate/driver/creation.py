"""Begin a run's journal, unless this very run exists already."""

import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from turnstate.conversation.inheritance import require_continuable, require_final, with_own_copy
from turnstate.conversation.opening import (
    part_of,
    require_same_conversation,
    require_same_request,
    start_record,
)
from turnstate.driver.calls.delegation import Outer
from turnstate.driver.request import RunRequest
from turnstate.driver.runtime import Runtime
from turnstate.errors import ConversationBlocked, HandedOver, UnknownRun
from turnstate.journal.records import Heard, Started
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.run.folding import fold
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.store.base import Lease, Store
from turnstate.store.summaries import Query
from turnstate.tools.declare import Context
from turnstate.tools.hooks import on_prompt


async def is_repeat(store: Store, request: RunRequest) -> bool:
    """Another run under its id raises."""
    try:
        start = await _stored_start(store, request.run_id) if request.run_id else None
    except UnknownRun:
        return False
    if start:
        require_same_request(start, request.opening, request.after_id)
    return start is not None


async def _stored_start(store: Store, run_id: str) -> Started:
    try:
        return fold((await store.read(run_id))[:1]).start
    except HandedOver as message:
        receiver = fold(await store.read(message.receiver))
        heard = next(x for x in receiver.journal if isinstance(x, Heard) and x.id == run_id)
        start = replace(receiver.start, run_id=run_id, inherited=None, if_busy="steer")
        return replace(start, parts=heard.parts, verdicts=heard.verdicts)


async def create(
    runtime: Runtime,
    plan: Plan,
    request: RunRequest,
    lease: Lease,
    *,
    deps: Any,
    has_deps: bool | None,
    outer: Outer | None,
    supersede: Callable[[str], Awaitable[Run]],
) -> Started | None:
    """None if another caller was quicker with this very run.

    `has_deps` is None for a run that someone else will drive.
    """
    runtime.require_sound()
    store, opening, after = runtime.store, request.opening, request.after
    earlier = None if after is None else await _read(store, after)
    conversation = earlier.start.conversation_id if earlier else opening.conversation or ""
    passage = await on_prompt(
        plan, opening.parts, Context(deps, lease.run_id, "", "", conversation)
    )
    if earlier:
        if not opening.parts:
            earlier.ledger = (await store.ledger(earlier.start)).with_missing(earlier.ledger)
        require_same_conversation(earlier, opening)
        require_continuable(plan, earlier, has_prompt=bool(opening.parts))
        if has_deps is False and not opening.parts:
            runtime.require_deps(earlier)
        if earlier.state == "awaiting_approval" and not passage.block:
            await _require_nothing_queued(store, earlier)
            require_final(earlier := await supersede(earlier.id))
    # A blocked message must not steer, nor take anything's place.
    if_busy = opening.if_busy and ("wait" if passage.block else opening.if_busy)
    opening = replace(opening, parts=passage.value, verdicts=passage.verdicts, if_busy=if_busy)
    start = start_record(
        *(plan, opening, earlier),
        run_id=lease.run_id,
        nonce=uuid.uuid4().hex,
        at=time.time(),
        has_deps=bool(has_deps),
    )
    start = replace(start, label=runtime.label)
    if outer:
        lease.outer = outer.lease
        start = replace(start, parent=outer.start.run_id, parent_call=str(outer.call.ref))
        start = replace(part_of(start, outer.start), given=outer.start.given)
    is_named = request.run_id is not None
    try:
        stored = await store.create(lease, start, is_named=is_named)
    except UnknownRun:
        if not isinstance(after, Outcome):
            raise
        stored = await store.create(lease, with_own_copy(start), is_named=is_named)
    if stored is None:
        await is_repeat(store, request)
    return stored


async def _require_nothing_queued(store: Store, waiting: Run) -> None:
    """The new run would be a branch, and so deny the calls without entering the conversation."""
    conversation = waiting.start.conversation_id
    for queued in await store.find(Query(["queued"], conversation=conversation, limit=1)):
        if waiting.id in [run.run_id for run in await store.ahead_of(queued.run_id)]:
            raise ConversationBlocked(
                f"Messages are queued behind run {waiting.id!r}. To deny its calls and go on, pass "
                f'conversation={conversation!r} and if_busy="replace".',
                waiting.id,
            )


async def _read(store: Store, after: Outcome[Any] | str) -> Run:
    """The run to continue from. An outcome that has not ended may be out of date."""
    if isinstance(after, str):
        run = fold(await store.read(after))
    elif (run := run_of(after)).kind != "final":
        nonce, run = run.start.nonce, fold(await store.read(run.id))
        if run.start.nonce != nonce:
            raise UnknownRun(f"The run {run.id!r} in this agent's store is not that of after=.")
    if run.start.is_blocked and run.inherited.after and run.earlier is None:
        return await _read(store, run.inherited.after)  # That one was waiting at the time.
    if run.awaits_turn and run.kind == "final" and run.start.if_busy:
        return fold(run.journal, await store.earlier(run.id))
    return run
