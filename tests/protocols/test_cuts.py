"""Every byte of a tool loop, and the kit that cuts it."""

import socket

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shop import LOOK, PAY, Shop, play, quick, rendered
from turnstate.outcome.captured import explain_body
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.ollama import OllamaReader
from turnstate.testing import ScriptedModel, pause, say, sweep, think
from turnstate.testing.wire import WIRES

LOOP = [PAY, say("Ok €")]


def paying(retries):
    """A scenario that checks the ledger by itself, against what the server knows it sent."""
    shop, agents = Shop(), {}

    async def scenario(model):
        shop.paid.clear()
        if model not in agents:
            limits = quick(retries=retries)
            agents[model] = model.agent(tools=[shop.pay], limits=limits, params={"store": False})
        outcome = await agents[model].run("Pay.")
        assert shop.paid == ([1000] if model.requests[-1].results else [])
        assert not outcome.ok or outcome.output == "Ok €"
        assert outcome.ok or not retries
        return outcome

    return scenario


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_cut_at_every_byte_runs_no_tool_and_delivers_no_answer(protocol):
    report = sweep(LOOP, paying(retries=0), protocols=[protocol], every="byte")
    assert report
    assert report.runs == 2 * sum(len(b"".join(rendered(protocol, s).frames)) for s in LOOP)


def test_a_cut_at_every_event_is_recovered_from_with_one_payment():
    assert sweep([pause(), *LOOP], paying(retries=1))


def test_the_sweep_reports_a_reader_that_trusts_a_closed_stream(monkeypatch):
    monkeypatch.setattr(OllamaReader, "end", lambda self: setattr(self, "trigger", "wire.stop"))
    report = sweep(
        LOOP, lambda model: model.agent(tools=Shop().tools).run_sync("Pay."), protocols=["ollama"]
    )
    assert not report
    assert {broken.what for broken in report.broken} >= {
        "pay ran without the terminal signal",
        "an answer was delivered without the terminal signal",
    }


def test_the_sweep_reports_an_application_that_starts_over_and_pays_twice():
    def scenario(model):
        shop = Shop()
        agent = model.agent(tools=shop.tools, limits=quick(retries=0))
        if not (outcome := agent.run_sync("Pay.")):
            model.play(LOOP)
            agent.run_sync("Pay.")
        assert len(shop.paid) == 1, "paid twice"
        return outcome

    report = sweep(LOOP, scenario, protocols=["chat"])
    assert (
        "chat, response 2 cut at byte 0: the scenario's own assertion failed: paid twice"
        in repr(report)
    )


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_any_split_into_two_chunks_reads_like_none(protocol, newline):
    body = b"".join(rendered(protocol, say("€😀") + PAY).frames).replace(b"\n", newline)
    whole = explain_body(PROTOCOLS[protocol], [body])
    assert whole.state == "pending_tool"
    for at in range(len(body)):
        assert explain_body(PROTOCOLS[protocol], [body[:at], body[at:]]) == whole


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_any_split_into_network_chunks_gives_the_same_run(protocol):
    script = [think("Hm…") + say("€😀") + PAY + LOOK, say("Ok €")]

    def result(steps):
        model.play(steps)
        outcome = agent.run_sync("Pay.")
        return outcome.output, outcome.history, outcome.usage

    @settings(max_examples=15, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(1, 90), min_size=1, max_size=5))
    def check(sizes):
        assert result([step.in_chunks(*sizes) for step in script]) == unsplit

    with ScriptedModel(protocol) as model:
        agent = model.agent(tools=Shop().tools)
        unsplit = result(script)
        check()


async def test_the_scripted_model_rejects_what_the_real_api_would(model, shop):
    await play(model, LOOP, tools=shop.tools)
    body, wire = model.requests[1].body, WIRES[model.protocol]
    prompt, asked, answered = body[wire.history_field]
    url = model.base_url.removesuffix(wire.base_path) + wire.path
    for history in (
        [prompt, asked],
        [prompt, answered],
        [prompt, asked, answered, answered],
        [prompt, asked, prompt, answered],
    ):
        assert (
            httpx2.post(url, json=body | {wire.history_field: history}, trust_env=False).status_code
            == 400
        )
    assert len(model.rejections) == 4
    model.play([])


def test_a_request_that_is_broken_off_is_no_invalid_history(chat):
    url = httpx2.URL(chat.base_url)
    with socket.create_connection((url.host, url.port)) as client:
        client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
        client.shutdown(socket.SHUT_WR)
        assert (client.recv(100), chat.rejections) == (b"", [])
