"""Leave a message with a run, in whichever process that is."""

import asyncio
import time
import uuid
from contextlib import suppress
from typing import Any

from turnstate.conversation.opening import Opening
from turnstate.driver.presence import POLL_SECONDS, presence_in
from turnstate.driver.runtime import Runtime
from turnstate.errors import Blocked, HandedOver, RunBusy, UnknownRun, UsageError
from turnstate.journal.records import Heard
from turnstate.journal.verdicts import block_in
from turnstate.run.duty import require_same_agent, require_same_hooks
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store.base import Store
from turnstate.tools.declare import context_of
from turnstate.tools.hooks import on_prompt


async def send(
    runtime: Runtime, run_id: str, opening: Opening, message_id: str | None, deps: Any
) -> str:
    """Returns the id that the message has in transcripts."""
    run = await _receiver(runtime, run_id)
    if run.start.parent:
        raise UsageError(f"Run {run.id!r} is part of {run.start.parent!r}. Send it to that one.")
    require_same_agent(runtime.plan, run)
    require_same_hooks(runtime.plan, run)
    if run.awaits_turn and run.kind != "final":
        raise RunBusy(
            f"Run {run.id!r} has not begun. Send the text as the conversation's next message."
        )
    run.ledger = await runtime.store.ledger(run.start)
    opening = await on_prompt(runtime.plan, opening, context_of(runtime.plan, run, None, deps))
    if block := block_in(opening.verdicts):
        raise Blocked(block.reason) from block.exception
    name = f"{run.id}+{message_id or uuid.uuid4().hex[:12]}"
    message = Heard(name, time.time(), list(opening.parts), opening.verdicts)
    await runtime.store.post(run.id, name, message)
    if message_id:
        await _require_same_text(runtime.store, run, message)
    return name


async def _require_same_text(store: Store, run: Run, message: Heard) -> None:
    # The inbox first, since a message moves from there into the journal.
    waiting = (await store.inbox(run.id)).values()
    stored = [*waiting, *run.journal]
    with suppress(UnknownRun):  # The memory store has forgotten the run since.
        stored += await store.read(run.id, len(run.journal))
    for first in (x for x in stored if isinstance(x, Heard) and x.id == message.id):
        if first.parts != message.parts:
            raise UsageError("That message_id was sent with another text. Choose a new one.")


async def _receiver(runtime: Runtime, run_id: str) -> Run:
    await presence_in(runtime.store).until_prepared(run_id)
    try:
        return await _once_admitted(runtime.store, run_id)
    except HandedOver as message:
        return fold(await runtime.store.read(message.receiver))


async def _once_admitted(store: Store, run_id: str) -> Run:
    """Or once it is queued. Until its turn, a run may yet be withdrawn, and its inbox with it."""
    while (run := fold(await store.read(run_id))).awaits_turn and run.state == "ready":
        if presence_in(store).is_held_up(run_id) or not (await store.summary(run_id)).has_owner:
            return fold(await store.read(run_id))
        await asyncio.sleep(POLL_SECONDS)
    return run
