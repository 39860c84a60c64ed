"""What every store refuses, in the same words."""

from collections.abc import Sequence

from turnstate.errors import (
    RunBusy,
    RunEnded,
    UnknownConversation,
    UnknownRun,
    UsageError,
)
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
    """Raise unless all these runs, inner runs among them, may be deleted."""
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


def require_own_run(run: RunSummary) -> RunSummary:
    if run.receiver:
        raise UnknownRun(
            f"The message {run.run_id!r} was handed to run {run.receiver!r}, and has no run of "
            "its own."
        )
    return run
