"""A real model on a real Ollama. These assert what the protocols do, not what the model says."""

import subprocess
from typing import Annotated, Literal

import httpx2
import pytest
from pydantic import BaseModel, Field

from devtools.local_model import BASE_MODEL, MODEL
from examples.orders import QUESTION, order_agent
from tests.support.command_line import COMMAND, invoke
from tests.support.paths import ROOT
from tests.support.prompts import LONG_TEXT
from tests.support.shop import states
from turnstate import Agent, Conversations, Limits, Model, tool
from turnstate.protocols.ollama import as_native
from turnstate.testing import ScriptedModel, call, say, think
from turnstate.transport.connection import Connection

pytestmark = pytest.mark.live

IMITATED = ["chat", "responses", "messages"]
each_endpoint = pytest.mark.parametrize("protocol", ["ollama", *IMITATED])
NARROW = f"{MODEL}-narrow"


class Status(BaseModel):
    order_id: str
    status: str


@pytest.fixture
def connect(real_ollama):
    def connect(protocol, name=MODEL):
        # Two of the /v1 endpoints override the Modelfile's temperature with 1.
        is_openai = protocol in ("chat", "responses")
        return {
            "model": f"{protocol}:{name}",
            "base_url": real_ollama.url + "/v1" * is_openai,
            "params": {"temperature": 0} if is_openai else {},
        }

    return connect


@pytest.fixture(scope="module")
def narrow_model(real_ollama):
    real_ollama.create(NARROW, f"FROM {MODEL}\nPARAMETER num_ctx 512\n")
    return NARROW


@each_endpoint
async def test_the_example_completes_with_a_real_tool_call(connect, protocol):
    outcome = await order_agent(**connect(protocol)).run(QUESTION)
    assert outcome.ok, outcome.explanation
    assert "pending_tool" in states(outcome)
    assert outcome.receipts[0].arguments == {"order_id": "A-1042"}
    assert all(turn.transport == "complete" and turn.usage for turn in outcome.turns)


@each_endpoint
async def test_typed_output_together_with_tools(connect, protocol):
    outcome = await order_agent(**connect(protocol), output=Status).run(QUESTION)
    assert outcome.receipts[0].name == "find_order"
    # Ollama's /v1/messages ignores the output format, so there it is up to a very small model.
    if (protocol, outcome.state) != ("messages", "rejected"):
        assert isinstance(outcome.output, Status)


@each_endpoint
async def test_a_cap_hit_in_text(connect, protocol):
    agent = Agent(**connect(protocol), limits=Limits(output_tokens=4))
    outcome = await agent.run("Write a long story about a parcel.")
    assert (outcome.state, bool(outcome.preview)) == ("incomplete", True)
    if protocol == "responses":
        assert outcome.turns[0].generation.reason == "completed"


@each_endpoint
async def test_a_cap_hit_inside_a_call_or_right_after_it(connect, protocol):
    whole = await order_agent(**connect(protocol), limits=Limits(turns=1)).run(QUESTION)
    assert whole.receipts
    needed = whole.turns[0].usage.output_tokens
    for cap in (needed // 2, needed - 2):
        outcome = await order_agent(**connect(protocol), limits=Limits(output_tokens=cap)).run(
            QUESTION
        )
        assert (outcome.state, outcome.calls) == ("incomplete", [])
    assert outcome.turns[0].content.calls


@each_endpoint
@pytest.mark.parametrize(
    ("name", "remedy"), [("absent", "ollama pull absent"), (BASE_MODEL, "supports tools")]
)
def test_a_missing_model_and_one_without_tools(connect, protocol, name, remedy):
    settings = connect(protocol, name)
    options = ["--model", settings["model"], "--base-url", settings["base_url"]]
    result = invoke("run", "Hi", *options, "--tools", "examples/orders.py")
    assert (result.exit_code, result.stderr.count("\n")) == (25, 1)
    assert remedy in result.stderr


@pytest.mark.parametrize("protocol", IMITATED)
async def test_a_prompt_that_is_silently_cut_in_a_tool_loop(connect, narrow_model, protocol):
    @tool(effect="read")
    def find_order(order_id: str) -> str:
        """Look up the status of an order."""
        return "Shipped. " + "It is on its way. " * 8

    # The first request just fits. With the result it does not, and the task is dropped.
    prompt = f"{LONG_TEXT[: 27 * 48]}\n{QUESTION}"
    outcome = await Agent(**connect(protocol, narrow_model), tools=[find_order]).run(prompt)
    assert outcome.receipts, (outcome.preview, outcome.turns[0].usage)
    assert outcome.state == "incomplete", [turn.usage for turn in outcome.turns]
    assert "dropped part of the conversation" in outcome.explanation


@pytest.fixture
def probes(monkeypatch):
    """The native requests with which a prompt was tried, and the tokens that each counted."""
    counts, ask = [], Connection.ask_beside

    async def counting(connection, method, *arguments):
        status, answer = await ask(connection, method, *arguments)
        counts.extend([answer.get("prompt_eval_count")] * (method == "POST"))
        return status, answer

    monkeypatch.setattr(Connection, "ask_beside", counting)
    return counts


def chat_about(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "Noted."}]


