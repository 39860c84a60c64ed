"""The five promises, over random replies, faults and tool behaviours."""

import asyncio
import json
from collections import Counter
from itertools import pairwise, product

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.random_runs import EFFECTS, Planned, World, make_tool, replies, spoilers_of
from tests.support.shop import quick, unmended
from turnstate import Applied, NotApplied, receipt
from turnstate.machine.spec import patterns_for
from turnstate.outcome.outcome import Outcome
from turnstate.run.folding import fold
from turnstate.run.machines import load_machine
from turnstate.testing import (
    PROTOCOLS,
    ScriptedModel,
    Step,
)


async def operate(agent, world, choices):
    """Run, and answer each wait with the next choice until they run out."""
    outcome = await agent.run("Go.", deps=world)
    for says_yes in choices:
        if not outcome.waiting:
            break
        held = outcome.waiting[0]
        key = (held.name, held.arguments["reply"], held.arguments["index"])
        if outcome.state == "awaiting_approval":
            decision = {"approve" if says_yes else "deny": [held.id]}
            world.permits[key] += says_yes
        else:
            decision = {"settle": {held.id: Applied() if says_yes else NotApplied()}}
            world.permits[key] += not says_yes
            world.returned |= {key} if says_yes else set()
        earlier = outcome
        outcome = await agent.resume(outcome.run_id, deps=world, **decision)
        assert outcome.journal[: len(earlier.journal)] == earlier.journal
    return outcome


def no_success_without_evidence(outcome, served, world, needs_receipt):
    if outcome.ok:
        last = served[-1]
        assert (last.spoiler, last.calls, outcome.output) == (None, [], f"text {len(served) - 1}")
        assert all(call.state != "unknown" for call in outcome.calls)
        assert not needs_receipt or any(key[0] == "write" for key in world.returned)


def no_tool_without_evidence(served, world, early_reads):
    for name, reply, index in world.starts:
        assert served[reply].calls[index][1] != "broken"
        assert served[reply].spoiler is None or (early_reads and name == "read")


def unknown_stays_unknown(outcome, served, world):
    for key, count in world.starts.items():
        if key[0] in ("write", "approved"):
            assert count <= world.permits[key] + (key[0] == "write")
        was_interrupted = served[key[1]].calls[key[2]][1].startswith("raise")
        if key[0] != "read" and was_interrupted and key not in world.returned:
            assert outcome.state == "unknown_effect"
    for planned, turn in zip(served, outcome.turns, strict=True):
        if planned.spoiler in ("cut", "closed"):
            assert turn.generation.status == "unknown"
            assert turn.usage is None or turn.usage.unknown_attempts == 1


def nothing_is_smoothed_away(outcome, served, model):
    assert not model.rejections
    sent = [request.history for request in model.requests]
    for before, after in [*pairwise(sent), (unmended(sent[-1]), outcome.history)]:
        assert after[: len(before)] == before
    for number, planned in enumerate(served):
        assert not planned.spoiler or f"text {number}" not in json.dumps(outcome.history)
    assert Outcome(fold(outcome.journal)).to_dict() == outcome.to_dict()


def the_diagram_is_the_program(outcome, protocol):
    paths = [(protocol, outcome.path), *(("call", call.path) for call in outcome.calls)]
    for name, path in paths:
        spec = load_machine(name).spec
        assert [step.source for step in path] == [spec.initial, *(s.dest for s in path[:-1])]
        for step in path:
            groups = (spec.groups.get((step.source, p)) for p in patterns_for(step.trigger))
            assert step.dest in [row.dest for row in next(filter(None, groups))]
    assert outcome.path[-1].kind != "working"


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_promises_hold_and_every_run_ends(protocol):
    @settings(max_examples=150, derandomize=True, deadline=None, database=None)
    @given(replies(protocol), st.lists(st.booleans(), max_size=6), st.booleans(), st.booleans())
    def check(plan, choices, needs_receipt, early_reads):
        world, served = World(Counter(), set(), Counter()), []

        def choose(request) -> Step:
            served.append(plan[min(len(served), len(plan) - 1)])
            return served[-1].step(len(served) - 1)

        model.play(choose)
        outcome = runner.run(operate(agents[needs_receipt, early_reads], world, choices))
        no_success_without_evidence(outcome, served, world, needs_receipt)
        no_tool_without_evidence(served, world, early_reads)
        unknown_stays_unknown(outcome, served, world)
        nothing_is_smoothed_away(outcome, served, model)
        the_diagram_is_the_program(outcome, protocol)

    with ScriptedModel(protocol) as model, asyncio.Runner() as runner:
        # Random scripts can miss a fault that shows in one place only, so each is also put first.
        for spoiler, calls in product(spoilers_of(protocol), [[], [("write", "ok")]]):
            check = example([Planned(True, calls, spoiler)], [], False, False)(check)
        agents = {
            (needs_receipt, early_reads): model.agent(
                tools=list(map(make_tool, EFFECTS)),
                done_when=[receipt("write")] * needs_receipt,
                early_reads=early_reads,
                # Under a cap of the user's, a cut response is not hidden by a regeneration.
                limits=quick(turns=6, retries=2, output_tokens=None if needs_receipt else 50),
            )
            for needs_receipt in (False, True)
            for early_reads in (False, True)
        }
        check()
