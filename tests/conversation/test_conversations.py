"""`after=`, `run_id`, and the ways of calling one agent."""

import asyncio
import gc
import weakref

import pytest

from tests.support.shop import LOOK, PAY, play, quick
from turnstate import Agent, RunBusy, UnknownRun, UsageError, receipt, tool
from turnstate.outcome.outcome import Outcome
from turnstate.run.folding import fold
from turnstate.testing import call, cut, end_with, http_error, pause, refuse, say, stall, truncate


async def test_a_conversation_goes_on(model):
    model.play([say("Hello Ann."), say("You are Ann.")])
    agent = model.agent()
    first = await agent.run("I am Ann.")
    assert (await agent.run("Who am I?", after=first)).output == "You are Ann."
    assert model.requests[1].history[:2] == first.history
    assert len(model.requests[1].history) == 3


@pytest.mark.parametrize("prompt", ["Something else.", None])
@pytest.mark.parametrize(
    "step",
    [
        say("Hi"),
        say(""),
        refuse(PAY),
        truncate(PAY),
        cut(PAY),
        end_with("x", PAY),
        http_error(400),
        LOOK,
    ],
)
async def test_any_final_state_can_be_continued_with_a_valid_history(model, shop, step, prompt):
    earlier = await play(model, [step], tools=shop.tools)
    model.play([say("Fine.")])
    assert (await model.agent(tools=shop.tools).run(prompt, after=earlier)).ok
    assert shop.paid == []


@pytest.mark.parametrize("prompt", ["Something else.", None])
async def test_continuing_after_a_server_call_that_never_ran(messages, prompt):
    earlier = await play(messages, [pause()], limits=quick(turns=1))
    messages.play([say("Fine.")])
    assert (await messages.agent().run(prompt, after=earlier)).ok
    assert ("server_tool_use" in str(messages.requests[0].history)) == (prompt is None)


@pytest.mark.parametrize(("prompt", "state"), [("Pay Bob, too.", "rejected"), (None, "completed")])
async def test_earlier_receipts_count_for_the_same_task_only(chat, shop, prompt, state):
    chat.play([PAY, http_error(400), say("Paid.")])
    agent = chat.agent(tools=shop.tools, done_when=[receipt(shop.pay)])
    await agent.run("Pay Ann.", run_id="first")
    assert (await agent.run(prompt, after="first")).state == state
    assert shop.paid == [1000]


async def test_after_cannot_get_round_an_unknown_effect(chat):
    def pay(cents: int):
        raise OSError

    chat.play([PAY])
    agent = chat.agent(tools=[pay])
    with pytest.raises(UsageError, match="Settle the call first"):
        await agent.run("Again.", after=await agent.run("Pay."))


async def test_a_run_id_never_starts_a_second_run(chat, shop):
    chat.play([PAY, say("Paid.")])
    agent = chat.agent(tools=shop.tools)
    first = await agent.run("Pay.", run_id="t1")
    again = await agent.run("Pay.", run_id="t1")
    assert (again.to_dict(), shop.paid, len(chat.requests)) == (first.to_dict(), [1000], 2)
    with pytest.raises(UsageError, match="another prompt"):
        await agent.run("Pay more.", run_id="t1")


async def test_a_live_run_has_one_owner(chat):
    chat.play([stall(say("Hm"))])
    agent = chat.agent()
    events = agent.stream("Hi", run_id="t1")
    await anext(events)
    for attempt in (agent.run("Hi", run_id="t1"), agent.resume("t1"), agent.run("So?", after="t1")):
        with pytest.raises(RunBusy):
            await attempt
    await events.aclose()


async def test_the_agent_forgets_a_run_that_nobody_named(chat):
    class Deps: ...

    chat.play([say("Hi")])
    agent, deps = chat.agent(), Deps()
    outcome = await agent.run("Hi", deps=deps)
    with pytest.raises(UnknownRun):
        await agent.resume(outcome.run_id)
    reference = weakref.ref(deps)
    del deps
    await asyncio.sleep(0)
    gc.collect()
    assert reference() is None


async def test_a_run_is_the_fold_of_its_journal(model, shop):
    script = [http_error(429), PAY + LOOK, cut(say("Pa")), say(""), say("Paid.")]
    outcome = await play(model, script, tools=shop.tools)
    replayed = Outcome(fold(outcome.journal))
    assert (replayed.to_dict(), replayed.history) == (outcome.to_dict(), outcome.history)


async def test_one_agent_serves_many_runs_at_once(model):
    @tool(effect="read")
    async def echo(text: str):
        return text

    model.play(
        lambda r: say(r.results[0]) if r.results else call(echo, text=r.history[0]["content"])
    )
    agent = model.agent(tools=[echo])
    outcomes = await asyncio.gather(*(agent.run(str(number)) for number in range(30)))
    assert [outcome.output for outcome in outcomes] == [str(number) for number in range(30)]


def test_one_agent_under_run_sync_and_several_event_loops(model):
    model.play([say("Hi")])
    agent = model.agent()

    async def inside_a_loop():
        return agent.run_sync("Hi")

    for _ in range(2):
        outcomes = [
            agent.run_sync("Hi"),
            asyncio.run(agent.run("Hi")),
            asyncio.run(inside_a_loop()),
        ]
        assert [len(outcome.turns) for outcome in outcomes if outcome.ok] == [1, 1, 1]


def test_run_sync_inside_a_tool_of_a_sync_run(chat, ollama):
    @tool(effect="read")
    async def ask_colleague():
        return ollama.agent().run_sync("Hi").output

    ollama.play([say("Inner.")])
    chat.play([call(ask_colleague), say("Outer.")])
    assert chat.agent(tools=[ask_colleague]).run_sync("Go.").receipts[0].result == "Inner."


@pytest.mark.parametrize(
    ("model_name", "settings", "complaint"),
    [
        ("qwen3:8b", {}, "PROTOCOL:NAME"),
        ("ollama:", {}, "PROTOCOL:NAME"),
        ("chat:m", {"base_url": "localhost:8000"}, "whole URL"),
        ("chat:m", {"params": {"stream": False}}, "'stream'"),
        ("chat:m", {"params": {"seed": object()}}, "plain JSON"),
        ("chat:m", {"params": {"max_tokens": 5}, "limits": quick(output_tokens=5)}, "both"),
        ("chat:m", {"client": object()}, "async client"),
        ("chat:m", {"api_key": "sk-\u2026"}, "header"),
        ("chat:m", {"output": asyncio.Lock}, "pydantic"),
        ("chat:m", {"limits": {"turns": 3}}, "takes a Limits"),
        ("chat:m", {"server_state": "thread"}, "no server_state"),
        ("chat:m", {"done_when": ["pay"]}, "done_when"),
    ],
)
def test_the_callers_own_mistakes_raise(model_name, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        Agent(model_name, **settings)


@pytest.mark.parametrize(
    "arguments", [{}, {"prompt": " "}, {"prompt": [5]}, {"prompt": "x", "run_id": ""}]
)
async def test_a_run_needs_sensible_arguments(chat, arguments):
    with pytest.raises(UsageError):
        await chat.agent().run(**arguments)
