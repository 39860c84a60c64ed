"""Real MCP server processes."""

import codecs
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.command_line import run
from tests.support.paths import MCP_SHOP
from tests.support.shop import play
from turnstate import MCPServer, UsageError, mcp_servers, receipt
from turnstate.testing import call, say

SHOP = str(MCP_SHOP)
DONE = say("Done.")


class Shop:
    def __init__(self, folder):
        self.ledger = folder / "ledger"
        self.ledger.touch()

    def server(self, **options):
        return MCPServer(sys.executable, [SHOP, str(self.ledger)], name="shop", **options)

    def rows(self):
        return list(map(int, self.ledger.read_text().split()))


@pytest.fixture
def remote(tmp_path):
    return Shop(tmp_path)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_listing_naming_validation_results_and_shutdown(messages, remote, shop, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "leak")
    calls = call("shop_pay", cents="five") + call("shop_pay", cents=5) + call("shop_balance_v2")
    async with remote.server(env={"MINE": "1"}) as server:
        settings = {"tools": [shop.pay, server], "done_when": [receipt("shop_pay")]}
        outcome = await play(messages, [calls + call("chart") + call("pid"), DONE], **settings)
    names = [tool["name"] for tool in messages.requests[0].body["tools"]]
    assert names[:5] == ["pay", "chart", "shop_pay", "pid", "shop_balance_v2"]
    assert (len(names), len(names[5])) == (6, 64)
    assert (outcome.ok, outcome.calls[0].state, remote.rows(), shop.paid) == (
        True,
        "invalid",
        [5],
        [],
    )
    paid, balance, _, process = outcome.receipts
    assert (paid.result, balance.result, balance.effect) == ("paid 5", {"cents": 42}, "write")
    assert messages.requests[1].results[3][1]["source"]["data"] == "aGk="
    assert {"MINE", "OPENAI_API_KEY"} & {*process.result["variables"]} == {"MINE"}
    assert not is_alive(process.result["pid"])


async def test_trust_a_filter_and_approvals(chat, remote):
    async with remote.server(
        trust=True, tools=["pay", "shop.balance/v2"], approval=["pay"]
    ) as server:
        outcome = await play(chat, [call("shop_balance_v2") + call("pay", cents=5)], tools=[server])
    assert len(chat.requests[0].body["tools"]) == 2
    assert (outcome.state, outcome.receipts[0].effect, remote.rows()) == (
        "awaiting_approval",
        "read",
        [],
    )


async def test_a_write_that_reported_an_error_is_repeated_only_with_approval(chat, remote):
    unlucky = call("pay", cents=13)
    chat.play([unlucky, call("pay", cents=5), DONE, unlucky, unlucky, DONE])
    async with remote.server() as server:
        agent = chat.agent(tools=[server])
        first = await agent.run("Go.")
        assert chat.requests[1].results == ["Error, possibly after it had some effect: paid 13"]
        outcome = await agent.run("Again.", after=first)
        for rows in ([13, 5], [13, 5, 13]):
            assert (outcome.state, remote.rows()) == ("awaiting_approval", rows)
            outcome = await agent.resume(outcome.run_id, approve=[outcome.waiting[0].id])
    assert (outcome.ok, remote.rows()) == (True, [13, 5, 13, 13])


async def test_a_server_that_dies_or_hangs_in_a_write_and_one_that_died_idle(chat, remote):
    async with remote.server(timeout=None) as server:
        outcome = await play(chat, [call("pay", cents=666)], tools=[server])
        assert outcome.state == "unknown_effect"
        outcome = await play(chat, [call("pid"), DONE], tools=[server])
        os.kill(outcome.receipts[0].result["pid"], signal.SIGKILL)
        assert (await play(chat, [call("pay", cents=5), DONE], tools=[server])).ok
    async with remote.server(timeout=1) as server:
        outcome = await play(chat, [call("pay", cents=999)], tools=[server])
    assert (outcome.state, remote.rows()) == ("unknown_effect", [666, 5, 999])


async def test_streamable_http(chat, remote):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        command = [sys.executable, SHOP, remote.ledger, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
    try:
        async with MCPServer(url=url, headers={"x-team": "blue"}) as server:
            outcome = await play(chat, [call("pid"), call("pay", cents=666)], tools=[server])
            assert (outcome.receipts[0].result["team"], outcome.state) == ("blue", "unknown_effect")
    finally:
        process.kill()
        process.wait()


def test_the_published_time_server_from_the_command_line(chat, tmp_path):
    entry = {"command": sys.executable, "args": ["-m", "mcp_server_time"]}
    (config := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"time": entry}}))
    convert = call(
        "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"
    )
    assert run(chat, [convert, DONE], "When?", "--mcp", str(config)).exit_code == 0
    assert "T21:00:00+09:00" in chat.requests[1].results[0]


async def test_a_server_that_does_not_start_fails_the_run_before_any_request(chat):
    outcome = await play(chat, [DONE], tools=[MCPServer("absent-program", name="x")])
    assert (outcome.state, chat.requests) == ("failed", [])
    assert "absent-program" in outcome.explanation


async def test_a_misspelt_approval_is_refused(chat, remote):
    async with remote.server(approval=["pya"]) as server:
        with pytest.raises(UsageError, match="Did you mean 'pay'"):
            await play(chat, [DONE], tools=[server])


CONFIG = '{"mcpServers": {"a": {"command": "x"}, "b": {"url": "http://${HOST:-h}/"}}}'


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CONFIG.replace(", ", ",\r\n").encode(),
        ("// Mine.\n" + CONFIG.replace("}}}", "},},}")).encode(),
        CONFIG.replace("mcpServers", "servers").encode(),
        CONFIG.replace("}}}", '}, "c": {"disabled": true}}, "theme": 1}').encode(),
    ],
)
def test_a_config_as_people_save_it(tmp_path, saved):
    (path := tmp_path / "mcp.json").write_bytes(saved)
    assert [server.name for server in mcp_servers(path)] == ["a", "b"]


def test_a_config_in_another_encoding_is_refused_with_the_remedy(tmp_path):
    (path := tmp_path / "mcp.json").write_bytes(CONFIG.encode("utf-16"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        mcp_servers(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{\n\n  oops", "line 3"),
        (CONFIG.replace('"url"', '"headers": {"a": "b\\u00a0c"}, "url"'), "header 'a'"),
        ("[]", "no servers found"),
        (CONFIG.replace('"b"', '"a"'), "Duplicate key"),
        (CONFIG.replace('"command"', '"comand"'), "either a command or a url"),
        (CONFIG.replace("HOST:-h", "ABSENT"), "ABSENT is not set"),
        (CONFIG.replace('"x"', '"x", "args": "y"'), "a.args"),
        (CONFIG.replace('"x"', '"x", "type": "ws"'), "a.type: 'ws' is not supported"),
        (CONFIG.replace('"x"', '"x", "turnstate": {"aproval": true}'), "a.turnstate.aproval"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, text, cause):
    (path := tmp_path / "mcp.json").write_text(text)
    with pytest.raises(UsageError, match=cause):
        mcp_servers(path)


async def test_a_servers_tool_may_be_polled(chat, remote):
    async with remote.server(polls=["pid"], effects={"pid": "read"}) as server:
        assert (await play(chat, [*[call("pid")] * 6, DONE], tools=[server])).ok
