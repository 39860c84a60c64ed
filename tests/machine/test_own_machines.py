"""A machine of the user's that passes the check keeps the promises when it runs."""

import random

import pytest

from tests.support.shop import LOOK, PAY, quick
from turnstate import MachineError, load_machine, tool
from turnstate.run.loop_actions import ACTIONS
from turnstate.run.loop_guards import GUARDS
from turnstate.testing import ScriptedModel, call, cut, end_with, http_error, pause, say, truncate


@pytest.fixture
def write(tmp_path):
    def write(parent, *rows, head=""):
        lines = "".join(f"  - {{{row}}}\n" for row in rows)
        (path := tmp_path / "mine.yaml").write_text(
            f"name: mine\nextends: {parent}\n{head}transitions:\n{lines}"
        )
        return path

    return write


@pytest.mark.parametrize(
    "row",
    [
        "source: pending_tool, trigger: dispatch, conditions: has_client_calls, dest: ready, "
        "after: return_results",
        "source: pending_tool, trigger: dispatch, conditions: has_refusal, dest: null",
        # Each new request starts the count of retrievals afresh.
        "source: retrieving, trigger: not_retrieved, conditions: safe_to_regenerate, dest: ready",
        "source: generating, trigger: stream_lost, conditions: retries_left, dest: retrieving",
        "source: generating, trigger: call_closed, dest: null, after: start_early_read",
        "source: answered, trigger: cancel, dest: pending_tool",
        "source: generating, trigger: cancel, conditions: [safe_to_regenerate, retries_left], "
        "dest: backing_off",
    ],
)
def test_rows_that_would_loop_hang_or_repeat_a_call_are_refused(write, row):
    with pytest.raises(MachineError, match=r"mine\.yaml:4: "):
        load_machine(write("responses", row))


async def test_a_guard_sees_what_the_response_established(chat, write):
    seen = []
    row = "source: generating, trigger: [wire.stop, wire.length], conditions: look, dest: refused"
    guards = {"look": lambda run: seen.append(run.turns[-1].generation.status)}
    chat.play([truncate(say("Hi")), say("Hi.")])
    agent = chat.agent(machine=write("chat", row, head="guards: [look]\n"), guards=guards)
    outcome = await agent.run("Go.")
    assert list(dict.fromkeys(seen)) == [x.generation.status for x in outcome.turns]
    assert seen[-1] == "finished"


async def test_a_task_may_have_a_tool_named_state(chat, tmp_path):
    (task := tmp_path / "task.yaml").write_text(
        "name: t\ninitial: a\nstates: {a: {tools: [state]}, b: {accepting: true}}\n"
        "transitions: [{source: a, trigger: state, dest: b}]"
    )
    chat.play([call("state"), say("Done.")])
    assert (await chat.agent(tools=[tool(name="state")(lambda: 1)], task=task).run("Go.")).ok


def random_row(chance, spec):
    model = chance.choice([row for row in spec.rows if not row.is_sealed])
    guards = [
        *chance.sample(model.conditions, len(model.conditions) // 2),
        chance.choice([*GUARDS]),
    ]
    dest = chance.choice([*spec.states, "null", *["ready", "backing_off"] * 3])
    after = chance.choice([[], [], list(model.after), [chance.choice([*ACTIONS])]])
    kind = chance.choice(["conditions", "conditions", "unless"])
    edge = f"source: {model.source}, trigger: {model.trigger}"
    return f"{edge}, {kind}: {guards}, dest: {dest}, after: {after}"


@pytest.mark.parametrize("protocol", ["responses", "messages", "chat", "ollama"])
async def test_random_machines_that_pass_neither_crash_nor_run_on(protocol, write, shop):
    chance, passed = random.Random(protocol), 0
    steps = [PAY, LOOK, say("Hi."), say(""), cut(PAY), truncate(PAY), end_with("odd"), pause()]
    steps += [http_error(400), http_error(429), http_error(500)]
    limits = quick(turns=2, retries=1, repeats=50, seconds=None)
    with ScriptedModel(protocol) as model:
        while passed < 12:
            path = write(protocol, random_row(chance, load_machine(protocol).spec))
            try:
                agent = model.agent(machine=path, tools=shop.tools, limits=limits, early_reads=True)
            except MachineError:
                continue
            passed += 1
            for step in model.playable(steps):
                model.play([step])
                await agent.run("Go.")
                assert (len(model.requests) <= 10, model.rejections) == (True, []), path.read_text()
