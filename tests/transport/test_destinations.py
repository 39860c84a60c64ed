"""A key and a header go to the server that they were given for, and to no other."""

from contextlib import AsyncExitStack

import anthropic
import httpx2
import openai
import pytest

from tests.support.shop import quick
from tests.support.sockets import answering, read_request, serving
from turnstate import Agent, MCPServer, Model, summarise
from turnstate.testing import ScriptedModel, http_error, say

SECRETS = {"api_key": "my-secret", "headers": {"x-api-key": "my-secret"}}
SDK_CLIENTS = {"messages": anthropic.AsyncAnthropic, "ollama": None}


def redirect(status, location):
    head = f"HTTP/1.1 {status} Moved\r\nlocation: {location}\r\nconnection: close\r\n"
    return f"{head}content-length: 0\r\n\r\n".encode()


@pytest.fixture(params=["our client", "the user's client"])
async def agent_at(request, model):
    async with AsyncExitStack() as stack:

        def make(url):
            if request.param == "our client":
                return Agent(model.name, base_url=url, limits=quick(retries=0), **SECRETS)
            if sdk := SDK_CLIENTS.get(model.protocol, openai.AsyncOpenAI):
                client = sdk(base_url=url, api_key="k", default_headers=SECRETS["headers"])
                stack.push_async_callback(client.close)
            else:
                client = httpx2.AsyncClient(
                    base_url=url, headers=SECRETS["headers"], follow_redirects=True
                )
                stack.push_async_callback(client.aclose)
            return Agent(model.name, client=client, limits=quick(retries=0))

        yield make


@pytest.mark.parametrize("status", [302, 307])
async def test_a_redirect_to_another_server_is_not_followed(agent_at, status):
    async with (
        serving(answering(b"", elsewhere := [])) as other,
        serving(answering(redirect(status, f"http://127.0.0.1:{other}/?code=hush"))) as port,
    ):
        outcome = await agent_at(f"http://127.0.0.1:{port}").run("Hi")
    assert (outcome.state, elsewhere) == ("failed", [])
    assert f"The redirect to http://127.0.0.1:{other} was not followed" in outcome.explanation


@pytest.mark.parametrize(("status", "method"), [(303, b"GET"), (307, b"POST")])
async def test_a_redirect_on_the_same_server_is_followed(agent_at, status, method):
    async def handle(reader, writer):
        seen.append(request := await read_request(reader))
        is_moved = b" /moved?a=1 " in request
        writer.write(redirect(418, "/") if is_moved else redirect(status, "/moved?a=1"))

    seen = []
    async with serving(handle) as port:
        outcome = await agent_at(f"http://127.0.0.1:{port}").run("Hello there")
    assert (outcome.turns[0].error.status, len(seen)) == (418, 2)
    assert seen[1].startswith(method) and b"my-secret" in seen[1]
    assert (b"Hello there" in seen[1]) == (method == b"POST")


async def test_redirects_without_end(agent_at):
    async with serving(answering(redirect(307, "/again"), seen := [])) as port:
        outcome = await agent_at(f"http://127.0.0.1:{port}").run("Hi")
    assert (outcome.state, len(seen)) == ("failed", 21)


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_an_mcp_servers_redirect_is_not_followed(chat, transport):
    async with (
        serving(answering(b"", elsewhere := [])) as other,
        serving(answering(redirect(307, f"http://127.0.0.1:{other}/"))) as port,
    ):
        url = f"http://127.0.0.1:{port}/mcp"
        server = MCPServer(url=url, headers=SECRETS["headers"], transport=transport)
        outcome = await chat.agent(tools=[server]).run("Hi")
    assert ("HTTP 307" in outcome.explanation, elsewhere) == (True, [])


@pytest.fixture
def other(monkeypatch):
    with ScriptedModel("chat", [say("Hi")]) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.base_url)
        yield other
    assert other.requests
    assert "my-secret" not in str([request.headers for request in other.requests])


@pytest.mark.parametrize("change", ["model", "base_url", "no base_url"])
async def test_an_agent_with_another_server(chat, other, change):
    settings = {
        "model": {"model": "chat:other"},
        "base_url": {"base_url": other.base_url},
        "no base_url": {"base_url": None},
    }
    assert (await chat.agent(**SECRETS).with_(**settings[change]).run("Hi")).ok


async def test_an_agent_with_another_client(chat, other):
    async with openai.AsyncOpenAI(api_key="k", base_url=chat.base_url) as first:
        agent = Agent(chat.name, client=first, headers=SECRETS["headers"])
        assert (await agent.with_(client=first.copy(base_url=other.base_url)).run("Hi")).ok


async def test_an_agent_on_the_same_server_keeps_them(chat):
    chat.play([say("Hi")])
    await chat.agent(**SECRETS).with_(base_url=chat.base_url, text_calls=True).run("Hi")
    headers = chat.requests[0].headers
    assert (headers["authorization"], headers["x-api-key"]) == ("Bearer my-secret", "my-secret")


@pytest.mark.parametrize("kind", [str, Model])
async def test_a_fallback(chat, other, kind):
    chat.play([http_error(503)])
    agent = chat.agent(fallback=[kind("chat:other")], limits=quick(retries=0), **SECRETS)
    assert (await agent.run("Hi")).ok


async def test_a_summariser(chat, other):
    chat.play([http_error(400, "The prompt is too long."), say("Yes.")])
    history = [{"role": role, "content": "old " * 2000} for role in ("user", "assistant")]
    agent = chat.agent(compact=summarise("chat:other"), **SECRETS)
    assert (await agent.run("So?", history=history)).ok
