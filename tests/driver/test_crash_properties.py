"""Random runs whose owner is lost at random writes, and which a fresh agent takes up or cancels."""

import asyncio
from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.random_runs import EFFECTS, World, make_tool, replies
from tests.support.shop import quick
from turnstate import Applied, NotApplied, StoreError
from turnstate.journal import encoding
from turnstate.store.memory.store import MemoryStore
from turnstate.testing import ScriptedModel, call, say


class CrashingStore(MemoryStore):
    """Write n fails before it lands if 2n is in `points`, and after if 2n + 1 is."""

    def __init__(self, points):
        super().__init__()
        self.points, self.writes = points, count()

    async def append(self, lease, sequence, records, posting=None):
        point = 2 * next(self.writes)
        if point not in self.points:
            stored = encoding.decode(encoding.encode(records), "r")
            await super().append(lease, sequence, stored, posting)
        if self.points & {point, point + 1}:
            raise StoreError("Gone.")


async def operate(fresh_agent, world, moves):
    """Every step is taken by an agent that knows nothing but the journal."""
    outcome, step = None, lambda agent: agent.run("Go.", run_id="r", deps=world)
    for move in [*moves, *["yes"] * 40]:
        try:
            outcome = await step(fresh_agent())
        except StoreError:
            outcome = await fresh_agent().runs.get("r")
        else:
            if not outcome.waiting:
                break
        decision = {}
        for held in outcome.waiting[:1] if move != "cancel" else []:
            key = (held.name, held.arguments["reply"], held.arguments["index"])
            if held.state == "awaiting_approval":
                decision = {"approve" if move == "yes" else "deny": [held.id]}
            else:
                decision = {"settle": {held.id: Applied() if move == "yes" else NotApplied()}}
            world.permits[key] += (move == "yes") == (held.state == "awaiting_approval")

        def step(agent, move=move, decision=decision):
            return (
                agent.cancel("r") if move == "cancel" else agent.resume("r", deps=world, **decision)
            )

    return outcome


@pytest.mark.parametrize("is_nested", [False, True])
def test_no_write_starts_twice_and_every_run_ends(responses, is_nested):
    moves = st.lists(st.sampled_from(["yes", "yes", "no", "no", "cancel"]), max_size=6)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(
        replies("responses"),
        st.sets(st.integers(0, 24), min_size=1, max_size=5),
        moves,
        st.booleans(),
    )
    def check(plan, points, moves, early_reads):
        world, store, numbers = World(Counter(), set(), Counter()), CrashingStore(points), count()

        def fresh_agent():
            agent = (outer if is_nested else inner).with_store(store)
            for each in (inner, outer):
                each._runtime.tools._overdue.clear()
            return agent

        inner, outer = agents[early_reads]
        responses.play(lambda _: plan[min(n := next(numbers), len(plan) - 1)].step(n))
        outcome = runner.run(asyncio.wait_for(operate(fresh_agent, world, moves), 30))
        assert outcome.path[-1].kind == "final"
        assert not (responses.rejections or boss.rejections)
        for key, starts in world.starts.items():
            assert key[0] not in ("write", "approved") or starts <= world.permits[key] + (
                key[0] == "write"
            )

    def ask_once(request):
        return say("Done.") if request.results else call("clerk", prompt="Go.")

    with ScriptedModel("ollama", ask_once) as boss, asyncio.Runner() as runner:
        agents = {}
        for early_reads in (False, True):
            tools, limits = list(map(make_tool, EFFECTS)), quick(turns=4, retries=2)
            inner = responses.agent(tools=tools, limits=limits, early_reads=early_reads)
            agents[early_reads] = inner, boss.agent(tools=[inner.as_tool("clerk")])
        check()
