"""Answer a conversation's last message again: by a retry, or by a run that replaces its runs.

A *retry* has no prompt, and carries on the task of a run that broke off. A *replacement* has the
message's words or new ones, and goes on from where the conversation stood before that message.
"""

from dataclasses import replace
from typing import Literal

from turnstate.errors import UsageError
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.records import Inheritance, MessageReceived, Started
from turnstate.run.state import Run

Redo = Literal["retry", "replace"]


class NotReplaceable(UsageError):
    """Says why a message stands as it is, in words that its sender may see."""


def is_retry(run: Run) -> bool:
    return run.inherited.must_be_next and not run.start.parts


def tries_of(run: Run) -> list[Run]:
    """Return the run that a message began and its retries, in order and up to this one."""
    return list(run.back_to(lambda each: not is_retry(each)))[::-1]


def require_replaceable(run: Run, ledger: Ledger) -> None:
    """Refuse to take a write, or a later message such as a yes, out of the history."""
    tries = tries_of(run)
    if _may_have_written(tries, ledger):
        raise NotReplaceable(
            "An action was taken for this message, so it and its answer stand. Send a new message."
        )
    if any(isinstance(record, MessageReceived) for each in tries for record in each.journal):
        raise NotReplaceable(
            "A later message is part of this answer, so it stands. Send a new message."
        )


def _may_have_written(runs: list[Run], ledger: Ledger) -> bool:
    """Tell whether the runs, or their inner runs, began a write that may have had an effect."""
    nonces = {run.start.nonce for run in runs}
    entries = ledger.entries()
    own = [entry for entry in entries if entry.id.partition("-")[0] in nonces]
    inner_runs = {entry.inner_run for entry in own}
    inner = [entry for entry in entries if not inner_runs.isdisjoint(entry.tasks)]
    return any(map(_is_write, [*own, *inner]))


def _is_write(entry: Entry) -> bool:
    # A call to another agent writes only through that agent's own calls.
    return entry.is_write and entry.inner_run is None and entry.status not in ("void", "repeated")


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
