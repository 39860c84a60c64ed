"""Results that come from outside, edited approvals, and what a `Context` brings."""

import asyncio
import time

import pytest

from tests.support.by_hand import Hand, declared
from tests.support.faulty_store import FaultyStore, entering
from tests.support.shop import PAY, play
from turnstate import (
    Applied,
    CallProgress,
    Context,
    ConversationBlocked,
    Deferred,
    NotApplied,
    RunBusy,
    StoreError,
    ToolError,
    UsageError,
    receipt,
    tool,
)
from turnstate.journal import call_events as c
from turnstate.run import events as e
from turnstate.testing import call, cut, say

SCRIPT = [call("job", number=1), say("Done.")]


class Jobs:
    def __init__(self, seconds=None, **options):
        self.started, self.before_deferring = [], None

        @tool(**options)
        async def job(ctx: Context[None], number: int):
            self.started.append(ctx)
            if self.before_deferring:
                await self.before_deferring(ctx)
            raise Deferred(seconds)

        self.tools = [job]


def ids(outcome):
    return [made.id for made in outcome.waiting]


@pytest.fixture
def later(monkeypatch):
    now = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: now() + seconds)


async def test_several_at_once_with_a_result_and_an_error(model, store):
    model.play([call("job", number=1) + call("job", number=2), say("Done.")])
    jobs = Jobs()
    agent = model.agent(tools=jobs.tools, store=store, done_when=[receipt("job")])
    waiting = await agent.run("Go.", run_id="r")
    first, second = ids(waiting)
    assert (waiting.state, [ctx.call_id for ctx in jobs.started]) == (
        "awaiting_result",
        ids(waiting),
    )
    assert (await agent.resume("r")).journal == waiting.journal
    assert ids(await agent.resume("r", results={second: ToolError("No room.")})) == [first]
    outcome = await agent.resume("r", results={first: {"rows": 3}})
    assert (outcome.ok, model.requests[1].results) == (True, ['{"rows": 3}', "Error: No room."])
    again = await agent.resume("r", results={first: {"rows": 4}, second: ToolError("No room.")})
    assert (again.journal, len(jobs.started)) == (outcome.journal, 2)
    with pytest.raises(UsageError, match="its state is failed"):
        await agent.resume("r", results={second: "fine"})


async def test_another_write_waits_for_the_result(chat, shop):
    chat.play([call("job", number=1) + PAY, say("Done.")])
    agent = chat.agent(tools=[*Jobs().tools, shop.pay])
    waiting = await agent.run("Go.")
    assert shop.paid == []
    with pytest.raises(UsageError, match="cannot be given a result"):
        await agent.resume(waiting.run_id, results={waiting.calls[1].id: "paid"})
    assert (await agent.resume(waiting.run_id, results={ids(waiting)[0]: 1})).ok
    assert shop.paid == [1000]


async def test_a_result_that_comes_before_the_run_waits(chat, store):
    async def webhook(ctx):
        for result in ("first", "second"):
            outcome = await agent.resume(ctx.run_id, results={ctx.call_id: result})
            assert outcome.state == "pending_tool"

    chat.play(SCRIPT)
    (jobs := Jobs()).before_deferring = webhook
    outcome = await (agent := chat.agent(tools=jobs.tools, store=store)).run("Go.", run_id="r")
    assert (outcome.ok, outcome.receipts[0].result, await store.inbox("r")) == (True, "first", {})


async def test_an_early_result_that_contradicts_an_earlier_one_is_refused(chat, store):
    async def webhook(ctx):
        await agent.resume("r", results={ctx.call_id: ToolError("No.")})
        with pytest.raises(UsageError, match="both a result and an error"):
            await agent.resume("r", results={ctx.call_id: "paid"})

    chat.play(SCRIPT)
    (jobs := Jobs()).before_deferring = webhook
    outcome = await (agent := chat.agent(tools=jobs.tools, store=store)).run("Go.", run_id="r")
    assert outcome.calls[0].state == "failed"


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("options", [{"effect": "idempotent"}, {"reconcile": NotApplied}, {}])
async def test_an_early_result_makes_a_new_try_needless(chat, ollama, store, options, is_inner):
    async def webhook(ctx):
        await agent.resume(ctx.run_id, results={ctx.call_id: "paid"})
        raise TimeoutError

    ollama.play(SCRIPT)
    chat.play([call("ask", prompt="Go."), say("Done.")])
    (jobs := Jobs(**options)).before_deferring = webhook
    agent = ollama.agent(tools=jobs.tools, store=store)
    agent = chat.agent(tools=[agent.as_tool("ask")], store=store) if is_inner else agent
    assert (await agent.run("Go.", run_id="r")).ok
    assert (len(jobs.started), ollama.requests[1].results) == (1, ["paid"])


