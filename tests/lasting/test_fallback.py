"""Another model takes over: in an outage, or between two messages."""

import asyncio
import json
from contextlib import ExitStack
from itertools import product

import pytest

from tests.support.by_hand import Hand, trouble, wire
from tests.support.shop import LOOK, PAY, on_screen, quick, states
from turnstate import Agent, Limits, Media, Model, UsageError, receipt, tool
from turnstate.journal.view_changes import ModelChanged
from turnstate.protocols.faults import Fault
from turnstate.protocols.history.messages import read_history
from turnstate.protocols.reply import Usage
from turnstate.run import events as e
from turnstate.testing import (
    PROTOCOLS,
    ScriptedModel,
    call,
    cut,
    http_error,
    pause,
    refuse,
    say,
    server_call,
    stream_error,
    think,
)

DOWN = http_error(503)
PICTURE = Media("image/png", "iVBORw0KGgo=")
each_pair = pytest.mark.parametrize(("first", "second"), [*product(PROTOCOLS, repeat=2)])


@pytest.fixture
def serve():
    models = []
    with ExitStack() as stack:

        def serve(protocol, *script):
            models.append(model := stack.enter_context(ScriptedModel(protocol, script)))
            model.model = Model(f"{protocol}:m{len(models)}", base_url=model.base_url)
            return model

        yield serve
    assert not [why for model in models for why in model.rejections]


def agent_on(first, *others, **settings):
    settings = {"limits": quick(), **settings}
    return Agent(first.model, fallback=[other.model for other in others], **settings)


@tool(effect="read")
def photo():
    return ["the parcel", PICTURE]


def gist(request):
    return [
        (x.role, x.text, [(made.name, made.arguments) for made in x.calls])
        for x in read_history(request.history)
        if x.role != "tool" and not x.media and x.text != "I have the results."
    ]


@each_pair
async def test_text_calls_results_and_media_carry_over(serve, shop, first, second):
    turns = [think("secret") + say("One moment.") + PAY + LOOK, call(photo)]
    down = serve(first, *(turn.with_usage(10, 1) for turn in turns), DOWN)
    spare = serve(second, say("Paid.").with_usage(50, 5))
    agent = agent_on(down, spare, tools=[*shop.tools, photo], done_when=[receipt("pay")])
    outcome = await agent.run(["Pay.", PICTURE])
    assert (outcome.output, shop.paid, outcome.model) == ("Paid.", [1000], f"{second}:m2")
    (request,) = spare.requests
    assert gist(request) == [
        ("assistant", "One moment.", [("pay", {"cents": 1000}), ("balance", {"account": "main"})]),
        ("assistant", "", [("photo", {})]),
    ]
    assert request.results[:2] == ["paid 1000", "42"]
    sent = json.dumps(request.history)
    assert (sent.count(PICTURE.base64), "secret" in sent) == (2, False)
    (change,) = [record for record in outcome.journal if isinstance(record, ModelChanged)]
    assert change.left_out == ["reasoning"]
    assert outcome.usage_by_model == {f"{first}:m1": Usage(20, 2), f"{second}:m2": Usage(50, 5)}


@each_pair
async def test_a_conversation_changes_its_model_and_back(serve, shop, first, second, tmp_path):
    one, two = (
        serve(first, think("mine") + PAY, say("Paid.")),
        serve(second, LOOK, say("It is 42.")),
    )
    agent = agent_on(one, tools=shop.tools, store=tmp_path / "runs.db")
    for each, text in [(agent, "Pay."), (agent.with_(model=two.model), "Look."), (agent, "Bye.")]:
        assert (await each.run(text, conversation="c")).ok
    assert "mine" not in json.dumps(two.requests[-1].history)
    assert one.requests[-1].history[: len(before := one.requests[1].history)] == before
    assert [text for _, text, _ in gist(one.requests[-1]) if text] == [
        *("Pay.", "Paid.", "Look.", "It is 42.", "Bye.")
    ]
    assert one.requests[-1].results == ["paid 1000", "42"]


