"""Which of a server's tools a run gets, and what the model is told of their results."""

import json
import logging
import os
import signal

import pytest

from tests.support.command_line import run
from tests.support.mcp_scripted import Scripted
from tests.support.shop import play
from turnstate import MCPServer, UsageError, mcp_servers, receipt
from turnstate.driver.runtime import Runtime
from turnstate.governance import survey
from turnstate.testing import call, say
from turnstate.tools.mcp import connection

DONE = say("Done.")
KEY = "key-s3cr3t-1"


@pytest.fixture
def script(tmp_path):
    return Scripted(tmp_path)


def offered(request):
    return [tool["function"]["name"] for tool in request.body.get("tools", [])]


async def test_a_run_keeps_its_list_and_the_next_gets_the_new_one(chat, script, monkeypatch):
    def model(request):
        script.set("new", notifies=True, seconds_to_list=0.3)
        return call("look") if len(chat.requests) == 1 else DONE

    # The old list would do for a server that is this slow, had it not told of the change.
    monkeypatch.setattr(connection, "_LISTING_SECONDS", 0.05)
    chat.play(model)
    async with MCPServer(**script.entry) as server:
        agent = chat.agent(tools=[server])
        assert (await agent.run("Go.")).receipts and (await agent.run("Go.")).ok
    assert list(map(offered, chat.requests)) == [["look"], ["look"], ["new"]]


async def test_a_busy_server_does_not_hold_up_the_next_run(chat, script, monkeypatch):
    monkeypatch.setattr(connection, "_LISTING_SECONDS", 0.05)
    chat.play([DONE, DONE])
    async with MCPServer(**script.entry) as server:
        await (agent := chat.agent(tools=[server])).run("Go.")
        script.set("new", seconds_to_list=1)
        assert (await agent.run("Go.")).ok
    assert offered(chat.requests[1]) == ["look"]


async def test_a_restarted_server_is_asked_again(chat, script):
    script.set("look", "old")
    chat.play([call("look"), DONE, DONE])
    async with MCPServer(**script.entry, effects={"old": "read"}) as server:
        outcome = await (agent := chat.agent(tools=[server])).run("Go.")
        os.kill(outcome.receipts[0].result["pid"], signal.SIGKILL)
        script.set("look", "new")
        assert (await agent.run("Go.")).ok
    assert offered(chat.requests[2]) == ["look", "new"]


async def test_a_renamed_tool_does_not_lose_its_approval_in_silence(chat, script):
    chat.play([DONE])
    async with MCPServer(**script.entry, approval=["look"]) as server:
        await (agent := chat.agent(tools=[server])).run("Go.")
        script.set("look2")
        with pytest.raises(UsageError, match="no tool 'look'"):
            await agent.run("Go.")


async def test_an_approval_is_not_spent_on_a_tool_that_has_gone(chat, script):
    chat.play([call("look"), DONE])
    async with MCPServer(**script.entry, approval=True) as server:
        outcome = await (agent := chat.agent(tools=[server])).run("Go.")
        script.set("new")
        with pytest.raises(UsageError, match="look"):
            await agent.resume(outcome.run_id, approve=[outcome.waiting[0].id])


async def test_the_plan_is_made_again_only_for_another_list(chat, script, monkeypatch):
    async def noting(*args):
        plans.append((prepared := await original(*args)).plan)
        return prepared

    plans, original = [], Runtime.with_all_tools
    monkeypatch.setattr(Runtime, "with_all_tools", noting)
    chat.play([DONE] * 3)
    async with MCPServer(**script.entry) as server:
        agent = chat.agent(tools=[server])
        for tools in (["a", "b"], ["b", "a"], ["a"]):
            script.set(*tools)
            await agent.run("Go.")
    assert plans[0] is plans[1] is not plans[2]


@pytest.mark.parametrize(
    ("texts", "data", "told"),
    [
        (["Buy milk."], {"file": "å"}, 'Buy milk.\n{"file": "å"}'),
        (['{\n "b": 2, "a": 1}'], {"a": 1, "b": 2}, '{"a": 1, "b": 2}'),
        (['{"a":1}', "It is stale.", " "], {"a": 1}, 'It is stale.\n{"a": 1}'),
        (['{"a": 2}'], {"a": 1}, '{"a": 2}\n{"a": 1}'),
        (["noon"], {"result": "noon"}, '{"result": "noon"}'),
        (["1", "x"], {"result": [1, "x"]}, '{"result": [1, "x"]}'),
        ([f"Used {KEY}."], {}, "Used [the key].\n{}"),
    ],
)
async def test_text_beside_structured_content(chat, script, tmp_path, texts, data, told):
    content = [{"type": "text", "text": text} for text in texts]
    script.set("look", reply={"result": {"content": content, "structuredContent": data}})
    async with MCPServer(**script.entry, secrets=[KEY]) as server:
        outcome = await play(chat, [call("look"), DONE], tools=[server], store=tmp_path / "runs.db")
    assert (chat.requests[1].results, outcome.receipts[0].result) == ([told], data)


