"""One run at a time, in order: `conversation=` and `if_busy=`."""

import asyncio
import threading
from contextlib import aclosing, suppress

import pytest

from tests.support.chatting import Desk, obey, said, until
from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import quick, states, unmended
from turnstate import (
    Applied,
    ConversationBlocked,
    RunBusy,
    StoreError,
    UnknownConversation,
    UnknownRun,
    UsageError,
    receipt,
    report,
)
from turnstate.driver.owner import Owner
from turnstate.journal.records import Stopping
from turnstate.testing import pause, say


@pytest.fixture
def desk(chat, store):
    return Desk(chat, store)


async def test_each_message_is_sent_all_that_came_before(model, store):
    desk = Desk(model, store)
    first, second = [await desk.send(text) for text in ("a", "b")]
    assert (second.reply, second.conversation_id) == ("Re: b", "c")
    assert model.requests[1].history[:2] == first.history
    assert second.history == (await desk.agent.runs.get(second.run_id)).history
    assert (await desk.agent.run("x", conversation="other")).history[2:] == []


async def test_messages_sent_at_once_keep_their_order(desk):
    texts = [f"m{number}" for number in range(12)]
    outcomes = await asyncio.gather(*map(desk.send, texts))
    assert [outcome.reply for outcome in outcomes] == [f"Re: {text}" for text in texts]
    assert await desk.said() == [line for text in texts for line in (text, f"Re: {text}")]
    assert [run.prompt for run in await desk.agent.runs.find(conversation="c")] == texts[::-1]


async def test_a_queued_run_is_prepared_when_its_turn_comes(chat):
    now = ["early"]
    desk = Desk(chat, instructions=lambda _: now[0])
    first, second = await desk.held(), await desk.queued("b")
    assert await desk.said() == ["hold", "b"]
    now[0] = "late"
    desk.may_go_on.set()
    await first
    assert states(await second)[:2] == ["queued", "ready"]
    assert chat.requests[-1].history[0]["content"] == "late"
    assert states(await desk.send("c"))[0] == "generating"


async def test_time_counts_from_a_runs_turn(chat, store):
    async def never(deps):
        await asyncio.Event().wait()

    desk = Desk(chat, store)
    slow = chat.agent(store=store, instructions=never, limits=quick(seconds=0.01))
    await desk.held()
    waiting = asyncio.create_task(slow.run("b", conversation="c"))
    await asyncio.sleep(0.1)
    assert not waiting.done()
    desk.may_go_on.set()
    assert states(await waiting) == ["queued", "exhausted"]


async def test_a_double_click_is_answered_once(desk):
    first, again = await desk.held(run_id="m1"), desk.send("hold", run_id="m1", if_busy="reject")
    twins = [desk.send("b", run_id="m2") for _ in range(3)]
    desk.may_go_on.set()
    assert (await first).to_dict() == (await again).to_dict()
    assert [outcome.reply for outcome in await asyncio.gather(*twins)] == ["Re: b"] * 3
    assert (await desk.send("hold", run_id="m1", if_busy="replace")).ok
    assert await desk.said() == ["hold", "Re: hold", "b", "Re: b"]


@pytest.mark.parametrize("conversation", ["other", None])
async def test_a_run_id_gives_nothing_of_another_conversation_away(desk, conversation):
    await desk.send("a", run_id="m1")
    with pytest.raises(UsageError, match="another conversation"):
        await desk.agent.run("a", run_id="m1", conversation=conversation)


