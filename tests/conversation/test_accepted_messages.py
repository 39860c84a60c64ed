"""What a sender is told agrees with what became of the message, when the store or a lease fails."""

import asyncio

import pytest

from tests.support.chatting import Desk
from tests.support.faulty_store import FaultyStore, entering
from tests.support.stores import change
from turnstate import Deferred, StoreError, UnknownRun, tool
from turnstate.driver import results
from turnstate.driver.owner import Owner
from turnstate.journal.call_events import CallRef, Decision, Delivered
from turnstate.run.line import LineMessage
from turnstate.store.base import Lease
from turnstate.testing import call, say


async def test_a_sender_who_lost_the_lease_still_gets_the_outcome(chat, durable):
    desk = Desk(chat, durable)
    sender = await desk.held(run_id="r")
    change(durable, "UPDATE turnstate_runs SET epoch = NULL, owned_until = 0")
    desk.may_go_on.set()
    assert (await sender).reply == "Re: hold"
    assert await desk.said() == ["hold", "Re: hold"]


async def test_a_message_that_cannot_be_withdrawn_is_not_said_to_be_refused(chat, durable):
    class Keeping(FaultyStore):
        async def look(self, lease, message, trigger):
            if (await self.activities("c")).line[0].kind == "waiting":
                raise StoreError("The store is away.")
            return await super().look(lease, message, trigger)

    desk = Desk(chat, Keeping(durable, None))
    first = await desk.held()
    paying, last = await desk.queued("pay"), await desk.queued("last")
    desk.may_go_on.set()
    await asyncio.gather(first, paying)
    with pytest.raises(StoreError):
        await last
    assert "last" in await desk.said()


async def test_a_message_whose_cancelling_landed_unheard_is_there_once(chat, durable):
    desk = Desk(chat, FaultyStore(durable, entering("cancelled"), lands=True))
    first = await desk.held()
    second, third = await desk.queued("two", run_id="two"), await desk.queued("three")
    await desk.agent.cancel("two")
    with pytest.raises(StoreError):
        await second
    desk.may_go_on.set()
    await asyncio.gather(first, third)
    assert (await desk.send("two", run_id="two")).state == "cancelled"
    assert (await desk.said()).count("two") == 1


async def test_withdrawing_a_message_that_was_just_heard_says_where_it_went(chat, store):
    desk = Desk(chat, store)
    first = await desk.held()
    steering = await desk.queued("two", run_id="two", if_busy="steer")
    desk.may_go_on.set()
    await asyncio.gather(first, steering)
    message = LineMessage((await store.read("two"))[0], "in_line")
    verdict = await store.look(Lease("two", 1, conversation="c"), message, "fail")
    assert (verdict.state, verdict.receiver) == ("taken_in", (await first).run_id)


@pytest.mark.parametrize("is_withdrawn", [True, False])
async def test_send_waits_until_a_run_can_no_longer_be_withdrawn(chat, store, is_withdrawn):
    is_asked, may_answer = asyncio.Event(), asyncio.Event()

    async def instructions(_):
        is_asked.set()
        await may_answer.wait()
        if is_withdrawn:
            raise LookupError
        return "Be brief."

    desk = Desk(chat, store, instructions=instructions)
    first = desk.send("hold", run_id="r")
    await is_asked.wait()
    sending = asyncio.create_task(desk.agent.send("r", "more"))
    await asyncio.wait([sending], timeout=0.1)
    may_answer.set()
    if is_withdrawn:
        errors = await asyncio.gather(first, sending, return_exceptions=True)
        assert [type(error) for error in errors] == [LookupError, UnknownRun]
    else:
        await sending
        desk.may_go_on.set()
        assert (await first).reply == "Re: more"


async def test_a_message_that_is_cancelled_as_it_is_being_heard_is_not_heard(
    chat, store, monkeypatch
):
    desk, read_inbox = Desk(chat, store), store.inbox

    async def inbox(run_id):
        if "two" in (letters := await read_inbox(run_id)):
            await desk.agent.cancel("two")
        return letters

    monkeypatch.setattr(store, "inbox", inbox)
    first = await desk.held()
    steering = await desk.queued("two", run_id="two", if_busy="steer")
    desk.may_go_on.set()
    assert ((await first).reply, (await steering).state) == ("Re: hold", "cancelled")


async def test_a_steering_message_that_a_run_ends_without_gets_its_own_answer(
    chat, store, monkeypatch
):
    @tool(approval=True, ends=True)
    def pay() -> str:
        return "paid"

    async def too_late(*arguments):
        await agent.resume("r", approve=[waiting.waiting[0].id])
        return await look(*arguments)

    chat.play([call(pay), say("No news.")])
    agent = chat.agent(tools=[pay], store=store)
    waiting = await agent.run("Pay.", run_id="r", conversation="c")
    look = agent._runtime.store.look
    monkeypatch.setattr(agent._runtime.store, "look", too_late)
    assert (await agent.run("Any news?", conversation="c", if_busy="steer")).reply == "No news."


async def test_a_steering_message_that_is_deleted_does_not_pass_for_answered(
    chat, store, monkeypatch
):
    async def overtaken(sender, *message):
        await agent.runs.delete("two", force=True)
        await agent.resume("r", approve=[waiting.waiting[0].id])
        return await follow(sender, *message)

    agent, follow = Desk(chat, store).agent, Owner._follow_receiver
    waiting = await agent.run("pay", run_id="r", conversation="c")
    monkeypatch.setattr(Owner, "_follow_receiver", overtaken)
    with pytest.raises(UnknownRun, match="'two'"):
        await agent.run("two", run_id="two", conversation="c", if_busy="steer")


async def test_a_cancelled_steering_message_gets_no_reply_that_is_anothers(
    chat, store, monkeypatch
):
    def export() -> str:
        raise Deferred()

    async def overtaken(sender, *message):
        run = await follow(sender, *message)
        await agent.cancel("two")
        delivery = Decision(CallRef.parse(call_id), Delivered(call_id, "done"))
        await results.post(agent._runtime, "r", [delivery])
        return run

    chat.play([call(export), say("Exported.")])
    agent, follow = chat.agent(tools=[export], store=store), Owner._follow_receiver
    call_id = (await agent.run("Export.", run_id="r", conversation="c")).waiting[0].id
    monkeypatch.setattr(Owner, "_follow_receiver", overtaken)
    assert (await agent.run("two", run_id="two", conversation="c", if_busy="steer")).reply is None


async def test_a_cancel_reaches_a_message_that_is_sent_again_under_its_id(chat, store, monkeypatch):
    async def reaches_the_withdrawn_one(run_id):
        monkeypatch.setattr(store, "ask_to_stop", ask_to_stop)

    desk = Desk(chat, store)
    sender = await desk.held(run_id="r")
    store = desk.agent._runtime.store
    ask_to_stop = store.ask_to_stop
    monkeypatch.setattr(store, "ask_to_stop", reaches_the_withdrawn_one)
    async with asyncio.timeout(10):
        assert (await desk.agent.cancel("r")).state == (await sender).state == "cancelled"
