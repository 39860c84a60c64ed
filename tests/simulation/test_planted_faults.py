"""The judge notices a fault that is planted in each feature, and its seed replays the failure."""

from dataclasses import replace
from itertools import count, islice
from random import Random

import pytest

from devtools.simulation.choices import setup_from
from devtools.simulation.schedule import play
from turnstate.conversation.transcript import CallResults, ModelTurn
from turnstate.conversation.view import Renderer
from turnstate.driver import arguments, confirming, creation, effects, loop, results
from turnstate.driver.owner import Owner
from turnstate.journal import call_events as c
from turnstate.journal.ledger import Ledger
from turnstate.journal.task_records import Ruled
from turnstate.protocols.receiver import Receiver
from turnstate.run import call as calls
from turnstate.run import call_guards, folding, policy, resuming, update
from turnstate.run.call import Call
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store.line import Line
from turnstate.store.memory.store import MemoryStore
from turnstate.store.statements import ledgers
from turnstate.task import keys
from turnstate.task.keys import BusinessKey, KeyRuling
from turnstate.task.policy import PolicyView
from turnstate.tools import hooks
from turnstate.tools.runner import ToolRunner

MOST_SCHEDULES = 1200
PLANTED = []


def planted(promise, *tools, where=lambda setup: True):
    """It is looked for among the schedules that have those tools, and few others."""

    def suits(setup):
        return {*tools} <= {*setup.tools} and len(setup.tools) <= len(tools) + 1 and where(setup)

    def add(plant):
        PLANTED.append(pytest.param(plant, promise, suits, id=plant.__name__))

    return add


@pytest.fixture
def wrap(monkeypatch):
    """Replace a function by one that is given the real one first."""

    def wrap(owner, name, wrapper):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: wrapper(real, *given, **named))

    return wrap


def is_quiet(setup):
    """Little comes between two refunds of an order but the policy."""
    return setup.tools == ["refund"] and not setup.model_trouble and "lax" not in setup.policies


async def giving(value):
    return value


@planted("rule", "refund")
def rules_are_not_asked(wrap):
    wrap(PolicyView, "judge", lambda real, _, call, dialogue: Ruled(call.call_id, call.at))


@planted("rule", "refund", "clerk")
def inner_agents_are_free_of_the_outer_rules(wrap):
    wrap(policy, "governors", lambda real, plan: [] if plan.parent_policy.depth else real(plan))


@planted("rule", "refund", "transfer_to_billing")
def a_handoff_sheds_the_rules(wrap):
    wrap(policy, "governors", lambda real, plan: [] if plan.active_agent else real(plan))


@planted("denial", "ship")
def a_denial_approves(wrap):
    wrap(arguments, "_denial", lambda real, why, call_id: c.Approved(call_id))


@planted("approval", "ship")
def an_edit_approves_the_old_arguments(wrap):
    wrap(arguments, "_edit", lambda real, edited, call_id: c.Approved(call_id))


@planted("once", "ship", where=lambda x: x.is_durable and "clerk" in x.tools)
def every_business_key_is_free(wrap):
    wrap(BusinessKey, "ruling", lambda real, *_: KeyRuling())


@planted(
    "once",
    "refund",
    where=lambda x: is_quiet(x) and x.is_durable and "branch" in x.actions[:4],
)
def a_branch_does_not_notice_that_the_ledger_has_moved(wrap):
    def post(real, execute, posting):
        changes = [replace(x, claims=None) for x in posting.changes]
        ledgers.add_all(execute, posting.conversation, changes)

    wrap(ledgers, "post", post)


@planted("once", "refund", where=lambda x: is_quiet(x) and "delete" in x.actions[:3])
def a_deleted_run_takes_its_writes_along(wrap):
    wrap(Ledger, "left_of", lambda real, *given: [replace(x, status="void") for x in real(*given)])


@planted("once", "refund", where=lambda x: is_quiet(x) and x.tool_trouble > 0.2)
def a_write_that_errored_had_no_effect(wrap):
    wrap(update, "status_of", lambda real, *given: real(*given).replace("errored", "void"))


@planted("once", "ship", where=lambda x: x.build.ships_once_in_store and len(x.conversations) > 1)
def a_key_for_the_store_holds_in_one_conversation(wrap):
    wrap(BusinessKey, "ruling", lambda real, *given: replace(real(*given), claims=None))


@planted("once", "ship")
def another_spelling_is_a_new_key(wrap):
    wrap(keys, "_loosely", lambda real, key: key)


