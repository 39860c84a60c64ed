"""The outer agent's task files govern its inner agents."""

from functools import partial

import pytest

from tests.support.orders import DONE, ONCE, VERIFY, fates, find, refund
from turnstate.testing import call


class TestInnerAgents:
    @pytest.fixture
    def outer(self, clerk, ollama, orders):
        def make(script, inner_script, *texts, depth=1, **settings):
            steps = [*inner_script, DONE]
            ollama.play(lambda request: steps[len(request.results)])
            inner = ollama.agent(tools=orders.tools).as_tool("helper")
            return clerk(script, *texts, tools=[*orders.tools, inner], **settings)

        return make

    HELP = call("helper", prompt="Refund.")

    async def test_the_rules_bind_them_and_learn_from_them(self, outer, orders, store):
        inner = [find("B1"), refund("B1"), refund("A1"), refund("A1", 5)]
        script = [VERIFY + find("A1") + self.HELP + refund("A1", 7), DONE, refund("B1")]
        outcome = await (agent := outer(script, inner, store=store)).run("Go.", conversation="c")
        theirs = await agent.runs.get(outcome.calls[2].inner_run_id)
        assert fates(theirs) == ["succeeded", "forbidden", "succeeded", "forbidden"]
        assert (orders.refunded, fates(outcome)[-1]) == (["A1"], "forbidden")
        assert outcome.task_states == {"orders": {"A1": "refunded", "B1": "open"}}
        assert (await agent.run("More.", conversation="c")).calls[0].error == "Not theirs."
        assert orders.seen[0].facts["customer"] == "A"

    async def test_an_approval_by_rule_comes_out_and_goes_on_in_a_new_process(
        self, outer, orders, durable
    ):
        make = partial(
            outer, [VERIFY + self.HELP], [find("A1"), refund("A1", 20000)], store=durable
        )
        waiting = await make().run("Go.")
        assert waiting.waiting[0].broken_rules[0].rule == "small"
        agent = outer([], [find("A1"), refund("A1", 20000)], store=durable)
        assert (await agent.resume(waiting.run_id, approve=[waiting.waiting[0].id])).ok
        assert orders.refunded == ["A1"]

    async def test_their_writes_count_when_an_agent_without_the_files_cancels(
        self, outer, chat, orders, durable
    ):
        inner = [find("A1"), refund("A1"), find("A2"), refund("A2", 20000)]
        waiting = await outer([VERIFY + self.HELP], inner, store=durable).run(
            "Go.", conversation="c"
        )
        assert (await chat.agent(store=durable).cancel(waiting.run_id)).state == "cancelled"
        await outer([find("A1") + refund("A1")], [], store=durable).run("Again.", conversation="c")
        assert orders.refunded == ["A1"]

    async def test_two_levels_down(self, clerk, ollama, messages, orders):
        ollama.play([refund("A1"), refund("A1", 5), DONE])
        messages.play([self.HELP, DONE])
        middle = messages.agent(tools=[ollama.agent(tools=orders.tools).as_tool("helper")])
        tools = [middle.as_tool("helper"), orders.issue_refund]
        outcome = await clerk([self.HELP + refund("A1", 7)], ONCE, tools=tools).run("Go.")
        assert (orders.refunded, fates(outcome)) == (["A1"], ["succeeded", "forbidden"])

    async def test_a_machine_for_the_whole_agent_leaves_their_other_tools_be(self, outer, orders):
        text = "initial: a\nstates: {a: {accepting: true, tools: [helper]}}"
        assert (await outer([self.HELP], [refund("A1")], text).run("Go.")).ok
        assert orders.refunded == ["A1"]
