"""What `after` and `on_enter` name in `call.yaml`."""

from dataclasses import replace

from turnstate.journal import call_events as c
from turnstate.machine.spec import Vocabulary
from turnstate.protocols.reply import Usage
from turnstate.run import effects as fx
from turnstate.run.call_guards import CALL_GUARDS, joins_question
from turnstate.run.ledger import as_repeat
from turnstate.run.policy import (
    PolicySnapshot,
    governors,
    own_policy_state,
    policy_for_inner_runs,
    with_screened_notice,
)
from turnstate.run.update import Actions, CallUpdate

ACTIONS = Actions()
action = ACTIONS.add


@action
def run_tool(on: CallUpdate) -> None:
    on.update.effects.append(_delegation(on) if on.plan.delegates(on.call) else fx.RunTool(on.call))


def _delegation(on: CallUpdate) -> fx.Delegate:
    run, limits, used = on.run, on.plan.limits, on.call.usage or Usage()
    tokens = limits.total_tokens and limits.total_tokens - run.spent.tokens + used.total_tokens
    cost = limits.cost and limits.cost - run.spent.cost + (used.cost or 0)
    is_stopping = bool(run.stopping or on.update.stop_trigger)
    parent = policy_for_inner_runs(on.plan, run)
    return fx.Delegate(on.call, tokens, cost, is_stopping, parent)


@action
def ask_hooks(on: CallUpdate) -> None:
    on.update.effects.append(fx.AskHooks(on.call, is_early=joins_question(on)))


@action
def ask_for_quote(on: CallUpdate) -> None:
    on.update.effects.append(fx.AskForQuote(on.call))


@action
def note_quote(on: CallUpdate) -> None:
    on.update.record(c.ConfirmationAsked(on.call.id, on.quote))


@action
def await_key(on: CallUpdate) -> None:
    assert on.key.awaited
    on.update.effects.append(fx.AwaitKey(on.call, on.key.awaited))


@action
def take_receipt(on: CallUpdate) -> None:
    assert on.key.first
    receipt, known = on.key.receipt, PolicySnapshot(on.plan, on.run)
    # The first call may have been made with another `given`.
    if any(known.broken_by_result(x.policy, on.call, receipt.result) for x in governors(on.plan)):
        receipt = replace(receipt, result=None)
    on.update.enter(as_repeat(on.key.first, on.call.idempotency_key, on.run.tasks, on.at))
    on.update.take_call_event(c.KeyTaken(on.call.id, receipt))


@action
def refuse_key(on: CallUpdate) -> None:
    on.update.take_call_event(c.KeyInDoubt(on.call.id, on.key.refusal, on.key.doubt))


@action
def move_task(on: CallUpdate) -> None:
    """Record the moves that the call and its inner run have made."""
    if policy_state := own_policy_state(on.plan, on.run):
        for moved in policy_state.moves_by(on.call.inner_run_id, on.call.idempotency_key):
            screened = with_screened_notice(on.plan, on.run, moved)
            on.update.record(replace(screened, call_id=on.call.id))
        on.update.restate_tasks()


@action
def note_ruling(on: CallUpdate) -> None:
    """Record what the rules said, and the values that they saw."""
    if (ruled := on.ruling).passed or ruled.broken or on.call.broken_rules:
        on.update.record(ruled)


@action
def note_changed_ruling(on: CallUpdate) -> None:
    """Record what the rules say of a call that goes on waiting, if that has changed."""
    call, ruled = on.call, on.ruling
    then, now = (
        [(x.task, x.rule, x.says, x.role, x.within) for x in each]
        for each in (call.broken_rules, ruled.broken)
    )
    if then != now or call.passed_rules != ruled.passed:
        note_ruling(on)


@action
def reconcile(on: CallUpdate) -> None:
    on.update.effects.append(fx.Reconcile(on.call))


@action
def wait(on: CallUpdate) -> None:
    on.update.effects.append(fx.BackOff(on.call.tries, on.call.error or "", call_id=on.call.id))


@action
def interrupt(on: CallUpdate) -> None:
    """Stop a call. A write gets time to finish after a first cancellation, but not a deadline."""
    is_patient = (
        on.call.effect != "read" and on.update.stop_trigger == "cancel" and not on.run.stopping
    )
    grace = on.plan.limits.grace_seconds if is_patient else 0
    on.update.effects.append(fx.Interrupt(on.call, grace))


CALL_VOCABULARY = Vocabulary(
    CALL_GUARDS,
    ACTIONS,
    draws_on={
        "run_tool": "retries",
        "ask_hooks": "verdict",
        "ask_for_quote": "quote",
        "await_key": "key waits",
    },
)
