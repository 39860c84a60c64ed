"""Turn a user's message that says yes into decisions about the calls that they were asked of."""

import time
import uuid
from dataclasses import replace
from typing import Any

from turnstate.driver.creation import RunRequest
from turnstate.driver.runtime import Runtime
from turnstate.errors import RunBusy, UsageError
from turnstate.journal import call_events as c
from turnstate.journal.records import MessageReceived, ToldUser
from turnstate.machine.spec import USER
from turnstate.outcome.outcome import Outcome, run_of
from turnstate.protocols.media import Parts
from turnstate.run.folding import fold
from turnstate.run.requirements import Identity
from turnstate.run.state import Run
from turnstate.tools import hooks
from turnstate.tools.declare import Context


class QuestionClosed(RunBusy):
    """The question that a yes is for has had another answer, so it is no use to try again."""


def require_open_question(run: Run, yes: MessageReceived) -> None:
    if run.question is None or run.question.question != yes.answers:
        raise QuestionClosed(f"Run {run.id!r} no longer waits for an answer to that question.")


async def is_yes(runtime: Runtime, asking: Run, message: Parts) -> bool:
    """Ask the agent that has put the question whether the message agrees to it."""
    wording, question = runtime.serving(asking).plan.consent, asking.question
    if question is None or await _was_answered_by_send(runtime, asking.id, question):
        return False
    return await hooks.is_yes(wording, question.text, message)


async def _was_answered_by_send(runtime: Runtime, run_id: str, question: ToldUser) -> bool:
    """Return whether `send` has brought a message since the question. It may have been a no."""
    letters = (await runtime.store.inbox(run_id)).values()
    sent = (x for x in letters if isinstance(x, MessageReceived) and x.sent_as is None)
    return any(message.at > question.at for message in sent)


def confirmations(asking: Run, yes: MessageReceived) -> list[c.Decision]:
    user = c.Decider(yes.by, USER)
    return [c.Decision(x.ref, c.Approved(x.ref.path[-1], user)) for x in asking.blocking_waits]


def earlier_yes(asking: Run, message_id: str) -> MessageReceived | None:
    """Find a yes by its id. One that came by `after=`, or to a deleted run, is in no line."""
    return next(filter(None, (run.yeses.get(message_id) for run in asking.lineage())), None)


async def yes_after(runtime: Runtime, request: RunRequest, deps: Any) -> MessageReceived | None:
    """Return the request as a yes, if it is one to the question of the run in its `after=`.

    The same request gives the same yes again, once the run has taken it.
    """
    after, opening = request.after, request.opening
    if after is None or request.redo or not opening.parts:
        return None
    if isinstance(after, Outcome):
        is_worth_reading = after.state == "awaiting_confirmation"
    else:
        state = (await runtime.store.summary(after)).state
        is_worth_reading = state == "awaiting_confirmation" or request.run_id is not None
    if not is_worth_reading:
        return None
    asking = fold(await runtime.store.read(str(request.after_id)))
    seen = run_of(after).question if isinstance(after, Outcome) else asking.question
    taken = asking.yeses.get(request.run_id or "")
    if not (taken or (seen and seen == asking.question)) or not _is_from_asked(request, asking):
        return None
    context = Context(deps, request.run_id or "", "", "", asking.start.conversation_id)
    opening = await hooks.on_prompt(runtime.plan, opening, context)
    if taken and taken.parts != list(opening.parts):
        raise UsageError(f"The id {taken.id!r} was sent with another prompt. Choose a new run_id.")
    if taken or not (seen and await is_yes(runtime, asking, opening.parts)):
        return taken
    name = request.run_id or f"run-{uuid.uuid4().hex[:16]}"
    return MessageReceived(
        name,
        time.time(),
        list(opening.parts),
        opening.verdicts,
        answers=seen.question,
        by=opening.by,
    )


def _is_from_asked(request: RunRequest, asking: Run) -> bool:
    """Whoever holds the run may answer for its user, unless they say that they are another."""
    opening, start = request.opening, asking.start
    given = start.given if opening.given is None else opening.given
    sender = replace(opening, given=given, labels=opening.labels or start.labels)
    is_same_chat = opening.conversation in (None, start.conversation_id)
    return is_same_chat and start.parent is None and Identity.of(sender) == Identity.of(start)