@pytest.mark.parametrize("if_busy", ["wait", "reject"])
async def test_a_message_leaves_an_approval_alone(desk, if_busy):
    waiting = await desk.send("pay")
    with pytest.raises(RunBusy, match="decision"):
        await desk.send("Any news?", if_busy=if_busy)
    assert (await desk.agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok
    assert (desk.paid, await desk.said()) == (["pay"], ["pay", "Re: pay"])


@pytest.mark.parametrize("if_busy", ["wait", "reject", "replace"])
async def test_no_message_gets_round_an_unknown_effect(desk, if_busy):
    doubt = await desk.send("break")
    with pytest.raises(RunBusy, match="Settle"):
        await desk.send("b", if_busy=if_busy)
    assert (await desk.agent.resume(doubt.run_id, settle={doubt.waiting[0].id: Applied()})).ok


async def test_a_message_that_is_turned_away_in_the_line_can_be_sent_again(desk):
    await desk.held()
    paying, news = await desk.queued("pay"), await desk.queued("news", run_id="n")
    desk.may_go_on.set()
    with pytest.raises(RunBusy):
        await news
    waiting = await paying
    await desk.agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    await desk.send("news", run_id="n")
    assert (await desk.said())[2:] == ["pay", "Re: pay", "news", "Re: news"]


async def test_a_detached_message_outlasts_an_approval(desk):
    await desk.held()
    paying = await desk.queued("pay")
    async with aclosing(
        desk.agent.stream("news", conversation="c", run_id="n", detach=True)
    ) as events:
        assert (await anext(events)).dest == "queued"
    desk.may_go_on.set()
    waiting = await paying
    assert (await desk.agent.conversations.find())[0].state == "awaiting_approval"
    await desk.agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    outcome = [event async for event in desk.agent.attach("n")][-1]
    assert said(outcome.transcript)[2:] == ["pay", "Re: pay", "news", "Re: news"]


async def test_a_message_whose_instructions_raise_does_not_stay(chat, store):
    desk = Desk(chat, store, instructions=lambda user: user.title())
    await desk.send("a", deps="ann")
    with pytest.raises(AttributeError):
        await desk.send("b")
    assert await desk.said() == ["a", "Re: a"]


async def test_reject(desk):
    first = await desk.held()
    with pytest.raises(RunBusy, match="busy with"):
        await desk.send("b", if_busy="reject")
    desk.may_go_on.set()
    await first
    assert said((await desk.send("b", if_busy="reject")).transcript) == [
        "hold",
        "Re: hold",
        "b",
        "Re: b",
    ]


async def test_replace_cancels_all_that_is_ahead_and_keeps_its_words(desk):
    ahead = [await desk.held(), await desk.queued("b"), await desk.queued("c")]
    outcome = await desk.send("d", if_busy="replace")
    assert [(await task).state for task in ahead] == ["cancelled"] * 3
    assert said(outcome.transcript) == await desk.said() == ["hold", "b", "c", "d", "Re: d"]
    assert outcome.history[:-1] == unmended(desk.model.requests[-1].history)


async def test_replace_denies_an_approval_unless_it_is_another_agents(desk, store):
    waiting = await desk.send("pay")
    with pytest.raises(UsageError, match="belongs to"):
        await desk.model.agent(store=store, name="faq").run(
            "b", conversation="c", if_busy="replace"
        )
    assert (await desk.send("b", if_busy="replace")).ok
    closed = await desk.agent.runs.get(waiting.run_id)
    assert (closed.state, closed.calls[0].state, desk.paid) == ("cancelled", "denied", [])
    assert await desk.said() == ["pay", "b", "Re: b"]


async def test_cancelling_a_queued_message_leaves_the_others_be(desk):
    first, second, third = (
        await desk.held(),
        await desk.queued("b", run_id="b"),
        await desk.queued("c"),
    )
    assert (await desk.agent.cancel("b")).state == (await second).state == "cancelled"
    with pytest.raises(RunBusy):
        await desk.agent.run("x", after="b")
    desk.may_go_on.set()
    assert (await first).ok
    assert said((await third).transcript) == ["hold", "Re: hold", "b", "c", "Re: c"]
    assert said((await desk.agent.run(after="b")).transcript) == ["hold", "Re: hold", "b", "Re: b"]


async def test_steering_reaches_the_next_request(model, store):
    desk = Desk(model, store)
    first = await desk.held()
    steering = [await desk.queued(text, if_busy="steer", run_id=text) for text in ("b", "c")]
    desk.may_go_on.set()
    outcome = await first
    assert (outcome.reply, len(model.requests)) == ("Re: c", 2)
    for same in (*steering, desk.send("b", if_busy="steer", run_id="b"), desk.agent.runs.get("b")):
        assert (await same).to_dict() == outcome.to_dict()
    with pytest.raises(UsageError, match="another prompt"):
        await desk.send("x", run_id="b")
    assert [run.run_id for run in await desk.agent.runs.find()] == [outcome.run_id]
    assert said((await desk.send("d")).transcript) == ["hold", "b", "c", "Re: c", "d", "Re: d"]


async def test_steering_is_left_with_a_run_that_waits(desk):
    waiting = await desk.send("pay")
    assert (await desk.send("news", if_busy="steer")).waiting == waiting.waiting
    assert await desk.said() == ["pay", "news"]
    outcome = await desk.agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])
    assert (outcome.reply, desk.paid) == ("Re: news", ["pay"])
    assert await desk.said() == ["pay", "news", "Re: news"]


