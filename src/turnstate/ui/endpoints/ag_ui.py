"""The AG-UI protocol, version 1.0."""

import json
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from itertools import takewhile
from typing import Annotated, Any, Literal, NotRequired, Unpack

from pydantic import Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from typing_extensions import TypedDict

from turnstate.errors import ToolError
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.media import Media
from turnstate.protocols.values import Object
from turnstate.ui.endpoints import page, uploads, web
from turnstate.ui.endpoints.handler import (
    ChatRequest,
    Decision,
    RequestHandler,
    RunStream,
    runs_before,
)
from turnstate.ui.endpoints.items import CallItem, Item, Text, items_of
from turnstate.ui.endpoints.settings import (
    AgentSource,
    Authorize,
    EndpointConfig,
    EndpointSettings,
)

_RESULT = "#result"
_STATUS_KEY = "turnstate"
_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


def ag_ui(
    agent: AgentSource,
    *,
    authorize: Authorize,
    interrupt_to_confirm: bool = False,
    **settings: Unpack[EndpointSettings],
) -> Starlette:
    """Make an ASGI app that serves the agent's conversations to AG-UI clients.

    `authorize` is an async function of the request and the conversation's id, which returns the
    `deps` or raises. `agent` may be a function of those `deps`. With `interrupt_to_confirm`, a
    confirmation is an interrupt too, which the page must cancel before it sends a typed answer.
    """
    config = EndpointConfig(agent, authorize, **settings)

    async def run(request: Request) -> Response:
        request, body = await web.parse_body(config, request, _Input)
        handler = await web.handler_for(config, request, body.thread_id)
        shown = await handler.handle(_request_in(body))
        writer = _Writer(body, interrupt_to_confirm)
        return web.EventStream(writer.events(shown, handler))

    return web.app_of([Route("/", run, methods=["POST"]), web.stop_route(config)])


class _Message(TypedDict):
    """No model, since a page sends its whole history each time."""

    id: str
    role: str
    content: NotRequired[Any]
    toolCallId: NotRequired[str]
    error: NotRequired[str | None]


def _parts_of(message: _Message) -> list[Object]:
    parts = content if isinstance(content := message.get("content"), list) else [content]
    if len(parts) > web.MOST_ITEMS:
        raise HTTPException(400, f"A message may have {web.MOST_ITEMS:,} parts at most.")
    return [x if isinstance(x, dict) else {"type": "text", "text": x} for x in parts]


def _as_result(message: _Message) -> str | ToolError:
    return ToolError(error) if (error := message.get("error")) else _text_in(_parts_of(message))


def _as_prompt(message: _Message) -> Text:
    parts = _parts_of(message)
    text = _text_in([x for x in parts if not _is_file(x)])
    return Text(message["id"], "user", text, files=[_file_in(x) for x in parts if _is_file(x)])


def _text_in(parts: list[Object]) -> str:
    return web.text_in([(part.get("type"), part.get("text")) for part in parts])


def _is_file(part: Object) -> bool:
    return part.get("type") in ("image", "document")


def _file_in(part: Object) -> Media:
    metadata = part.get("metadata")
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    match part.get("source"):
        case {"type": "data", "value": data}:
            return uploads.from_base64(data, name)
        case {"type": "url", "value": url}:
            return uploads.from_data_url(url, name)
    raise HTTPException(400, uploads.NOT_INLINE)


class _Answer(web.RequestModel):
    approved: bool
    reason: str | None = None


class _Resume(web.RequestModel):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: _Answer | None = None

    @property
    def decision(self) -> Decision:
        if self.status == "cancelled":
            return Decision(self.interrupt_id, False, is_dismissed=True)
        if self.payload is None:
            raise HTTPException(400, 'A resolved interrupt needs a payload: {"approved": true}.')
        return Decision(self.interrupt_id, self.payload.approved, self.payload.reason or "")


class _Input(web.RequestModel):
    thread_id: str
    run_id: str = Field(max_length=200)
    messages: list[_Message] = Field(fail_fast=True, max_length=web.MOST_ITEMS)
    resume: Annotated[list[_Resume], Field(fail_fast=True, max_length=web.MOST_ITEMS)] | None = None
    state: Any = None
    forwarded_props: Any = None


