"""Metrics, as the real SDK reads them."""

import json
import time
from collections import Counter

import pytest
from opentelemetry import metrics as api
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.support.faulty_store import FaultyStore, entering
from turnstate import StoreError, summarise, tool
from turnstate.observe.conventions import model_attributes
from turnstate.observe.instruments import OpenWaits, instruments, observing_waits
from turnstate.protocols.history.translation import Origin
from turnstate.testing import call, cut, http_error, queued, raw, say

TOKENS, DURATION = "gen_ai.client.token.usage", "gen_ai.client.operation.duration"
ENDED, RULES, WAITED = "turnstate.runs.ended", "turnstate.rules.broken", "turnstate.wait.duration"


class Measured:
    def __init__(self, reader):
        self.reader = reader

    def points(self, name):
        data = self.reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        found = (metric for scope in scopes for metric in scope.metrics if metric.name == name)
        return [point for metric in found for point in metric.data.data_points]

    def by(self, name, *keys, field=None):
        """Add up values, or a histogram's counts, by the attributes whose names end as `keys`."""
        totals = Counter()
        for point in self.points(name):
            labels = tuple(
                next((x for full, x in point.attributes.items() if full.endswith(key)), None)
                for key in keys
            )
            default = "value" if hasattr(point, "value") else "count"
            totals[labels if len(keys) > 1 else labels[0]] += getattr(point, field or default)
        return dict(totals)


@pytest.fixture
def measured(monkeypatch):
    provider = MeterProvider(metric_readers=[reader := InMemoryMetricReader()])
    # `set_meter_provider` works once in a process, and for good.
    monkeypatch.setattr(api._internal, "_METER_PROVIDER", provider)
    yield Measured(reader)
    provider.shutdown()


@tool(effect="read")
def look(word: str):
    return "secret result"


@tool
def pay(cents: int):
    return "paid"


def test_nothing_is_measured_without_a_provider(monkeypatch):
    assert instruments() is None
    monkeypatch.setattr(api._internal, "_METER_PROVIDER", api.NoOpMeterProvider())
    assert instruments() is None


def test_tokens_durations_and_the_ending(model, measured):
    model.play(
        [
            http_error(503),
            call(look, word="secret").with_usage(100, 7),
            say("secret answer").with_usage(200, 9),
        ]
    )
    agent = model.agent(tools=[look], name="clerk", trace_content=True)
    outcome = agent.run_sync("secret prompt", conversation="secret", run_id="secret-run")
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (300, 16)
    assert measured.by(TOKENS, "token.type", field="sum") == {"input": 300, "output": 16}
    assert measured.by(TOKENS, "agent.name", "request.model", "address") == {
        ("clerk", "scripted", "127.0.0.1"): 4
    }
    assert measured.by(DURATION, "operation.name", "tool.name", "error.type") == {
        ("chat", None, "failed"): 1,
        ("chat", None, None): 2,
        ("execute_tool", "look", None): 1,
        ("invoke_agent", None, None): 1,
    }
    assert measured.by(ENDED, "agent.name", "state") == {("clerk", "completed"): 1}
    assert "secret" not in measured.reader.get_metrics_data().to_json()


def test_the_model_that_answered(ollama, measured):
    line = {"message": {"content": "Hi."}, "done": True, "done_reason": "stop"}
    ollama.play([raw(json.dumps(line | {"model": "scripted:8b"}))])
    assert ollama.agent().run_sync("Go.").state == "completed"
    assert measured.by(DURATION, "operation.name", "response.model")["chat", "scripted:8b"] == 1


def test_a_response_that_broke_off_has_no_output_tokens(messages, measured):
    messages.play([cut(say("Half").with_usage(50, 5)), say("Whole.").with_usage(50, 6)])
    messages.agent().run_sync("Go.")
    assert measured.by(TOKENS, "token.type", field="sum") == {"input": 100, "output": 6}
    assert measured.by(TOKENS, "token.type") == {"input": 2, "output": 1}


