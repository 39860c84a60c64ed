"""A call that the server did not take is not in doubt. One that it may have taken is sent once."""

import asyncio
import itertools
import sys
import threading

import httpx2
import pytest
from mcp.client.oauth import BearerAuth

from tests.support.mcp_sessions import HANG_UP, SessionServer, error, listed, result
from tests.support.mcp_site import serving
from tests.support.shop import play
from turnstate import MCPServer, UsageError, receipt
from turnstate.testing import call, say

DONE = say("Done.")
LINK = "https://login.example/connect?e=1"


@pytest.fixture
def remote():
    with SessionServer() as server:
        yield server


async def pay(chat, url, first=lambda: None, name="pay", **options):
    """Make one call. `first` is run after the tools were listed."""

    def model(request):
        if request.results:
            return DONE
        first()
        return call(name)

    async with MCPServer(url=url, **options) as server:
        return await play(chat, model, tools=[server])


def offered(chat):
    return [tool["function"]["name"] for tool in chat.requests[0].body.get("tools", [])]


@pytest.mark.parametrize("answer", [*map(error, (200, 400, 401, 404, 410, 500)), (400, None)])
async def test_a_write_goes_to_a_new_session(chat, remote, answer):
    remote.for_a_lost_session = answer
    outcome = await pay(chat, remote.url, remote.sessions.clear)
    assert (outcome.calls[0].state, remote.ran) == ("succeeded", ["pay"])
    assert remote.asked.count("tools/call") == 1


@pytest.mark.parametrize("status", [200, 400, 401, 404, 410, 500])
async def test_a_read_goes_to_a_new_session(chat, remote, status):
    remote.for_a_lost_session = error(status)
    outcome = await pay(chat, remote.url, remote.sessions.clear, effects={"pay": "read"})
    assert (outcome.calls[0].state, remote.ran) == ("succeeded", ["pay"])
    assert remote.asked.count("tools/call") == 2


async def test_a_session_that_is_lost_after_the_ping_leaves_the_write_in_doubt(chat, remote):
    def ping(_):
        remote.sessions.clear()
        return result()

    remote.on["ping"] = ping
    outcome = await pay(chat, remote.url)
    assert (outcome.state, remote.asked.count("tools/call")) == ("unknown_effect", 1)
    assert 'effects={NAME: "read"}' in outcome.explanation


@pytest.mark.parametrize("status", [400, 401, 403, 429, 500, 503])
async def test_a_server_that_refuses_everything_is_sent_no_write(chat, remote, status):
    def refuse():
        remote.on = dict.fromkeys(remote.on, lambda _: (status, None))

    outcome = await pay(chat, remote.url, refuse, transport="http")
    assert (outcome.calls[0].state, "tools/call" in remote.asked) == ("failed", False)
    assert f"HTTP {status}" in outcome.calls[0].error


@pytest.mark.parametrize(
    "answer", [error(200, -32601), error(200), error(404, -32601), (500, None)]
)
async def test_a_server_that_knows_no_ping_keeps_its_session(chat, remote, answer):
    remote.on["ping"] = lambda _: answer
    outcome = await pay(chat, remote.url)
    assert (outcome.calls[0].state, remote.sessions) == ("succeeded", {"s0"})


def renewing():
    numbers = itertools.count()

    async def token():
        return f"token-{next(numbers)}"

    return BearerAuth(token)


class Insistent(httpx2.Auth):
    def auth_flow(self, request):
        if (yield request).status_code == 401:
            request.url = request.url.copy_add_param("key", "new")
            yield request


class CannotRenew(httpx2.Auth):
    def auth_flow(self, request):
        if (yield request).status_code == 401:
            raise httpx2.ConnectError("The issuer is down.")


