"""OpenTelemetry spans for a run, its attempts and its calls, by the GenAI conventions."""

import contextvars
import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from turnstate.journal import records as r
from turnstate.journal.task_records import Ruled, TaskMoved
from turnstate.observe import conventions
from turnstate.observe.conventions import Attributes, present, shortened
from turnstate.run.call import Call
from turnstate.run.state import Run

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


def start_trace(run: Run, agent_name: str | None, with_content: bool) -> "RunTrace | None":
    """Start a run's trace, or return None if the application records no spans."""
    # An application cannot record spans without importing the API.
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return None
    return RunTrace(trace.get_tracer("turnstate"), run, agent_name, with_content)


def _messages(role: str, text: str, **more: object) -> str:
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text}], **more}])


class RunTrace:
    """One span for each owner's turn at a run, so that no span stays open while it waits."""

    def __init__(self, tracer: "Tracer", run: Run, name: str | None, with_content: bool) -> None:
        self._tracer, self._with_content, start = tracer, with_content, run.start
        self._conversation, self._url = {"gen_ai.conversation.id": start.conversation_id}, ""
        attributes = {
            **conventions.model_attributes(run.origin),
            **self._conversation,
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": name,
            "turnstate.run_id": run.id,
        }
        if with_content and start.prompt:
            attributes["gen_ai.input.messages"] = _messages("user", start.prompt)
        title = f"invoke_agent {name}" if name else "invoke_agent"
        self._span = tracer.start_span(title, attributes=present(attributes))
        self._reply_error: str | None = None
        self._is_held_back = self._has_sent = False
        self._open: dict[str | None, Span] = {}
        """The calls' spans by call id, and the attempt's under None."""

    def use_server(self, url: str) -> None:
        """Note where the requests go from now on."""
        self._url = url

    def context_for(self, call_id: str | None) -> contextvars.Context:
        """Return a context in which the spans of a tool or an HTTP client are children of ours."""
        from opentelemetry import context, trace

        variables = contextvars.copy_context()
        variables.run(
            context.attach, trace.set_span_in_context(self._open.get(call_id, self._span))
        )
        return variables

    def show_records(self, run: Run, records: Sequence[r.Record]) -> None:
        for record in records:
            match record:
                case r.Requested(cap=cap):
                    self._is_held_back = record.is_held_back
                    self._start_attempt(run, cap)
                case r.Replied():
                    self._note_reply(record)
                case Ruled():
                    self._note_ruling(run.calls[record.call_id], record)
                case r.ToldUser():
                    self._note_own_words(record)
                case TaskMoved():
                    self._note_transition(record)
                case r.Transition(call_id=call_id):
                    self._note_transition(record)
                    if call_id:
                        self._move_call(run.calls[call_id], record)
                    elif conventions.ends_attempt(record):
                        self._end(None, self._reply_error)

    def end(self, run: Run, error: BaseException | None) -> None:
        for key in list(self._open):
            self._end(key, "interrupted")
        self._span.set_attribute("turnstate.state", run.state)
        _finish(self._span, conventions.error_of_run(run, error))

    def _start(self, key: str | None, title: str, kind: str, attributes: Attributes) -> None:
        from opentelemetry import trace

        parent = trace.set_span_in_context(self._span)
        self._open[key] = self._tracer.start_span(
            title, parent, trace.SpanKind[kind], present(self._conversation | attributes)
        )

    def _end(self, key: str | None, error: str | None) -> None:
        if span := self._open.pop(key, None):
            _finish(span, error)

    def _note_transition(self, step: r.Transition | TaskMoved) -> None:
        names = ("machine", "source", "trigger", "dest", "call_id")
        facts = present({f"turnstate.{name}": shortened(getattr(step, name)) for name in names})
        self._span.add_event("turnstate.transition", facts, int(step.at * 1e9))

    def _note_ruling(self, call: Call, ruled: Ruled) -> None:
        for broken in ruled.broken:
            attributes = {
                "gen_ai.tool.name": call.name,
                "turnstate.call_id": call.id,
                "turnstate.task": broken.task,
                "turnstate.rule": broken.rule,
                "turnstate.verdict": "approval" if broken.asks_approval else "forbidden",
                "turnstate.saw": json.dumps(broken.saw) if self._with_content else None,
            }
            self._span.add_event("turnstate.rule_broken", present(attributes), int(ruled.at * 1e9))

    def _note_own_words(self, told: r.ToldUser) -> None:
        attributes = {
            "turnstate.question": told.question,
            "turnstate.text": told.text if self._with_content else None,
        }
        self._span.add_event("turnstate.told_user", present(attributes), int(told.at * 1e9))

    def _start_attempt(self, run: Run, cap: int | None) -> None:
        model = conventions.model_attributes(run.origin, self._url)
        if not self._has_sent:
            # The run's span began before its server was known.
            self._span.set_attributes(model)
            self._has_sent = True
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.max_tokens": cap}
        self._start(None, f"chat {run.origin.model}", "CLIENT", model | attributes)

    def _note_reply(self, replied: r.Replied) -> None:
        if (span := self._open.get(None)) is None:
            return
        reply, usage = replied.reply, replied.reply.usage
        reason, tokens = shortened(reply.stop_reason), conventions.known_tokens(usage)
        attributes = {
            "gen_ai.response.id": reply.response_id,
            "gen_ai.response.model": shortened(reply.model),
            "gen_ai.response.finish_reasons": [reason] if reason else None,
            "gen_ai.usage.input_tokens": tokens.get("input"),
            "gen_ai.usage.output_tokens": tokens.get("output"),
            "gen_ai.usage.cache_read.input_tokens": usage and usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": usage and usage.cache_write_tokens,
            "turnstate.transport": reply.transport,
        }
        if self._with_content and reply.text and not self._is_held_back:
            output = _messages("assistant", reply.text, finish_reason=reason or "unknown")
            attributes["gen_ai.output.messages"] = output
        span.set_attributes(present(attributes))
        self._reply_error = conventions.error_of_state(replied.establishes)

    def _move_call(self, call: Call, step: r.Transition) -> None:
        if step.source == "running" and (span := self._open.get(call.id)):
            if self._with_content and step.dest == "succeeded":
                span.set_attribute("gen_ai.tool.call.result", json.dumps(call.result))
            span.set_attribute("turnstate.state", step.dest)
            self._end(call.id, conventions.error_of_try(call, step))
        if step.dest == "running":
            attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": call.name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": call.provider_id,
                "gen_ai.tool.call.arguments": call.wire.text if self._with_content else None,
                "turnstate.call_id": call.id,
                "turnstate.effect": call.effect,
            }
            self._start(call.id, f"execute_tool {call.name}", "INTERNAL", attributes)


def _finish(span: "Span", error: str | None) -> None:
    from opentelemetry.trace import StatusCode

    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end()
