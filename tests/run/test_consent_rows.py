"""Stops, deadlines and crashes while a call is being quoted, or waits for the user's yes."""

from contextlib import suppress
from itertools import count

import pytest

from tests.support.by_hand import Hand, declared
from tests.support.chatting import said
from tests.support.refunds import Refunds, obey
from tests.support.shop import quick
from turnstate import Applied, Context, NotApplied, StoreError, UnknownRun, tool
from turnstate.journal import call_events as c
from turnstate.run import events as e
from turnstate.store.locate import open_store
from turnstate.store.sql import SqlStore
from turnstate.testing import call, say

QUOTE = "Refund 500 cents for A."


def quoting():
    hand = Hand(tools=[declared("pay", confirm=lambda: QUOTE)]).ask_for("pay")
    assert (hand.states, hand.asked) == (["quoting"], ["AskForQuote"])
    return hand


def yes_to(hand, call_id):
    approval = c.Approved(call_id, c.Decider(role="user"))
    return hand.resume(c.Decision(hand.run.calls[call_id].ref, approval))


@pytest.mark.parametrize(
    ("trigger", "ending"), [("cancel", "cancelled"), ("deadline", "exhausted")]
)
def test_a_stop_skips_a_call_that_is_being_quoted(trigger, ending):
    hand = quoting().tell(e.Stop(trigger))
    assert (hand.run.state, hand.states, hand.run.question) == (ending, ["skipped"], None)


def test_a_call_whose_quote_was_cut_off_is_skipped():
    hand = quoting().tell(c.Withheld("n-1"))
    assert (hand.states, hand.run.calls["n-1"].tries) == (["skipped"], 0)


def test_a_new_owner_asks_for_the_quote_again():
    hand = quoting().resume()
    assert (hand.states, hand.asked) == (["quoting"], ["AskForQuote"])
    hand.tell(c.Quoted("n-1", QUOTE))
    assert (hand.run.state, hand.run.calls["n-1"].quote) == ("awaiting_confirmation", QUOTE)


def test_a_new_owner_who_came_to_cancel_asks_for_no_quote():
    hand = quoting().tell(e.Cancel({}))
    assert (hand.run.state, hand.states) == ("cancelled", ["skipped"])
    assert "AskForQuote" not in hand.asked


@pytest.mark.parametrize(
    ("quote", "state"), [(QUOTE, "running"), ("Refund 900 cents for A.", "awaiting_confirmation")]
)
def test_a_yes_outlasts_a_crash_in_the_second_quote_if_that_is_the_same(quote, state):
    hand = yes_to(quoting().tell(c.Quoted("n-1", QUOTE)), "n-1").resume()
    assert hand.states == ["quoting"]
    assert hand.tell(c.Quoted("n-1", quote)).states == [state]


def test_a_deadline_ends_a_run_that_has_just_put_its_question():
    hand = quoting().tell(c.Quoted("n-1", QUOTE), e.Stop("deadline"))
    assert (hand.run.state, hand.states) == ("exhausted", ["skipped"])


def test_a_call_that_ends_the_run_overtakes_one_that_still_waits_for_its_yes():
    tools = [declared("close", confirm=True, ends=True), declared("pay", confirm=True)]
    hand = yes_to(Hand(tools=tools).ask_for("close", "pay"), "n-1")
    assert hand.states == ["running", "awaiting_confirmation"]
    assert hand.tell(c.Returned("n-1", "closed")).states == ["succeeded", "skipped"]


@pytest.mark.parametrize("facts", ["{}", "{score: {from: check}}"])
def test_a_read_waits_for_its_yes_behind_a_write(tmp_path, facts):
    (task := tmp_path / "task.yaml").write_text(f"name: t\nungoverned: [pay]\nfacts: {facts}")
    tools = [declared("pay", confirm=True), declared("check", "read", confirm=True)]
    hand = yes_to(Hand(tools=tools, task=task).ask_for("pay", "check"), "n-1")
    assert hand.states == ["running", "awaiting_confirmation"]
    hand.tell(c.Returned("n-1", "paid"))
    assert hand.run.state == "awaiting_confirmation"
    assert yes_to(hand, "n-2").states == ["succeeded", "running"]


