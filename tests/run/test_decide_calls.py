"""`decide` on tool calls: their order, what a new owner does, and who is believed."""

from dataclasses import replace

import pytest

from tests.support.by_hand import Hand, declared, wire
from turnstate import Agent
from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.call_events import CallRef
from turnstate.journal.ledger import Content, Entry, Ledger
from turnstate.protocols.reply import function_call
from turnstate.run import events as e

FIRST, SECOND = "n-1", "n-2"
CANCEL = e.Stop("cancel")
INTERRUPTED = c.Interrupted(FIRST)
APPLIED = c.Decision(CallRef((FIRST,)), c.FoundApplied(FIRST, "paid"))
NOT_APPLIED = c.Decision(CallRef((FIRST,)), c.FoundNotApplied(FIRST))
TOOLS = [
    declared("look", "read"),
    declared("peek", "read", approval=True),
    declared("pay"),
    declared("pay_once", once="number"),
    declared("pay_safely", "idempotent"),
    declared("pay_checked", reconcile=lambda: None),
    declared("pay_both", "idempotent", reconcile=lambda: None),
    declared("pay_if_allowed", approval=True),
    Agent("chat:inner").as_tool("clerk"),
]


def asking(*names, **settings):
    return Hand(tools=TOOLS, **settings).ask_for(*names)


@pytest.mark.parametrize(
    ("names", "states"),
    [
        ("pay pay", "running queued"),
        ("look look pay", "running running queued"),
        ("look pay look", "running queued running"),
        ("pay look", "running queued"),
        ("pay peek", "running awaiting_approval"),
        ("pay_if_allowed pay look", "awaiting_approval queued queued"),
        ("absent pay", "invalid running"),
    ],
)
def test_a_write_waits_for_every_call_before_it(names, states):
    assert asking(*names.split()).states == states.split()


def test_no_write_follows_one_in_doubt():
    hand = asking("pay", "pay").tell(INTERRUPTED)
    assert (hand.run.state, hand.states, hand.asked) == (
        "unknown_effect",
        ["unknown", "queued"],
        [],
    )
    assert (hand.resume().states, hand.asked) == (["unknown", "queued"], [])
    assert (hand.resume(APPLIED).states, hand.asked) == (["succeeded", "running"], ["RunTool"])


@pytest.mark.parametrize(("name", "state"), [("look", "queued"), ("peek", "awaiting_approval")])
def test_a_read_that_moves_the_task_keeps_its_place(tmp_path, name, state):
    (task := tmp_path / "task.yaml").write_text(
        f"name: t\ninitial: a\ntools: [{name}]\nstates: {{a: {{}}, b: {{accepting: true}}}}\n"
        f"transitions: [{{source: a, trigger: {name}, dest: b}}]"
    )
    assert asking(name, name, task=task).states[1] == state


def in_state(state):
    name = "pay_safely" if state == "backing_off" else "pay_checked"
    hand = asking(name).tell(*[INTERRUPTED] * (state != "running"))
    assert hand.states == [state]
    return hand


STARTED = pytest.mark.parametrize("state", ["running", "backing_off", "reconciling"])


@pytest.mark.parametrize(
    ("state", "asked"),
    [("running", "Reconcile"), ("backing_off", "BackOff"), ("reconciling", "Reconcile")],
)
def test_a_new_owner_carries_on_what_is_safe(state, asked):
    assert in_state(state).resume().asked == [asked]


@STARTED
def test_a_new_owner_takes_a_persons_word_and_starts_nothing(state):
    hand = in_state(state).resume(APPLIED)
    assert (hand.states, hand.asked) == (["succeeded"], ["Generate"])


@STARTED
def test_a_new_owner_leaves_a_call_whose_thread_lives_elsewhere(state):
    hand = in_state(state).resume(finds_tool_at_work=True)
    assert (hand.run.state, hand.asked) == ("unknown_effect", [])


@STARTED
def test_an_owner_that_came_to_cancel_starts_nothing(state):
    hand = in_state(state).tell(e.Cancel({}))
    assert (hand.run.state, hand.asked) == ("unknown_effect", [])


@STARTED
def test_a_result_that_this_process_still_has_is_taken(state):
    hand = in_state(state).resume(late=[c.Returned(FIRST, "paid")])
    assert (hand.run.calls[FIRST].receipt.result, hand.asked) == ("paid", ["Generate"])


def test_a_reconciler_that_the_new_owner_lacks():
    hand = in_state("reconciling")
    hand.plan = Hand(tools=[declared("pay_checked")]).plan
    assert (hand.resume().states, hand.asked) == (["unknown"], [])


@pytest.mark.parametrize(
    ("name", "asked"), [("pay_safely", "BackOff"), ("pay_checked", "Reconcile")]
)
def test_a_doubt_is_looked_into_once_the_thread_elsewhere_is_gone(name, asked):
    assert asking(name).resume(finds_tool_at_work=True).resume().asked == [asked]


@pytest.mark.parametrize(
    ("finding", "state"),
    [
        (c.FoundApplied(FIRST), "succeeded"),
        (c.FoundNotApplied(FIRST), "running"),
        (c.FoundNotApplied(FIRST, is_still_running=True), "unknown"),
        (c.FoundNothing(FIRST), "unknown"),
    ],
)
def test_whether_a_reconciler_is_believed(finding, state):
    assert in_state("reconciling").tell(finding).states == [state]


