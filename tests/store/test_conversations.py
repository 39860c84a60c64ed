"""Conversations in a store: stored once, found, and erased."""

import asyncio
import copy
import random
import sqlite3
from contextlib import aclosing, closing
from datetime import datetime
from types import SimpleNamespace

import pytest

from tests.support.chatting import Desk, said
from tests.support.faulty_store import FaultyStore
from tests.support.stores import afresh, bytes_in, query
from tests.support.vendor import vendor_agent
from turnstate import (
    Conversations,
    Deferred,
    Media,
    NotErased,
    Preview,
    RunBusy,
    Runs,
    StoreError,
    UnknownConversation,
    UsageError,
    receipt,
    tool,
)
from turnstate.conversations import erase_all
from turnstate.journal.records import OpenedOnServer
from turnstate.store import run_cache
from turnstate.store.statements import runs
from turnstate.testing import call, say, stall

TABLES = ("runs", "records", "ledger", "inner_runs", "store_keys", "labels", "inbox", "on_server")


def everything_in(durable):
    return str([query(durable, f"SELECT * FROM turnstate_{name}") for name in TABLES])


@pytest.mark.parametrize("way", ["conversation", "outcome", "id"])
async def test_each_message_is_stored_once(model, durable, way):
    @tool(once="number")
    def look(number: int):
        return f"result-{number}-end"

    model.play([x for n in range(5) for x in (call(look, number=n), say(f"answer-{n}-end"))])
    agent, outcome = model.agent(tools=[look], store=durable), None
    for n in range(5):
        after = outcome.run_id if outcome and way == "id" else outcome
        options = {"conversation": "c"} if way == "conversation" else {"after": after}
        outcome = await agent.run(f"prompt-{n}-end", **options)
    journals = str(query(durable, "SELECT records FROM turnstate_records"))
    words = [f"{kind}-{n}-end" for kind in ("prompt", "result", "answer") for n in range(5)]
    assert [journals.count(word) for word in words] == [1] * 15
    cold = await Runs(afresh(durable)).get(outcome.run_id)
    assert (cold.history, cold.transcript) == (outcome.history, outcome.transcript)


async def test_an_open_task_does_not_copy_its_receipts(chat, durable, shop):
    chat.play([call("balance", account="only-once"), say("And?")])
    agent = chat.agent(tools=shop.tools, done_when=[receipt(shop.pay)], store=durable)
    for _ in range(3):
        outcome = await agent.run("Go.", conversation="c")
    assert len(outcome.receipts) == 1
    assert (
        len(query(durable, "SELECT 1 FROM turnstate_records WHERE records LIKE '%only-once%'")) == 1
    )


async def test_a_long_conversation_is_read_whole_whatever_the_cache_holds(
    ollama, tmp_path, monkeypatch
):
    monkeypatch.setattr(run_cache, "_MOST_CHARACTERS", 1)
    desks = [Desk(ollama, afresh(tmp_path / "runs.db")) for _ in range(2)]
    texts = [f"m{number}" for number in range(140)]
    for number, text in enumerate(texts):
        outcome = await desks[number % 70 == 69].send(text)
        if number % 9 == 0:
            await desks[0].agent.run("other", conversation="other")
    assert said(outcome.transcript)[::2] == texts
    assert copy.deepcopy(outcome).history == outcome.history


@pytest.mark.parametrize("seed", range(4))
async def test_deleting_runs_in_any_order_breaks_no_other(chat, store, seed):
    agent, rng, histories = Desk(chat, store).agent, random.Random(seed), {}
    for number in range(10):
        after = rng.choice([None, None, *list(histories)[-2:]])
        outcome = await agent.run(
            f"m{number}", conversation="c", after=after, labels={"n": str(number)}
        )
        histories[outcome.run_id] = outcome.history
    for run_id in rng.sample(list(histories), 10):
        assert [x.id for x in await agent.conversations.find(labels={"n": "0"})] == ["c"]
        assert await agent.runs.delete(run_id)
        del histories[run_id]
        assert {
            x.run_id: (await agent.runs.get(x.run_id)).history for x in await agent.runs.find()
        } == histories
    assert await agent.conversations.find() == []


