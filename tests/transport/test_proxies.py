"""Which proxy a request takes, and what is said when a setting or a proxy is in the way."""

import os
import socket

import httpx2
import pytest

from tests.support.shop import quick
from tests.support.sockets import FAR_HOST, WHOLE, answering, serving
from turnstate import Agent, MCPServer
from turnstate.support import http
from turnstate.support.http import proxy_for
from turnstate.testing import say

REFUSAL = b"HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: 0\r\n\r\n"


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(http, "_ssl_context", http._ssl_context.__wrapped__)


def ask(url):
    return Agent("messages:m", base_url=url, limits=quick(retries=1)).run("Hi")


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("", "http://a.example", False),
        ("", "http://localhost:1", True),
        ("", "http://[::1]:1", True),
        ("*", "http://a.example", True),
        ("b.example, A.example", "http://a.example", True),
        ("a.example", "http://x.a.example", True),
        ("a.example", "http://xa.example", False),
        (".a.example", "http://x.a.example", True),
        (".a.example", "http://a.example", False),
        ("*.a.example", "http://x.a.example", True),
        ("a.example:80", "http://a.example", True),
        ("a.example:81", "http://a.example", False),
        ("https://a.example", "http://a.example", False),
        ("http://a.example", "http://a.example", True),
        ("192.0.2.0/24", "http://192.0.2.7", True),
        ("192.0.2.0/30", "http://192.0.2.7", False),
        ("192.0.2.7:8", "http://192.0.2.7:8", True),
        ("2001:db8::1", "http://[2001:db8::1]", True),
        ("[2001:db8::1]", "http://[2001:db8::1]", True),
        ("::1,<local>,[", "http://a.example", False),
    ],
)
def test_no_proxy(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("ALL_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(httpx2.URL(url)) is None) == is_direct


def socks_server(seen, password=b"p@ss"):
    async def handle(reader, writer):
        async def field():
            return await reader.readexactly((await reader.readexactly(1))[0])

        await reader.readexactly(1)
        await field()
        writer.write(b"\5\2")
        await reader.readexactly(1)
        if (await field(), await field()) != (b"ann", password):
            return writer.write(b"\1\1")
        writer.write(b"\1\0")
        await reader.readexactly(4)
        seen.append(await field())
        await reader.readexactly(2)
        writer.write(b"\5\0\0\1" + bytes(6))
        return await answering(WHOLE)(reader, writer)

    return handle


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
async def test_a_socks_proxy(monkeypatch, scheme):
    async with serving(socks_server(seen := [])) as port:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://ann:p%40ss@127.0.0.1:{port}")
        assert (await ask(f"http://{FAR_HOST}")).output == "Hello there."
    assert set(seen) == {FAR_HOST.encode()}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("kind", ["http", "socks5"])
async def test_a_refused_login_is_named_and_not_tried_again(monkeypatch, scheme, kind):
    async with serving(answering(REFUSAL) if kind == "http" else socks_server([])) as port:
        monkeypatch.setenv("ALL_PROXY", f"{kind}://ann:wrong-word@127.0.0.1:{port}")
        outcome = await ask(f"{scheme}://{FAR_HOST}")
    assert (outcome.state, len(outcome.turns)) == ("failed", 1)
    assert "The proxy wants a valid login" in outcome.explanation
    assert "wrong-word" not in repr(outcome.journal)


@pytest.mark.parametrize("kind", ["http", "socks5"])
async def test_a_proxy_that_is_down_is_not_taken_for_the_server(monkeypatch, kind):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALL_PROXY", f"{kind}://127.0.0.1:{unheard.getsockname()[1]}")
        outcome = await ask(f"http://{FAR_HOST}")
    assert [turn.transport for turn in outcome.turns] == ["not_sent"] * 2
    assert "Check the proxy" in outcome.explanation


@pytest.mark.parametrize("value", ["socks4://ann:hush@127.0.0.1:1", "http://ann:hush@127.0.0.1:x"])
async def test_an_unusable_proxy_is_named_only_where_it_applies(monkeypatch, chat, value):
    monkeypatch.setenv("ALL_PROXY", value)
    server = MCPServer(url=f"http://{FAR_HOST}/mcp")
    for outcome in (await ask(f"http://{FAR_HOST}"), await chat.agent(tools=[server]).run("Hi")):
        assert "ALL_PROXY is not the URL" in outcome.explanation
        assert "hush" not in repr(outcome.journal)
    async with serving(answering(WHOLE)) as port:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{port}")
        assert (await ask(f"http://{FAR_HOST}")).ok


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("SSL_CERT_FILE", None, "No such file"),
        ("SSL_CERT_FILE", "words", "it holds no certificate"),
        ("SSL_CERT_DIR", None, "not a folder"),
    ],
)
async def test_missing_certificates_are_named_only_where_they_are_needed(
    monkeypatch, tmp_path, chat, name, content, cause
):
    monkeypatch.setenv(name, str(path := tmp_path / "ca.pem"))
    if content:
        path.write_text(content)
    async with serving(answering(b"")) as port:
        url = f"https://127.0.0.1:{port}"
        outcomes = await ask(url), await chat.agent(tools=[MCPServer(url=url)]).run("Hi")
    for outcome in outcomes:
        assert f"{name} names" in outcome.explanation
        assert cause in outcome.explanation
    chat.play([say("Hi")])
    assert (await chat.agent().run("Hi")).ok