@pytest.mark.parametrize(
    ("options", "state"),
    [({"effect": "idempotent"}, "backing_off"), ({"reconcile": NotApplied}, "reconciling")],
)
def test_a_result_between_two_tries(options, state):
    hand = Hand(tools=[declared("job", **options)]).ask_for("job").tell(c.Interrupted("n-1"))
    assert hand.states == [state]
    assert hand.tell(c.Delivered("n-1", "paid")).states == ["succeeded"]


async def test_an_early_result_settles_a_run_that_is_cancelled(chat, durable):
    async def webhook(ctx):
        await agent.resume("r", results={ctx.call_id: "paid"})

    chat.play(SCRIPT)
    (jobs := Jobs()).before_deferring = webhook
    agent = chat.agent(tools=jobs.tools, store=FaultyStore(durable, entering("succeeded")))
    with pytest.raises(StoreError):
        await agent.run("Go.", run_id="r")
    outcome = await agent.cancel("r")
    assert (outcome.state, outcome.receipts[0].result) == ("cancelled", "paid")


async def test_an_error_does_not_speak_for_a_second_try(chat, later):
    chat.play(SCRIPT)
    agent = chat.agent(tools=(jobs := Jobs(60, once="number")).tools)
    (call_id,) = ids(await agent.run("Go.", run_id="r"))
    later(61)
    await agent.resume("r", settle=dict.fromkeys(ids(await agent.resume("r")), NotApplied()))
    for _ in range(2):
        outcome = await agent.resume("r", results={call_id: ToolError("The first job failed.")})
        assert outcome.state == "unknown_effect"
    assert (await agent.resume("r", results={call_id: "The second is done."})).ok
    assert len(jobs.started) == 2


async def test_a_message_cannot_replace_a_write_that_waits(chat, store):
    chat.play(SCRIPT)
    agent = chat.agent(tools=Jobs().tools, store=store)
    waiting = await agent.run("Go.", conversation="c", run_id="r")
    with pytest.raises(ConversationBlocked, match="may have changed"):
        await agent.run("Never mind.", conversation="c", if_busy="replace")
    assert (await agent.resume("r", results={ids(waiting)[0]: 1})).reply == "Done."


async def test_an_early_read_whose_response_is_lost_stops_waiting(chat):
    script = [cut(call("job", number=1)), say("Done.")]
    outcome = await play(chat, script, tools=Jobs(effect="read").tools, early_reads=True)
    assert (outcome.ok, outcome.calls[0].state) == (True, "skipped")


async def test_results_that_race_their_runs(chat, store):
    async def deliver(ctx, turns):
        for _ in range(turns):
            await asyncio.sleep(0 if turns < 10 else 0.001)
        await agent.resume(ctx.run_id, results={ctx.call_id: "fine"})

    async def webhook(ctx):
        senders.extend(asyncio.create_task(deliver(ctx, int(ctx.run_id) + n)) for n in range(2))

    chat.play(lambda request: SCRIPT[len(request.results)])
    (jobs := Jobs()).before_deferring, senders = webhook, []
    agent = chat.agent(tools=jobs.tools, store=store)
    await asyncio.gather(*(agent.run("Go.", run_id=str(n)) for n in range(20)))
    await asyncio.gather(*senders)
    assert [run.state for run in await agent.runs.find()] == ["completed"] * 20
    assert (len(jobs.started), len(chat.requests)) == (20, 40)


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize("result", ["fine", ToolError("No.")])
async def test_a_result_for_a_run_that_crashed_before_it_waited(chat, durable, effect, result):
    chat.play(SCRIPT)
    jobs = Jobs(effect=effect)
    agent = chat.agent(tools=jobs.tools, store=FaultyStore(durable, entering("awaiting_result")))
    with pytest.raises(StoreError):
        await agent.run("Go.", run_id="r")
    outcome = await agent.resume("r", results={jobs.started[0].call_id: result})
    assert (outcome.ok, len(jobs.started), len(outcome.receipts)) == (True, 1, result == "fine")


@pytest.mark.parametrize(
    ("options", "state", "fate"),
    [
        ({"effect": "read"}, "completed", "failed"),
        ({}, "unknown_effect", "unknown"),
        ({"reconcile": lambda: Applied("found")}, "completed", "succeeded"),
    ],
)
async def test_a_deadline_says_nothing_of_a_write(chat, later, options, state, fate):
    chat.play(SCRIPT)
    agent = chat.agent(tools=Jobs(60, **options).tools)
    (made,) = (await agent.run("Go.", run_id="r")).waiting
    assert made.deadline == pytest.approx(time.time() + 60, abs=30)
    assert (await agent.resume("r")).state == "awaiting_result"
    later(61)
    outcome = await agent.resume("r")
    assert (outcome.state, outcome.calls[0].state) == (state, fate)
    if fate == "unknown":
        assert (await agent.resume("r", results={made.id: "late"})).ok


