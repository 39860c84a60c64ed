"""Hooks pass, replace or block, and what they take out is kept nowhere."""

import asyncio
import json
import logging
import re
import threading
from pathlib import Path
from types import SimpleNamespace
from types import SimpleNamespace as hook

import pytest
from pydantic import BaseModel

from tests.support.by_hand import Hand, declared
from tests.support.chatting import Desk, until
from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import LOOK, PAY, on_screen, play
from turnstate import (
    Agent,
    Applied,
    Blocked,
    Context,
    Deferred,
    Limits,
    Preview,
    StoreError,
    ToolError,
    UsageError,
    receipt,
    report,
    tool,
)
from turnstate.journal import call_events as c
from turnstate.run import events as e
from turnstate.testing import call, say
from turnstate.tools.results import Noted, Unsettled

CARD = "4111111111111111"


def masked(value):
    return json.loads(re.sub(r"\d{16}", "[card]", json.dumps(value)))


class Masker:
    def on_prompt(self, text):
        return masked(text)

    async def after_call(self, call, result):
        return masked(result)


def forbid(*_):
    raise Blocked("Not here.")


def fail(*seen):
    raise ValueError(seen)


@pytest.fixture
def kept(tmp_path, caplog, chat):
    """A store's path, and a check that the card is nowhere."""
    caplog.set_level(logging.INFO, "turnstate")
    yield tmp_path / "runs.db"
    files = b"".join(map(Path.read_bytes, tmp_path.glob("runs.db*")))
    assert files and CARD.encode() not in files
    assert CARD not in caplog.text + json.dumps([request.body for request in chat.requests])


async def test_a_prompt_is_replaced_before_it_is_stored(chat, kept):
    chat.play([say("Ok.")])
    agent = chat.agent(hooks=[Masker()], store=kept)
    for _ in range(2):
        outcome = await agent.run(f"Use {CARD}.", run_id="r")
    assert (outcome.prompt, len(chat.requests)) == ("Use [card].", 1)
    assert [(x.hook, x.point, x.verdict) for x in outcome.verdicts] == [
        ("Masker", "on_prompt", "replaced")
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [(forbid, "Not here."), (fail, "raised ValueError"), (lambda text: False, "returned a bool")],
)
async def test_a_blocked_prompt_is_neither_stored_nor_sent(chat, kept, function, reason):
    outcome = await chat.agent(hooks=[hook(on_prompt=function)], store=kept).run(CARD)
    assert (outcome.state, outcome.prompt, chat.requests) == ("blocked", None, [])
    assert reason in outcome.explanation
    assert CARD not in report(outcome)


NO_CARDS = hook(on_prompt=lambda text: forbid() if CARD in text else None)


