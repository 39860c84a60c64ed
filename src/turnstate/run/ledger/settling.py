"""Take a person's word on a call that no run waits for any more."""

from collections.abc import Callable, Collection, Mapping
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


Doubted = Mapping[str, Collection[str]]
"""By the id of each entry that is the cause of a doubt, the subjects that lack only a waiver."""


def settled(entry: Entry, verdict: c.Verdict, doubted: Callable[[], Doubted]) -> Entry | None:
    """Return the entry as the verdict leaves it, or None if there is nothing to settle."""
    if isinstance(verdict, c.FoundApplied):
        return _applied(entry, verdict, doubted)
    if entry.status == "succeeded" and entry.is_write:
        if entry.is_settled or entry.id in doubted():
            raise UsageError(f"Call {entry.call_id} has succeeded, so it cannot be not applied.")
        return None
    if not (entry.is_in_doubt or entry.id in doubted()):
        return entry if entry.is_settled else None
    content = replace(entry.content, result=None)
    return replace(entry, status="void", run_id=None, is_settled=True, content=content, claims=None)


def _applied(entry: Entry, verdict: c.FoundApplied, doubted: Callable[[], Doubted]) -> Entry | None:
    if entry.status == "void" and entry.is_settled:
        raise UsageError(f"Call {entry.call_id} has been settled as not applied.")
    content, has_happened = entry.content, entry.status == "succeeded"
    result = None if verdict.result is None else (verdict.result,)
    brings_result = has_happened and result and not content.result
    if not (entry.is_in_doubt or brings_result or entry.id in doubted()):
        return entry if entry.is_settled else None
    may_waive = has_happened and entry.is_write and result is None
    return replace(
        entry,
        status="succeeded",
        run_id=None,
        is_settled=True,
        waived=tuple(sorted({*entry.waived, *(doubted()[entry.id] if may_waive else ())})),
        content=replace(content, result=result or content.result),
        claims=None,
    )


def require_same_result(entry: Entry, verdict: c.Verdict, run: Run) -> None:
    """Refuse to pass over a correction, as if it had been taken."""
    call = run.calls.get(entry.call_id)
    is_on_a_word = entry.is_settled or (call is not None and call.took("applied"))
    result = verdict.result if isinstance(verdict, c.FoundApplied) else None
    if is_on_a_word and result is not None and entry.content.result not in (None, (result,)):
        raise UsageError(
            f"Call {entry.call_id} has been settled with another result, which stands."
        )
