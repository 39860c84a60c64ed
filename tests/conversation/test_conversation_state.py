"""What goes into a request: caching, state on the server, media, instructions and history."""

import json
from itertools import pairwise

import pytest
from openai.types.chat import ChatCompletionMessage

from tests.support.shop import LOOK, PAY, play
from tests.support.vendor import vendor_agent
from turnstate import Media, UsageError, read_media, tool
from turnstate.testing import ScriptedModel, call, cut, say, think

DONE = say("Done.")
IMAGE, PDF = Media("image/png", "aW1n"), Media("application/pdf", "cGRm", "terms.pdf")
WAYS = [
    ("responses", "previous_response_id"),
    ("responses", "conversation"),
    ("messages", "thread"),
]


def sent(request):
    return request.body.get("input") or request.body["messages"]


async def test_caching_is_on_for_anthropic_and_the_prefix_is_stable(messages, shop, tmp_path):
    messages.play([think("Hm.") + LOOK, PAY, DONE])
    settings = {"tools": [shop.balance, tool(approval=True)(shop.pay)], "instructions": "Be brief."}
    waiting = await vendor_agent(messages, store=tmp_path / "db", **settings).run("Go.")
    agent = vendor_agent(messages, store=tmp_path / "db", **settings)
    assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok
    for before, after in pairwise(request.body for request in messages.requests):
        assert after["cache_control"] == {"type": "ephemeral"}
        prefix = after | {"messages": after["messages"][: len(before["messages"])]}
        assert json.dumps(prefix) == json.dumps(before)


async def test_caching_is_off_elsewhere_and_on_request(messages):
    await play(messages, [DONE])
    await vendor_agent(messages, params={"cache_control": None}).run("Go.")
    assert ["cache_control" in request.body for request in messages.requests] == [False, False]


@pytest.mark.parametrize(("protocol", "way"), WAYS)
@pytest.mark.parametrize(
    ("trouble", "lengths"), [(None, [1, 1, 1]), ("forgets", [1, 3, 1]), ("cut", [1, 1, 3, 1])]
)
async def test_the_server_holds_the_history_until_it_does_not(
    protocol, way, shop, trouble, lengths
):
    @tool(effect="read")
    def balance(account: str):
        return model.forget() if trouble == "forgets" else 42

    with ScriptedModel(protocol, [LOOK, *[cut(PAY)] * (trouble == "cut"), PAY, DONE]) as model:
        outcome = await vendor_agent(model, tools=[balance, shop.pay], server_state=way).run("Go.")
    assert (outcome.ok, shop.paid, model.rejections) == (True, [1000], [])
    assert [len(sent(request)) for request in model.requests] == lengths
    assert model.requests[-1].history == outcome.history[:-1]


@pytest.mark.parametrize(("protocol", "way"), WAYS)
async def test_two_runs_that_follow_one_do_not_see_each_other(protocol, way):
    with ScriptedModel(protocol, [DONE]) as model:
        agent = vendor_agent(model, server_state=way)
        first = await agent.run("Go.")
        for prompt in ("Left.", "Right."):
            assert (await agent.run(prompt, after=first)).history[:-1] == model.requests[-1].history


async def test_an_imitation_always_gets_the_whole_history(responses, shop):
    await play(responses, [LOOK, DONE], tools=shop.tools, server_state="previous_response_id")
    assert len(sent(responses.requests[1])) == 3


async def test_a_turn_that_we_mended_is_sent_in_full(responses, shop):
    responses.play([call("pay", "{"), DONE])
    await vendor_agent(responses, tools=shop.tools, server_state="previous_response_id").run("Go.")
    assert len(sent(responses.requests[1])) == 3


async def test_media_in_a_prompt_and_in_a_result(model, tmp_path):
    @tool(effect="read")
    def scan():
        return ["Two pages.", Media("image/jpeg", "c2Nhbg=="), PDF]

    model.play([call(scan), DONE])
    agent = model.agent(tools=[scan], store=tmp_path / "db")
    outcome = await agent.run(["What is this?", IMAGE], run_id="r")
    assert "aW1n" in json.dumps(model.requests[0].history)
    results = json.dumps(model.requests[1].history[2:])
    assert ("c2Nhbg==" in results, "cGRm" in results) == (True, model.protocol != "ollama")
    assert (await agent.runs.get("r")).calls[0].media == outcome.calls[0].media != []
    with pytest.raises(UsageError, match="another prompt"):
        await agent.run(["What is this?", Media("image/png", "b3RoZXI=")], run_id="r")


async def test_media_that_cannot_be_sent(ollama, tmp_path):
    with pytest.raises(UsageError, match="cannot carry a PDF"):
        await ollama.agent().run(["Read it.", PDF])
    for name in ("a.PNG", "a.txt"):
        (tmp_path / name).write_bytes(b"img")
    assert read_media(tmp_path / "a.PNG").base64 == IMAGE.base64
    with pytest.raises(UsageError, match="Models take"):
        read_media(tmp_path / "a.txt")


async def test_instructions_from_deps_are_asked_once_and_never_stored(chat, shop):
    asked = []

    async def instructions(deps):
        asked.append(deps)
        return f"You serve {deps}."

    chat.play([LOOK, DONE])
    outcome = await chat.agent(tools=shop.tools, instructions=instructions).run("Go.", deps="Ann")
    assert {request.history[0]["content"] for request in chat.requests} == {"You serve Ann."}
    assert (asked, "Ann" in repr(outcome.journal)) == (["Ann"], False)


@pytest.mark.parametrize(
    ("protocol", "forced", "free"),
    [
        ("chat", "required", "auto"),
        ("chat", {"type": "function", "function": {"name": "pay"}}, "auto"),
        (
            "responses",
            {"type": "allowed_tools", "mode": "required"},
            {"type": "allowed_tools", "mode": "auto"},
        ),
        (
            "messages",
            {"type": "tool", "name": "pay", "disable_parallel_tool_use": True},
            {"type": "auto", "disable_parallel_tool_use": True},
        ),
    ],
)
async def test_a_forced_tool_choice_holds_for_the_first_turn(protocol, shop, forced, free):
    with ScriptedModel(protocol) as model:
        await play(model, [cut(PAY), PAY, DONE], tools=shop.tools, params={"tool_choice": forced})
    assert [request.body["tool_choice"] for request in model.requests] == [forced, forced, free]


async def test_a_vendors_history_starts_a_conversation(model, shop):
    history = (await play(model, [PAY, DONE], tools=shop.tools)).history
    model.play([DONE])
    agent = model.agent(tools=shop.tools)
    assert (await agent.run("And now?", history=history)).receipts == []
    assert len(model.requests[0].history) == len(history) + 1
    with pytest.raises(UsageError, match="calls without results"):
        await agent.run("And now?", history=history[:2])
    with pytest.raises(UsageError, match="list of messages"):
        await agent.run("And now?", history=["Hi"])


async def test_a_history_may_hold_the_sdks_objects(chat):
    chat.play([DONE])
    reply = ChatCompletionMessage(role="assistant", content="Hello.")
    await chat.agent().run("More.", history=[{"role": "user", "content": "Hi"}, reply])
    assert chat.requests[0].history[1] == {"role": "assistant", "content": "Hello."}