async def test_a_deleted_run_goes_for_good_with_the_last_that_needs_it(chat, durable):
    desk = Desk(chat, durable)
    for text in ("first", "second"):
        await desk.send(text, run_id=text, labels={"user": "ann"})
    await desk.agent.runs.delete("first")
    assert (await desk.agent.run("other", run_id="first")).history[2:] == []
    assert said((await desk.send("third", run_id="third")).transcript)[::2] == [
        "first",
        "second",
        "third",
    ]
    for run_id in ("second", "first", "third"):
        await desk.agent.runs.delete(run_id)
    assert everything_in(durable) == str([[]] * len(TABLES))


async def test_a_queued_message_outlives_the_forced_deletion_of_the_run_ahead(chat, store):
    desk = Desk(chat, store)
    await desk.send("a")
    waiting = await desk.send("pay")
    await desk.send("b", if_busy="steer", run_id="b")
    await desk.agent.runs.delete(waiting.run_id, force=True)
    assert said((await desk.agent.resume("b")).transcript) == ["a", "Re: a", "b", "Re: b"]


async def test_after_an_outcome_of_another_store_takes_a_copy(model, durable, shop):
    model.play([call("pay", cents=1), say("And?"), call("pay", cents=1), say("Paid.")])
    settings = {"tools": [tool(once="cents")(shop.pay), shop.balance]}
    first = await model.agent(**settings, done_when=[receipt("balance")]).run(
        "Pay.", conversation="c"
    )
    second = await model.agent(**settings, store=durable).run("Again.", after=first)
    stored = await Runs(afresh(durable)).get(second.run_id)
    assert (stored.history, stored.receipts, shop.paid) == (second.history, second.receipts, [1])
    assert said(stored.transcript) == ["Pay.", "And?", "Again.", "Paid."]


async def test_finding_by_labels_agent_and_state(chat, store):
    desk, faq = Desk(chat, store), chat.agent(store=store, name="faq")
    await desk.send("a", labels={"user": "ann", "plan": "free"}, run_id="a")
    await faq.run("b", conversation="d", labels={"user": "Ann%"}, run_id="b")
    await desk.send("pay", labels={"plan": "gold"}, run_id="p")

    async def found(*state, **filters):
        runs = await desk.agent.runs.find(*state, **filters)
        chats = await Conversations(store).find(*state, **filters)
        return "".join(x.run_id for x in runs), "".join(x.id for x in chats)

    assert await found() == ("pba", "cd")
    assert await found(labels={"user": "ann"}) == await found(labels={"plan": "free"}) == ("a", "c")
    assert await found(labels={"user": "ann", "plan": "gold"}) == ("", "c")
    assert (
        await found(labels={"user": "an"})
        == await found(updated_before=datetime(2001, 1, 1))
        == ("", "")
    )
    assert await found(agent="faq") == ("b", "d")
    assert await found("completed") == ("ba", "d")
    summary, conversation = (await faq.conversations.find())[0], await faq.conversations.get("c")
    assert summary.labels == conversation.labels == {"user": "ann", "plan": "gold"}
    assert (summary.prompt, summary.state, conversation.state) == ("a", *["awaiting_approval"] * 2)
    assert conversation.usage == conversation.runs[0].usage + conversation.runs[1].usage
    assert [x.labels for x in await faq.runs.find(conversation="d")] == [{"user": "Ann%"}]


@pytest.mark.parametrize("listing", ["runs", "conversations"])
async def test_pages_miss_nothing_while_their_entries_are_deleted(
    chat, store, listing, monkeypatch
):
    agent, seen, before = Desk(chat, store).agent, [], None
    with monkeypatch.context() as patch:
        patch.setattr("turnstate.driver.creation.time", SimpleNamespace(time=lambda: 1e9 / 3))
        for number in range(7):
            await agent.run("a", conversation=f"c{number}", run_id=f"c{number}")
    while page := await getattr(agent, listing).find(limit=3, before=before):
        seen.append([getattr(x, "id", None) or x.run_id for x in page])
        await agent.conversations.delete(seen[-1][-1])
        before = page[-1].cursor
    assert seen == [["c6", "c5", "c4"], ["c3", "c2", "c1"], ["c0"]]
    with pytest.raises(UsageError, match="cursor"):
        await getattr(agent, listing).find(before="c3")


