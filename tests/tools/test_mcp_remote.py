"""MCP servers behind a URL: the two transports, and signing in."""

import asyncio
import json
import logging
import webbrowser

import httpx2
import pytest
from mcp.client.oauth import BearerAuth, BrowserAuth, ClientCredentialsAuth

from tests.support.mcp_site import CLIENT_SECRET, serving
from tests.support.shop import play
from turnstate import MCPServer, UsageError, mcp_servers, report
from turnstate.testing import call, say

DONE = say("Done.")
BOTH = pytest.mark.parametrize("path", ["/mcp", "/sse"])


@pytest.fixture
def site(monkeypatch):
    opened = []
    monkeypatch.setattr(webbrowser, "open", lambda *args, **_: opened.append(args))
    with serving() as site:
        yield site
    assert not opened


@pytest.fixture
def guarded(site, caplog):
    caplog.set_level(logging.DEBUG)
    # These are the server's, which runs in this process.
    for name in ("mcp.server", "sse_starlette"):
        caplog.set_level(logging.CRITICAL, name)
    caplog.handler.setLevel(logging.DEBUG)
    site.needs_token = True
    return site


def as_a_service(site, path):
    return ClientCredentialsAuth(
        site.base + path, issuer=site.base, client_id="me", client_secret=CLIENT_SECRET, scopes=[]
    )


def assert_no_secret(outcome, folder, caplog):
    stored = b"".join(file.read_bytes() for file in folder.glob("runs.db*")).decode("latin1")
    raised = str([call.exception for call in outcome.calls])
    ours = [x.getMessage() for x in caplog.records if x.threadName in ("turnstate", "MainThread")]
    for text in (stored, raised, json.dumps(outcome.to_dict()), report(outcome), *ours):
        assert "s3cr3t" not in text


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        *(("/sse", kind) for kind in ("sse", "http", None)),
        *(("/mcp", kind) for kind in ("http", "streamable-http", "streamableHttp", None)),
    ],
)
async def test_each_type_of_a_file_reaches_its_server(chat, site, tmp_path, path, kind):
    entry = {"type": kind, "url": site.base + path, "headers": {"x-team": "blue"}}
    (file := tmp_path / "mcp.json").write_text(json.dumps({"servers": {"site": entry}}))
    async with mcp_servers(file)[0] as server:
        outcome = await play(chat, [call("echo"), DONE], tools=[server])
    assert outcome.receipts[0].result == "blue None"
    assert kind != "sse" or site.paths.count("/sse") == 1


async def test_a_transport_that_is_named_is_the_only_one_tried(chat, site):
    async with MCPServer(url=f"{site.base}/sse", transport="http") as server:
        outcome = await play(chat, [DONE], tools=[server])
    assert (outcome.state, "HTTP 405" in outcome.explanation) == ("failed", True)


async def test_a_message_that_an_sse_server_refuses_is_not_waited_for(chat, site):
    site.message_status = 500
    async with MCPServer(url=f"{site.base}/sse", transport="sse") as server, asyncio.timeout(20):
        assert "HTTP 500" in (await play(chat, [DONE], tools=[server])).explanation
        site.message_status = None
        assert (await play(chat, [call("echo"), DONE], tools=[server])).receipts


@BOTH
async def test_a_token_is_fetched_renewed_and_hidden(chat, guarded, path, tmp_path, caplog):
    def after_expiry(_):
        guarded.tokens.clear()
        return call("fail")

    steps = iter([lambda _: call("echo"), after_expiry, lambda _: DONE])
    auth, reads = as_a_service(guarded, path), {"fail": "read"}
    async with MCPServer(url=guarded.base + path, auth=auth, effects=reads) as server:
        settings = {"tools": [server], "store": tmp_path / "runs.db"}
        outcome = await play(chat, lambda request: next(steps)(request), **settings)
    assert guarded.grants == ["client_credentials"] * 2
    assert chat.requests[2].results == [
        "None Bearer [the key]",
        "Error: The MCP server gave no result (error -32603: None Bearer [the key]).",
    ]
    assert_no_secret(outcome, tmp_path, caplog)


@BOTH
async def test_a_person_signs_in_when_that_is_asked_for(chat, guarded, path, tmp_path, caplog):
    visits = []

    async def visit(url):
        async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
            await browser.get(url)

    async def open_url(url):
        visits.append(asyncio.create_task(visit(url)))

    entries = {"site": {"url": guarded.base + path, "oauth": {"callbackPort": 1}}}
    (file := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    auth = {"site": BrowserAuth("test", open_url=open_url)}
    async with mcp_servers(file, auth=auth)[0] as server:
        outcome = await play(chat, [call("echo"), DONE], tools=[server], store=tmp_path / "runs.db")
    assert (outcome.ok, len(visits), guarded.grants) == (True, 1, ["authorization_code"])
    assert_no_secret(outcome, tmp_path, caplog)


@BOTH
async def test_without_auth_nobody_is_asked_to_sign_in(chat, guarded, path):
    async with MCPServer(url=guarded.base + path) as server:
        outcome = await play(chat, [DONE], tools=[server])
    assert (outcome.state, set(guarded.paths)) == ("failed", {path})
    assert "HTTP 401: it wants a valid token, from auth=" in outcome.explanation


@BOTH
async def test_a_refused_client_is_told_why(chat, guarded, path, tmp_path, caplog):
    guarded.issues_tokens = False
    async with MCPServer(url=guarded.base + path, auth=as_a_service(guarded, path)) as server:
        outcome = await play(chat, [DONE], tools=[server], store=tmp_path / "runs.db")
    assert (outcome.state, "invalid_client" in outcome.explanation) == ("failed", True)
    assert_no_secret(outcome, tmp_path, caplog)


@BOTH
@pytest.mark.parametrize("effect", ["read", "write"])
async def test_a_token_that_is_revoked_during_a_run(chat, guarded, path, effect):
    def model(request):
        guarded.tokens.clear()
        return DONE if request.results else call("echo")

    guarded.tokens.append("fixed-s3cr3t")
    options = {"auth": BearerAuth("fixed-s3cr3t"), "effects": {"echo": effect}}
    async with MCPServer(url=guarded.base + path, **options) as server:
        outcome = await play(chat, model, tools=[server])
    assert outcome.calls[0].state == "failed"
    assert "AuthorizationRequiredError" in chat.requests[1].results[0]


async def test_a_server_without_sessions_changes_its_tools_without_a_word(chat, site):
    chat.play([DONE, DONE])
    async with MCPServer(url=f"{site.base}/mcp") as server:
        await (agent := chat.agent(tools=[server])).run("Go.")
        site.tools = ["other"]
        await agent.run("Go.")
    assert [x["function"]["name"] for x in chat.requests[1].body["tools"]] == ["other"]


async def test_a_list_that_fails_does_not_cut_off_the_write_of_another_run(chat, site):
    chat.play([call("wait"), DONE])
    async with MCPServer(url=f"{site.base}/sse", transport="sse") as server:
        first = asyncio.ensure_future((agent := chat.agent(tools=[server])).run("Go."))
        await asyncio.to_thread(site.is_waiting.wait, 20)
        site.tools = None
        assert (await agent.run("Go.")).state == "failed"
        site.may_go_on.set()
        assert (await first).ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "http://127.0.0.1/", "auth": "s3cr3t"}, "auth takes an httpx2.Auth"),
        ({"url": "http://127.0.0.1/", "transport": "SSE"}, "Did you mean 'sse'"),
        ({"command": "x", "auth": BearerAuth("s3cr3t")}, "are for a url"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        MCPServer(**options)