@pytest.mark.parametrize("if_busy", ["wait", "reject", "replace", "steer"])
async def test_a_blocked_message_leaves_the_conversation_as_it_was(chat, store, if_busy):
    desk = Desk(chat, store, hooks=[NO_CARDS])
    waiting = await desk.send("pay")
    assert (await desk.send(CARD, if_busy=if_busy)).state == "blocked"
    assert (await desk.agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok
    await desk.send("next")
    assert await desk.said() == ["pay", "Re: pay", "next", "Re: next"]


async def test_after_a_blocked_prompt_comes_what_was_before_it(chat, store):
    agent = Desk(chat, store, hooks=[NO_CARDS]).agent
    for first in (await agent.run("hello"), await agent.run("pay")):
        blocked = await agent.run(CARD, after=first)
        with pytest.raises(UsageError):
            await agent.run(after=await agent.run(CARD))
        third = await agent.run("third", after=blocked)
        assert [x.text for x in third.transcript if x.role == "user"] == [first.prompt, "third"]


async def test_a_message_that_is_sent_is_screened_too(chat, kept):
    desk = Desk(chat, kept, hooks=[Masker()])
    stricter = desk.agent.with_(hooks=[NO_CARDS, Masker()])
    held = await desk.held(run_id="r")
    await desk.agent.send("r", f"also {CARD}")
    with pytest.raises(Blocked, match="Not here"):
        await stricter.send("r", CARD)
    with pytest.raises(UsageError, match="lacks it"):
        await desk.agent.with_(hooks=[]).send("r", CARD)
    desk.may_go_on.set()
    assert (await held).reply == "Re: also [card]"


def raising(error):
    def function():
        raise error

    return function


@pytest.mark.parametrize("function", [lambda: {"card": CARD}, raising(ToolError(f"Bad: {CARD}"))])
async def test_a_result_is_replaced_before_it_is_stored_or_shown(chat, kept, function):
    chat.play([call("find"), say("Ok.")])
    agent = chat.agent(tools=[tool(name="find")(function)], hooks=[Masker()], store=kept)
    assert CARD not in repr([event async for event in agent.stream("Go.")])
    assert "[card]" in chat.requests[1].results[0]


@pytest.mark.parametrize("way", ["settled", "delivered", "failed", "reconciled", "early", "late"])
async def test_whichever_way_the_result_comes(chat, kept, way):
    may_return = threading.Event()

    @tool(reconcile=(lambda: Applied(CARD)) if way == "reconciled" else None, timeout=1)
    def charge(ctx: Context[None]):
        if way == "early":
            agent.resume_sync("r", results={ctx.call_id: CARD})
        if way == "late":
            may_return.wait(30)
            return CARD
        raise OSError if way in ("settled", "reconciled") else Deferred

    chat.play([call(charge), say("Ok.")])
    agent = chat.agent(tools=[charge], hooks=[Masker()], store=kept)
    call_id = (await agent.run("Go.", run_id="r")).calls[0].id
    if way == "late":

        async def has_returned():
            return (await agent.runs.get("r")).receipts

        may_return.set()
        await until(has_returned)
    word = {
        "settled": {"settle": {call_id: Applied(CARD)}},
        "delivered": {"results": {call_id: CARD}},
        "failed": {"results": {call_id: ToolError(CARD)}},
    }
    assert (await agent.resume("r", **word.get(way, {}))).ok
    assert "[card]" in chat.requests[-1].results[0]


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("lack", ["hooks", "name", "deps"])
async def test_a_result_from_a_caller_who_cannot_screen_it_is_refused(chat, kept, is_early, lack):
    async def deliver(call_id):
        other = agent.with_(**{"hooks": {"hooks": []}, "name": {"name": "b"}, "deps": {}}[lack])
        with pytest.raises(UsageError) as refusal:
            await other.resume(
                "r", results={call_id: CARD}, deps=None if lack == "deps" else masked
            )
        refusals.append(refusal)

    async def charge(ctx: Context[object]):
        if is_early:
            await deliver(ctx.call_id)
        raise Deferred

    chat.play([call(charge), say("Ok.")])
    hooks, refusals = [hook(after_call=lambda call, result, ctx: ctx.deps(result))], []
    agent = chat.agent(tools=[charge], hooks=hooks, store=kept)
    (waiting,) = (await agent.run("Go.", run_id="r", deps=masked)).waiting
    if not is_early:
        await deliver(waiting.id)
    outcome = await agent.resume("r", results={waiting.id: CARD}, deps=masked)
    assert (len(refusals), outcome.receipts[0].result) == (1, "[card]")


@pytest.mark.parametrize("function", [lambda: Noted({"id": 7}, CARD), raising(Unsettled(CARD))])
async def test_what_an_mcp_server_says_beside_a_result(chat, kept, function):
    tools = [tool(name="find", effect="read")(function)]
    assert await play(chat, [call("find"), say("Ok.")], tools=tools, hooks=[Masker()], store=kept)


async def test_the_hooks_bind_the_calls_of_inner_agents(chat, ollama, kept, shop):
    def before_call(call):
        return forbid() if call.name == "pay" else None

    ollama.play([call("find") + PAY, say("Found.")])
    inner = ollama.agent(tools=[tool(name="find")(lambda: CARD), shop.pay]).as_tool("ask")
    script = [call("ask", prompt="Find."), say("Ok.")]
    hooks = [Masker(), hook(before_call=before_call)]
    assert (await play(chat, script, tools=[inner], hooks=hooks, store=kept)).ok
    assert (ollama.requests[1].results, shop.paid) == (["[card]", "Not run: Not here."], [])


@pytest.mark.parametrize("function", [forbid, fail])
async def test_a_result_that_is_blocked_is_withheld_and_the_write_stands(chat, kept, function):
    script, tools = [call("charge"), say("Ok.")], [tool(name="charge")(lambda: CARD)]
    outcome = await play(chat, script, tools=tools, hooks=[hook(after_call=function)], store=kept)
    assert (outcome.calls[0].state, outcome.receipts[0].result) == ("succeeded", None)
    assert "withheld" in chat.requests[1].results[0]


@pytest.mark.parametrize(
    "function", [forbid, fail, lambda call: {"cents": "many"}, lambda x: False]
)
async def test_a_blocked_call_does_not_run_and_nobody_is_asked(model, shop, function):
    tools, hooks = [tool(approval=True)(shop.pay)], [hook(before_call=function)]
    outcome = await play(model, [PAY, say("No.")], tools=tools, hooks=hooks, early_reads=True)
    assert (outcome.ok, outcome.calls[0].state, shop.paid) == (True, "blocked", [])
    assert model.requests[1].results[0].startswith("Not run: ")


async def test_other_arguments_are_approved_ruled_and_told(chat, shop, task_file, store):
    def before_call(call):
        call.arguments["cents"] //= 2

    task = task_file("rules: {small: {tools: [pay], require: args.cents < 600, says: Too much.}}")
    chat.play([call("pay", cents=2000), PAY, say("Ok.")])
    tools, hooks = [tool(approval=True)(shop.pay)], [hook(before_call=before_call)]
    agent = chat.agent(tools=tools, hooks=hooks, task=task, store=store)
    (asked,) = (await agent.run("Pay.", run_id="r")).waiting
    outcome = await agent.resume("r", approve=[asked.id])
    assert (asked.arguments, shop.paid) == ({"cents": 500}, [500])
    assert (outcome.calls[0].state, outcome.receipts[0].arguments) == ("forbidden", {"cents": 500})
    assert 'changed the arguments of this call to {"cents": 500}' in chat.requests[2].results[1]


async def test_each_write_is_screened_when_its_turn_comes(chat, shop):
    def only_once(call, ctx):
        return forbid() if ctx.receipts else None

    script = [PAY + call("pay", cents=2), say("Ok.")]
    await play(chat, script, tools=shop.tools, hooks=[hook(before_call=only_once)])
    assert shop.paid == [1000]


async def test_a_hook_does_not_make_two_of_one_write(chat, shop):
    amounts = iter([1, 2])
    hooks = [hook(before_call=lambda call: {"cents": next(amounts)})]
    await play(chat, [PAY + PAY, say("Ok.")], tools=shop.tools, hooks=hooks)
    assert shop.paid == [1]


async def test_a_recorded_verdict_stands_after_a_crash(chat, shop, durable):
    chat.play([LOOK, say("Ok.")])
    store, asked = FaultyStore(durable, entering("running"), lands=True), []
    agent = chat.agent(tools=shop.tools, hooks=[hook(before_call=asked.append)], store=store)
    with pytest.raises(StoreError):
        await agent.run("Go.", run_id="r")
    assert (await agent.with_(hooks=[hook(before_call=forbid)]).resume("r")).receipts
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("event", "state"),
    [
        (e.Stop("cancel"), "skipped"),
        (e.Cancel({}), "skipped"),
        (c.Withheld("n-1"), "skipped"),
        (e.Resume((), {}, False), "screening"),
    ],
)
def test_a_call_without_a_verdict_does_not_start(event, state):
    hand = Hand(tools=[declared("pay")], hooks=[hook(before_call=forbid)]).ask_for("pay")
    assert hand.tell(event).states == [state]


