"""`on_change` hears of every wait and ending, whoever has caused it."""

import asyncio

from tests.serving.conftest import reaching, until
from turnstate.testing import call, say

TOLD = [("r", "awaiting_approval"), ("r", "completed")]


async def refund(site, agent):
    site.model.play([call("refund"), say("Refunded.")])
    site.may_end.set()
    waiting = await agent.run("Refund.", run_id="r")
    return await agent.resume("r", approve=[waiting.waiting[0].id])


async def test_changes_made_while_no_worker_ran_are_told_as_they_were(site):
    told = []

    async def note(outcome):
        told.append((outcome.state, [x.name for x in outcome.waiting], outcome.reply))

    async with site.worker().serving(on_change=note):
        pass
    await refund(site, site.worker())
    async with site.worker().serving(on_change=note), site.worker().serving(on_change=note):
        await until(lambda: len(told) == 2)
    assert told == [("awaiting_approval", ["refund"], None), ("completed", [], "Refunded.")]


async def test_the_past_before_the_first_listener_and_other_agents_are_not_told(site):
    site.model.play([say("Hello.")])
    await site.worker().run("Hi.", run_id="before")
    async with (agent := site.worker()).serving(on_change=site.note):
        await site.worker(name="faq").run("Hi.", run_id="other")
        await agent.run("Hi.", run_id="r")
    assert site.told == [("r", "completed")]


async def test_an_inner_run_is_told_of_through_its_outer_one(site):
    site.model.play([call("desk", prompt="Refund."), call("refund")])
    async with (agent := site.worker(tools=[site.worker().as_tool()])).serving(on_change=site.note):
        await agent.run("Go.", run_id="r")
    assert site.told == TOLD[:1]


async def test_one_that_fails_is_tried_again_in_order_and_holds_no_run_up(site, caplog):
    failures = [SystemExit("secret"), ValueError("secret"), asyncio.CancelledError()]
    may_answer = asyncio.Event()

    async def flaky(outcome):
        await may_answer.wait()
        if failures:
            raise failures.pop()
        await site.note(outcome)

    async with (agent := site.worker()).serving(on_change=flaky):
        assert (await refund(site, agent)).ok
        may_answer.set()
        await until(lambda: len(site.told) == 2)
    assert site.told == TOLD
    assert (caplog.text.count("on_change_failed"), "secret" in caplog.text) == (3, False)


async def test_one_that_a_deploy_cuts_off_is_told_by_the_next_worker(site):
    begun = []

    async def hanging(outcome):
        begun.append(outcome)
        await asyncio.Event().wait()

    async with (agent := site.worker(limits={"grace_seconds": 0})).serving(on_change=hanging):
        await refund(site, agent)
        await until(lambda: begun)
    async with site.worker().serving(on_change=site.note):
        await until(lambda: len(site.told) == 2)
    assert site.told == TOLD


async def test_it_may_decide_on_the_run_that_it_hears_of(site):
    site.model.play([call("refund"), say("Refunded.")])
    site.may_end.set()
    agent = site.worker()

    async def approve(outcome):
        await site.note(outcome)
        await agent.resume(outcome.run_id, approve=[call.id for call in outcome.waiting])

    async with agent.serving(on_change=approve):
        await agent.run("Refund.", run_id="r")
        await reaching(agent, "r", "completed")
    assert site.told == TOLD