@each_pair
async def test_a_history_and_a_run_of_another_store_carry_over(serve, shop, first, second):
    one, two = serve(first, PAY + LOOK, say("Paid."), DOWN), serve(second, say("Yes."))
    earlier = await agent_on(one, tools=shop.tools).run("Pay.")
    assert (await agent_on(one, two).run("Sure?", history=earlier.history)).ok
    assert (await agent_on(two).run("Sure?", after=earlier)).ok
    assert gist(two.requests[0]) == gist(two.requests[1])
    assert two.requests[0].results == two.requests[1].results == ["paid 1000", "42"]


@pytest.mark.parametrize(
    ("trouble", "requests"),
    [
        (DOWN, 4),
        (http_error(500), 4),
        (stream_error(), 4),
        (cut(say("Hal")), 4),
        (http_error(429, headers={"retry-after": "60"}), 1),
        (http_error(429, code="insufficient_quota"), 1),
        (http_error(400, "Your credit balance is too low to access the Anthropic API."), 1),
    ],
)
async def test_down_limited_or_out_of_credit(serve, trouble, requests):
    down, spare = serve("messages", trouble), serve("chat", say("Hello."))
    *events, outcome = [event async for event in agent_on(down, spare).stream("Hi")]
    assert (outcome.output, on_screen(events), len(down.requests)) == ("Hello.", "Hello.", requests)
    assert "falling_back" in states(outcome)


@pytest.mark.parametrize(
    ("trouble", "state"),
    [
        (refuse(), "refused"),
        (http_error(400, code="content_policy_violation"), "refused"),
        (cut(refuse()), "unknown_disconnect"),
        (http_error(400), "failed"),
        (http_error(401), "failed"),
    ],
)
async def test_never_after_a_refusal_or_a_mistake(serve, trouble, state):
    spare = serve("messages")
    assert (await agent_on(serve("chat", trouble), spare).run("Hi")).state == state
    assert not spare.requests


@pytest.mark.parametrize(
    "script", [[cut(server_call("code_execution"))], [server_call("code_execution") + LOOK, DOWN]]
)
async def test_never_once_a_servers_tool_may_have_acted(serve, shop, script):
    spare = serve("chat")
    outcome = await agent_on(serve("messages", *script), spare, tools=shop.tools).run("Hi")
    assert (outcome.ok, spare.requests) == (False, [])


async def test_a_paused_turn_is_carried_on(serve):
    spare = serve("chat", say("Found."))
    outcome = await agent_on(serve("messages", pause(say("Hm.") + server_call()), DOWN), spare).run(
        "?"
    )
    assert outcome.ok
    assert "server_tool_use" in outcome.explanation


async def test_each_is_tried_in_order_and_the_next_message_starts_with_the_first(serve, store):
    gone = serve("ollama")
    gone.close()
    down, spare = serve("responses", DOWN), serve("chat", say("Hello."), DOWN)
    agent = agent_on(down, gone, spare, store=store, limits=quick(retries=0))
    outcome = await agent.run("Hi", conversation="c")
    assert [turn.model for turn in outcome.turns] == ["responses:m2", "ollama:m1", "chat:m3"]
    assert (await agent.run("Hi", conversation="c")).state == "failed"
    down.play([say("Back.")])
    assert (await agent.run("Hi", conversation="c")).model == "responses:m2"


async def test_no_run_sits_out_a_pause_that_another_was_asked_for(serve):
    limited = serve("chat", http_error(429, headers={"retry-after": "100"}))
    agent = agent_on(limited, serve("ollama", say("Hello.")))
    outcomes = [await asyncio.wait_for(agent.run("Hi"), 50) for _ in range(2)]
    assert ([x.ok for x in outcomes], len(limited.requests)) == ([True, True], 1)


async def test_a_waiting_run_goes_on_with_the_model_that_it_had(serve, shop, store):
    down, spare = serve("messages", DOWN), serve("chat", PAY, say("Paid."))
    tools = [tool(approval=True)(shop.pay)]
    waiting = await agent_on(down, spare, tools=tools, store=store).run("Pay.", run_id="r")
    ids = [made.id for made in waiting.waiting]
    with pytest.raises(UsageError, match="'chat' protocol"):
        await agent_on(down, tools=tools, store=store).resume("r", approve=ids)
    outcome = await agent_on(down, spare, tools=tools, store=store).resume("r", approve=ids)
    assert (outcome.ok, len(down.requests), shop.paid) == (True, 4, [1000])