@planted("edit", "note", where=lambda x: "redo" in x.actions)
def any_run_can_be_replaced(wrap):
    wrap(creation, "require_redoable", lambda real, *_: None)


@planted("server", where=lambda x: x.has_server_tools)
def a_server_s_write_needs_no_result(wrap):
    wrap(Run, "unknown_server_writes", lambda real, run: {})


@planted("receipt", "export")
def an_error_from_outside_earns_a_receipt(wrap):
    wrap(arguments, "_delivery", lambda real, result, call_id: real({}, call_id))


@planted("stuck", "export")
def an_early_result_is_dropped(wrap):
    wrap(results, "post", lambda real, *_: giving(None))


@planted("receipt", where=lambda x: x.build.owes_refund)
def checks_are_not_asked(wrap):
    async def check_answer(real, *given):
        return replace(await real(*given), problems=[])

    wrap(effects, "check_answer", check_answer)


@planted("message", where=lambda x: "send" in x.actions)
def the_inbox_is_not_read(wrap):
    wrap(loop, "_messages_for", lambda real, run, inbox: [])


@planted("request", "refund", where=lambda x: x.build.compacts)
def compaction_drops_results_and_keeps_their_calls(wrap):
    def told(real, lens, entry):
        return (pair for pair in real(lens, entry) if pair[0].id not in lens.shown_of)

    wrap(Renderer, "results_of", told)


@planted("request", "note", where=lambda x: x.model_trouble > 0.1)
def a_fallback_is_not_shown_the_results(wrap):
    def items(real, lens, entry):
        return [] if lens.origin.rank and isinstance(entry, CallResults) else real(lens, entry)

    wrap(Renderer, "items", items)


@planted("history", where=lambda x: not x.build.compacts)
def the_first_of_several_runs_is_forgotten(wrap):
    def since_summary(real, run):
        runs = list(real(run))
        return runs[:-1] if len(runs) > 2 else runs

    wrap(Run, "since_summary", since_summary)


@planted("history", where=lambda x: "branch" in x.actions)
def earlier_answers_are_not_shown(wrap):
    def items(real, lens, entry):
        return [] if isinstance(entry, ModelTurn) and not entry.reply.calls else real(lens, entry)

    wrap(Renderer, "items", items)


@planted("hook", "refund", where=lambda x: x.build.has_hooks)
def results_are_not_screened(wrap):
    wrap(hooks, "brings_content", lambda real, event: False)


@planted("stop", "note", where=lambda x: "cancel" in x.actions)
def a_cancel_only_looks(wrap):
    async def cancel(real, owner, run_id):
        return fold(await owner._store.read(run_id))

    wrap(Owner, "cancel", cancel)


@planted(
    "message",
    where=lambda x: "erase" in x.actions and not x.is_durable and len(x.conversations) > 1,
)
def erasing_takes_other_conversations_along(wrap):
    async def delete_conversation(real, store, name, **options):
        left = await real(store, name, **options)
        store._conversations.clear()
        store._entries.clear()
        return left

    wrap(MemoryStore, "delete_conversation", delete_conversation)


@planted("twice", "refund", where=lambda x: x.tool_trouble > 0.2)
def a_lost_write_is_taken_for_one_that_did_not_happen(wrap):
    wrap(
        ToolRunner,
        "reconcile",
        lambda real, _, tool, call, *rest: giving(c.FoundNotApplied(call.id)),
    )


@planted("twice", "close", where=lambda x: x.faults == ["crash"] and x.fault_rate > 0.03)
def a_new_owner_starts_a_write_again(wrap):
    def catch_up(real, step, news):
        real(step, news)
        for call in [x for x in step.run.unended.values() if x.state == "unknown"]:
            step.take_call_event(c.FoundNotApplied(call.id))

    wrap(resuming, "_catch_up", catch_up)


@planted("cut", "note", where=lambda x: x.model_trouble > 0.1 and x.build.protocol == "ollama")
def a_lost_stream_passes_for_a_whole_one(wrap):
    def reply(real, receiver, *cause):
        receiver.feed(b'{"message": {"content": ""}, "done": true, "done_reason": "stop"}\n')
        return real(receiver, *cause)

    wrap(Receiver, "reply", reply)


def asks_always(setup):
    return "lax" not in setup.policies and not {"erase", "delete"} & {*setup.actions}


def only_books(setup):
    """A booking's many steps are not cut short."""
    is_smooth = not (setup.model_trouble or setup.is_durable or setup.build.is_hurried)
    return asks_always(setup) and setup.tools == ["book"] and is_smooth


