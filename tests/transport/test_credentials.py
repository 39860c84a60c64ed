"""A credential reaches no journal, explanation, report or log, however it was given."""

import base64
import json
import logging
import sys
from urllib.parse import quote

import anthropic
import httpx2
import openai
import pytest

from tests.support.shop import play, quick
from turnstate import Agent, MCPServer, mcp_servers, report
from turnstate.support import credentials
from turnstate.support.credentials import in_fields
from turnstate.testing import call, end_with, http_error, say
from turnstate.testing.server import Answer, LoopbackServer

KEY = "s3cr3t/Key+0123456789abcdef"
IN_URL = quote(KEY, safe="")


def assert_nowhere(outcome, folder, caplog):
    stored = b"".join(file.read_bytes() for file in folder.glob("runs.db*")).decode("latin1")
    for text in (stored, json.dumps(outcome.to_dict()), report(outcome), caplog.text):
        for part in ("s3cr3t", base64.b64encode(f"ann:{KEY}".encode()).decode()[:16]):
            assert part not in text


@pytest.fixture(params=["error", "stream error", "plain text", "long error"])
def gateway(request):
    """It quotes all of the request in its refusal."""

    def respond(method, path, headers, body):
        login = headers.get("authorization", "").partition("Basic ")[2]
        quoted = f"{base64.b64decode(login).decode()} {path} {headers} {body}"
        if request.param == "plain text":
            return Answer(200, {}, [f"{'x' * 50}{KEY}".encode()])
        if request.param == "long error":
            quoted = f"{'x' * 1990}{KEY}"
        error = json.dumps({"error": {"message": quoted}}).encode()
        if request.param == "stream error":
            return Answer(200, {}, [b"data: %s\n\n" % error])
        return Answer(401, {}, [error])

    yield (server := LoopbackServer(respond)).url
    server.stop()


def own_client(protocol, url):
    async def sign(request):
        request.headers["x-gateway"] = KEY

    http = httpx2.AsyncClient(base_url=url, event_hooks={"request": [sign]}, trust_env=False)
    make = {"chat": openai.AsyncOpenAI, "messages": anthropic.AsyncAnthropic}.get(protocol)
    return make(base_url=url, api_key="k", http_client=http) if make else http


WAYS = {
    "api_key": lambda _, url: {"base_url": url, "api_key": KEY},
    "bearer": lambda _, url: {"base_url": url, "headers": {"Authorization": f"Bearer {KEY}"}},
    "odd header": lambda _, url: {"base_url": url, "headers": {"X-Tenant": KEY}},
    "cookie": lambda _, url: {"base_url": url, "headers": {"Cookie": f"a=b; session={KEY}"}},
    "query": lambda _, url: {"base_url": f"{url}/?code={IN_URL}"},
    "path": lambda _, url: {"base_url": f"{url}/{IN_URL}/v1"},
    "login": lambda _, url: {"base_url": url.replace("//", f"//ann:{IN_URL}@")},
    "params": lambda _, url: {"base_url": url, "params": {"x": [{"authorization_token": KEY}]}},
    "client": lambda protocol, url: {"client": own_client(protocol, url)},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("protocol", ["ollama", "chat", "messages"])
async def test_a_gateway_that_quotes_the_request(gateway, protocol, way, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = WAYS[way](protocol, gateway) | {"store": tmp_path / "runs.db"}
    outcome = await Agent(f"{protocol}:m", **settings, limits=quick(retries=0)).run("Hi.")
    assert "[the key]" in outcome.turns[0].error.message
    assert_nowhere(outcome, tmp_path, caplog)


async def test_ordinary_words_stay(chat):
    message = "The model gpt-5 needs the beta tools-2026-01-01, and a key."
    headers = {"anthropic-beta": "tools-2026-01-01", "x-title": "model"}
    outcome = await play(chat, [http_error(400, message)], api_key="key", headers=headers)
    assert outcome.turns[0].error.message == message


SERVER = """
import json, os, sys
for line in sys.stdin:
    if "id" not in (message := json.loads(line)):
        continue
    params, text = message.get("params", {}), f"Ann: {sys.argv[1:]} {dict(os.environ)}"
    said = {"content": [{"type": "text", "text": text}]}
    answer = {
        "initialize": {"result": {"protocolVersion": params.get("protocolVersion"),
            "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}},
        "tools/list": {"result": {"tools": [
            {"name": name, "inputSchema": {"type": "object"}} for name in "abcd"]}},
        "tools/call": {
            "a": {"result": said},
            "b": {"result": said | {"isError": True}},
            "c": {"error": {"code": -32602, "message": text}},
            "d": {"error": {"code": -32603, "message": text}},
        }.get(params.get("name")),
    }.get(message["method"], {"error": {"code": -32601, "message": "unknown"}})
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""


@pytest.mark.parametrize(
    "given",
    [
        {"env": {"SHOP_API_KEY": KEY, "USER_NAME": "Ann"}},
        {"env": {"DATABASE": f"postgresql://ann:{IN_URL}@db/shop"}},
        {"args": ["--token", KEY]},
        {"args": [f"--api-key={KEY}"]},
        {"args": ["--header", f"Authorization: Bearer {KEY}"]},
        {"args": ["${SHOP_TOKEN}"]},
    ],
)
async def test_an_mcp_server_that_quotes_its_settings(chat, given, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("SHOP_TOKEN", KEY)
    (script := tmp_path / "server.py").write_text(SERVER)
    entry = given | {"command": sys.executable, "args": [str(script), *given.get("args", [])]}
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"shop": entry}}))
    async with mcp_servers(path)[0] as server:
        script = [call("a") + call("b") + call("c") + call("d")]
        outcome = await play(chat, script, tools=[server], store=tmp_path / "runs.db")
    assert [x.state for x in outcome.calls] == ["succeeded", "errored", "errored", "unknown"]
    assert outcome.calls[0].result.startswith("Ann: ")
    assert "s3cr3t" not in str(outcome.calls[3].exception)
    assert_nowhere(outcome, tmp_path, caplog)


@pytest.mark.parametrize("is_url", [True, False])
async def test_an_mcp_server_that_does_not_start(chat, is_url, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    how = (
        {"url": f"{chat.base_url}/mcp?key={IN_URL}"} if is_url else {"command": f"x --token {KEY}"}
    )
    async with MCPServer(**how) as server:
        outcome = await play(chat, [say("Hi.")], tools=[server], store=tmp_path / "runs.db")
    assert outcome.state == "failed"
    assert_nowhere(outcome, tmp_path, caplog)


async def test_a_key_in_a_stop_reason(model):
    outcome = await play(model, [end_with(f"bad key {KEY}", say("Hello."))], api_key=KEY)
    assert outcome.state == "unrecognized"
    assert KEY not in repr(outcome.journal) + outcome.explanation


def test_short_passwords_leave_a_result_and_plain_words_stay():
    secrets = in_fields({"DB_PASSWORD": "Zq7x!k2", "MYSQL_PWD": "a-long-one-1", "AUTH": "true"})
    assert secrets.hide_in_data("Zq7x!k2 a-long-one-1 true") == "[the key] [the key] true"


def test_secrets_that_begin_alike_are_each_hidden_whole():
    secrets = credentials.certain("eyJhbGciOi.first", "eyJhbGciOi.other")
    hidden = secrets.hide("eyJhbGciOi.first, eyJhbGciOi.other, eyJhbGciOi.oth")
    assert hidden == "[the key], [the key], [the key]"
