"""Running tools: order, results, errors, and effects that are not known."""

import asyncio
import contextvars
import json
import threading
from datetime import date

import pytest
from pydantic import BaseModel

from tests.support.shop import LOOK, PAY, play, quick
from tests.support.troubled_tools import CHARGE, flaky
from turnstate import Applied, Context, NotApplied, ToolError, UsageError, tool
from turnstate.testing import call, say

SECRET = "postgres://admin:hunter2@db"


async def test_sync_reads_run_together_and_off_the_event_loop(chat):
    meeting = threading.Barrier(40, timeout=10)

    @tool(effect="read")
    def meet(number: int) -> int:
        meeting.wait()
        return number

    calls = sum((call(meet, number=number) for number in range(40)), say(""))
    await play(chat, [calls, say("Met.")], tools=[meet])
    assert chat.requests[1].results == [str(number) for number in range(40)]


async def test_writes_run_one_at_a_time_after_the_calls_before_them(chat):
    log = []

    async def write(name: str):
        log.append(f"+{name}")
        await asyncio.sleep(0.01)
        log.append(f"-{name}")

    read = tool(effect="read", name="read")(write)
    calls = (
        call(write, name="a") + call(read, name="r") + call(write, name="b") + call(read, name="s")
    )
    await play(chat, [calls, say("Done.")], tools=[write, read])
    assert log[:4] == ["+a", "-a", "+r", "+s"]
    assert log.index("+b") > log.index("-r")


async def test_a_tool_sees_deps_and_the_callers_context_variables(chat):
    tenant = contextvars.ContextVar("tenant")

    @tool(effect="read")
    def whoami(ctx: Context[str]):
        return [ctx.deps, ctx.run_id, tenant.get()]

    tenant.set("ann")
    chat.play([call(whoami), say("Ann.")])
    outcome = chat.agent(tools=[whoami]).run_sync("Who?", deps="shop", run_id="r1")
    assert outcome.receipts[0].result == ["shop", "r1", "ann"]


class Refund(BaseModel):
    day: date


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("plain é", "plain é"),
        (None, "null"),
        ([Refund(day=date(2026, 1, 2))], '[{"day": "2026-01-02"}]'),
        ({"x": float("nan")}, '{"x": "NaN"}'),
        ("file\udcff", "file\ufffd"),
    ],
)
async def test_results_of_any_serialisable_type(model, value, text):
    await play(model, [CHARGE, say("Done.")], tools=[flaky(value)[0]])
    assert model.requests[1].results == [text]


async def test_a_result_that_cannot_be_serialised_is_still_a_success(chat):
    outcome = await play(chat, [CHARGE, say("Done.")], tools=[flaky(object())[0]])
    assert [receipt.name for receipt in outcome.receipts] == ["charge"]
    assert "succeeded" in chat.requests[1].results[0]


async def test_an_oversized_result_is_cut_for_the_model_and_whole_in_the_receipt(model):
    outcome = await play(model, [CHARGE, say("Done.")], tools=[flaky("x" * 60_000)[0]])
    assert "[Cut: 10,000 of 60,000 characters" in model.requests[1].results[0]
    assert outcome.receipts[0].result == "x" * 60_000


async def test_a_tool_error_says_that_nothing_happened(model):
    outcome = await play(model, [CHARGE, say("Sorry.")], tools=[flaky(ToolError("No card."))[0]])
    assert (outcome.ok, outcome.receipts) == (True, [])
    assert model.requests[1].results == ["Error: No card."]


async def test_an_exception_in_a_read_reaches_the_model_by_type_only(model):
    error = RuntimeError(SECRET)
    outcome = await play(model, [CHARGE, say("Sorry.")], tools=[flaky(error, effect="read")[0]])
    assert model.requests[1].results == ["Error: The tool raised RuntimeError."]
    assert outcome.calls[0].exception is error
    assert "hunter2" not in json.dumps(outcome.to_dict()) + repr(outcome.calls)


@pytest.mark.parametrize("error", [OSError(SECRET), SystemExit(1), asyncio.CancelledError()])
async def test_an_exception_in_a_write_leaves_its_effect_unknown(model, shop, error):
    charge, keys = flaky(error)
    outcome = await play(model, [CHARGE + PAY, say("Done.")], tools=[charge, shop.pay])
    assert (outcome.state, len(keys), shop.paid) == ("unknown_effect", 1, [])
    assert [(call.name, call.arguments) for call in outcome.waiting] == [("charge", {"cents": 5})]
    assert "settle=" in outcome.explanation
    assert 'effect="read"' in outcome.explanation
    assert "hunter2" not in outcome.explanation


async def test_a_plain_function_is_taken_to_write(chat):
    def charge(cents: int):
        raise ValueError

    assert (await play(chat, [CHARGE], tools=[charge])).state == "unknown_effect"


@pytest.mark.parametrize(
    ("verdict", "tries", "result"), [(Applied("found"), 1, "found"), (NotApplied(), 2, "fresh")]
)
async def test_settling(model, shop, verdict, tries, result):
    charge, keys = flaky(OSError(), "fresh")
    model.play([CHARGE + PAY, say("Done.")])
    agent = model.agent(tools=[charge, shop.pay])
    waiting = await agent.run("Go.")
    assert (await agent.resume(waiting.run_id)).state == "unknown_effect"
    for _ in range(2):
        outcome = await agent.resume(waiting.run_id, settle={waiting.waiting[0].id: verdict})
        assert (outcome.ok, len(keys), len(set(keys)), shop.paid) == (True, tries, 1, [1000])
    assert model.requests[1].results == [result, "paid 1000"]
    assert waiting.state == "unknown_effect"


