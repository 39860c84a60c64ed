"""The guards of `call.yaml`."""

from collections.abc import Iterator
from itertools import takewhile

from turnstate.journal.task_records import BrokenRule
from turnstate.machine.spec import USER, Guards
from turnstate.run.call import Call
from turnstate.run.update import CallFacts
from turnstate.task.keys import has_errored

_MOST_KEY_WAITS = 100

CALL_GUARDS = Guards()
guard, spends = CALL_GUARDS.add, CALL_GUARDS.spending


@guard
def is_invalid(facts: CallFacts) -> bool:
    return facts.call.error is not None


@guard
def needs_approval(facts: CallFacts) -> bool:
    """Whether the tool's declaration or a rule wants the call approved."""
    call, plan = facts.call, facts.plan
    if call.spec.needs_approval:
        return True
    tool = plan.tools[call.name] if plan.asks_with_context(call.name) else None
    if tool and tool.needs_approval_now(call, facts.run, plan, facts.deps):
        return True
    return any(broken.role != USER for broken in _asking_rules(facts))


def _asking_rules(facts: CallFacts) -> list[BrokenRule]:
    """Return the broken rules that a person can overrule. Few tools have any, so ask that first."""
    plan = facts.plan
    if not (plan.policies and any(x.asks_approval for x in plan.rules_on(facts.call.name, "call"))):
        return []
    return [broken for broken in facts.ruling.broken if broken.asks_approval]


@guard
def needs_consent(facts: CallFacts) -> bool:
    """Whether the tool's declaration, a file or a rule wants the user's yes."""
    plan, call = facts.plan, facts.call
    is_wanted = plan.confirms(call.name) or any(x.role == USER for x in _asking_rules(facts))
    return is_wanted and plan.handler(call.wire) is not None


@guard
def lacks_consent(facts: CallFacts) -> bool:
    """Whether it needs the user's yes, and has none to the quote that holds now."""
    return needs_consent(facts) and facts.call.internal.confirmed != facts.quote


@spends("quote")
def awaits_quote(facts: CallFacts) -> bool:
    """Whether its tool has a `confirm` function, which has not answered at this very moment."""
    latest = facts.call.path[-1]
    return quote_may_change(facts) and (latest.trigger, latest.at) != ("quoted", facts.at)


@guard
def quote_may_change(facts: CallFacts) -> bool:
    """Whether its tool has a `confirm` function, so that a later try may cost something else."""
    tool = facts.plan.tools.get(facts.call.name)
    return tool is not None and callable(tool.confirm)


@guard
def joins_question(facts: CallFacts) -> bool:
    """Whether the user is about to be asked about an earlier call, and can be about this too."""
    call, first = facts.call, next(iter(facts.run.unended.values()), facts.call)
    if first is call or not any(wait.state == "awaiting_confirmation" for wait in first.waits):
        return False
    if call.internal.confirmed is not None or not needs_consent(facts) or is_stopping(facts):
        return False
    is_void = has_twin(facts) or is_repeat(facts) or key_is_contested(facts)
    return task_allows(facts) and not is_void


@guard
def others_must_agree(facts: CallFacts) -> bool:
    return bool(facts.call.needs)


@spends("verdict")
def awaits_hooks(facts: CallFacts) -> bool:
    """Whether the hooks have yet to pass it. What they said ahead of its turn lasts until then."""
    internal = facts.call.internal
    is_stale = internal.unscreened is not None and not joins_question(facts)
    return (is_stale or not internal.is_screened) and bool(facts.plan.hooks.at("before_call"))


@guard
def breaks_a_rule(facts: CallFacts) -> bool:
    """Whether the call is forbidden for its arguments, and not only for a machine's state."""
    return any(x.rule or x.saw.keys() != {"state"} for x in facts.ruling.forbidding)


@guard
def was_overtaken_by_ending(facts: CallFacts) -> bool:
    return facts.run.ending_call is not None


@guard
def is_repeat(facts: CallFacts) -> bool:
    return facts.key.first is not None


def _get_same_values(one: Call, other: Call) -> bool:
    first, second = (x.internal.first_signature or x.signature for x in (one, other))
    if one.signature == other.signature or first == second:
        return True
    return one.spec.fingerprint is not None and one.spec.fingerprint == other.spec.fingerprint


def _twins(facts: CallFacts) -> Iterator[Call]:
    """Yield the earlier calls of the same response that are the same write."""
    call = facts.call
    for other in takewhile(lambda other: other is not call, facts.run.attempt.calls):
        is_same_tool = other.name == call.name and other.state != "invalid"
        if call.effect != "read" and is_same_tool and _get_same_values(other, call):
            yield other


@guard
def has_twin(facts: CallFacts) -> bool:
    return any(_twins(facts))


@guard
def is_duplicate(facts: CallFacts) -> bool:
    """Whether a twin has had its chance. One that merely came too early for the task has not."""
    return any(twin.state not in ("forbidden", "blocked") for twin in _twins(facts))