async def test_a_pdf_is_left_out_on_the_record(serve):
    agent = agent_on(serve("messages", DOWN), serve("ollama", say("What PDF?")))
    outcome = await agent.run(["Read.", Media("application/pdf", "JVBERg==")])
    assert "not passed on: pdf" in outcome.explanation


def falling(protocol="responses", **settings):
    return Hand(protocol, fallback=["chat:spare"], limits=Limits(retries=0), **settings)


@pytest.mark.parametrize("word", ["failed", "failed.x"])
@pytest.mark.parametrize("is_retrieved", [False, True])
def test_a_response_that_failed_on_the_server(word, is_retrieved):
    hand = falling().tell(*[trouble("stream_lost", "resp_1")] * is_retrieved)
    assert (
        hand.tell(wire(word, error=Fault("No.", code="server_error"))).run.state == "falling_back"
    )


@pytest.mark.parametrize(("trigger", "state"), [("cancel", "cancelled"), ("deadline", "exhausted")])
def test_a_response_that_cannot_be_read_again_and_then_a_stop(trigger, state):
    hand = falling().tell(trouble("stream_lost", "resp_1"), trouble("not_retrieved", status=404))
    assert hand.run.state == "falling_back"
    assert hand.tell(e.Stop(trigger)).run.state == state


def test_what_only_one_protocol_has_is_refused(tmp_path):
    (machine := tmp_path / "own.yaml").write_text("name: own\nextends: messages")
    (other := tmp_path / "other.yaml").write_text("name: other\nextends: chat")
    for settings, complaint in [
        ({"tools": [{"type": "web_search_20250305"}]}, "web_search"),
        ({"machine": machine}, "extends: chat"),
        ({"fallback": "chat:m"}, "a list"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            Agent("messages:m", **{"fallback": ["chat:m"], **settings})
    assert Agent("messages:m", fallback=["chat:m"], machine=[machine, other])


async def test_with_gives_one_run_its_own_settings(chat, shop, store):
    chat.play([say("7")])
    agent = chat.agent(tools=iter(shop.tools), instructions="Long.", store=store, api_key="key")
    other = agent.with_(instructions="Short.", output=int).with_(limits=quick(output_tokens=99))
    assert (await other.run("?", run_id="r")).output == 7
    assert (await agent.with_(tools=[shop.balance], params={"seed": 1}).run("?")).output == "7"
    await agent.run("?")
    first, second, third = (request.body for request in chat.requests)
    assert (first["messages"][0]["content"][:6], first["max_tokens"]) == ("Short.", 99)
    assert [len(body["tools"]) for body in (first, second, third)] == [2, 1, 2]
    assert (second["seed"], "seed" in third, third["messages"][0]["content"]) == (1, False, "Long.")
    assert (await agent.runs.get("r")).ok
    assert other._runtime.endpoint is agent._runtime.endpoint
    assert other._runtime.toolbox is agent._runtime.toolbox


async def test_another_model_gets_no_key_of_the_first(chat, serve):
    other = serve("chat", say("Hi."))
    agent = chat.agent(api_key="first-key").with_(model="chat:other", base_url=other.base_url)
    await agent.run("Hi")
    assert "first-key" not in str(dict(other.requests[0].headers))


def test_with_checks_what_it_is_given(shop, task_file):
    task = task_file("rules: {small: {tools: [pay], require: args.cents < 5, says: Too much.}}")
    for settings in [{"task": task}, {"done_when": [receipt("pay")]}]:
        with pytest.raises(UsageError, match="pay"):
            Agent("chat:m", tools=shop.tools, **settings).with_(tools=[shop.balance])
    with pytest.raises(TypeError, match="instructions"):
        Agent("chat:m").with_(instruction="Hi")
