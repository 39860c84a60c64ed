"""What `after` and `on_enter` name in `call.yaml`."""

from dataclasses import replace

from turnstate.journal import call_events as c
from turnstate.machine.spec import Vocabulary
from turnstate.protocols.reply import Usage
from turnstate.run import effects as fx
from turnstate.run.calls.guards import CALL_GUARDS
from turnstate.run.ledger.entries import as_repeat
from turnstate.run.ledger.standings import governors, own_standing
from turnstate.run.plan import Outside
from turnstate.run.step import CallStep


def run_tool(on: CallStep) -> None:
    on.step.effects.append(_delegation(on) if on.plan.delegates(on.call) else fx.RunTool(on.call))


def _delegation(on: CallStep) -> fx.Delegate:
    run, limits, used = on.run, on.plan.limits, on.call.usage or Usage()
    tokens = limits.total_tokens and limits.total_tokens - run.tokens + used.total_tokens
    cost = limits.cost and limits.cost - run.cost + (used.cost or 0)
    is_stopping = bool(run.stopping or on.step.stop_trigger)
    outside = Outside(
        governors(on.plan), on.plan.hooks.at("before_call", "after_call"), len(run.tasks)
    )
    return fx.Delegate(on.call, fx.Budget(tokens, cost), is_stopping, outside)


def ask_hooks(on: CallStep) -> None:
    on.step.effects.append(fx.AskHooks(on.call))


def await_key(on: CallStep) -> None:
    assert on.key.awaited
    on.step.effects.append(fx.AwaitKey(on.call, on.key.awaited))


def take_receipt(on: CallStep) -> None:
    assert on.key.first
    on.step.enter(as_repeat(on.key.first, on.call.idempotency_key, on.run.tasks, on.at))
    on.step.take_call_event(c.KeyTaken(on.call.id, on.key.receipt))


def refuse_key(on: CallStep) -> None:
    on.step.take_call_event(c.KeyInDoubt(on.call.id, on.key.refusal, on.key.doubt))


def move_task(on: CallStep) -> None:
    """Record the moves that the call and its inner run have made."""
    if standing := own_standing(on.plan, on.run):
        for moved in standing.moves_by(on.call.inner_run_id, on.call.idempotency_key):
            on.step.record(replace(moved, call_id=on.call.id))
        on.step.restate_tasks()


def note_ruling(on: CallStep) -> None:
    """While a call waits, the rules are asked again and again. Only a change is worth a record."""
    call, ruled = on.call, on.ruling
    then, now = (
        [(x.task, x.rule, x.says) for x in each] for each in (call.broken_rules, ruled.broken)
    )
    is_waiting_on = call.state == "awaiting_approval" and (then, call.passed_rules) == (
        now,
        ruled.passed,
    )
    if (ruled.passed or now or then) and not is_waiting_on:
        on.step.record(ruled)


def reconcile(on: CallStep) -> None:
    on.step.effects.append(fx.Reconcile(on.call))


def wait(on: CallStep) -> None:
    on.step.effects.append(fx.BackOff(on.call.tries, on.call.error or "", call_id=on.call.id))


def interrupt(on: CallStep) -> None:
    """A write gets time to finish after the first cancellation, but not past the deadline."""
    is_patient = (
        on.call.effect != "read" and on.step.stop_trigger == "cancel" and not on.run.stopping
    )
    grace = on.plan.limits.grace_seconds if is_patient else 0
    on.step.effects.append(fx.Interrupt(on.call, grace))


CALL_VOCABULARY = Vocabulary(
    CALL_GUARDS,
    {
        action.__name__: action
        for action in (
            *(run_tool, await_key, take_receipt, refuse_key, reconcile),
            *(wait, interrupt, move_task, note_ruling, ask_hooks),
        )
    },
    draws_on={"run_tool": "retries", "ask_hooks": "verdict", "await_key": "key waits"},
)