@pytest.mark.parametrize(("is_still_running", "state"), [(True, "unknown"), (False, "skipped")])
def test_a_reconciler_that_answers_after_a_stop(is_still_running, state):
    hand = asking("look", "pay_checked", "look").tell(c.Returned(FIRST), c.Interrupted(SECOND))
    hand.tell(CANCEL, c.FoundNotApplied(SECOND, is_still_running))
    assert (hand.states[1], hand.asked) == (state, [])


def test_a_timer_that_a_hand_over_has_overtaken_starts_nothing():
    hand = in_state("backing_off").tell(e.Waited(FIRST), is_leaving=True)
    assert (hand.states, hand.effects, hand.records[-1]) == (["backing_off"], [], r.Released(0))


def test_a_timer_that_a_stop_has_overtaken_starts_nothing():
    hand = in_state("backing_off").tell(CANCEL, e.Waited(FIRST))
    assert (hand.records, hand.effects) == ([r.Ignored("unknown", "waited", FIRST)], [])


@pytest.mark.parametrize(
    ("name", "event", "state"),
    [
        ("pay_safely", c.Errored(FIRST), "unknown"),
        ("pay_safely", c.Declined(FIRST), "unknown"),
        ("pay_both", c.Declined(FIRST), "reconciling"),
    ],
)
def test_a_second_try_cannot_speak_for_the_first(name, event, state):
    assert asking(name).tell(INTERRUPTED, e.Waited(FIRST), event).states == [state]


def test_a_late_refusal_speaks_for_its_own_try_only():
    assert asking("pay").tell(INTERRUPTED, c.Declined(FIRST)).states == ["failed"]
    hand = asking("pay_safely").tell(INTERRUPTED, e.Waited(FIRST), CANCEL, INTERRUPTED)
    assert hand.tell(c.Declined(FIRST)).states == ["unknown"]


def delegating():
    return Hand(tools=TOOLS).tell(
        replace(wire("tool_calls"), calls=[function_call("c", "clerk", {"prompt": "Pay."})])
    )


@pytest.mark.parametrize(
    ("event", "state"), [(c.Declined(FIRST), "failed"), (c.Errored(FIRST), "errored")]
)
def test_an_inner_run_speaks_for_all_its_tries(event, state):
    assert delegating().tell(INTERRUPTED, e.Waited(FIRST), event).states == [state]


def test_an_inner_run_is_taken_up_although_another_calls_thread_lives_elsewhere():
    hand = delegating().resume(finds_tool_at_work=True)
    assert (hand.states, hand.asked) == (["running"], ["Delegate"])


def test_an_inner_run_that_comes_to_wait_during_a_stop_is_stopped():
    inner = asking("pay_if_allowed").run
    hand = delegating().tell(CANCEL, c.InnerWaits(FIRST, waits=inner.waits))
    assert [(type(x).__name__, x.is_stopping) for x in hand.effects] == [("Delegate", True)]


@pytest.mark.parametrize(("trigger", "state"), [("cancel", "cancelled"), ("deadline", "exhausted")])
def test_a_stop_waits_until_a_doubt_is_cleared_up(trigger, state):
    assert asking("pay").tell(INTERRUPTED, e.Stop(trigger)).run.state == "unknown_effect"
    hand = asking("pay", "pay").tell(INTERRUPTED, c.Returned(FIRST), e.Stop(trigger))
    assert (hand.run.state, hand.states) == (state, ["succeeded", "skipped"])


def test_a_call_that_did_not_happen_is_not_started_in_a_stopped_run():
    hand = asking("pay").tell(INTERRUPTED, CANCEL).resume(NOT_APPLIED)
    assert (hand.run.state, hand.states, hand.asked) == ("cancelled", ["skipped"], [])


def test_going_on_without_an_approval_denies_the_call():
    hand = asking("pay_if_allowed", "pay").tell(e.Supersede())
    assert (hand.run.state, hand.states, hand.asked) == ("cancelled", ["denied", "skipped"], [])


def test_a_resume_without_news_changes_nothing():
    hand = asking("pay_if_allowed").resume()
    assert (hand.records, hand.effects) == ([], [])


def test_a_thread_is_at_work_until_a_new_owner_finds_it_gone():
    hand = asking("pay").tell(c.Interrupted(FIRST, is_still_running=True))
    assert hand.resume(finds_tool_at_work=True).run.calls[FIRST].internal.is_still_running
    assert not hand.resume().run.calls[FIRST].internal.is_still_running
    assert hand.states == ["unknown"]


def behind_another_run():
    """Its call has the business key of one that another run has started."""
    hand = Hand(tools=[declared("pay", once="number")])
    started = Entry(
        "x", ("pay",), "write", "started", 0, ("x",), "other", content=Content('{"number": 0}')
    )
    hand.run.ledger = Ledger().with_change(started)
    assert (hand.ask_for("pay").states, hand.asked) == (["claiming"], ["AwaitKey"])
    return hand


@pytest.mark.parametrize(
    ("event", "state"),
    [
        (c.Withheld(FIRST), "skipped"),
        (e.Cancel({}), "skipped"),
        (e.Resume((), {}, False), "claiming"),
    ],
)
def test_a_wait_for_a_key_starts_nothing(event, state):
    hand = behind_another_run().tell(event)
    assert (hand.states, "RunTool" in hand.asked) == ([state], False)


def test_a_wait_for_a_key_ends_if_others_keep_taking_it():
    assert behind_another_run().tell(*[c.KeyClaimed(FIRST)] * 100).states == ["contested"]
