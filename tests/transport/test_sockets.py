"""What the HTTP client must get right: sent or not, cuts, proxies, certificates and forks."""

import asyncio
import base64
import datetime
import gzip
import socket
import ssl
import subprocess
import sys
from itertools import groupby

import anthropic
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.shop import quick
from tests.support.sockets import (
    ANSWER,
    CHUNKED,
    FAR_HOST,
    HEAD,
    WHOLE,
    answering,
    read_request,
    serving,
)
from turnstate import Agent
from turnstate.support import http
from turnstate.testing import say
from turnstate.transport.aiohttp_client import AiohttpClient, pour


def agent_at(url=None, **settings):
    return Agent("messages:m", base_url=url, limits=quick(retries=0), **settings)


def client_of(kind, url):
    if kind == "default":
        return {"url": url}
    own = anthropic.DefaultAioHttpClient() if kind == "aiohttp" else None
    return {"client": anthropic.AsyncAnthropic(base_url=url, api_key="k", http_client=own)}


async def transport_of(kind, port):
    settings = client_of(kind, f"http://127.0.0.1:{port}")
    outcome = await agent_at(**settings).run("Hi")
    if kind != "default":
        await settings["client"].close()
    return outcome.turns[0].transport


@pytest.mark.parametrize("kind", ["default", "httpx2", "aiohttp"])
@pytest.mark.parametrize("response", [b"", HEAD, b"SSH-2.0\r\n\r\n"])
async def test_a_request_that_arrived_is_lost_and_not_unsent(kind, response):
    async with serving(answering(response, seen := [])) as port:
        assert (await transport_of(kind, port), len(seen)) == ("lost", 1)


@pytest.mark.parametrize("kind", ["default", "httpx2", "aiohttp"])
async def test_a_refused_connection_sent_nothing(kind):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert await transport_of(kind, unheard.getsockname()[1]) == "not_sent"


async def test_a_cut_at_any_byte_completes_only_once_the_ending_has_come():
    async def handle(reader, writer):
        request = await read_request(reader)
        writer.write(WHOLE[:size] if request.startswith(b"POST") else b"HTTP/1.1 404 X\r\n\r\n")

    async with serving(handle) as port:
        agent = agent_at(f"http://127.0.0.1:{port}")
        outcomes = []
        for size in range(len(WHOLE) + 1):  # noqa: B007
            outcomes.append(await agent.run("Hi"))
    ending = len(CHUNKED) + ANSWER.index(b"\n\n", ANSWER.index(b"end_turn")) + 2
    assert {outcome.turns[0].transport for outcome in outcomes[:ending]} == {"lost"}
    assert {outcome.output for outcome in outcomes[len(CHUNKED + ANSWER) :]} == {"Hello there."}


async def test_bytes_that_came_before_a_cut_are_read_also_by_a_late_reader():
    async with serving(answering(CHUNKED + ANSWER)) as port, AiohttpClient() as client:
        request = client.build_request("GET", f"http://127.0.0.1:{port}")
        response, received = await client.send(request, stream=True), []
        await asyncio.sleep(0.05)
        with pytest.raises(Exception, match="ClientPayloadError"):
            await pour(response, lambda chunk: not received.append(chunk))
    assert b"".join(received) == ANSWER


async def test_a_wrong_byte_in_the_body_ends_the_response_at_once():
    async def handle(reader, writer):
        await answering(HEAD + b"transfer-encoding: chunked\r\n\r\n")(reader, writer)
        await asyncio.sleep(0.05)
        writer.write(b"ZZ\r\n")
        await reader.read()

    async with serving(handle) as port, asyncio.timeout(60):
        outcome = await agent_at(f"http://127.0.0.1:{port}").run("Hi")
    assert "the connection broke" in outcome.turns[0].error.message


@pytest.mark.parametrize("response", [WHOLE + b"junk\r\n", CHUNKED + ANSWER + b"\r\nZZ\r\n"])
async def test_wrong_bytes_after_the_ending_change_nothing(response):
    async with serving(answering(response)) as port:
        assert (await agent_at(f"http://127.0.0.1:{port}").run("Hi")).output == "Hello there."