def test_a_response_that_is_polled_counts_once(responses, measured):
    responses.play([queued(say("Done.").with_usage(30, 3), polls=2)])
    assert responses.agent(params={"background": True}).run_sync("Go.").state == "completed"
    assert measured.by(TOKENS, "token.type", field="sum") == {"input": 30, "output": 3}
    assert measured.by(DURATION, "operation.name")["chat"] == 1


async def test_to_resume_repeat_or_read_a_run_counts_nothing_twice(
    chat, measured, task_file, tmp_path
):
    task = task_file("""
        rules:
          large: {tools: [pay], require: args.cents < 10, else: approval, role: boss}
          huge: {tools: [pay], require: args.cents < 20, else: approval, role: owner}
    """)
    chat.play([call(pay, cents=50).with_usage(10, 1), say("Paid.").with_usage(20, 2)])
    agent = chat.agent(tools=[pay], task=task, store=tmp_path / "runs.db")
    (asked,) = (await agent.run("Pay.", run_id="r")).waiting
    await agent.resume("r")
    assert not measured.points(WAITED) and not measured.points(ENDED)
    (asked,) = (await agent.resume("r", approve=[asked.id], role="boss")).waiting
    assert (await agent.resume("r", approve=[asked.id], role="owner")).state == "completed"
    await agent.resume("r")
    await agent.run("Pay.", run_id="r")
    await agent.cancel("r")
    assert [event async for event in agent.attach("r")][-1].state == "completed"

    assert measured.by(TOKENS, "token.type", field="sum") == {"input": 30, "output": 3}
    assert measured.by(ENDED, "state") == {"completed": 1}
    assert measured.by(RULES, "rule", "verdict") == {
        ("large", "approval"): 1,
        ("huge", "approval"): 1,
    }
    assert measured.by(WAITED, "state", "role") == {
        ("awaiting_approval", "boss,owner"): 1,
        ("awaiting_approval", "owner"): 1,
    }
    assert measured.by(DURATION, "operation.name") == {
        "chat": 2,
        "execute_tool": 1,
        "invoke_agent": 3,
    }


async def test_a_wait_lasts_from_record_to_record(chat, measured):
    chat.play([call(pay, cents=5)])
    agent = chat.agent(tools=[tool(approval=True)(pay)])
    waited_since = (await agent.run("Pay.", run_id="r")).path[-1].at
    ended_at = (await agent.cancel("r")).path[-1].at
    assert measured.by(WAITED, "state", field="sum") == {
        "awaiting_approval": ended_at - waited_since
    }
    assert measured.by(ENDED, "state") == {"cancelled": 1}


@pytest.mark.parametrize("state", ["pending_tool", "succeeded", "completed"])
async def test_a_step_that_was_not_stored_counts_when_it_is(chat, measured, tmp_path, state):
    chat.play([call(look, word="x")] * (1 + (state == "pending_tool")) + [say("Done.")])
    store = FaultyStore(tmp_path / "runs.db", entering(state))
    agent = chat.agent(tools=[look], store=store)
    with pytest.raises(StoreError):
        await agent.run("Go.", run_id="r")
    outcome = await agent.resume("r")
    assert measured.by(ENDED, "state") == {"completed": 1}
    assert measured.by(TOKENS, "token.type", field="sum") == {
        "input": outcome.usage.input_tokens,
        "output": outcome.usage.output_tokens,
    }


async def test_rules_on_calls_results_and_text(chat, measured, task_file):
    task = task_file("""
        name: shop
        rules:
          small: {tools: [pay], require: args.cents < 10}
          large: {tools: [pay], require: args.cents < 20, else: approval}
          own: {about: result, tools: [look], require: "!result.contains('secret')"}
          quiet: {about: text, require: "!text.contains('secret')"}
    """)
    first = say("secret aside") + call(look, word="x") + call(pay, cents=50)
    chat.play([first, call("secret_tool"), say("secret answer"), say("Done.")])
    assert (await chat.agent(tools=[look, pay], task=task).run("Go.")).state == "completed"
    assert measured.by(RULES, "task", "rule", "about", "verdict", "tool.name") == {
        ("shop", "small", "call", "forbidden", "pay"): 1,
        ("shop", "own", "result", "forbidden", "look"): 1,
        ("shop", "quiet", "text", "forbidden", None): 2,
    }
    assert "secret" not in measured.reader.get_metrics_data().to_json()