@guard
def was_approved(facts: CallFacts) -> bool:
    """Whether the call was approved with every rule that it breaks now, in that rule's role."""
    return facts.call.is_approved and not facts.call.unapproved(facts.ruling.broken)


@guard
def verdict_is_final(facts: CallFacts) -> bool:
    """Whether no call before it can still change what the task files know."""
    plan = facts.plan
    ahead = takewhile(lambda other: other is not facts.call, facts.run.unended.values())
    return not any(x.name in plan.informing_tools or plan.delegates(x) for x in ahead)


@guard
def key_is_busy(facts: CallFacts) -> bool:
    return facts.key.awaited is not None


@spends("key waits")
def may_wait_for_key(facts: CallFacts) -> bool:
    """Whether the call may wait again. Between two waits, yet another call may take the key."""
    return sum(step.dest == "claiming" for step in facts.call.path) < _MOST_KEY_WAITS


@guard
def key_is_contested(facts: CallFacts) -> bool:
    return facts.key.refusal is not None


@guard
def task_allows(facts: CallFacts) -> bool:
    return not facts.ruling.forbidding


@guard
def runs_on_server(facts: CallFacts) -> bool:
    return facts.plan.protocol.runs_on_server(facts.call.wire)


@guard
def repeats_errored_write(facts: CallFacts) -> bool:
    return facts.call.effect == "write" and has_errored(facts.run.ledger, facts.entry)


@guard
def delegates(facts: CallFacts) -> bool:
    return facts.plan.delegates(facts.call)


@guard
def holds_unknown_effect(facts: CallFacts) -> bool:
    return any(wait.state == "unknown" for wait in facts.call.internal.inner_waits or ())


@guard
def is_due(facts: CallFacts) -> bool:
    return facts.call.internal.is_due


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
    call = facts.call
    return call.tries - call.internal.released_tries <= facts.plan.limits.retries


@guard
def owner_is_leaving(facts: CallFacts) -> bool:
    return facts.is_leaving


@guard
def has_lost_try(facts: CallFacts) -> bool:
    """Whether the tool was started again while the effect of the try before was still open."""
    starts = [step for step in facts.call.path if step.dest == "running"]
    return starts[-1].source == "backing_off" and not only_reads(facts)


@guard
def was_started_again(facts: CallFacts) -> bool:
    return facts.call.tries > 1


@guard
def is_still_running(facts: CallFacts) -> bool:
    return facts.call.internal.is_still_running


@guard
def is_stopping(facts: CallFacts) -> bool:
    return facts.run.stopping is not None


@guard
def earlier_calls_ended(facts: CallFacts) -> bool:
    """Whether every call that the model put before it has reached a final state."""
    return next(iter(facts.run.unended.values()), facts.call) is facts.call


@guard
def joins_deferred_calls(facts: CallFacts) -> bool:
    """Whether every unended call before it is to the same tool, and waits for its result."""
    call = facts.call
    ahead = takewhile(lambda other: other is not call, facts.run.unended.values())
    is_judged_alone = not (facts.plan.asks_with_context(call.name) or moves_task(facts))
    return is_judged_alone and all(
        (x.name, x.state) == (call.name, "awaiting_result") for x in ahead
    )


@guard
def write_must_wait(facts: CallFacts) -> bool:
    """Whether the call may write, and a call before it is still open.

    Calls of one tool whose results come from outside may wait side by side.
    """
    if only_reads(facts):
        return False
    return not (earlier_calls_ended(facts) or joins_deferred_calls(facts))


@guard
def moves_task(facts: CallFacts) -> bool:
    return facts.call.name in facts.plan.informing_tools


@guard
def reads_may_start(facts: CallFacts) -> bool:
    """Whether the reads of a turn may start.

    They go together, as soon as the first may. With a task machine, none overtakes a call that may
    move the task or write, so that each is judged in its proper state.
    """
    plan, run = facts.plan, facts.run
    if plan.policies or plan.informing_tools:
        ahead = takewhile(lambda other: other is not facts.call, run.unended.values())
        return all(
            other.effect == "read" and other.name not in plan.informing_tools for other in ahead
        )
    return all(other.has_ended for other in takewhile(lambda x: x.effect != "read", run.due))


@guard
def came_to_stop(facts: CallFacts) -> bool:
    return facts.takeover.came_to_stop


@guard
def has_verdict(facts: CallFacts) -> bool:
    """Whether the new owner brings a person's word on what became of the call."""
    return facts.call.id in facts.takeover.decided


@guard
def is_at_work_elsewhere(facts: CallFacts) -> bool:
    """Whether an earlier owner's thread may still be inside the tool.

    The journal may not know of the thread: its owner can have lost the store, or the run.
    """
    call, takeover = facts.call, facts.takeover
    return (
        takeover.finds_tool_at_work and call.may_have_written and call.id not in takeover.known_here
    )