@pytest.mark.parametrize("protocol", IMITATED)
@pytest.mark.parametrize(
    ("prompt", "history"),
    [(f"Say only: OK\n{LONG_TEXT}\nSay only: OK", None), ("Say only: OK", chat_about(LONG_TEXT))],
    ids=["one message", "an earlier message"],
)
async def test_a_first_prompt_that_is_silently_cut(
    connect, narrow_model, protocol, prompt, history
):
    outcome = await Agent(**connect(protocol, narrow_model)).run(prompt, history=history)
    assert outcome.state == "incomplete", outcome.turns[0].usage
    assert "dropped part of the conversation" in outcome.explanation


@pytest.mark.parametrize("protocol", IMITATED)
async def test_a_prompt_that_plainly_fits_is_not_tried(connect, narrow_model, protocol, probes):
    outcome = await order_agent(**connect(protocol, narrow_model)).run(QUESTION)
    assert (outcome.ok, probes) == (True, []), outcome.explanation


@pytest.mark.parametrize("protocol", IMITATED)
async def test_a_prompt_that_only_just_fits(connect, narrow_model, protocol, probes):
    agent = order_agent(**connect(protocol, narrow_model))
    outcome = await agent.run(QUESTION, history=chat_about(LONG_TEXT[: 27 * 30]))
    assert outcome.ok, outcome.explanation
    # The same counts show that the native request is the one that Ollama made of ours.
    assert probes == [turn.usage.input_tokens for turn in outcome.turns]


async def test_the_users_window_overflows_without_truncation(connect):
    settings = connect("ollama") | {"params": {"options": {"num_ctx": 512}}}
    outcome = await Agent(**settings).run(LONG_TEXT)
    assert (outcome.state, len(outcome.turns)) == ("incomplete", 1)
    assert "context window" in outcome.explanation


async def test_the_users_window_fills_during_output(connect):
    settings = connect("ollama") | {"params": {"options": {"num_ctx": 512}}}
    outcome = await Agent(**settings).run(f"{LONG_TEXT[: 27 * 78]}\nWrite a long story about it.")
    assert (outcome.state, outcome.turns[0].generation.reason) == ("incomplete", "length")
    assert "does not fit the model's context window" in outcome.explanation


async def test_the_native_api_widens_a_window_that_is_too_small(connect, narrow_model):
    outcome = await Agent(**connect("ollama", narrow_model)).run(f"{LONG_TEXT}\nSay only: OK")
    assert outcome.ok, outcome.explanation
    assert outcome.turns[0].error.is_context_overflow
    assert outcome.turns[1].usage.input_tokens > 512


def test_a_conversation_goes_on_across_restarts(real_ollama, tmp_path):
    """Each message is sent by a process of its own, which knows only the conversation's id."""
    store = str(tmp_path / "runs.db")
    first = ["--model", f"ollama:{MODEL}", "--base-url", real_ollama.url]
    first += ["--tools", str(ROOT / "examples" / "orders.py")]
    texts = [QUESTION, "Thank you. Please say that again.", "Goodbye."]
    for text, options in zip(texts, [first, [], []], strict=True):
        command = [COMMAND, "run", text, "--conversation", "c", "--store", store, *options]
        assert subprocess.check_output(command).strip()
    conversation = Conversations(store).get_sync("c")
    assert [x.text for x in conversation.messages if x.role == "user"] == texts
    assert conversation.runs[0].receipts[0].arguments == {"order_id": "A-1042"}
    # The server's own count shows that each request held all that came before it.
    counts = [turn.usage.input_tokens for run in conversation.runs for turn in run.turns]
    assert counts == sorted(set(counts))