async def test_erasing_leaves_nothing(chat, ollama, durable, tmp_path):
    @tool(once="note")
    def file_note(note: str):
        return ["SECRET result", Media("image/png", "SECRETpixels" * 900)]

    ollama.play([call(file_note, note="SECRET key"), say("SECRET inner answer")])
    inner = ollama.agent(tools=[file_note]).as_tool("inner")
    agent = chat.agent(tools=[inner], store=durable)
    chat.play([say("Fine."), say("SECRET?"), call("inner", prompt="SECRET errand"), say("SECRET!")])
    await agent.run("Hello.", conversation="other")
    before = everything_in(durable)
    first = await agent.run("SECRET a", conversation="SECRET", labels={"user": "SECRET user"})
    await agent.run("SECRET b", conversation="SECRET", run_id="SECRET b")
    await agent.run("SECRET branch", after=first)
    await agent.runs.delete(first.run_id)
    assert "SECRETpixels" in everything_in(durable)
    await agent.conversations.delete("SECRET")
    assert everything_in(durable) == before
    assert "://" in durable or b"SECRET" not in bytes_in(tmp_path)
    for attempt in (agent.conversations.get("SECRET"), agent.conversations.delete("SECRET")):
        with pytest.raises(UnknownConversation):
            await attempt


async def test_erasing_wipes_the_copies_that_sqlite_leaves_behind(chat, tmp_path):
    desk = Desk(chat, path := tmp_path / "runs.db")
    await desk.send("a")
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA secure_delete = OFF")
        connection.execute("INSERT INTO turnstate_inbox VALUES ('x', 'x', ?)", ["STALE" * 3000])
        connection.commit()
        connection.execute("DELETE FROM turnstate_inbox")
    assert b"STALE" in bytes_in(tmp_path)
    await desk.agent.conversations.delete("c")
    assert b"STALE" not in bytes_in(tmp_path)


async def test_an_erasure_that_a_reader_holds_up_says_so_and_can_be_finished(
    chat, tmp_path, monkeypatch
):
    monkeypatch.setattr("turnstate.store.sqlite.PATIENCE_SECONDS", 0.05)
    desk = Desk(chat, path := tmp_path / "runs.db")
    await desk.send("SECRET")
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM turnstate_runs").fetchall()
        with pytest.raises(StoreError, match="bytes may still be"):
            await desk.agent.conversations.delete("c")
    with pytest.raises(UnknownConversation):
        await desk.agent.conversations.delete("c")
    assert b"SECRET" not in bytes_in(tmp_path)


async def test_an_erased_conversation_begins_afresh(chat, store, shop):
    chat.play([call("pay", cents=1), say("Paid.")] * 2)
    agent = chat.agent(tools=[tool(once="cents")(shop.pay)], store=store)
    for _ in range(2):
        outcome = await agent.run("Pay.", conversation="c", run_id="r")
        await agent.conversations.delete("c")
    assert (shop.paid, len(outcome.transcript)) == ([1, 1], 4)


async def test_a_conversation_in_use_is_not_erased_by_the_way(chat, store):
    desk = Desk(chat, store)
    first = await desk.held()
    with pytest.raises(RunBusy):
        await desk.agent.conversations.delete("c", force=True)
    desk.may_go_on.set()
    await first
    await desk.send("pay")
    with pytest.raises(UsageError, match="force"):
        await desk.agent.conversations.delete("c")
    await desk.agent.conversations.delete("c", force=True)
    assert await desk.agent.runs.find() == []


async def test_a_conversation_that_went_on_meanwhile_is_not_idle(chat, store):
    desk = Desk(chat, store)
    await desk.send("a")
    since = (await desk.agent.runs.find())[0].updated_at
    refusals = await erase_all(desk.agent.conversations, ["c"], idle_since=since)
    assert (type(refusals["c"]), await desk.said()) == (RunBusy, ["a", "Re: a"])
    assert await erase_all(desk.agent.conversations, ["c"], idle_since=since + 1) == {}
    assert await desk.agent.runs.find() == []


def holding_agent(responses, store, **settings):
    return vendor_agent(responses, store=store, server_state="conversation", **settings)


