"""The runs of one model share its limits."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from turnstate import Agent, Limits, Model, UsageError
from turnstate.testing import call, http_error, say, stall
from turnstate.transport.gate import Gate

DONE = say("Done.")


def test_threads_keep_to_max_concurrent(chat):
    under_way, counts, pair = [], [], threading.Barrier(2, timeout=60)

    def answer(request):
        under_way.append(request)
        pair.wait()
        time.sleep(0.02)
        counts.append(len(under_way))
        pair.wait()
        under_way.pop()
        return DONE

    chat.play(answer)
    agent = chat.agent(max_concurrent=2)
    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(agent.run_sync, ["Go."] * 6))
    assert counts == [2] * 6


async def test_a_run_holds_no_place_while_its_tools_work(chat):
    async def ask():
        return (await agent.run("Inner.")).output

    chat.play([call(ask), DONE])
    agent = chat.agent(tools=[ask], max_concurrent=1)
    assert (await agent.run("Go.")).calls[0].result == "Done."


async def test_runs_that_are_stopped_give_their_places_back(chat):
    chat.play(lambda request: stall() if request.history[0]["content"] == "Hang." else DONE)
    model = Model(chat.name, base_url=chat.base_url, max_concurrent=1)
    hasty, patient = (Agent(model, limits=Limits(seconds=seconds)) for seconds in (0.5, 60))
    stopped = await asyncio.gather(*(hasty.run("Hang.") for _ in range(3)))
    assert [outcome.state for outcome in stopped] == ["exhausted"] * 3
    assert (await patient.run("Go.")).ok


async def test_a_turn_that_comes_with_a_cancellation_is_passed_on():
    gate, passed = Gate(1), []

    async def enter(name):
        async with gate.passage(None, 120):
            passed.append(name)

    async with gate.passage(None, 120):
        tasks = [asyncio.create_task(enter(name)) for name in "abcd"]
        await asyncio.sleep(0)
        tasks[1].cancel()
    tasks[0].cancel()
    await asyncio.wait(tasks)
    assert passed == ["c", "d"]


async def test_one_429_holds_back_every_run(chat):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return http_error(429, "Try again in 300ms.") if times[-1] - times[0] < 0.3 else DONE

    chat.play(answer)
    agent = chat.agent(max_concurrent=1)
    outcomes = await asyncio.gather(*(agent.run("Go.") for _ in range(5)))
    assert all(outcomes) and sorted(len(each.turns) for each in outcomes) == [1, 1, 1, 1, 2]


async def test_a_wait_that_no_run_sits_out_is_not_shared(chat):
    chat.play([http_error(429, "Try again in 2h."), DONE])
    agent = chat.agent(limits=Limits(seconds=30))
    assert [(await agent.run("Go.")).state for _ in range(2)] == ["failed", "completed"]


@pytest.mark.parametrize("most", [0, 1.5, True])
def test_max_concurrent_is_a_count(chat, most):
    with pytest.raises(UsageError, match="max_concurrent"):
        chat.agent(max_concurrent=most)