async def test_cancelling_closes_the_socket_although_the_server_reads_nothing():
    async def handle(reader, writer):
        arrived.set()
        await may_end.wait()

    def open_to(port):
        return [x for x in psutil.Process().net_connections() if x.raddr and x.raddr.port == port]

    arrived, may_end = asyncio.Event(), asyncio.Event()
    async with serving(handle) as port:
        agent = agent_at(f"http://127.0.0.1:{port}")
        running = asyncio.create_task(agent.run("x" * 2**23, run_id="r"))
        await arrived.wait()
        await asyncio.sleep(0.1)
        before = open_to(port)
        await agent.cancel("r")
        await running
        await asyncio.sleep(0.01)
        after = open_to(port)
        may_end.set()
    assert (len(before), after) == (1, [])


async def test_nothing_is_taken_once_the_reader_is_cancelled():
    async def handle(reader, writer):
        await answering(HEAD + b"\r\n")(reader, writer)
        writers.append(writer)
        await reader.read()

    writers, received = [], []
    async with serving(handle) as port, AiohttpClient() as client:
        request = client.build_request("GET", f"http://127.0.0.1:{port}")
        response = await client.send(request, stream=True)
        reading = asyncio.create_task(pour(response, lambda chunk: not received.append(chunk)))
        await asyncio.sleep(0)
        writers[0].write(b"late")
        await asyncio.sleep(0)
        # The socket's callback is next, and the task hears of this only after it.
        reading.cancel()
        await asyncio.wait([reading])
        await response.aclose()
    assert received == []


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("is_chunked", [True, False])
async def test_a_large_compressed_body_is_read_in_order_and_lets_other_work_go_on(
    certificate, monkeypatch, is_chunked, scheme
):
    monkeypatch.setenv("SSL_CERT_FILE", certificate[1])
    text = b"".join(b"%d" % number + b" " * 1000 for number in range(5000))
    packed = gzip.compress(text)

    async def handle(reader, writer):
        head = HEAD + b"content-encoding: gzip\r\n" + b"transfer-encoding: chunked\r\n" * is_chunked
        await answering(head + b"\r\n")(reader, writer)
        await asyncio.sleep(0.05)
        writer.write(b"%x\r\n%s\r\n0\r\n\r\n" % (len(packed), packed) if is_chunked else packed)

    def take(chunk):
        received.append(chunk)
        asyncio.get_running_loop().call_soon(received.append, None)
        return True

    received, tls = [], certificate[0] if scheme == "https" else None
    async with serving(handle, tls) as port, AiohttpClient() as client, asyncio.timeout(20):
        request = client.build_request("GET", f"{scheme}://localhost:{port}")
        response = await client.send(request, stream=True)
        assert await pour(response, take)
    assert b"".join(filter(None, received)) == text
    assert max(len(list(run)) for chunks, run in groupby(received, bool) if chunks) <= 2


async def test_a_compressed_answer_with_a_long_header_is_read():
    extra = b"content-encoding: gzip\r\nx-policy: %s\r\n\r\n" % (b"x" * 20_000)
    async with serving(answering(HEAD + extra + gzip.compress(ANSWER))) as port:
        assert (await agent_at(f"http://127.0.0.1:{port}").run("Hi")).output == "Hello there."


async def test_a_large_request_and_the_urls_login_arrive(recwarn):
    async with serving(answering(WHOLE, seen := [])) as port:
        assert (await agent_at(f"http://ann:p%40ss@127.0.0.1:{port}").run("x" * 2**21)).ok
    assert b"x" * 2**21 in seen[0]
    assert b"Basic " + base64.b64encode(b"ann:p@ss") in seen[0]
    assert not [warning for warning in recwarn if "large body" in str(warning.message)]