async def test_erasing_reaches_the_server(responses, store):
    responses.play([say("Hello.")])
    agent = holding_agent(responses, store)
    await agent.run("Kept.", conversation="other")
    kept = responses.held_items
    runs = [await agent.run(f"m{number}", conversation="c") for number in range(12)]
    await agent.runs.delete(runs[-1].run_id)
    for others in (Conversations(store), responses.agent(store=store).conversations):
        with pytest.raises(UsageError, match="also held on https://api"):
            await others.delete("c")
    await agent.conversations.delete("c")
    assert responses.held_items == kept
    assert "DELETE /v1/conversations/conv_13" in responses.other_requests
    await Conversations(store).delete("other", leave_on_server=True)
    assert (responses.held_items, await agent.runs.find()) == (kept, [])


async def test_objects_on_the_server_can_be_erased_after_the_last_run(responses, store):
    responses.play([say("Hello.")])
    agent = holding_agent(responses, store)
    await agent.runs.delete((await agent.run("Hi", conversation="c")).run_id)
    assert responses.held_items
    await agent.conversations.delete("c")
    assert not responses.held_items
    with pytest.raises(UnknownConversation):
        await agent.conversations.delete("c")


async def test_a_cancelled_request_is_erased_on_the_server_too(responses):
    responses.play([stall(say("Hm"))])
    agent = holding_agent(responses, None)
    async with aclosing(agent.stream("Hi", conversation="c")) as events:
        while not isinstance(await anext(events), Preview):
            pass
    assert responses.held_items
    await agent.conversations.delete("c")
    assert not responses.held_items


async def test_nothing_goes_into_an_object_that_is_not_on_record(responses, durable):
    store = FaultyStore(durable, lambda records: isinstance(records[0], OpenedOnServer))
    with pytest.raises(StoreError):
        await holding_agent(responses, store).run("Hi", conversation="c")
    assert (responses.other_requests, responses.requests) == (["POST /v1/conversations"], [])


async def test_the_store_keeps_what_the_server_did_not_erase(responses):
    responses.play([say("Hello.")])
    agent = holding_agent(responses, None)
    await agent.run("Hi", conversation="c")
    responses.routes["/v1/conversations/conv_1/items"] = {"error": "No."}
    with pytest.raises(NotErased, match="conv_1"):
        await agent.conversations.delete("c")
    responses.routes.clear()
    await agent.conversations.delete("c")
    assert not responses.held_items


async def test_a_message_outlives_two_deletions_ahead_of_it(chat, store):
    is_asked, may_defer = asyncio.Event(), asyncio.Event()

    async def survey():
        is_asked.set()
        await may_defer.wait()
        return Deferred()

    chat.play([call(survey), say("Done.")])
    agent = chat.agent(store=store, tools=[survey])
    sent = []
    for name in ("first", "between", "last"):
        run = agent.run(name, conversation="c", run_id=name, if_busy="steer")
        sent.append(asyncio.create_task(run))
        await is_asked.wait()
        while len(await agent.runs.find()) < len(sent):
            await asyncio.sleep(0.01)
    await agent.cancel("between")
    await sent[1]
    await agent.runs.delete("between")
    may_defer.set()
    await asyncio.gather(*sent)
    await agent.runs.delete("first", force=True)
    assert (await agent.resume("last")).reply == "Done."


@pytest.mark.parametrize("way", ["conversation", "outcome", "id"])
async def test_a_start_that_is_stored_twice_keeps_its_history(chat, durable, monkeypatch, way):
    """As when a commit's acknowledgement is lost, and the transaction is tried again."""
    chat.play([say("Hello.")])
    agent, create = chat.agent(store=durable), runs.create
    first = await agent.run("One.", conversation="c")
    monkeypatch.setattr(runs, "create", lambda *given: create(*given) and create(*given))
    after = {"conversation": None, "outcome": first, "id": first.run_id}[way]
    outcome = await agent.run("Two.", conversation="c", after=after)
    assert [x["content"] for x in chat.requests[-1].history] == ["One.", "Hello.", "Two."]
    assert said(outcome.transcript) == ["One.", "Hello.", "Two.", "Hello."]
