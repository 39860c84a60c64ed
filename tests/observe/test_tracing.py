"""Spans, as the real SDK exports them."""

import pytest
import structlog
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from turnstate import tool
from turnstate.testing import call, cut, raw, say


@pytest.fixture
def spans(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # `set_tracer_provider` works once in a process, and for good.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return exporter.get_finished_spans


@tool(effect="read")
def look(word: str):
    with trace.get_tracer("app").start_as_current_span("query"):
        return "secret result"


SCRIPT = [cut(say("secret")), call(look, word="secret argument"), say("secret answer")]


def test_a_run_its_attempts_and_its_tools(model, spans):
    model.play(SCRIPT)
    with trace.get_tracer("app").start_as_current_span("request"):
        outcome = model.agent(tools=[look], name="clerk").run_sync("secret prompt")
    names = {span.context.span_id: span.name for span in spans()}
    assert [(span.name, names[span.parent.span_id]) for span in spans()[:-1]] == [
        *[("chat scripted", "invoke_agent clerk")] * 2,
        ("query", "execute_tool look"),
        ("execute_tool look", "invoke_agent clerk"),
        ("chat scripted", "invoke_agent clerk"),
        ("invoke_agent clerk", "request"),
    ]
    lost, whole, *_, run, _ = spans()
    assert (lost.attributes["error.type"], lost.status.is_ok) == ("unknown_disconnect", False)
    assert "gen_ai.usage.output_tokens" not in lost.attributes
    assert (whole.attributes["gen_ai.usage.output_tokens"], whole.kind.name) == (10, "CLIENT")
    steps = [x.attributes for x in run.events if "turnstate.call_id" not in x.attributes]
    assert [x["turnstate.dest"] for x in steps] == [step.dest for step in outcome.path]
    assert "secret" not in "".join(span.to_json() for span in spans())


def test_spans_name_the_conversation_and_the_server(model, spans):
    model.play(SCRIPT[1:])
    model.agent(tools=[look]).run_sync("Go.", conversation="c")
    first, _, looked, _, run = (span.attributes for span in spans())
    assert [x["gen_ai.conversation.id"] for x in (first, looked, run)] == ["c"] * 3
    for attributes in (first, run):
        assert f"//{attributes['server.address']}:{attributes['server.port']}" in model.base_url


OPENING_FRAMES = {
    "responses": 'data: {"type": "response.created", "response": {"model": "m-2025"}}',
    "messages": 'data: {"type": "message_start", "message": {"model": "m-2025"}}',
    "chat": 'data: {"model": "m-2025", "choices": []}',
    "ollama": '{"model": "m-2025", "done": false}',
}


def test_an_attempt_names_the_model_that_answered(model, spans):
    model.play([raw(OPENING_FRAMES[model.protocol] + "\n\n"), say("Done.")])
    model.agent().run_sync("Go.")
    assert spans()[0].attributes["gen_ai.response.model"] == "m-2025"


def test_content_when_it_is_asked_for(chat, spans):
    chat.play(SCRIPT)
    chat.agent(tools=[look], trace_content=True).run_sync("secret prompt")
    exported = "".join(span.to_json() for span in spans())
    assert all(f"secret {word}" in exported for word in ("prompt", "argument", "result", "answer"))


@pytest.mark.parametrize("trace_content", [False, True])
def test_quotes_answers_and_notices_are_content(chat, spans, tmp_path, trace_content):
    @tool(confirm=lambda word: f"Pay {word}." if word != "secret fault" else int(word))
    def pay(word: str):
        return "secret result"

    (path := tmp_path / "shop.yaml").write_text("""
name: shop
rules:
  own: {about: result, tools: [look], require: "!result.contains('secret')"}
  quiet: {about: text, require: "!text.contains('secret a')"}
initial: open
states:
  open: {accepting: true, tools: [look, pay]}
  paid: {accepting: true, tells_user: "'A secret notice.'"}
transitions: [{source: open, trigger: pay, dest: paid}]
""")
    first = say("secret aside") + call(look, word="x") + call(pay, word="secret fault")
    chat.play([first, call(pay, word="secret quote"), say("secret answer"), say("Done.")])
    consent = ("OK?", lambda question, message: message == "secret yes")
    agent = chat.agent(tools=[look, pay], task=path, consent=consent, trace_content=trace_content)
    structlog.configure()
    try:
        with structlog.testing.capture_logs() as events:
            agent.run_sync("secret prompt", conversation="c")
            assert agent.run_sync("secret yes", conversation="c").reply.endswith("notice.")
    finally:
        structlog.reset_defaults()
    exported = "".join(span.to_json() for span in spans())
    assert ("quote_failed" in str(events), "secret" in str(events)) == (True, False)
    assert {x in exported for x in ("secret", "Pay secret quote.", "notice.")} == {trace_content}
    assert "secret aside" not in exported and "secret answer" not in exported


def test_an_exception_shows_by_its_type_only(chat, spans):
    def pay():
        raise OSError("secret")

    chat.play([call(pay)])
    chat.agent(tools=[pay]).run_sync("Go.")
    assert [span.attributes.get("error.type") for span in spans()] == [
        *(None, "OSError", "unknown_effect")
    ]
    assert "secret" not in "".join(span.to_json() for span in spans())


@pytest.mark.parametrize("with_content", [False, True])
async def test_a_broken_rule_is_named_and_its_values_are_content(
    chat, spans, task_file, with_content
):
    chat.play(SCRIPT[1:])
    task = task_file("rules: {short: {tools: [look], require: size(args.word) < 5}}")
    await chat.agent(tools=[look], task=task, trace_content=with_content).run("Go.")
    (event,) = [x for span in spans() for x in span.events if x.name == "turnstate.rule_broken"]
    assert event.attributes["turnstate.rule"] == "short"
    assert ("secret" in str(dict(event.attributes))) == with_content