async def test_a_conversation_waits_for_the_result_until_its_deadline(chat, later):
    chat.play(SCRIPT)
    agent = chat.agent(tools=Jobs(60, effect="read").tools)
    waiting = await agent.run("Go.", conversation="c")
    with pytest.raises(ConversationBlocked, match="results="):
        await agent.run("Any news?", conversation="c")
    with pytest.raises(RunBusy, match="results="):
        await agent.run("Any news?", after=waiting)
    later(61)
    assert (await agent.run("Any news?", conversation="c")).ok
    assert "did not arrive in time" in chat.requests[-1].results[0]


@pytest.mark.parametrize(("effect", "state"), [("read", "cancelled"), ("write", "unknown_effect")])
@pytest.mark.parametrize("also_asks", [False, True])
@pytest.mark.parametrize("event", [e.Cancel({}), e.Cancel({}, "deadline"), e.Supersede()])
def test_to_stop_waiting_does_not_stop_a_write(effect, state, also_asks, event):
    tools = [declared("job", effect), declared("ask", approval=True)]
    hand = Hand(tools=tools).ask_for("job", *["ask"] * also_asks).tell(c.WasDeferred("n-1"))
    assert hand.run.state == ("awaiting_approval" if also_asks else "awaiting_result")
    is_late = state == "cancelled" and event == e.Cancel({}, "deadline")
    assert hand.tell(event).run.state == ("exhausted" if is_late else state)


@pytest.mark.parametrize(("effect", "state"), [("read", "cancelled"), ("write", "unknown_effect")])
def test_a_run_that_is_being_stopped_does_not_begin_to_wait(effect, state):
    hand = Hand(tools=[declared("job", effect)]).ask_for("job")
    assert hand.tell(e.Stop("cancel"), c.WasDeferred("n-1")).run.state == state


@pytest.mark.parametrize("way", ["outer", "inner", "early", "expired"])
async def test_an_inner_agents_call(chat, ollama, store, later, way):
    async def webhook(ctx):
        await agent.resume(ctx.run_id, results={ctx.call_id: "fine"})

    ollama.play(SCRIPT)
    chat.play([call("ask", prompt="Go."), say("Done.")])
    (jobs := Jobs(60, effect="read")).before_deferring = webhook if way == "early" else None
    agent = chat.agent(tools=[ollama.agent(tools=jobs.tools).as_tool("ask")], store=store)
    outcome = await agent.run("Go.", run_id="r")
    assert outcome.state == ("completed" if way == "early" else "awaiting_result")
    if way == "outer":
        await agent.resume("r", results={ids(outcome)[0]: "fine"})
    elif way == "expired":
        later(61)
    else:
        for _ in range(2):
            await webhook(jobs.started[0])
    assert (await agent.resume("r")).ok
    assert (ollama.requests[1].results == ["fine"]) == (way != "expired")


@pytest.mark.parametrize("result", [OSError("No."), Applied(1), ToolError, iter([1])])
async def test_what_is_no_result_earns_no_receipt(chat, result):
    with pytest.raises(UsageError):
        await chat.agent().resume("r", results={"c": result})


@pytest.fixture
async def asking(chat, shop, store, task_file):
    task = task_file(
        """
        rules:
          most: {tools: [pay], require: args.cents <= 5000, says: Too much.}
          usual: {tools: [pay], require: args.cents <= 2000, else: approval}
        """
    )
    chat.play([PAY, say("Done.")])
    agent = chat.agent(tools=[tool(approval=True, once="cents")(shop.pay)], store=store, task=task)
    agent.waiting = await agent.run("Pay.", run_id="r")
    agent.edit = lambda **new: agent.resume("r", edit={ids(agent.waiting)[0]: new})
    return agent