async def test_steering_that_is_never_heard_gets_a_run_of_its_own(desk):
    waiting = await desk.send("pay")
    await desk.send("news", if_busy="steer")
    await desk.agent.cancel(waiting.run_id)
    assert said((await desk.send("b")).transcript) == ["pay", "news", "Re: news", "b", "Re: b"]


async def test_steering_goes_to_whichever_run_is_at_the_front(desk):
    await desk.held(run_id="first")
    paying, steering = await desk.queued("pay"), await desk.queued("news", if_busy="steer")
    await desk.agent.cancel("first")
    assert (await steering).run_id == (await paying).run_id


async def test_steering_waits_for_the_result_of_a_servers_own_call(messages):
    agent, is_sent = messages.agent(), threading.Event()
    steps = iter([pause(), say("Found."), say("Fine.")])
    messages.play(lambda _: is_sent.wait(30) and next(steps))
    runs = [asyncio.create_task(agent.run("a", conversation="c"))]
    await until(lambda: agent.runs.find("generating"))
    runs.append(asyncio.create_task(agent.run("b", conversation="c", if_busy="steer")))
    await until(lambda: agent.runs.find("queued"))
    is_sent.set()
    assert [outcome.reply for outcome in await asyncio.gather(*runs)] == ["Found.", "Fine."]


async def crash(desk, durable, text, **settings):
    """Leave a run at work, with no owner."""
    agent = desk.model.agent(store=FaultyStore(durable, entering("answered")), **settings)
    with pytest.raises(StoreError):
        await agent.run(text, conversation="c")


async def test_the_next_message_carries_a_dead_owners_run_on(chat, durable):
    await crash(desk := Desk(chat, durable), durable, "a")
    assert said((await desk.send("b")).transcript) == ["a", "Re: a", "b", "Re: b"]


async def test_reject_does_not_leave_a_conversation_blocked(chat, durable):
    await crash(desk := Desk(chat, durable, limits=quick(lease_seconds=0.2)), durable, "a")
    await asyncio.sleep(0.25)
    assert (await desk.send("b", if_busy="reject")).ok


async def test_another_agents_dead_run_is_not_taken_over(chat, durable):
    await crash(desk := Desk(chat, durable), durable, "a", name="faq")
    with pytest.raises(RunBusy, match="cannot carry on"):
        await desk.send("b")
    assert said((await desk.send("b", if_busy="replace")).transcript) == ["a", "b", "Re: b"]


async def test_a_cancelled_sender_hands_back_the_run_that_it_was_carrying_on(chat, durable):
    desk = Desk(chat, durable)
    faulty = chat.agent(store=FaultyStore(durable, entering("pending_tool")), tools=desk.tools)
    with pytest.raises(StoreError):
        await faulty.run("hold", conversation="c", run_id="a")
    sender = desk.send("b", run_id="b")
    await desk.is_holding.wait()
    assert (await desk.agent.cancel("b")).state == "cancelled"
    desk.may_go_on.set()
    await sender
    assert (await desk.agent.resume("a")).ok


