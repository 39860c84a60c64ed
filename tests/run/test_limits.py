import asyncio
from itertools import count

import pytest

from tests.support.shop import LOOK, PAY, play, quick
from turnstate import Limits, UsageError, tool
from turnstate.testing import call, say, stall


def new_call_each_time():
    numbers = count()
    return lambda _: call("balance", account=str(next(numbers)))


async def test_an_endless_tool_loop_ends_by_default(model, shop):
    outcome = await play(model, new_call_each_time(), tools=shop.tools)
    assert (outcome.state, len(model.requests)) == ("exhausted", Limits().turns)
    assert "Limits.turns" in outcome.explanation


async def test_the_same_calls_with_the_same_results_are_no_progress(model, shop):
    outcome = await play(model, [LOOK], tools=shop.tools)
    assert (outcome.state, len(model.requests)) == ("exhausted", 4)
    assert "same calls" in outcome.explanation


async def test_a_cycle_of_two_rounds_is_no_progress(chat, shop):
    outcome = await play(chat, [LOOK, call("balance", account="b")] * 10, tools=shop.tools)
    assert (outcome.state, len(chat.requests)) == ("exhausted", 5)


async def test_polling_with_changing_results_is_progress(chat):
    percent = count()

    @tool(effect="read")
    def progress() -> int:
        return next(percent)

    assert (await play(chat, [call(progress)] * 8 + [say("Done.")], tools=[progress])).ok


async def test_a_turn_that_would_pass_the_call_limit_runs_nothing(model, shop):
    outcome = await play(model, [LOOK, PAY + PAY], tools=shop.tools, limits=quick(tool_calls=2))
    assert (outcome.state, shop.looked, shop.paid) == ("exhausted", ["main"], [])


async def test_total_tokens(model, shop):
    script = [LOOK.with_usage(60, 10), LOOK.with_usage(70, 10)]
    outcome = await play(model, script, tools=shop.tools, limits=quick(total_tokens=100))
    assert (outcome.state, len(model.requests), outcome.usage.total_tokens) == ("exhausted", 2, 150)


async def test_out_of_time_during_a_response(model):
    outcome = await play(model, [stall(say("Half"))], limits=quick(seconds=0.5))
    assert (outcome.state, outcome.preview) == ("exhausted", "Half")
    assert (outcome.turns[0].transport, outcome.usage.unknown_attempts) == ("abandoned", 1)


async def test_time_spent_waiting_does_not_count(chat, shop):
    chat.play([PAY, say("Paid.")])
    agent = chat.agent(tools=[tool(approval=True)(shop.pay)], limits=quick(seconds=1))
    waiting = await agent.run("Pay.")
    await asyncio.sleep(1.1)
    assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok


@pytest.mark.parametrize(
    "bad",
    [{"turns": 0}, {"turns": None}, {"turns": 1.5}, {"retries": -1}, {"seconds": float("nan")}],
)
def test_a_senseless_limit_is_refused(bad):
    with pytest.raises(UsageError, match=f"Limits.{next(iter(bad))}"):
        Limits(**bad)