async def test_more_than_a_hundred_requests_are_open_at_once():
    everyone = asyncio.Barrier(150)

    async def handle(reader, writer):
        if (await read_request(reader)).startswith(b"POST"):
            await everyone.wait()
            writer.write(WHOLE)

    async with serving(handle) as port, asyncio.timeout(60):
        agent = agent_at(f"http://127.0.0.1:{port}")
        assert all(x.ok for x in await asyncio.gather(*(agent.run("Hi") for _ in range(150))))


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """A server's TLS context, and the file that a client needs in order to trust it."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    hosts = x509.SubjectAlternativeName([x509.DNSName("localhost"), x509.DNSName(FAR_HOST)])
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (path := tmp_path / "server.pem").write_bytes(
        made.add_extension(hosts, critical=False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    monkeypatch.setattr(http, "_ssl_context", http._ssl_context.__wrapped__)
    return context, str(path)


@pytest.mark.parametrize(
    ("is_trusted", "host"), [(True, "localhost"), (False, "localhost"), (True, "127.0.0.1")]
)
async def test_a_certificate_must_be_trusted_and_name_the_host(
    certificate, monkeypatch, is_trusted, host
):
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", certificate[1])
    async with serving(answering(WHOLE, seen := []), certificate[0]) as port:
        outcome = await agent_at(f"https://{host}:{port}").run("Hi")
    if is_trusted and host == "localhost":
        assert outcome.ok
    else:
        assert (outcome.state, outcome.turns[0].transport, seen) == ("failed", "not_sent", [])
        assert "the server's certificate" in outcome.explanation


def use_proxy(monkeypatch, port):
    monkeypatch.setenv("no_proxy", "")
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://ann:p%40ss%E2%82%AC@127.0.0.1:{port}")
    return b"Proxy-Authorization: Basic " + base64.b64encode("ann:p@ss€".encode())


async def test_plain_http_goes_through_the_environments_proxy(monkeypatch):
    async with serving(answering(WHOLE, seen := [])) as port:
        login = use_proxy(monkeypatch, port)
        assert (await agent_at(f"http://{FAR_HOST}").run("Hi")).ok
    assert seen[0].startswith(f"POST http://{FAR_HOST}/v1/messages".encode())
    assert login in seen[0]
    assert b"\nAuthorization" not in seen[0]


async def test_https_is_tunnelled_and_neither_end_sees_the_others_login(certificate, monkeypatch):
    async def tunnel(reader, writer):
        await answering(b"HTTP/1.1 200 OK\r\n\r\n", outside)(reader, writer)
        await writer.start_tls(certificate[0])
        await answering(WHOLE, inside)(reader, writer)

    outside, inside = [], []
    monkeypatch.setenv("SSL_CERT_FILE", certificate[1])
    async with serving(tunnel) as port:
        login = use_proxy(monkeypatch, port)
        assert (await agent_at(f"https://{FAR_HOST}", api_key="my-key").run("Hi")).ok
    assert [login in outside[0], b"my-key" in outside[0]] == [True, False]
    assert [login in inside[0], b"my-key" in inside[0]] == [False, True]


@pytest.mark.parametrize("response", [b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n", b""])
async def test_a_tunnel_that_was_not_made_sent_nothing(monkeypatch, response):
    async with serving(answering(response)) as port:
        use_proxy(monkeypatch, port)
        outcome = await agent_at(f"https://{FAR_HOST}").run("Hi")
    assert outcome.turns[0].transport == "not_sent"
    assert "ann" not in repr(outcome.journal).replace("cannot", "")


ENDINGS = {
    "a child that exits": """
agent.run_sync("Hi")
if not (child := os.fork()):
    del agent
    gc.collect()
    sys.exit()
os.waitpid(child, 0)
outcome = agent.run_sync("Hi")
""",
    "a loop that is only closed": """
loop = asyncio.new_event_loop()
outcome = loop.run_until_complete(agent.run("Hi"))
loop.close()
""",
    "another loop left running": """
outcome = agent.run_sync("Hi")
asyncio._set_running_loop(asyncio.new_event_loop())
""",
    "an agent dropped as its loop ends": """
async def main():
    outcome = await agent.with_(model=Model(name, base_url=url)).run("Hi")
    gc.collect()
    return outcome
outcome = asyncio.run(main())
""",
}


@pytest.mark.parametrize("code", ENDINGS.values(), ids=ENDINGS)
def test_connections_end_quietly_and_harm_no_other_process(chat, code):
    chat.play([say("Hi")])
    program = f"""
import asyncio, gc, os, sys
from turnstate import Agent, Limits, Model
name, url = {chat.name!r}, {chat.base_url!r}
agent = Agent(name, base_url=url, limits=Limits(stall_seconds=20, retries=0))
{code}
print(outcome.state)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("completed\n", "")
