"""The guards of `call.yaml`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from turnstate.run.call import Call
from turnstate.run.guards import Guards
from turnstate.run.plan import Plan
from turnstate.run.state import Run


@dataclass(slots=True)
class CallFacts:
    plan: Plan
    run: Run
    call: Call


CALL_GUARDS = Guards()
guard, spends = CALL_GUARDS.add, CALL_GUARDS.spending


@guard
def is_invalid(facts: CallFacts) -> bool:
    return facts.call.error is not None


@guard
def needs_approval(facts: CallFacts) -> bool:
    return facts.call.opened.needs_approval


@guard
def is_repeat(facts: CallFacts) -> bool:
    return (facts.call.name, facts.call.opened.key) in facts.run.done_once


def _get_same_values(one: Call, other: Call) -> bool:
    return one.opened.fingerprint is not None and one.opened.fingerprint == other.opened.fingerprint


def _twins(facts: CallFacts) -> Iterator[Call]:
    """The earlier calls of the same response that are the same write."""
    call = facts.call
    for other in takewhile(lambda other: other is not call, facts.run.attempt.calls):
        if (
            call.effect != "read"
            and (other.name == call.name and other.state != "invalid")
            and (other.signature == call.signature or _get_same_values(other, call))
        ):
            yield other


@guard
def has_twin(facts: CallFacts) -> bool:
    return any(_twins(facts))


@guard
def is_duplicate(facts: CallFacts) -> bool:
    """Its twin has had its chance. One that merely came too early for the task has not."""
    return any(twin.state != "forbidden" for twin in _twins(facts))


@guard
def was_approved(facts: CallFacts) -> bool:
    return facts.call.took("approve")


@guard
def has_key(facts: CallFacts) -> bool:
    return facts.call.opened.key is not None


@guard
def task_allows(facts: CallFacts) -> bool:
    task = facts.plan.task
    return (
        task is None or runs_on_server(facts) or task.allows(facts.run.task_state, facts.call.name)
    )


@guard
def runs_on_server(facts: CallFacts) -> bool:
    return facts.call.wire.type == "mcp_approval_request"


@guard
def repeats_errored_write(facts: CallFacts) -> bool:
    return bool(facts.run.errored) and facts.call.signature in facts.run.errored


@guard
def delegates(facts: CallFacts) -> bool:
    return facts.plan.delegates(facts.call)


@guard
def holds_unknown_effect(facts: CallFacts) -> bool:
    return any(blocker.state == "unknown" for blocker in facts.call.blockers)


@guard
def is_due(facts: CallFacts) -> bool:
    return facts.call.is_due


@guard
def only_reads(facts: CallFacts) -> bool:
    return facts.call.effect == "read"


@guard
def is_idempotent(facts: CallFacts) -> bool:
    return facts.call.effect == "idempotent"


@guard
def has_reconciler(facts: CallFacts) -> bool:
    tool = facts.plan.tools.get(facts.call.name)
    return tool is not None and tool.has_reconciler


@spends("retries")
def tries_left(facts: CallFacts) -> bool:
    return facts.call.tries <= facts.plan.limits.retries


@guard
def has_lost_try(facts: CallFacts) -> bool:
    """The tool was started again while the effect of the try before was still open."""
    starts = [step for step in facts.call.path if step.dest == "running"]
    return starts[-1].source == "backing_off" and not only_reads(facts)


@guard
def is_still_running(facts: CallFacts) -> bool:
    return facts.call.is_still_running


@guard
def is_stopping(facts: CallFacts) -> bool:
    return facts.run.stopping is not None