async def test_a_wrong_settlement_changes_nothing(chat, shop):
    chat.play([LOOK + CHARGE, say("Done.")])
    agent = chat.agent(tools=[flaky(OSError())[0], shop.balance])
    waiting = await agent.run("Go.")
    read, write = (call.id for call in waiting.calls)
    for settle in [{write: Applied(), "x": Applied()}, {read: NotApplied()}, {write: True}]:
        with pytest.raises(UsageError):
            await agent.resume(waiting.run_id, settle=settle)
    assert (await agent.resume(waiting.run_id)).journal == waiting.journal


@pytest.mark.parametrize(
    ("answer", "state", "tries"),
    [
        (Applied("found"), "completed", 1),
        (NotApplied(), "completed", 2),
        (None, "unknown_effect", 1),
        (False, "unknown_effect", 1),
        (OSError(), "unknown_effect", 1),
    ],
)
async def test_a_reconciler_is_asked_first(chat, answer, state, tries):
    asked = []

    def find_charge(ctx: Context[None], cents: int):
        asked.append((ctx.idempotency_key, cents))
        if isinstance(answer, Exception):
            raise answer
        return answer

    charge, keys = flaky(OSError(), "fresh", reconcile=find_charge)
    outcome = await play(chat, [CHARGE, say("Done.")], tools=[charge])
    assert (outcome.state, len(keys), asked) == (state, tries, [(keys[0], 5)])


async def test_a_write_that_never_applies_fails_within_the_retries(chat):
    charge, keys = flaky(OSError(), reconcile=lambda: NotApplied())
    outcome = await play(chat, [CHARGE, say("Sorry.")], tools=[charge], limits=quick(retries=1))
    assert (outcome.calls[0].state, len(keys)) == ("failed", 2)


async def test_an_idempotent_call_is_tried_again_with_the_same_key(chat):
    charge, keys = flaky(OSError(), OSError(), "ok", effect="idempotent")
    outcome = await play(chat, [CHARGE, CHARGE, say("Done.")], tools=[charge])
    assert outcome.ok
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.parametrize("later", [OSError(), ToolError("The bank is closed.")])
async def test_an_idempotent_call_without_a_result_stays_unknown(chat, later):
    charge, _ = flaky(OSError(), later, effect="idempotent")
    assert (await play(chat, [CHARGE], tools=[charge])).state == "unknown_effect"


@pytest.mark.parametrize(("effect", "state"), [("read", "completed"), ("write", "unknown_effect")])
async def test_a_timeout(chat, effect, state):
    @tool(effect=effect, timeout=0.05)
    async def charge(cents: int):
        await asyncio.Event().wait()

    outcome = await play(chat, [CHARGE, say("Sorry.")], tools=[charge])
    assert (outcome.state, outcome.calls[0].error) == (
        state,
        "The tool timed out after 0.05 seconds.",
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"effect": "idempotent"}, {"reconcile": lambda: NotApplied()}],
    ids=["write", "idempotent", "hasty reconciler"],
)
async def test_a_thread_that_outlasts_its_timeout_is_not_dispatched_again(chat, options):
    threads, release = [], threading.Event()

    @tool(timeout=0.05, **options)
    def charge(cents: int):
        threads.append(threading.current_thread())
        release.wait(10)
        return "late"

    chat.play([CHARGE, say("Done.")])
    agent = chat.agent(tools=[charge])
    waiting = await agent.run("Go.")
    assert waiting.state == "unknown_effect"
    with pytest.raises(UsageError, match="still running"):
        await agent.resume(waiting.run_id, settle={waiting.waiting[0].id: NotApplied()})
    release.set()
    threads[0].join()
    outcome = await agent.resume(waiting.run_id)
    assert (outcome.ok, outcome.receipts[0].result, len(threads)) == (True, "late", 1)


async def test_out_of_time_during_a_write_waits_and_then_ends_exhausted(model, shop):
    async def charge(cents: int):
        await asyncio.Event().wait()

    model.play([CHARGE + PAY, say("Done.")])
    agent = model.agent(tools=[charge, shop.pay], limits=quick(seconds=0.5))
    waiting = await agent.run("Go.")
    assert waiting.state == "unknown_effect"
    outcome = await agent.resume(waiting.run_id, settle={waiting.waiting[0].id: Applied("ok")})
    assert (outcome.state, shop.paid) == ("exhausted", [])
    assert (await agent.run("What now?", after=outcome)).ok
    assert [text[:7] for text in model.requests[1].results] == ["ok", "Not run"]


async def test_a_sync_wrapper_around_a_coroutine_is_awaited(chat, shop):
    def pay(cents: int):
        return shop.pay(cents)

    outcome = await play(chat, [PAY, say("Paid.")], tools=[pay])
    assert (outcome.receipts[0].result, shop.paid) == ("paid 1000", [1000])