async def test_previews_are_held_back_until_the_answer_has_passed(model, shop, store):
    model.play([say(f"Is it {CARD}?") + LOOK, say(f"It is {CARD}."), say("Fine.")])
    agent = model.agent(tools=shop.tools, hooks=[hook(on_answer=masked)], store=store)
    *events, outcome = [x async for x in agent.stream("?", conversation="c", run_id="r")]
    replayed = [x async for x in agent.attach("r")]
    for seen in (events, replayed):
        assert [x.text for x in seen if isinstance(x, Preview)] == ["It is [card]."]
    stored = replayed[-1]
    assert {on_screen(events), outcome.output, stored.output, stored.preview} == {"It is [card]."}
    assert CARD not in repr(stored.transcript)
    await agent.run("And?", conversation="c")
    assert "It is [card]." in json.dumps(model.requests[-1].history)


@pytest.mark.parametrize("function", [forbid, fail])
async def test_a_blocked_answer_is_shown_nowhere(model, function):
    model.play([say(CARD)])
    agent = model.agent(hooks=[hook(on_answer=function)])
    *events, outcome = [event async for event in agent.stream("?")]
    assert (outcome.state, outcome.reply, outcome.preview) == ("blocked", None, "")
    assert CARD not in repr([events, outcome.transcript, outcome.history, outcome.explanation])