def test_the_user_is_no_longer_asked_about_a_call_that_an_earlier_one_has_ruled_out(tmp_path):
    (task := tmp_path / "task.yaml").write_text(
        "name: t\n"
        "facts: {paid: {from: pay, key: args.number}}\n"
        "rules: {once: {tools: [pay], require: size(paid) == 0}}"
    )
    hand = Hand(tools=[declared("pay", confirm=True)], task=task).ask_for("pay", "pay")
    assert hand.states == ["awaiting_confirmation"] * 2
    yes_to(hand, "n-1").tell(c.Returned("n-1", "paid"))
    assert hand.states == ["succeeded", "forbidden"]


async def test_a_cancel_ends_the_inner_run_that_has_asked(ollama, chat, store):
    shop = Refunds(chat, name="clerk")
    ollama.play([call("clerk", prompt="refund A"), say("Nothing is open.")])
    agent = ollama.agent(store=store, tools=[shop.agent.as_tool()])
    asked = await agent.run("Refund it.", conversation="c")
    assert asked.state == "awaiting_confirmation"
    await agent.cancel(asked.run_id)
    assert [x.state for x in await agent.runs.find()] == ["cancelled"] * 2
    assert ((await agent.run("yes", conversation="c")).reply, shop.paid) == ("Nothing is open.", [])


class DyingStore(SqlStore):
    """Its process dies at a chosen write. With `lands`, that write is still stored."""

    def __init__(self, source, writes_left, lands):
        super().__init__(open_store(source)._make_database)
        self.writes_left = writes_left
        database = self._process.database
        transact = database.run

        def run(*arguments, writes=True, **options):
            was_alive = self.writes_left >= 0
            self.writes_left -= writes
            if self.writes_left >= 0:
                return transact(*arguments, writes=writes, **options)
            if lands and was_alive:
                transact(*arguments, writes=writes, **options)
            raise StoreError("The process is dead.")

        database.run = run


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("is_sent_again", [False, True])
async def test_a_crash_anywhere_in_a_yes_pays_once_and_loses_no_yes(
    ollama, durable, lands, is_sent_again
):
    paid, fates = [], set()

    def reconcile(ctx: Context[None]):
        return Applied("refunded") if ctx.conversation_id in paid else NotApplied()

    @tool(confirm=lambda: QUOTE, reconcile=reconcile)
    async def issue_refund(ctx: Context[None], order_id: str):
        paid.append(ctx.conversation_id)
        return "refunded"

    ollama.play(obey)
    agent = ollama.agent(store=durable, tools=[issue_refund], limits=quick(lease_seconds=0.1))
    for survived in count():
        name, yes = f"c{survived}", f"yes-{survived}"
        await agent.run("refund A", conversation=name)
        dying = DyingStore(durable, survived, lands)
        with suppress(StoreError):
            await agent.with_(store=dying).run("yes", conversation=name, run_id=yes)
        is_accepted = False
        with suppress(UnknownRun):
            is_accepted = bool((await agent.runs.get(yes)).state)
        fates.add((is_accepted, name in paid))

        if is_sent_again:
            assert (await agent.run("yes", conversation=name, run_id=yes)).ok
        assert (await agent.run("hello", conversation=name)).reply == "Re: hello"

        times = int(is_accepted or is_sent_again)
        texts = said((await agent.conversations.get(name)).messages)
        assert (paid.count(name), texts.count("yes")) == (times, times), survived
        dying._process.renewer.unreleased.clear()  # Or its thread would go on trying.
        if dying.writes_left >= 0:
            break
    assert {(True, False), (True, True)} <= fates