@pytest.mark.parametrize("auth", [lambda: None, renewing, Insistent])
@pytest.mark.parametrize("status", [401, 403])
async def test_a_write_that_gets_a_challenge_fails_and_is_sent_once(chat, remote, status, auth):
    remote.headers["www-authenticate"] = 'Bearer error="invalid_token"'
    remote.on["tools/call"] = lambda _: (status, None)
    outcome = await pay(chat, remote.url, auth=auth())
    assert (outcome.calls[0].state, remote.asked.count("tools/call")) == ("failed", 1)
    assert "did not take the call" in chat.requests[1].results[0]


@pytest.mark.parametrize("auth", [renewing, Insistent, CannotRenew])
async def test_signing_in_again_neither_repeats_a_write_nor_clears_it(chat, remote, auth):
    remote.on["tools/call"] = lambda params: remote.run(params) and error(401)
    outcome = await pay(chat, remote.url, auth=auth())
    assert (outcome.state, remote.ran) == ("unknown_effect", ["pay"])


async def test_a_server_that_goes_away_after_the_ping(chat, remote):
    def ping(_):
        remote.stop()
        return result()

    remote.on["ping"] = ping
    outcome = await pay(chat, remote.url)
    assert (outcome.calls[0].state, "ConnectError" in outcome.calls[0].error) == ("failed", True)


@pytest.mark.parametrize(
    ("answer", "for_a_lost_session"),
    [
        *((x, None) for x in (error(400), error(404), (408, None), (502, None), (202, None))),
        (error(200, -32600), None),
        (HANG_UP, None),
        (HANG_UP, error(404)),
        *((error(x), error(x)) for x in (200, 303, 400, 401, 403, 404, 408, 410, 413, 429, 500)),
        (error(400), error(404)),
    ],
)
async def test_a_write_that_may_have_been_taken(chat, remote, answer, for_a_lost_session):
    def run(params):
        remote.run(params)
        if for_a_lost_session:
            remote.for_a_lost_session = for_a_lost_session
            remote.sessions.clear()
        return answer

    remote.on["tools/call"] = run
    outcome = await pay(chat, remote.url)
    assert (outcome.state, remote.ran) == ("unknown_effect", ["pay"])


@pytest.mark.parametrize("is_down", [False, True])
async def test_a_stream_that_cannot_be_resumed_leaves_its_write_in_doubt(chat, remote, is_down):
    def run(params):
        remote.run(params)
        if is_down:
            remote.stop()
        return 200, "id: 1\nretry: 1\ndata:\n\n"

    remote.on["tools/call"] = run
    outcome = await pay(chat, remote.url)
    assert (outcome.state, remote.ran) == ("unknown_effect", ["pay"])


async def test_a_lost_session_does_not_cut_off_a_write_that_is_under_way(chat, remote):
    has_begun, may_end = threading.Event(), threading.Event()

    def run(params):
        if params["name"] == "slow":
            has_begun.set()
            may_end.wait(20)
        return remote.run(params)

    remote.on["tools/call"] = run
    chat.play([call("slow"), call("pay"), DONE, DONE])
    async with MCPServer(url=remote.url) as server:
        slow = asyncio.ensure_future((agent := chat.agent(tools=[server])).run("Go."))
        await asyncio.to_thread(has_begun.wait, 20)
        remote.sessions.clear()
        quick = await agent.run("Go.")
        may_end.set()
        assert (quick.ok, (await slow).ok, remote.ran) == (True, True, ["pay", "slow"])


async def test_a_call_that_times_out_before_it_is_sent(chat, remote):
    may_start = threading.Event()

    def restart():
        remote.sessions.clear()
        remote.on["initialize"] = lambda params: may_start.wait(20) and remote.initialize(params)

    outcome = await pay(chat, remote.url, restart, timeout=0.3)
    may_start.set()
    assert (outcome.calls[0].state, "tools/call" in remote.asked) == ("failed", False)