def test_such_a_text_goes_with_an_image_and_is_not_printed_as_an_error(chat, script, tmp_path):
    image = {"type": "image", "data": "aGk=", "mimeType": "image/png"}
    content = [{"type": "text", "text": "Sales."}, image]
    script.set("look", reply={"result": {"content": content, "structuredContent": {"a": 1}}})
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"own": script.entry}}))
    printed = run(chat, [call("look"), DONE], "Go.", "--mcp", str(path)).stderr
    sent = json.dumps(chat.requests[1].body)
    assert "Sales." in sent and "aGk=" in sent
    assert "succeeded" in printed and "Sales." not in printed


@pytest.mark.parametrize(("effect", "state"), [("read", "failed"), ("write", "unknown")])
async def test_the_message_of_a_protocol_error(chat, script, effect, state):
    script.set("look", reply={"error": {"code": -32603, "message": f"No folder for {KEY}."}})
    async with MCPServer(**script.entry, effects={"look": effect}, secrets=[KEY]) as server:
        outcome = await play(chat, [call("look"), DONE], tools=[server])
    told = chat.requests[1].results[0] if effect == "read" else outcome.explanation
    assert (outcome.calls[0].state, "No folder for [the key]." in told) == (state, True)


def odd(schema):
    return {"name": "odd", "inputSchema": schema}


INVALID = odd({"type": "object", "properties": {"a": {"type": "text"}}})


@pytest.mark.parametrize("tool", [INVALID, odd({"type": "array"}), odd(None), {"name": "odd"}])
async def test_a_tool_that_cannot_be_used_is_left_out(chat, script, caplog, tool):
    caplog.set_level(logging.WARNING)
    script.set(tool, "look", {"name": "bare", "inputSchema": {}})
    async with MCPServer(**script.entry) as server:
        outcome = await play(chat, [call("look"), DONE], tools=[server])
        assert (outcome.ok, offered(chat.requests[0])) == (True, ["bare", "look"])
        assert "mcp_tool_left_out" in caplog.text and "tool='odd'" in caplog.text
        with pytest.raises(UsageError, match=r"done_when needs the tool 'odd'.*is not valid"):
            await play(chat, [DONE], tools=[server], done_when=[receipt("odd")])


async def test_a_task_file_that_needs_such_a_tool(chat, script, tmp_path):
    rules = "name: mine\nrules:\n  never: {tools: [odd], require: 'false', says: No.}\n"
    (task := tmp_path / "task.yaml").write_text(rules)
    script.set(INVALID, "look")
    async with MCPServer(**script.entry) as server:
        with pytest.raises(UsageError, match=r"task.yaml.*needs the tool 'odd'.*'text'"):
            await play(chat, [DONE], tools=[server], task=task)
        with pytest.raises(UsageError, match="needs the tool 'odd'"):
            await survey(chat.agent(tools=[server], task=task)._runtime, None)


async def test_the_tools_of_an_apps_own_buttons_are_not_for_the_model(chat, script):
    def visible(name, *to):
        return {"name": name, "inputSchema": {}, "_meta": {"ui": {"visibility": to}}}

    script.set(visible("button", "app"), visible("both", "model", "app"), "look")
    async with MCPServer(**script.entry) as server:
        outcome = await play(chat, [call("button"), DONE], tools=[server])
    assert (offered(chat.requests[0]), outcome.calls[0].state) == (["both", "look"], "invalid")


@pytest.mark.parametrize(
    ("entry", "document"),
    [
        ({"excludeTools": ["delete_fiel"]}, {}),
        ({"turnstate": {"exclude": ["delete_fiel"]}}, {}),
        ({"tools": {"delete_fiel": False}}, {}),
        ({}, {"permissions": {"deny": ["mcp__files__delete_fiel"]}}),
        ({}, {"excludeTools": ["delete_fiel"]}),
    ],
)
async def test_an_exclusion_that_matches_nothing_is_refused(
    chat, script, tmp_path, entry, document
):
    script.set("read_file", "delete_file")
    servers = {"mcpServers": {"files": script.entry | entry}}
    (path := tmp_path / "mcp.json").write_text(json.dumps(servers | document))
    (server,) = mcp_servers(path)
    async with server:
        with pytest.raises(UsageError, match=r"'delete_fiel'.*Did you mean 'delete_file'"):
            await chat.agent(tools=[server]).run("Go.")
    assert not chat.requests


async def test_a_rule_follows_a_tool_whose_name_clashes(chat, script, task_file):
    script.set("refund")
    task = task_file('rules: {never: {tools: [refund], require: "false"}}')
    chat.play([call("eu_refund") + call("us_refund"), DONE])
    async with (
        MCPServer(**script.entry, name="eu") as eu,
        MCPServer(**script.entry, name="us") as us,
    ):
        outcome = await chat.agent(tools=[eu, us], task=task).run("Go.")
    assert [x.state for x in outcome.calls] == ["forbidden"] * 2