async def test_an_edit_runs_with_its_arguments_and_the_model_is_told(asking, chat, shop):
    for _ in range(2):
        outcome = await asking.edit(cents=500)
    (paid,) = outcome.receipts
    assert (shop.paid, paid.arguments, paid.key) == ([500], {"cents": 500}, "[500]")
    assert chat.requests[1].results == [
        'A person changed the arguments of this call to {"cents": 500}.\npaid 500'
    ]
    with pytest.raises(UsageError, match="cannot be edited"):
        await asking.edit(cents=600)


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize(
    ("arguments", "changed_by"),
    [
        ({"to": "Ann", "cents": 1}, ()),
        ({"cents": 1, "to": "Ann", "note": ""}, ()),
        ({"cents": 1, "to": "Ann", "note": "Sorry."}, ("person",)),
    ],
)
async def test_an_edit_that_changes_nothing_is_an_approval(
    chat, ollama, is_inner, arguments, changed_by
):
    paid = []

    @tool(approval=True)
    def pay(cents: int, to: str, note: str = "") -> str:
        paid.append(cents)
        return "paid"

    ollama.play([call(pay, cents=1, to="Ann"), say("Paid.")])
    agent = ollama.agent(tools=[pay])
    if is_inner:
        chat.play([call("ask", prompt="Pay."), say("Done.")])
        agent = chat.agent(tools=[agent.as_tool("ask")])
    (asked,) = ids(await agent.run("Go.", run_id="r"))
    for _ in range(2):
        outcome = await agent.resume("r", edit={asked: arguments})
    (made,) = next(iter(outcome.inner_runs.values()), outcome).calls
    assert (made.changed_by, made.took("approve"), paid) == (changed_by, not changed_by, [1])
    assert ("A person changed" in ollama.requests[1].results[0]) == bool(changed_by)


@pytest.mark.parametrize("arguments", [{}, {"cents": "many"}, {"cents": 5, "to": "me"}])
async def test_an_edit_that_does_not_fit_changes_nothing(asking, arguments):
    with pytest.raises(UsageError, match="Invalid arguments"):
        await asking.edit(**arguments)
    assert (await asking.runs.get("r")).journal == asking.waiting.journal


async def test_an_edit_that_a_rule_forbids_is_refused_and_the_call_still_waits(asking, shop):
    with pytest.raises(UsageError, match=r"still waits\. Too much"):
        await asking.edit(cents=9000)
    assert (await asking.runs.get("r")).journal == asking.waiting.journal
    assert ((await asking.edit(cents=500)).ok, shop.paid) == (True, [500])


@pytest.mark.parametrize("owner", ["inner", "outer"])
async def test_an_inner_call_is_edited_within_the_rules(chat, ollama, shop, task_file, owner):
    rules = "rules: {most: {tools: [pay], require: args.cents <= 5000, says: Too much.}}"
    tasks = {"inner": None, "outer": None, owner: task_file(rules)}
    ollama.play([PAY, say("Paid.")])
    chat.play([call("ask", prompt="Pay."), say("Done.")])
    inner = ollama.agent(tools=[tool(approval=True)(shop.pay)], task=tasks["inner"])
    agent = chat.agent(tools=[inner.as_tool("ask")], task=tasks["outer"])
    (asked,) = ids(await agent.run("Go.", run_id="r"))
    with pytest.raises(UsageError, match="Too much"):
        await agent.resume("r", edit={asked: {"cents": 9000}})
    assert ((await agent.resume("r", edit={asked: {"cents": 5}})).ok, shop.paid) == (True, [5])


async def test_an_edit_that_breaks_another_rule_is_asked_about_again(asking, shop):
    for _ in range(2):
        (again,) = (await asking.edit(cents=3000)).waiting
    assert (again.arguments, again.broken_rules[0].rule, shop.paid) == (
        {"cents": 3000},
        "usual",
        [],
    )
    assert (await asking.resume("r", approve=[again.id])).ok
    assert shop.paid == [3000]


async def test_an_inner_agents_call_can_be_edited(chat, ollama, shop):
    ollama.play([PAY, say("Paid.")])
    chat.play([call("ask", prompt="Pay."), say("Done.")])
    agent = chat.agent(tools=[ollama.agent(tools=[tool(approval=True)(shop.pay)]).as_tool("ask")])
    (asked,) = ids(await agent.run("Go.", run_id="r"))
    with pytest.raises(UsageError, match="Invalid arguments"):
        await agent.resume("r", edit={asked: {"cents": "many"}})
    assert (await agent.resume("r", edit={asked: {"cents": 5}})).ok
    assert shop.paid == [5]


async def test_an_approval_function_sees_the_calls_before_it(chat, shop):
    def over_budget(ctx: Context[int], cents):
        return cents + sum(x.arguments["cents"] for x in ctx.receipts) > ctx.deps

    chat.play([PAY + call("pay", cents=600), say("Done.")])
    agent = chat.agent(tools=[tool(approval=over_budget)(shop.pay)])
    waiting = await agent.run("Go.", deps=1500)
    assert (shop.paid, waiting.waiting[0].arguments) == ([1000], {"cents": 600})
    assert (await agent.resume(waiting.run_id, approve=ids(waiting), deps=1500)).ok


async def test_progress_reaches_the_stream_from_a_thread(chat):
    def job(ctx: Context[None], number: int):
        ctx.progress("half way", 0.5)

    assert (await play(chat, SCRIPT, tools=[job])).ok
    chat.play(SCRIPT)
    *events, outcome = [event async for event in chat.agent(tools=[job]).stream("Go.")]
    assert CallProgress(outcome.calls[0].id, "half way", 0.5) in events