async def test_after_the_latest_run_goes_on_and_after_an_earlier_one_branches(desk):
    first = await desk.send("a")
    await desk.agent.run("b", after=first)
    branch = await desk.agent.run("x", after=first.run_id, conversation="c")
    assert (branch.conversation_id, said(branch.transcript)) == ("c", ["a", "Re: a", "x", "Re: x"])
    assert said((await desk.send("c")).transcript)[::2] == ["a", "b", "c"]
    assert [x.run_id for x in (await desk.agent.conversations.get("c")).branches] == [branch.run_id]


async def test_a_conversation_without_a_name_goes_on_under_its_id(desk):
    first = await desk.agent.run("a", run_id="a")
    await desk.agent.run("b", after=first)
    outcome = await desk.agent.run("c", conversation=first.conversation_id)
    assert said(outcome.transcript)[::2] == ["a", "b", "c"]


async def test_a_conversation_that_was_forgotten_is_not_begun_afresh(chat):
    agent = Desk(chat).agent
    with pytest.raises(UnknownConversation):
        await agent.run("b", conversation=(await agent.run("a")).conversation_id)


async def test_what_does_not_fit_a_conversation_is_refused(desk):
    history = [{"role": "user", "content": "old"}, {"role": "assistant", "content": "older"}]
    first = await desk.send("a", history=history)
    for attempt, complaint in [
        (desk.send("b", history=history), "has begun"),
        (desk.agent.run("b", after=first, conversation="d"), "part of the conversation 'c'"),
        (desk.agent.run("b", if_busy="reject"), "goes with conversation"),
        (desk.send("b", if_busy="queue"), "steer"),
        (desk.agent.run("b", conversation=7), "must be a string"),
        (desk.send("b", labels={"user": 19}), "label 'user'"),
        (desk.send("b", labels=["user"]), "maps"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            await attempt
    assert await desk.said() == ["old", "older", "a", "Re: a"]


async def test_a_sync_call_does_not_wait_for_the_loop_that_it_blocks(desk):
    first = await desk.held()
    with pytest.raises(RunBusy, match="event loop"):
        desk.agent.run_sync("b", conversation="c")
    desk.may_go_on.set()
    assert (await first).ok


async def test_a_message_that_ended_in_the_line_is_not_done_by_the_receipts_ahead(chat, store):
    desk = Desk(chat, store, done_when=[receipt("hold")])
    first, second = await desk.held(), await desk.queued("b", run_id="b")
    await desk.agent.cancel("b")
    desk.may_go_on.set()
    assert ((await first).ok, (await second).ok) == (True, False)
    assert (await desk.agent.run(after="b")).state == "awaiting_user"


@pytest.mark.parametrize("other", [{"name": "refunds"}, {"done_when": [receipt("pay")]}])
async def test_a_run_with_other_checks_takes_no_message_in(desk, store, other):
    stricter = desk.model.agent(store=store, tools=desk.tools, **other)
    first = await desk.held()
    steering = asyncio.create_task(stricter.run("b", conversation="c", if_busy="steer"))
    await until(lambda: stricter.runs.find("queued"))
    desk.may_go_on.set()
    assert ((await first).reply, (await steering).prompt) == ("Re: hold", "b")
    await desk.agent.run("pay", conversation="d", run_id="paying")
    with pytest.raises(ConversationBlocked) as raised:
        await stricter.run("b", conversation="d", if_busy="steer")
    assert raised.value.run_id == "paying"


async def test_a_write_keeps_its_grace_when_its_sender_hangs_up_too(chat, store):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def pay(note: str):
        has_begun.set()
        await may_end.wait()

    chat.play(obey)
    agent = chat.agent(store=store, tools=[pay])
    first = asyncio.create_task(agent.run("pay", conversation="c", run_id="a"))
    await has_begun.wait()
    second = asyncio.create_task(agent.run("b", conversation="c", if_busy="replace"))

    async def is_stopping():
        return any(isinstance(x, Stopping) for x in (await agent.runs.get("a")).journal)

    await until(is_stopping)
    first.cancel()
    await asyncio.sleep(0.05)
    may_end.set()
    assert ((await second).ok, (await agent.runs.get("a")).calls[0].state) == (True, "succeeded")


async def test_after_does_not_deny_an_approval_to_make_a_branch(desk):
    waiting = await desk.send("pay")
    await desk.send("news", if_busy="steer")
    with pytest.raises(ConversationBlocked, match="queued behind"):
        await desk.agent.run("Never mind.", after=waiting)
    assert (await desk.agent.runs.get(waiting.run_id)).waiting


async def test_a_message_keeps_its_id_when_it_is_taken_in(desk):
    waiting = await desk.send("pay", run_id="a")
    await desk.send("news", if_busy="steer", run_id="n")
    before = {x.id: x.text for x in (await desk.agent.conversations.get("c")).messages}
    outcome = await desk.agent.resume("a", approve=[waiting.waiting[0].id])
    after = {x.id: x.text for x in outcome.transcript}
    assert (before.items() <= after.items(), len(after), after["n"]) == (True, 5, "news")
    assert ">news</pre>" in report(outcome)


async def test_a_run_is_never_half_there(desk):
    for number in range(25):
        sent = desk.send("a", run_id=str(number))
        while not sent.done():
            with suppress(UnknownRun):
                assert (await desk.agent.runs.get(str(number))).prompt == "a"
            await asyncio.sleep(0)


async def test_replace_stays_in_the_line_if_what_it_stopped_is_left_in_doubt(chat, store):
    has_begun = asyncio.Event()

    async def pay(note: str):
        has_begun.set()
        await asyncio.Event().wait()

    chat.play(obey)
    agent = chat.agent(store=store, tools=[pay], limits=quick(grace_seconds=0))
    first = asyncio.create_task(agent.run("pay", conversation="c"))
    await has_begun.wait()
    replacing = await agent.run("b", conversation="c", if_busy="replace")
    doubt = await first
    assert (doubt.state, replacing.state) == ("unknown_effect", "queued")
    with pytest.raises(ConversationBlocked):
        await agent.resume(replacing.run_id)
    repeat = await agent.run("b", conversation="c", if_busy="replace", run_id=replacing.run_id)
    assert repeat.state == "queued"
    await agent.resume(doubt.run_id, settle={doubt.waiting[0].id: Applied()})
    assert (await agent.resume(replacing.run_id)).reply == "Re: b"


async def test_a_message_without_a_turn_ends_in_a_state_of_its_own(desk):
    runs = desk.agent.runs
    first = await desk.held(run_id="first")
    steering = await desk.queued("b", if_busy="steer", run_id="b", labels={})
    paying, late = await desk.queued("pay"), await desk.queued("late", run_id="late")
    desk.may_go_on.set()
    await asyncio.gather(first, steering, paying, late, return_exceptions=True)
    (taken_in,), (withdrawn,) = await runs.find("taken_in"), await runs.find("withdrawn")
    assert (taken_in.run_id, taken_in.receiver, withdrawn.run_id) == ("b", "first", "late")
    assert (await runs.get("late")).explanation.startswith("The message was not accepted")
    assert len(await runs.find()) == len((await desk.agent.conversations.get("c")).runs) == 2
    for attempt in (desk.agent.cancel("b"), runs.delete("b")):
        with pytest.raises(UnknownRun, match="handed to run 'first'"):
            await attempt
    with pytest.raises(UsageError, match="withdrawn"):
        await desk.agent.run("x", after="late")
    await runs.delete("first")
    assert await runs.find("taken_in") == []
    await desk.agent.conversations.delete("c", force=True)
    assert await runs.find("withdrawn") == []


async def test_a_conversation_that_never_began_leaves_nothing(chat, store):
    desk = Desk(chat, store, instructions=lambda user: user.title())
    with pytest.raises(AttributeError):
        await desk.send("a")
    assert await desk.agent.conversations.find() == await desk.agent.runs.find("withdrawn") == []


async def test_a_messages_id_is_no_runs_and_no_other_messages(desk):
    await desk.send("first", run_id="t+1")
    waiting = await desk.send("pay", run_id="t")
    await desk.agent.run("pay", conversation="d", run_id="t+2")
    await desk.agent.send("t", "third", message_id="1")
    await desk.agent.send("t", "fourth", message_id="2+3")
    await desk.agent.send("t+2", "other", message_id="3")
    await desk.agent.resume("t", approve=[waiting.waiting[0].id])
    assert await desk.said() == ["first", "Re: first", "pay", "third", "fourth", "Re: fourth"]


async def test_a_message_that_was_checked_for_one_run_reaches_no_later_run_of_that_id(
    desk, monkeypatch
):
    async def too_late(*arguments):
        await desk.agent.conversations.delete("c", force=True)
        await desk.agent.run("pay", conversation="d", run_id="t")
        await post(*arguments)

    await desk.send("pay", run_id="t")
    store = desk.agent._runtime.store
    post = store.post
    monkeypatch.setattr(store, "post", too_late)
    with pytest.raises(UnknownRun):
        await desk.agent.send("t", "for the first")
    assert await store.inbox("t") == {}


async def test_a_message_whose_conversation_is_erased_once_it_is_answered_says_it_was_heard(
    desk, monkeypatch
):
    async def too_late(*arguments, **options):
        await first
        await desk.agent.conversations.delete("c")
        return await follow(*arguments, **options)

    follow = Owner._follow
    monkeypatch.setattr(Owner, "_follow", too_late)
    first, steering = await desk.held(), await desk.queued("b", if_busy="steer")
    desk.may_go_on.set()
    assert ((await steering).state, (await steering).ok) == ("taken_in", False)


async def test_those_who_wait_ask_the_store_nothing_themselves(desk, store, monkeypatch):
    def counted(name, real):
        def method(*arguments):
            asked.append(name)
            return real(*arguments)

        return method

    async def watch():
        return [event async for event in desk.agent.attach("first")][-1]

    first = await desk.held(run_id="first")
    tasks = [await desk.queued(str(n)) for n in range(5)] + [asyncio.create_task(watch())]
    store, asked = desk.agent._runtime.store, []
    for name in ("look", "summary", "read", "read_after", "activities", "until"):
        monkeypatch.setattr(store, name, counted(name, getattr(store, name)))

    async def is_quiet():
        asked.clear()
        await asyncio.sleep(0.3)
        return not asked

    await until(is_quiet)
    desk.may_go_on.set()
    assert all(await asyncio.gather(first, *tasks))
    assert asked.count("look") == 5


async def test_a_message_is_woken_by_a_change_in_another_process(chat, durable):
    ours, theirs = Desk(chat, FaultyStore(durable, None)), Desk(chat, FaultyStore(durable, None))
    first, second = await theirs.held(), await ours.queued("b")
    theirs.may_go_on.set()
    assert all(await asyncio.gather(first, second))


async def test_a_withdrawn_message_leaves_neither_words_nor_labels(desk):
    await desk.send("a", run_id="deleted", labels={"plan": "free"})
    first = await desk.held(labels={"user": "ann"})
    await desk.agent.runs.delete("deleted")
    paying, bob = await desk.queued("pay"), {"user": "bob", "plan": "free"}
    late = [await desk.queued(f"secret {n}", run_id=f"late {n}", labels=bob) for n in (1, 2)]
    desk.may_go_on.set()
    await asyncio.gather(first, paying, *late, return_exceptions=True)
    assert (await desk.agent.conversations.get("c")).labels == {"user": "ann", "plan": "free"}
    assert await desk.agent.conversations.find(labels={"user": "bob"}) == []
    with pytest.raises(ConversationBlocked):
        await desk.send("secret 1", run_id="late 1")
    withdrawn = await desk.agent.runs.get("late 1")
    assert "secret" not in f"{withdrawn.journal} {await desk.agent.runs.find('withdrawn')}"
    assert "not accepted" in report(withdrawn)


async def sent_again_after_a_look(desk, monkeypatch):
    """The run `late` waits for approval, and the next look at it finds it still withdrawn."""
    first = await desk.held()
    paying, late = await desk.queued("pay"), await desk.queued("late", run_id="late")
    desk.may_go_on.set()
    await asyncio.gather(first, paying, late, return_exceptions=True)
    store = desk.agent._runtime.store
    withdrawn = await store.summary("late")
    assert withdrawn.state == "withdrawn"
    await desk.agent.cancel(paying.result().run_id)
    again = await desk.send("pay", run_id="late")
    assert again.state == "awaiting_approval"

    async def read_too_early(run_id):
        monkeypatch.undo()
        return withdrawn

    monkeypatch.setattr(store, "summary", read_too_early)
    return again


async def test_a_cancel_reaches_a_message_that_is_sent_again_as_it_looks(desk, monkeypatch):
    await sent_again_after_a_look(desk, monkeypatch)
    assert (await desk.agent.cancel("late")).state == "cancelled"


async def test_a_resume_decides_for_a_message_that_is_sent_again_as_it_looks(desk, monkeypatch):
    again = await sent_again_after_a_look(desk, monkeypatch)
    assert (await desk.agent.resume("late", approve=[again.waiting[0].id])).ok


async def test_a_message_is_not_left_with_a_later_run_that_has_its_receivers_id(chat, store):
    is_asked, may_raise = asyncio.Event(), asyncio.Event()

    async def instructions(deps):
        if deps == "breaks":
            is_asked.set()
            await may_raise.wait()
            raise OSError
        return ""

    desk = Desk(chat, store, instructions=instructions)
    first = desk.send("a", run_id="r", deps="breaks")
    await is_asked.wait()
    steering = await desk.queued("pay", if_busy="steer")
    may_raise.set()
    await asyncio.gather(first, steering, return_exceptions=True)
    other = await desk.agent.run("b", run_id="r", conversation="d")
    assert (said(other.transcript), await desk.said()) == (["b", "Re: b"], ["pay"])


async def test_a_front_that_can_never_be_taken_up_is_not_tried_for_ever(chat, durable):
    async def deps_for(run):
        raise UnknownRun("No such user.")

    await crash(desk := Desk(chat, durable, deps_for=deps_for), durable, "a")
    with pytest.raises(ConversationBlocked, match="No such user"):
        await desk.send("b")


async def test_a_message_that_was_taken_in_resumes_its_receiver(chat, durable):
    desk = Desk(chat, FaultyStore(durable, entering("answered")))
    waiting = await desk.send("pay")
    await desk.send("news", if_busy="steer", run_id="n")
    approve = [waiting.waiting[0].id]
    with pytest.raises(StoreError):
        await desk.agent.resume(waiting.run_id, approve=approve)
    with pytest.raises(UnknownRun, match="was handed to"):
        await desk.agent.resume("n", approve=approve)
    assert (await desk.agent.resume("n")).reply == "Re: news"


async def test_a_viewer_goes_on_with_a_message_that_is_sent_again(desk):
    first, paying = await desk.held(), await desk.queued("pay")
    late = await desk.queued("late", run_id="late")
    async with aclosing(desk.agent.attach("late")) as events:
        await anext(events)
        desk.may_go_on.set()
        _, waiting, _ = await asyncio.gather(first, paying, late, return_exceptions=True)
        await desk.agent.cancel(waiting.run_id)
        await desk.send("late", run_id="late")
        assert [event async for event in events][-1].state in ("withdrawn", "completed")
