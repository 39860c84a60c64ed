"""The runs that have tried to answer one message, and what they have written.

A *retry* is a run without a prompt that carries on the task of a run that broke off.
"""

from collections.abc import Iterable, Sequence

from turnstate.journal.ledger import Entry, Ledger
from turnstate.run.plan import Plan
from turnstate.run.state import Run


def is_retry(run: Run) -> bool:
    return run.inherited.must_be_next and not run.start.parts


def tries_of(run: Run) -> list[Run]:
    """Return the run that a message began and its retries, in order and up to this one."""
    return list(run.back_to(lambda each: not is_retry(each)))[::-1]


def writes_of(runs: Iterable[Run], ledger: Ledger) -> list[Entry]:
    """Return the writes that the runs and their inner runs have begun, whatever became of them."""
    nonces = {run.start.nonce for run in runs}
    entries = ledger.entries()
    own = [entry for entry in entries if entry.id.partition("-")[0] in nonces]
    inner_runs = {entry.inner_run for entry in own}
    inner = [entry for entry in entries if not inner_runs.isdisjoint(entry.tasks)]
    return [entry for entry in [*own, *inner] if entry.is_write]


def done_by_earlier_tries(plan: Plan, run: Run) -> Sequence[Entry]:
    """Return the writes that a retry, or an inner run of one, must not make again."""
    if not is_retry(run):
        return plan.parent_policy.done_by_earlier_tries
    writes = writes_of(tries_of(run)[:-1], run.ledger)
    return [entry for entry in writes if entry.status == "succeeded" and entry.server_id is None]
