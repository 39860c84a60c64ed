"""Users' own machines at run time: task machines, and guards."""

import json

import pytest

from examples.verified_refund import HASTY_MODEL, POSTCODE, TASK, TOOLS, issue_refund
from tests.support.command_line import invoke
from tests.support.shop import play, quick
from turnstate import Agent, Applied, MachineError, TaskMoved, UsageError, tool
from turnstate.testing import call, http_error, say

VERIFY = call("verify_customer", postcode=POSTCODE)
REFUND = call("issue_refund", cents=4900)
DONE = say("Done.")
NEEDING_APPROVAL = [*TOOLS[:2], tool(approval=True)(issue_refund)]


def fates(outcome):
    return [call.state for call in outcome.calls]


@pytest.fixture
def edited(tmp_path):
    def edit(*pairs):
        text = TASK.read_text()
        for old, new in pairs:
            text = text.replace(old, new)
        (path := tmp_path / "task.yaml").write_text(text)
        return path

    return edit


async def test_a_refund_before_verifying_does_not_run(model):
    outcome = await play(model, HASTY_MODEL, tools=TOOLS, task=TASK)
    assert fates(outcome) == ["forbidden", "succeeded", "forbidden", "succeeded", "succeeded"]
    assert (outcome.ok, outcome.task_state) == (True, "refunded")
    assert "must succeed first: verify_customer" in model.requests[1].results[0]
    assert len({json.dumps(request.body["tools"]) for request in model.requests}) == 1


async def test_legality_is_checked_as_each_call_would_start(chat):
    outcome = await play(chat, [REFUND + VERIFY + REFUND + REFUND, DONE], tools=TOOLS, task=TASK)
    assert fates(outcome) == ["forbidden", "succeeded", "succeeded", "forbidden"]
    assert "not allowed any more" in chat.requests[1].results[3]


@pytest.mark.parametrize("early_reads", [False, True])
async def test_a_read_is_held_to_the_task_too(messages, edited, early_reads):
    task = edited(("tools: [find_order]\n", ""), ("[issue_refund]", "[issue_refund, find_order]"))
    script = [call("find_order") + VERIFY + call("find_order") + REFUND, DONE]
    outcome = await play(messages, script, tools=TOOLS, task=task, early_reads=early_reads)
    assert fates(outcome) == ["forbidden", "succeeded", "succeeded", "succeeded"]


async def test_completed_needs_an_accepting_state(chat):
    outcome = await play(chat, [VERIFY, DONE], tools=TOOLS, task=TASK)
    assert (outcome.state, outcome.task_state) == ("rejected", "verified")
    assert "must succeed first: issue_refund" in chat.requests[-1].history[-1]["content"]


async def test_nobody_is_asked_to_approve_an_illegal_call_or_asked_again_after_a_denial(chat):
    chat.play([REFUND, VERIFY + REFUND, DONE])
    agent = chat.agent(tools=NEEDING_APPROVAL, task=TASK)
    waiting = await agent.run("Go.")
    assert fates(waiting) == ["forbidden", "succeeded", "awaiting_approval"]
    outcome = await agent.resume(waiting.run_id, deny=[waiting.waiting[0].id])
    assert (outcome.state, len(chat.requests)) == ("rejected", 3)


async def test_the_task_resumes_and_says_what_changed(chat, durable, edited):
    chat.play([VERIFY + REFUND, DONE])
    settings = {"tools": NEEDING_APPROVAL, "store": durable}
    ids = [(await chat.agent(task=TASK, **settings).run("Go.", run_id="r")).waiting[0].id]
    with pytest.raises(UsageError, match="task file 'refund', which this agent lacks"):
        await chat.agent(**settings).resume("r", approve=ids)
    agent = chat.agent(task=edited((" verified", " ok")), **settings)
    events = [x async for x in agent.resume_stream("r", approve=ids)]
    assert [x.dest for x in events if isinstance(x, TaskMoved)] == ["refunded"]
    assert [step.dest for step in events[-1].task_path] == ["verified", "refunded"]


async def test_a_settled_call_moves_the_task(chat):
    @tool(name="issue_refund")
    def lost(cents: int):
        raise OSError

    chat.play([VERIFY + REFUND, DONE])
    agent = chat.agent(tools=[*TOOLS[:2], lost], task=TASK)
    waiting = await agent.run("Go.")
    assert (await agent.resume(waiting.run_id, settle={waiting.waiting[0].id: Applied()})).ok


@pytest.mark.parametrize(("prompt", "fate"), [(None, "succeeded"), ("Another.", "forbidden")])
async def test_a_new_prompt_is_a_new_task(chat, prompt, fate):
    chat.play([VERIFY, http_error(400), REFUND, DONE])
    agent = chat.agent(tools=TOOLS, task=TASK)
    assert fates(await agent.run(prompt, after=await agent.run("Go."))) == [fate]


@pytest.mark.parametrize(("field", "state"), [("verified", "completed"), ("typo", "rejected")])
async def test_a_guard_of_ones_own_and_one_that_raises(chat, edited, field, state):
    task = edited(("result.verified", "matches"), ("initial:", "guards: [matches]\ninitial:"))
    with pytest.raises(MachineError, match="declared but not given"):
        chat.agent(tools=TOOLS, task=task)
    guards = {"matches": lambda receipt: receipt.result[field]}
    outcome = await play(chat, [VERIFY + REFUND, DONE], tools=TOOLS, task=task, guards=guards)
    assert (outcome.state, fates(outcome)[0]) == (state, "succeeded")
    assert outcome.ok or "The guard matches raised KeyError." in outcome.explanation


def test_mistakes():
    with pytest.raises(MachineError, match="no tool 'issue_refund'"):
        Agent("chat:m", tools=TOOLS[:2], task=TASK)
    with pytest.raises(MachineError, match="pass it as task="):
        Agent("chat:m", machine=TASK)
    with pytest.raises(MachineError, match="no task machine"):
        Agent("chat:m", task="chat")


OWN = """
name: polite
extends: chat
guards: [is_rude]
states:
  rude: {kind: final, doc: The answer was rude.}
transitions:
  - {source: generating, trigger: wire.stop, conditions: is_rude, dest: rude}
"""
GUARD = "def is_rude(run):\n    return {'Hi': False, 'Bah': True}[run.turns[-1].content.text]\n"


@pytest.mark.parametrize(("text", "state"), [("Hi", "completed"), ("Bah", "rude"), ("?", "failed")])
async def test_a_protocol_machine_with_a_guard_of_ones_own(chat, tmp_path, text, state):
    (machine := tmp_path / "polite.yaml").write_text(OWN)
    exec(GUARD, names := {})
    settings = {"machine": machine, "guards": [names["is_rude"]], "limits": quick()}
    assert (await play(chat, [say(text)], **settings)).state == state


def test_the_commands_take_a_machine_of_ones_own(tmp_path):
    (machine := tmp_path / "polite.yaml").write_text(OWN)
    (guards := tmp_path / "guards.py").write_text(GUARD)
    body = json.dumps({"choices": [{"message": {"content": "Bah"}, "finish_reason": "stop"}]})
    options = ["--machine", str(machine), "--guards", str(guards), "--json", "-"]
    assert json.loads(invoke("explain", *options, input=body).stdout)["state"] == "rude"
    assert invoke("check", str(machine)).exit_code == 0
    assert "is_rude" in invoke("diagram", str(machine), "--detail").stdout
    assert "is_rude" not in invoke("diagram", str(machine)).stdout
