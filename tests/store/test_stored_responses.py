"""A response is not stored on its server, or else it is erased with its conversation."""

import json
from contextlib import aclosing

import pytest

from tests.support.faulty_store import FaultyStore
from tests.support.vendor import vendor_agent
from turnstate import Conversations, Model, NotErased, Preview, StoreError, UsageError, summarise
from turnstate.driver.effects import Effects
from turnstate.journal.records import Replied
from turnstate.testing import ScriptedModel, call, cut, http_error, queued, raw, say, stall
from turnstate.transport import erasure

STORED = {"store": True}
WAYS_TO_STORE = [
    {"params": STORED},
    {"params": {"store": None}},
    {"params": {"background": True}},
    {"server_state": "previous_response_id"},
    {"server_state": "conversation"},
]


def deleted(model):
    prefix = "DELETE /v1/responses/"
    return sorted(x.removeprefix(prefix) for x in model.other_requests if x.startswith(prefix))


async def test_by_default_nothing_is_stored_and_no_agent_is_needed(responses, store):
    responses.play([cut(say("H")), say("Hi")])
    await vendor_agent(responses, store=store).run("Hi", conversation="c")
    await responses.agent(store=store, server_state="conversation").run("Hi", conversation="c")
    await Conversations(store).delete("c")
    assert [request.body["store"] for request in responses.requests] == [False] * 3
    assert responses.other_requests == []


@pytest.mark.parametrize("settings", WAYS_TO_STORE, ids=str)
async def test_each_stored_response_is_deleted(responses, store, settings):
    responses.play([cut(say("H")), say("Hi"), say("Hi").as_json()])
    agent = vendor_agent(responses, store=store, **settings)
    first = await agent.run("Hi", conversation="c")
    await agent.run("Hi", conversation="c")
    await agent.runs.delete(first.run_id)
    with pytest.raises(UsageError, match="also held on"):
        await Conversations(store).delete("c")
    await agent.conversations.delete("c")
    assert deleted(responses) == [f"resp_{n + 1}" for n in range(len(responses.requests))]
    assert not any(request.body.get("store") is False for request in responses.requests)


async def test_those_of_a_fallback_and_an_inner_agent_go_from_their_own_servers(responses):
    with (
        ScriptedModel("responses", [call("ask", prompt="Go."), say("Done.")]) as spare,
        ScriptedModel("responses", [say("Here.")]) as clerk,
    ):
        responses.play([http_error(503)])
        agent = responses.agent(
            tools=[clerk.agent(params=STORED).as_tool("ask")],
            fallback=[Model(spare.name, base_url=spare.base_url, params=STORED)],
        )
        assert (await agent.run("Hi", conversation="c")).ok
        await agent.conversations.delete("c")
        assert list(map(deleted, [responses, spare, clerk])) == [
            [],
            ["resp_1", "resp_2"],
            ["resp_1"],
        ]


@pytest.mark.parametrize("settings", WAYS_TO_STORE[:1] + WAYS_TO_STORE[2:], ids=str)
async def test_a_summary_is_never_stored(responses, settings):
    def script(request):
        if len(responses.requests) >= 4 and len(request.history) == 7:
            return http_error(400, "Too long.", code="context_length_exceeded")
        return say("Fine. " * 500 if len(responses.requests) < 4 else "Short.")

    responses.play(script)
    agent = vendor_agent(responses, compact=summarise(), **settings)
    for _ in range(4):
        assert (await agent.run("Hi. " * 500, conversation="c")).ok
    (summary,) = [x.body for x in responses.requests if "instructions" in x.body]
    assert (summary["store"], "background" in summary) == (False, False)


async def test_a_response_that_was_cancelled_is_deleted(responses):
    responses.play([stall(say("Hm"))])
    agent = responses.agent(params=STORED)
    async with aclosing(agent.stream("Hi", conversation="c")) as events:
        while not isinstance(await anext(events), Preview):
            pass
    await agent.conversations.delete("c")
    assert deleted(responses) == ["resp_1"]