@pytest.mark.parametrize(("own", "state"), [("B-7", "forbidden"), ("A-1042", "succeeded")])
async def test_a_rule_stops_a_real_model(connect, task_file, own, state):
    task = task_file(
        """
        rules:
          own_order:
            tools: [find_order]
            require: args.order_id in given.orders
            says: That order is another customer's.
        """
    )
    agent = order_agent(**connect("ollama"), task=task, limits=Limits(turns=3, repairs=0))
    outcome = await agent.run(QUESTION, given={"orders": [own]})
    first = outcome.calls[0]
    assert (first.arguments, first.state) == ({"order_id": "A-1042"}, state)
    assert outcome.ok == (state == "succeeded"), outcome.explanation


class Card(BaseModel):
    kind: Literal["card"]
    last_digits: Annotated[str, Field(max_length=4)]


class Voucher(BaseModel):
    kind: Literal["voucher"]
    code: str


def pay(way: Annotated[Card | Voucher, Field(discriminator="kind")], speed: Literal["express"]):
    """Pay for the order."""


@each_endpoint
async def test_a_union_and_a_literal_reach_the_prompt_whole(real_ollama, protocol):
    with ScriptedModel(protocol, [say("Hi.")]) as scripted:
        await scripted.agent(tools=[pay]).run("Pay.")
    body = scripted.requests[0].body | {"model": MODEL}
    native = body if protocol == "ollama" else as_native(protocol, body)
    async with httpx2.AsyncClient(trust_env=False, timeout=120) as client:
        asked = native | {"stream": False, "_debug_render_only": True}
        answer = await client.post(f"{real_ollama.url}/api/chat", json=asked)
    prompt = answer.json()["_debug_info"]["rendered_template"]
    for word in ('"card"', '"voucher"', '"express"', "last_digits", "code", "maxLength"):
        assert word in prompt


def failing_after(protocol, *steps):
    """A server that makes the first calls of a tool loop, and is gone before the next request."""
    server = ScriptedModel(protocol, steps)

    class Kill:
        def after_call(self, call, result):
            if len(server.requests) == len(steps):
                server.close()

    return server, {"hooks": [Kill()], "limits": Limits(backoff_seconds=0, turns=6)}


@pytest.mark.parametrize(
    ("dead", "alive"),
    [("messages", "ollama"), ("responses", "chat"), ("chat", "messages"), ("ollama", "responses")],
)
async def test_it_takes_over_from_a_dead_server_in_the_middle_of_a_loop(connect, dead, alive):
    server, settings = failing_after(
        dead, think("Look it up.") + call("find_order", order_id="A-1042")
    )
    real = connect(alive)
    agent = order_agent(model=server.name, base_url=server.base_url).with_(
        fallback=[Model(real.pop("model"), **real)], **settings
    )
    outcome = await agent.run(QUESTION)
    assert outcome.ok, outcome.explanation
    assert (outcome.turns[1].transport in ("not_sent", "lost"), outcome.model) == (
        True,
        f"{alive}:{MODEL}",
    )
    assert "shipped" in outcome.output.lower()


@pytest.mark.parametrize("protocol", ["ollama", "chat"])
async def test_a_tool_loop_that_outgrows_a_small_window(connect, real_ollama, protocol):
    real_ollama.create(small := f"{MODEL}-small", f"FROM {MODEL}\nPARAMETER num_ctx 1024\n")
    settings = connect(protocol, small)
    settings["params"] |= {"options": {"num_ctx": 1024}} if protocol == "ollama" else {}
    orders = ["B-2", "C-3"]

    @tool(effect="read")
    def find_order(order_id: str) -> str:
        """Look up an order by its id."""
        return f"Order {order_id} has been shipped. Its log: {LONG_TEXT[: 27 * 55]}"

    class NextQuestion:
        """So small a model makes one call for each question."""

        async def on_answer(self, text, ctx):
            if orders:
                await agent.send(ctx.run_id, f"Call find_order for order {orders.pop(0)}.")

    agent = Agent(**settings, tools=[find_order], hooks=[NextQuestion()])
    outcome = await agent.run("Where is order A-1?")
    assert (outcome.ok, "compacting" in states(outcome)) == (True, True), outcome.explanation
    assert len(outcome.receipts) > 1
    assert max(turn.usage.total_tokens for turn in outcome.turns if turn.in_history) <= 1024
