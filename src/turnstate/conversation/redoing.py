"""Answer a conversation's last message again: by a retry, or by a run that replaces its runs.

A *retry* has no prompt, and carries on the task of a run that broke off. A *replacement* has the
message's words or new ones, and goes on from where the conversation stood before that message.
"""

from dataclasses import replace
from typing import Literal

from turnstate.errors import UsageError
from turnstate.journal.call_events import Denied, Forwarded, WithDecider
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.records import Inheritance, MessageReceived, Record, Started
from turnstate.machine.spec import USER
from turnstate.run.retries import tries_of, writes_of
from turnstate.run.state import Run

Redo = Literal["retry", "replace"]


class NotRedoable(UsageError):
    """Says why a message stands as it is, in words that its sender may see."""


def require_redoable(run: Run, ledger: Ledger, redo: Redo) -> None:
    """Refuse a retry that could repeat a write, and a replacement that would hide too much."""
    tries = tries_of(run)
    if why := _why_no_retry(tries, ledger) if redo == "retry" else _why_it_stands(tries, ledger):
        raise NotRedoable(f"{why} Send a new message.")


def _why_no_retry(tries: list[Run], ledger: Ledger) -> str | None:
    # A run can end with such a write if the model's server made it, and nothing here could keep
    # the server from making it again.
    if any(entry.status == "started" for entry in writes_of(tries, ledger)):
        return "An action may have been taken for this message, so it is not tried again."
    return None


def _why_it_stands(tries: list[Run], ledger: Ledger) -> str | None:
    if any(map(_may_have_had_effect, writes_of(tries, ledger))):
        return "An action was taken for this message, so it and its answer stand."
    records = [record for run in tries for record in run.journal]
    if any(isinstance(record, MessageReceived) for record in records):
        return "A later message is part of this answer, so it stands."
    # The call that led to it stays in the ledger, so no later run would tell it again.
    if any(run.task.notices for run in tries):
        return "A notice is part of this answer, so it stands."
    if any(map(_denies_an_approval, records)):
        return "A call for this message was denied, so it and its answer stand."
    if any(_is_anothers_decision(record, tries[0].start.by) for record in records):
        return "Someone else has decided on a call for this message, so it and its answer stand."
    return None


def _may_have_had_effect(write: Entry) -> bool:
    # A call to another agent writes only through that agent's own calls.
    return write.inner_run is None and write.status not in ("void", "repeated")


def _denies_an_approval(record: Record) -> bool:
    """Tell whether it holds an approver's no. Users may take back their own no to a quote."""
    if isinstance(record, Forwarded):
        return any(_denies_an_approval(decision.verdict) for decision in record.decisions)
    return isinstance(record, Denied) and not (record.decider and record.decider.role == USER)


def _is_anothers_decision(record: Record, sender: str | None) -> bool:
    if isinstance(record, Forwarded):
        return any(_is_anothers_decision(x.verdict, sender) for x in record.decisions)
    decider = record.decider if isinstance(record, WithDecider) else None
    if decider is None or decider.role == USER:
        return False
    return decider.role is not None or decider.by != sender


def goes_on_from(latest: Run, redo: Redo | None) -> Run | None:
    """Return the run whose history and task a new run takes over."""
    return tries_of(latest)[0].earlier if redo == "replace" else latest


def as_redo(start: Started, latest: Run, redo: Redo) -> Started:
    """Return the start, placed right behind the latest run even if it takes nothing from it."""
    replaced = tries_of(latest) if redo == "replace" else []
    inherited = replace(
        start.inherited or Inheritance(),
        after=latest.id,
        earlier=latest,
        must_be_next=True,
        replaces=[each.start.nonce for each in replaced],
    )
    return replace(start, inherited=inherited, in_memory=latest.start.in_memory)
