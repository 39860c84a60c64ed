"""Calls and states that end a run."""

import pytest
from pydantic import BaseModel

from tests.support.orders import DONE, ORDERS, VERIFY, fates, find, refund
from turnstate import receipt, tool
from turnstate.testing import call, say


class TestEndings:
    @pytest.fixture
    def hand_off(self):
        @tool(ends=True)
        def hand_off(to: str):
            return {"to": to}

        return hand_off

    async def test_a_receipt_ends_the_run_and_is_the_output(self, model, orders, hand_off, store):
        model.play([say("One moment.") + call(hand_off, to="Bo") + refund("A1") + find("A1"), DONE])
        agent = model.agent(tools=[hand_off, *orders.tools], store=store)
        outcome = await agent.run("Go.", conversation="c")
        for each in (outcome, await agent.runs.get(outcome.run_id)):
            assert (each.output, each.reply) == ({"to": "Bo"}, '{"to": "Bo"}')
        assert (fates(outcome), len(model.requests)) == (["succeeded", "skipped", "skipped"], 1)
        assert (await agent.run("Hello?", conversation="c")).output == "Done."

    async def test_nobody_is_asked_about_a_later_call(self, chat, orders, hand_off):
        chat.play([call(hand_off, to="Bo") + refund("A1")])
        agent = chat.agent(tools=[hand_off, tool(approval=True)(orders.issue_refund)])
        assert fates(await agent.run("Go.")) == ["succeeded", "skipped"]

    async def test_the_result_must_fit_the_output(self, chat, hand_off, durable):
        class Handed(BaseModel):
            to: str

        chat.play([call(hand_off, to="Bo")])
        agent = chat.agent(tools=[hand_off], output=Handed, store=durable)
        assert (await agent.runs.get((await agent.run("Go.")).run_id)).output == Handed(to="Bo")
        assert (await chat.agent(tools=[hand_off], output=int).run("Go.")).state == "rejected"

    @pytest.mark.parametrize(
        ("conversation", "state"), [(None, "rejected"), ("c", "awaiting_user")]
    )
    async def test_it_is_no_way_round_the_checks(self, chat, orders, hand_off, conversation, state):
        chat.play([call(hand_off, to="Bo")])
        agent = chat.agent(tools=[hand_off, *orders.tools], done_when=[receipt("issue_refund")])
        assert ((await agent.run("Go.", conversation=conversation)).state, len(chat.requests)) == (
            state,
            1,
        )

    async def test_a_state_ends_the_run(self, clerk, chat):
        text = ORDERS.replace(
            "refunded: {accepting: true}", "refunded: {accepting: true, ends: true}"
        )
        agent = clerk([VERIFY + find("A1") + refund("A1")], text)
        assert ((await agent.run("Go.", conversation="c")).output, len(chat.requests)) == (
            {"cents": 100},
            1,
        )
        assert (await agent.run("Thanks.", conversation="c")).output == "Done."
