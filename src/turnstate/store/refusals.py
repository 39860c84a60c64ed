"""What every store refuses, in the same words."""

import re
from collections.abc import Sequence

from turnstate.errors import (
    ConversationBlocked,
    RunBusy,
    RunEnded,
    UnknownConversation,
    UnknownRun,
    UsageError,
)
from turnstate.journal.records import Started
from turnstate.store.summaries import RunSummary


def unknown_run(run_id: str) -> UnknownRun:
    return UnknownRun(f"The store has no run {run_id!r}.")


def unknown_conversation(conversation: str) -> UnknownConversation:
    return UnknownConversation(f"The store has no conversation {conversation!r}.")


def busy(run_id: str) -> RunBusy:
    return RunBusy(
        f"Run {run_id!r} is being driven by another caller. Try again once it stops, or "
        "Limits.lease_seconds after its process has died."
    )


def ended(run_id: str) -> RunEnded:
    return RunEnded(f"Run {run_id!r} has ended, so the message was not delivered.")


def unended_before(run_id: str) -> RunBusy:
    return RunBusy(f"A run before {run_id!r} in its conversation has not ended. Wait for that.")


def check_deletable(runs: Sequence[RunSummary], force: bool) -> None:
    """`runs` are all that would go, inner runs too."""
    ids = {run.run_id for run in runs}
    for run in runs:
        if run.has_owner:
            raise busy(run.run_id)
    for run in runs:
        if run.kind != "final" and run.state != "queued" and run.parent not in ids and not force:
            raise UsageError(
                f"Run {run.run_id!r} is {run.state}, and its journal may be the only record of a "
                "call that is still open. Cancel the run first, or pass force=True (--force)."
            )


def check_idle(runs: Sequence[RunSummary], since: float | None) -> None:
    for run in runs:
        if since is not None and run.updated_at >= since:
            raise RunBusy(f"Conversation {run.conversation_id!r} is still in use.")


def check_beginnable(start: Started) -> None:
    """An id that turnstate made up can only mean a conversation that was there."""
    if start.if_busy and re.fullmatch("auto-[0-9a-f]{32}", start.conversation_id):
        raise UnknownConversation(
            f"The store has no conversation {start.conversation!r}. The memory store forgets one "
            "that has no name, so pass conversation= from its first message on."
        )


def check_joinable(start: Started, lease_seconds: float, unended: Sequence[RunSummary]) -> None:
    """Whether the run may join a line that has begun."""
    name = start.conversation
    if start.history:
        raise UsageError(f"history= begins a conversation, and {name!r} has begun already.")
    for run in () if start.is_blocked else unended:
        check_not_blocking(start, run)
        is_abandoned = run.is_interrupted and start.at - run.updated_at > lease_seconds
        if start.if_busy == "reject" and not is_abandoned:
            raise RunBusy(f"Conversation {name!r} is busy with run {run.run_id!r}.")


def check_not_blocking(start: Started, ahead: RunSummary) -> None:
    """A run that waits for a person holds up each message that is not meant for it."""
    if ahead.kind != "waiting" or ahead.has_owner:
        return
    if start.if_busy == "steer" and start.duty and start.duty.agent == ahead.agent:
        return
    if ahead.state == "unknown_effect":
        remedy = "a call whose effect is not known. Settle it with resume(settle=...)"
    elif start.if_busy == "replace":
        return
    elif ahead.state == "awaiting_result":
        remedy = "a result. Pass that with resume(results=...)"
    else:
        remedy = 'a decision. Approve or deny its calls, deny them with if_busy="replace"'
    raise ConversationBlocked(
        f"Conversation {start.conversation!r} waits in run {ahead.run_id!r} for {remedy}, or leave "
        'the message with that run by if_busy="steer".',
        ahead.run_id,
    )