async def test_an_id_that_arrives_behind_a_stop_is_still_recorded(responses, monkeypatch):
    note = Effects._note_response

    def stop_and_note(effects, response_id):
        effects.events.stop("cancel")
        note(effects, response_id)

    monkeypatch.setattr(Effects, "_note_response", stop_and_note)
    responses.play([stall(say("Hm"))])
    agent = responses.agent(params=STORED)
    assert (await agent.run("Hi", conversation="c")).state == "cancelled"
    await agent.conversations.delete("c")
    assert deleted(responses) == ["resp_1"]


async def test_a_job_that_a_crash_left_at_work_is_cancelled_first(responses, durable):
    responses.play([queued(say("Hi"), polls=99)])
    store = FaultyStore(durable, lambda records: isinstance(records[0], Replied))
    agent = responses.agent(store=store, params={"background": True})
    with pytest.raises(StoreError):
        await agent.run("Hi", conversation="c")
    await agent.conversations.delete("c", force=True)
    job = "/v1/responses/resp_1"
    assert responses.other_requests == [f"POST {job}/cancel", f"DELETE {job}"]


async def test_not_found_is_believed_only_from_the_key_that_made_it(responses, store):
    responses.play([say("Hi")])
    maker = vendor_agent(responses, store=store, params=STORED)
    await maker.run("Hi", conversation="c")
    responses.forget()
    with pytest.raises(NotErased, match="another key"):
        await vendor_agent(responses, store=store, key="other").conversations.delete("c")
    assert len((await maker.conversations.get("c")).messages) == 2
    await vendor_agent(responses, store=store).conversations.delete("c")
    assert await maker.runs.find() == []


async def test_a_new_key_that_finds_one_response_is_of_the_same_project(responses, store):
    responses.play([say("Hi")])
    maker = vendor_agent(responses, store=store, params=STORED)
    await maker.run("Expired.", conversation="c")
    responses.forget()
    await maker.run("Still there.", conversation="c")
    await vendor_agent(responses, store=store, key="new").conversations.delete("c")
    assert (deleted(responses), await maker.runs.find()) == (["resp_1", "resp_2"], [])


async def test_a_second_try_goes_on_where_the_first_failed(responses, store, monkeypatch):
    responses.play([say("Hi")])
    for _ in range(3):
        await vendor_agent(responses, store=store, params=STORED).run("Hi", conversation="c")
    conversations = vendor_agent(responses, store=store, key="new").conversations
    delete = erasure._delete

    async def fail_at_the_last(connection, path):
        if len(deleted(responses)) == 2:
            raise TimeoutError
        return await delete(connection, path)

    with monkeypatch.context() as patch:
        patch.setattr(erasure, "_delete", fail_at_the_last)
        with pytest.raises(NotErased, match="TimeoutError"):
            await conversations.delete("c")
    assert len((await conversations.get("c")).messages) == 6
    await conversations.delete("c")
    assert deleted(responses) == ["resp_1", "resp_2", "resp_3"]


@pytest.mark.parametrize(
    ("is_stored", "reasoning", "goes_back"),
    [
        (False, {}, False),
        (False, {"encrypted_content": "sealed"}, True),
        (False, {"content": [{"type": "reasoning_text", "text": "Hm."}]}, True),
        (True, {}, True),
    ],
)
async def test_reasoning_goes_back_only_if_the_server_can_use_it(
    responses, is_stored, reasoning, goes_back
):
    text = [{"type": "output_text", "text": "Hi"}]
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], **reasoning},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": text},
    ]
    body = json.dumps({"id": "r", "status": "completed", "store": is_stored, "output": output})
    responses.play([raw(body, content_type="application/json"), say("Bye")])
    agent = responses.agent()
    await agent.run("Bye", after=await agent.run("Hi"))
    sent = responses.requests[1].body["input"][1:-1]
    assert [item.get("id") for item in sent] == (["rs_1", "msg_1"] if goes_back else [None])