async def test_an_inner_run_has_its_own_tokens_and_no_wait_of_its_own(chat, measured):
    steps = [call("clerk", prompt="Pay."), call(pay, cents=5), say("Paid."), say("Done.")]
    chat.play([step.with_usage(10, 1) for step in steps])
    clerk = chat.agent(name="clerk", tools=[tool(approval=True)(pay)])
    desk = chat.agent(name="desk", tools=[clerk.as_tool()])
    (asked,) = (await desk.run("Go.", run_id="r")).waiting
    assert (await desk.resume("r", approve=[asked.id])).usage.total_tokens == 44
    assert measured.by(TOKENS, "agent.name", field="sum") == {"desk": 22, "clerk": 22}
    assert measured.by(ENDED, "agent.name", "is_inner") == {("desk", False): 1, ("clerk", True): 1}
    assert measured.by(WAITED, "agent.name") == {"desk": 1}


async def test_a_summary_has_tokens_and_is_no_run(chat, measured):
    too_long = http_error(400, "This model's maximum context length is 10 tokens.")
    chat.play([*[say("Words. " * 300)] * 3, too_long, say("In short."), say("Done.")])
    agent = chat.agent(compact=summarise())
    outcomes = [await agent.run("More.", conversation="c") for _ in range(4)]
    assert outcomes[-1].summaries and outcomes[-1].state == "completed"
    assert measured.by(ENDED, "state") == {"completed": 4}
    assert measured.by(DURATION, "operation.name")["invoke_agent"] == 4
    used = sum(outcome.usage.total_tokens for outcome in outcomes)
    assert measured.by(TOKENS, "operation.name", field="sum") == {"chat": used}


def test_the_waits_that_are_open(measured):
    an_hour_ago = time.time() - 3600
    figures = [
        OpenWaits("awaiting_approval", "boss", 3, an_hour_ago),
        OpenWaits("unknown_effect", None, 1, an_hour_ago + 7200),  # Another machine's clock.
    ]
    with observing_waits("desk", lambda: figures):
        assert measured.by("turnstate.waits.open", "agent.name", "state", "role") == {
            ("desk", "awaiting_approval", "boss"): 3,
            ("desk", "unknown_effect", None): 1,
        }
        ages = measured.by("turnstate.waits.oldest_age", "role")
        assert 3600 <= ages["boss"] <= time.time() - an_hour_ago and ages[None] == 0
        del figures[0]
        assert measured.by("turnstate.waits.open", "role") == {"boss": 0, None: 1}
        assert measured.by("turnstate.waits.oldest_age", "role")["boss"] == 0
    assert not measured.points("turnstate.waits.open")


@pytest.mark.parametrize(
    ("protocol", "url", "provider", "port"),
    [
        ("responses", "https://api.openai.com/v1", "openai", 443),
        ("responses", "https://shop.openai.azure.com/openai", "azure.ai.openai", 443),
        ("chat", "https://api.deepseek.com", "deepseek", 443),
        ("chat", "https://generativelanguage.googleapis.com/v1beta/openai", "gcp.gemini", 443),
        ("chat", "https://api.groq.com.example/v1", "openai", 443),
        ("messages", "https://bedrock-runtime.eu-west-1.amazonaws.com", "aws.bedrock", 443),
        ("messages", "https://us-east5-aiplatform.googleapis.com/v1", "gcp.vertex_ai", 443),
        ("ollama", "http://[::1]:11434", "ollama", 11434),
        ("messages", "", "anthropic", None),
    ],
)
def test_the_provider_is_known_by_its_host(protocol, url, provider, port):
    attributes = model_attributes(Origin(protocol, "m"), url)
    assert (attributes["gen_ai.provider.name"], attributes.get("server.port")) == (provider, port)
