"""Take a person's word on a call that no run waits for any more."""

from collections.abc import Callable, Collection
from dataclasses import replace

from turnstate.errors import UsageError
from turnstate.journal import call_events as c
from turnstate.journal.ledger import Entry, Ledger
from turnstate.run.state import Run


def entry_meant_by(decision: c.Decision, run: Run) -> Entry | None:
    """Find the entry that a settlement names. None for a call that its run still follows."""
    if not isinstance(decision.verdict, c.FoundApplied | c.FoundNotApplied):
        return None
    if (entry := _named(run.ledger, decision.ref.path[-1])) is None:
        return None
    if entry.status == "started" and entry.run_id and entry.server_id is None:
        if decision.ref.path[0] not in run.calls:
            raise UsageError(
                f"Call {decision.ref} is open in run {entry.run_id!r}. Settle it there."
            )
        return None
    # "It did not happen" speaks of one try, and must not vouch for the next.
    is_for_another_try = isinstance(decision.verdict, c.FoundNotApplied) and (
        decision.ref.round != entry.round
    )
    return None if is_for_another_try or entry.status == "repeated" else entry


def _named(ledger: Ledger, name: str) -> Entry | None:
    found = [entry for entry in ledger.entries() if name in (entry.call_id, entry.server_id)]
    in_doubt = [entry for entry in found if entry.is_in_doubt]
    return (in_doubt or found)[-1] if found else None


def settled(
    entry: Entry, verdict: c.Verdict, doubted: Callable[[], Collection[str]]
) -> Entry | None:
    """Return the entry as the verdict leaves it, or None if there is nothing to settle.

    `doubted` gives the ids of the entries that leave a fact, a state or a key in doubt.
    """
    content, has_happened = entry.content, entry.status == "succeeded"
    if isinstance(verdict, c.FoundApplied):
        if entry.status == "void" and entry.is_settled:
            raise UsageError(f"Call {entry.call_id} has been settled as not applied.")
        result = None if verdict.result is None else (verdict.result,)
        brings_result = has_happened and result and not content.result
        if not (entry.is_in_doubt or brings_result or entry.id in doubted()):
            return entry if entry.is_settled else None
        content = replace(content, result=result or content.result)
        return replace(
            entry, status="succeeded", run_id=None, is_settled=True, content=content, claims=None
        )
    if has_happened and entry.is_write:
        if entry.is_settled or entry.id in doubted():
            raise UsageError(f"Call {entry.call_id} has succeeded, so it cannot be not applied.")
        return None
    if not (entry.is_in_doubt or entry.id in doubted()):
        return entry if entry.is_settled else None
    content = replace(content, result=None)
    return replace(entry, status="void", run_id=None, is_settled=True, content=content, claims=None)