@pytest.mark.parametrize("status", [400, 401, 404, 500])
async def test_an_sse_server_that_refuses_messages(chat, status):
    with serving() as site:

        def refuse():
            site.message_status = status

        outcome = await pay(chat, f"{site.base}/sse", refuse, name="echo", transport="sse")
    assert (outcome.calls[0].state, f"HTTP {status}" in outcome.calls[0].error) == ("failed", True)


def sign_in(_):
    asked = {"mode": "url", "elicitationId": "1", "url": LINK, "message": "Connect your bank."}
    return error(200, -32042, data={"elicitations": [asked]})


async def test_a_sign_in_fails_the_call_and_shows_its_link(chat, remote):
    remote.on["tools/call"] = sign_in
    outcome = await pay(chat, remote.url)
    assert (outcome.calls[0].state, remote.asked.count("tools/call")) == ("failed", 1)
    assert LINK in outcome.calls[0].error
    assert f"{LINK} - Connect your bank." in chat.requests[1].results[0]


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
async def test_a_sign_in_before_any_call_shows_its_link(chat, remote, method):
    remote.on[method] = sign_in
    outcome = await pay(chat, remote.url)
    assert (outcome.state, LINK in outcome.explanation) == ("failed", True)


@pytest.mark.parametrize(("kept", "state"), [(None, "failed"), ("half-way", "errored")])
async def test_a_sign_in_of_the_protocol_without_sessions(chat, kept, state):
    with serving() as site:
        site.tools, site.sign_in = ["sign_in"], (LINK, kept)
        outcome = await pay(chat, f"{site.base}/mcp", name="sign_in")
    assert (outcome.calls[0].state, LINK in outcome.calls[0].error) == (state, True)


async def test_a_server_without_tools_is_not_asked_for_them(chat, remote, caplog):
    remote.capabilities = {"prompts": {}}
    async with MCPServer(url=remote.url) as server:
        assert (await play(chat, [DONE], tools=[server])).ok
    assert "tools/list" not in remote.asked and "mcp_server_has_no_tools" in caplog.text


def page(name, cursor=None):
    return result(tools=[listed(name)], **({} if cursor is None else {"nextCursor": cursor}))


@pytest.mark.parametrize(
    "pages",
    [
        {None: page("a", ""), "": page("b")},
        {None: page("a", "2"), "2": page("b", ""), "": page("a", "2")},
        {None: page("a", "2"), "2": page("b", ""), "": error(200, -32602)},
        {None: page("a", ""), "": result(tools=[], nextCursor="3"), "3": page("b")},
    ],
    ids=["a cursor", "begins again", "refused", "an empty page"],
)
async def test_an_empty_cursor(chat, remote, pages):
    remote.on["tools/list"] = lambda params: pages[params.get("cursor")]
    async with MCPServer(url=remote.url) as server:
        await play(chat, [DONE], tools=[server])
    assert offered(chat) == ["a", "b"]


async def test_a_tool_that_runs_only_as_a_task_is_left_out(chat, remote):
    tools = [listed(x, execution={"taskSupport": x}) for x in ("optional", "required")]
    remote.on["tools/list"] = lambda _: result(tools=tools)
    async with MCPServer(url=remote.url) as server:
        await play(chat, [DONE], tools=[server])
        assert offered(chat) == ["optional"]
        with pytest.raises(UsageError, match="only as an MCP task"):
            await play(chat, [DONE], tools=[server], done_when=[receipt("required")])


async def test_a_command_that_holds_its_arguments_is_told_so(chat):
    server = MCPServer(f"{sys.executable} -m shop --token t0ken-s3cr3t")
    explanation = (await play(chat, [DONE], tools=[server])).explanation
    assert "put its arguments in `args`" in explanation and "s3cr3t" not in explanation


async def test_a_server_that_dies_at_its_start_points_to_its_stderr(chat, capfd):
    server = MCPServer(sys.executable, ["-c", "raise SystemExit('No database.')"])
    assert "Its stderr" in (await play(chat, [DONE], tools=[server])).explanation
    assert "No database." in capfd.readouterr().err