def calls_quote_function(setup):
    return asks_always(setup) and "renamed" not in setup.policies


@planted("yes", "book", where=asks_always)
def nobody_is_asked(wrap):
    wrap(call_guards, "needs_consent", lambda real, facts: False)


@planted("yes", "book", "clerk", where=asks_always)
def an_inner_agent_does_not_ask(wrap):
    def needs_consent(real, facts):
        return real(facts) and not facts.run.start.parent

    wrap(call_guards, "needs_consent", needs_consent)


@planted("yes", "book", "transfer_to_billing", where=asks_always)
def nobody_is_asked_after_a_handoff(wrap):
    def needs_consent(real, facts):
        return real(facts) and not facts.plan.active_agent

    wrap(call_guards, "needs_consent", needs_consent)


@planted("yes", "book", where=asks_always)
def any_answer_is_a_yes(wrap):
    wrap(confirming, "is_yes", lambda real, *_: giving(True))


@planted("yes", "book", where=asks_always)
def a_yes_from_before_the_question_counts(wrap):
    def look(real, line, message, *rest):
        front = fold(line.journal(line.activities().line[0].run_id))
        if front.question and not message.start.answers:
            message.start = replace(message.start, answers=front.question.question)
        return real(line, message, *rest)

    wrap(Line, "look", look)


@planted("yes", "book", where=calls_quote_function)
def a_yes_holds_for_a_quote_that_has_changed(wrap):
    def apply_event(real, call, event):
        real(call, event)
        if isinstance(event, c.Quoted) and call.internal.confirmed:
            call.internal = call.internal._replace(confirmed=event.text)

    wrap(folding, "apply_event", apply_event)


@planted("yes", "book", where=lambda x: only_books(x) and calls_quote_function(x))
def a_stale_button_confirms_the_new_quote(wrap):
    def is_new(real, run, decision):
        if decision.role == "user" and (call := run.calls.get(decision.ref.path[0])):
            decision = replace(decision, ref=call.ref)
        return real(run, decision)

    wrap(resuming, "_is_new", is_new)


@planted("quote", "book", where=calls_quote_function)
def the_quote_is_not_worked_out_again(wrap):
    def quote(real, tool, call, context):
        said = call.internal.quoted
        return giving(c.Quoted(call.id, said)) if said else real(tool, call, context)

    wrap(hooks, "ask_for_quote", quote)


@planted("one yes", "book", where=lambda x: x.tool_trouble > 0.2)
def a_yes_pays_for_a_second_try_after_one_that_landed(wrap):
    wrap(
        ToolRunner,
        "reconcile",
        lambda real, _, tool, call, *rest: giving(c.FoundNotApplied(call.id)),
    )


@planted("one yes", "book", where=calls_quote_function)
def a_yes_also_answers_the_next_question(wrap):
    async def confirm(real, owner, run_id, yes):
        run = await real(owner, run_id, yes)
        if run.state != "awaiting_confirmation":
            return run
        owner._yes = replace(yes, answers=run.question.question)
        return await owner.resume(run_id, confirming.confirmations(run, yes))

    wrap(Owner, "confirm", confirm)


@planted("role", "book", where=asks_always)
def one_role_stands_for_all(wrap):
    wrap(
        Call, "unapproved", lambda real, call, rules: [] if call.is_approved else real(call, rules)
    )


@planted("role", "book", where=only_books)
def an_approval_outlasts_an_edit(wrap):
    def change_arguments(real, call, *given):
        before = call.is_approved, call.internal.approved_rules
        real(call, *given)
        call.is_approved = before[0]
        call.internal = call.internal._replace(approved_rules=before[1])

    wrap(calls, "_change_arguments", change_arguments)


@planted("role", "book", where=only_books)
def an_approval_is_never_late(wrap):
    wrap(resuming, "expiries", lambda real, run, now: {})


@pytest.mark.parametrize(("plant", "promise", "suits"), PLANTED)
def test_the_judge_notices_that(wrap, monkeypatch, plant, promise, suits):
    plant(wrap)
    seeds = islice((x for x in count() if suits(setup_from(Random(x)))), MOST_SCHEDULES)
    failures = (x for x in map(play, seeds) if any(y.startswith(promise) for y in x.complaints))
    assert (failure := next(failures, None)), "No schedule showed it."
    assert f"--replay {failure.seed}" in failure.verdict
    assert play(failure.seed).trace == failure.trace
    monkeypatch.undo()
    assert not play(failure.seed).complaints