class Card(BaseModel):
    number: str


async def test_a_replacement_must_pass_the_checks(chat, store):
    chat.play([say(json.dumps({"number": CARD}))])
    agent = chat.agent(output=Card, hooks=[hook(on_answer=masked)], store=store)
    await agent.run("?", run_id="r")
    assert (await agent.runs.get("r")).output == Card(number="[card]")
    assert (
        await agent.with_(hooks=[hook(on_answer=lambda text: "No.")]).run("?")
    ).state == "rejected"


async def test_no_hook_supplies_a_receipt(chat, shop):
    hooks = [hook(before_call=forbid, on_answer=lambda text: "Paid!")]
    settings = {"tools": shop.tools, "done_when": [receipt("pay")], "hooks": hooks}
    assert (await play(chat, [PAY, say("Hm.")], **settings)).state == "rejected"


async def test_a_result_that_ends_the_run_is_an_answer(chat, store):
    chat.play([call("finish")])
    finish = tool(name="finish", ends=True)(lambda: {"number": CARD})
    agent = chat.agent(tools=[finish], output=Card, hooks=[hook(on_answer=masked)], store=store)
    await agent.run("?", run_id="r")
    assert (await agent.runs.get("r")).output == Card(number="[card]")


async def test_a_hook_that_hangs_blocks(chat, monkeypatch):
    async def hang(text):
        await asyncio.Event().wait()

    monkeypatch.setattr("turnstate.tools.hooks._SECONDS", 0.01)
    assert (await chat.agent(hooks=[hook(on_prompt=hang)]).run("Hi")).state == "blocked"


@pytest.mark.parametrize(
    ("hooks", "complaint"),
    [
        (Masker(), "a list"),
        ([Masker], r"Masker\(\)"),
        ([masked], "none of the methods"),
        ([hook(on_prompt=masked, on_anwser=masked)], "on_answer"),
        ([hook(after_call=masked)], r"\(call, result\)"),
    ],
)
def test_a_hook_that_would_never_be_asked_is_refused(hooks, complaint):
    with pytest.raises(UsageError, match=complaint):
        Agent("chat:m", hooks=hooks)


@pytest.mark.parametrize(
    ("point", "state"),
    [
        ("on_prompt", "blocked"),
        ("before_call", "exhausted"),
        ("after_call", "exhausted"),
        ("on_answer", "exhausted"),
    ],
)
async def test_the_runs_time_bounds_each_hook(chat, shop, monkeypatch, point, state):
    async def hang(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr("turnstate.tools.hooks._SECONDS", 10**6)
    chat.play([call(shop.pay, cents=5), say("Done.")])
    hook, limits = SimpleNamespace(**{point: hang}), Limits(seconds=1, grace_seconds=0)
    assert (
        await chat.agent(tools=[shop.pay], hooks=[hook], limits=limits).run("Go.")
    ).state == state