def _request_in(body: _Input) -> ChatRequest:
    def said(*roles: str) -> Iterator[_Message]:
        return (x for x in reversed(body.messages) if x["role"] in roles)

    is_redo = isinstance(body.forwarded_props, dict) and body.forwarded_props.get("redo") is True
    since_prompt = takewhile(lambda x: x["role"] != "user", said("user", "assistant", "tool"))
    after = [] if is_redo else list(since_prompt)[::-1]
    prompt = None if after else next(said("user"), None)
    texts = (str(content) for x in said("assistant") if (content := x.get("content")))
    return ChatRequest(
        _as_prompt(prompt) if prompt else None,
        [entry.decision for entry in body.resume or ()],
        {x.get("toolCallId", ""): _as_result(x) for x in after if x["role"] == "tool"},
        last_shown=next(texts, "") if any(said("assistant")) else None,
        is_redo=is_redo,
    )


class _Writer:
    def __init__(self, body: _Input, interrupt_to_confirm: bool) -> None:
        self._interrupt_to_confirm = interrupt_to_confirm
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._state = body.state
        self._on_page = {x["id"]: x["role"] for x in body.messages if x["role"] != "tool"}
        self._sent = body.messages
        self._earlier: list[Object] | None = None
        """The messages of the earlier runs, once a snapshot has needed them."""
        self._unanswered: list[str] = []
        """The calls that this stream has started, and has given no result."""

    async def events(
        self, shown: RunStream | None, handler: RequestHandler
    ) -> AsyncGenerator[web.Batch, None]:
        yield [{"type": "RUN_STARTED", **self._ids, "protocolVersion": "1.0"}]
        if shown is None:
            yield [
                {"type": "MESSAGES_SNAPSHOT", "messages": []},
                {"type": "RUN_FINISHED", **self._ids},
            ]
            return

        def messages_of(runs: list[Outcome[Any]]) -> list[Object]:
            return [x for run in runs for x in _messages(items_of(run, handler.permissions))]

        async with aclosing(shown.changes) as batches:
            changes: list[page.Change] | None = await anext(batches)
            if changes and isinstance(first := changes[0], page.Redraw) and shown.earlier:
                latest = [*messages_of(shown.earlier[-1:]), *_messages(first.items)]
                changes = changes[1:] if self._ends_with(latest) else changes
            while changes is not None:
                events: list[Object] = []
                for change in changes:
                    if self._earlier is None and self._may_take_snapshot(change):
                        self._earlier = messages_of(runs_before(shown.run, await handler.runs()))
                    events += self._write(change)
                yield events
                changes = await anext(batches, None)

    def _ends_with(self, messages: list[Object]) -> bool:
        """Return whether the page has shown these last, and so needs no snapshot of a long chat."""

        def gist(of: Iterable[Mapping[str, Any]]) -> list[object]:
            return [(x["id"], x["role"], x.get("content") or None) for x in of]

        return gist(self._sent[-len(messages) :]) == gist(messages)

    def _may_take_snapshot(self, change: page.Change) -> bool:
        is_left_open = isinstance(change, page.Finished) and bool(self._unanswered)
        return is_left_open or isinstance(change, page.Redraw)

    def _write(self, change: page.Change) -> Iterator[Object]:
        match change:
            case page.Redraw():
                yield from self._snapshot(change.items)
            case page.Opened(text):
                self._on_page[text.id] = text.role
                if text.role == "reasoning":
                    yield {"type": "REASONING_START", "messageId": text.id}
                yield _of_text(text, "START", role=text.role)
            case Text():
                yield _of_text(change, "CONTENT", delta=change.text)
            case page.Closed(text):
                yield _of_text(text, "END")
                if text.role == "reasoning":
                    yield {"type": "REASONING_END", "messageId": text.id}
            case CallItem():
                yield from self._call(change)
            case page.Status(value):
                yield from self._status(value)
            case page.Progress(value):
                yield {"type": "CUSTOM", "name": "progress", "value": value}
            case page.Finished():
                yield from self._finish(change)
            case page.Failed(state, sentence):
                yield {"type": "RUN_ERROR", "code": state, "message": sentence}

    def _status(self, value: Object) -> Iterator[Object]:
        """Put the status under one key of the page's state, unless that is not an object."""
        if self._state is None:
            self._state = {_STATUS_KEY: value}
            yield {"type": "STATE_SNAPSHOT", "snapshot": self._state}
        elif isinstance(self._state, dict):
            change = {"op": "add", "path": f"/{_STATUS_KEY}", "value": value}
            yield {"type": "STATE_DELTA", "delta": [change]}

    def _finish(self, finished: page.Finished) -> Iterator[Object]:
        questions = finished.questions
        ending: Object = {"outcome": _outcome(questions)}
        # The client refuses to send a message while an interrupt is open.
        if any(call.quote for call in questions) and not self._interrupt_to_confirm:
            ending = {"outcome": _outcome([]), "result": {"interrupts": _interrupts(questions)}}
        # After a plain success, it takes each call without a result for one that the page is to
        # run. So these get a blank, which the snapshot takes off the page again.
        if ending["outcome"] == _outcome([]) and self._unanswered:
            for call_id in self._unanswered:
                yield _result_event(call_id, "")
            yield from self._snapshot(finished.items)
        yield {"type": "RUN_FINISHED", **self._ids, **ending}

    def _snapshot(self, items: list[Item]) -> Iterator[Object]:
        messages = [*(self._earlier or ()), *_messages(items)]
        ids = {x["id"]: x["role"] for x in messages if x["role"] != "tool"}
        kept = [x for x in self._on_page if x in ids]
        reasoning = [x for x, role in self._on_page.items() if role == "reasoning"]
        # The client leaves the messages that it knows where they are, and appends the others. It
        # also holds on to reasoning that a snapshot lacks, unless that has got another role first.
        if kept != list(ids)[: len(kept)] or not ids.keys() >= set(reasoning):
            blanks = [{"id": x, "role": "assistant"} for x in reasoning]
            yield {"type": "MESSAGES_SNAPSHOT", "messages": blanks}
            yield {"type": "MESSAGES_SNAPSHOT", "messages": []}
        self._on_page = ids
        yield {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def _call(self, call: CallItem) -> Iterator[Object]:
        own = {"toolCallId": call.id}
        # A page acts on the calls that this very stream has started.
        if call.id not in self._on_page or call.question:
            self._on_page[call.id] = "assistant"
            self._unanswered = list(dict.fromkeys([*self._unanswered, call.id]))
            start = {"toolCallName": call.name, "parentMessageId": call.id}
            yield {"type": "TOOL_CALL_START", **own, **start}
            yield {"type": "TOOL_CALL_ARGS", **own, "delta": json.dumps(call.arguments)}
            yield {"type": "TOOL_CALL_END", **own}
        if call.has_ended:
            self._unanswered = [x for x in self._unanswered if x != call.id]
            yield _result_event(call.id, _result(call)["content"])


def _result_event(call_id: str, content: str) -> Object:
    ids = {"toolCallId": call_id, "messageId": call_id + _RESULT}
    return {"type": "TOOL_CALL_RESULT", **ids, "content": content}


def _of_text(text: Text, step: str, **fields: str) -> Object:
    kind = "REASONING" if text.role == "reasoning" else "TEXT"
    return {"type": f"{kind}_MESSAGE_{step}", "messageId": text.id, **fields}


def _messages(items: Iterable[Item]) -> Iterator[Object]:
    for item in items:
        if isinstance(item, Text):
            yield {"id": item.id, "role": item.role, "content": _content(item)}
            continue
        function = {"name": item.name, "arguments": json.dumps(item.arguments)}
        call = {"id": item.id, "type": "function", "function": function}
        yield {"id": item.id, "role": "assistant", "toolCalls": [call]}
        if item.has_ended:
            yield _result(item)


def _content(text: Text) -> str | list[Object]:
    if not text.files:
        return text.text
    return [
        {"type": "text", "text": part} if isinstance(part, str) else _file_part(part)
        for part in text.parts
    ]


def _file_part(file: Media) -> Object:
    return {
        "type": "image" if file.is_image else "document",
        "source": {"type": "data", "value": file.base64, "mimeType": file.type},
        "metadata": {"filename": file.name},
    }


def _result(call: CallItem) -> Object:
    # The event for a result has no field for an error.
    failure = {"state": call.state, "error": call.error, **call.why_denied}
    value = failure if call.error else call.result
    content = value if isinstance(value, str) else json.dumps(value)
    return {"id": call.id + _RESULT, "role": "tool", "toolCallId": call.id, "content": content}


def _interrupts(questions: list[CallItem]) -> list[Object]:
    return [
        {
            "id": call.question,
            "reason": "tool_call",
            "toolCallId": call.id,
            "message": call.quote or f"Allow {call.name}?",
            "responseSchema": _ANSWER_SCHEMA,
        }
        for call in questions
        if call.state == "approval"
    ]


def _outcome(questions: list[CallItem]) -> Object:
    if interrupts := _interrupts(questions):
        return {"type": "interrupt", "interrupts": interrupts}
    pending = {"pendingToolCallIds": [call.id for call in questions]} if questions else {}
    return {"type": "success", **pending}
