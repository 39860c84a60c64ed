"""The UI message stream of Vercel's AI SDK, version 7.

A run's answer is one message with a single step. `reset-step` then empties the whole message, so
that it can be drawn again from the journal. A typed yes stands between two such messages, and a
stream turns from one to the other with `start`.
"""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import Any, Unpack

from pydantic import Field
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from typing_extensions import TypedDict

from turnstate.errors import ToolError
from turnstate.outcome.outcome import Outcome
from turnstate.protocols.values import Object
from turnstate.ui.endpoints import ids, items, page, uploads, web
from turnstate.ui.endpoints.handler import ChatRequest, Decision, RunStream
from turnstate.ui.endpoints.items import CallItem, Item, Text
from turnstate.ui.endpoints.settings import (
    AgentSource,
    Authorize,
    EndpointConfig,
    EndpointSettings,
    Permissions,
)

_ANSWER = "#answer"


def vercel(
    agent: AgentSource, *, authorize: Authorize, **settings: Unpack[EndpointSettings]
) -> Starlette:
    """Make an ASGI app that serves the agent's conversations to `useChat` of Vercel's AI SDK.

    `authorize` is an async function of the request and the conversation's id, which returns the
    `deps` or raises. `agent` may be a function of those `deps`.
    """
    config = EndpointConfig(agent, authorize, **settings)

    async def send(request: Request) -> Response:
        request, body = await web.parse_body(config, request, _Input)
        handler = await web.handler_for(config, request, body.id)
        if shown := await handler.handle(_request_in(body)):
            answer = _latest(body.messages, "assistant")
            return _response(shown, handler.permissions, answer["id"] if answer else None)
        raise HTTPException(400, "A conversation begins with a message of the user.")

    async def stream(request: Request) -> Response:
        handler = await web.handler_for(config, request, _id_to_follow(request))
        shown = await handler.handle(ChatRequest())
        if shown is None:
            return Response(None, 204, web.PRIVATE)
        return _response(shown, handler.permissions, None)

    async def messages(request: Request) -> Response:
        handler = await web.handler_for(config, request, request.path_params["id"])
        runs = await handler.runs()
        # The client answers only its last message's calls.
        if (front := items.front_of(runs)) is not None:
            runs = runs[: runs.index(front) + 1]
        shown = [message for run in runs for message in _messages(run, handler.permissions)]
        return JSONResponse(shown, 200, web.PRIVATE)

    return web.app_of(
        [
            Route("/", send, methods=["POST"]),
            web.stop_route(config),
            Route("/{id:path}/stream", stream),
            Route("/{id:path}/messages", messages),
        ]
    )


def _id_to_follow(request: Request) -> str:
    conversation: str = request.path_params["id"]
    # Before 7.0.129, the client adds a slash to the one that ends its `api`.
    if b"//" in (request.scope.get("raw_path") or b""):
        return conversation.removeprefix("/")
    return conversation


class _Approval(web.RequestModel):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(web.RequestModel):
    type: str
    text: Any = None
    url: Any = None
    filename: Any = None
    state: str = ""
    tool_call_id: str = ""
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None


class _Message(TypedDict):
    """No model, since a page sends its whole history each time."""

    id: str
    role: str
    parts: Any
    """Checked only for the one message that counts, as thousands would take seconds."""


class _Parts(web.RequestModel):
    parts: list[_Part] = Field(fail_fast=True, max_length=web.MOST_ITEMS)


class _Input(web.RequestModel):
    id: str
    messages: list[_Message] = Field(fail_fast=True, max_length=web.MOST_ITEMS)
    message_id: str | None = None
    trigger: str | None = None


def _request_in(body: _Input) -> ChatRequest:
    if (newest := _latest(body.messages, "user", "assistant")) is None:
        return ChatRequest()
    if body.message_id is not None:
        # A message that was refused stays on the page, after the one whose call is being answered.
        named = (x for x in body.messages if (x["id"], x["role"]) == (body.message_id, "assistant"))
        newest = next(named, newest)
    with web.refusing_invalid_data():
        parts = _Parts.model_validate({"parts": newest["parts"]}).parts
    if newest["role"] == "user":
        text = web.text_in([(x.type, x.text) for x in parts if x.type != "file"])
        files = [uploads.from_data_url(x.url, x.filename) for x in parts if x.type == "file"]
        return ChatRequest(
            Text(newest["id"], "user", text, files=files),
            last_shown=_last_shown(body.messages),
            is_redo=body.trigger == "regenerate-message" or body.message_id == newest["id"],
        )
    decisions, results = [], {}
    for part in parts:
        if part.state == "approval-responded":
            if not (approval := part.approval) or approval.approved is None:
                raise HTTPException(400, "An approval's response needs `approved`, true or false.")
            decisions.append(Decision(approval.id, approval.approved, approval.reason or ""))
        elif part.state == "output-available":
            results[part.tool_call_id] = part.output
        elif part.state == "output-error":
            results[part.tool_call_id] = ToolError(part.error_text or "The page gave no reason.")
    return ChatRequest(None, decisions, results, newest["id"].removesuffix(_ANSWER))


def _latest(messages: list[_Message], *roles: str) -> _Message | None:
    return next((x for x in reversed(messages) if x["role"] in roles), None)


def _last_shown(messages: list[_Message]) -> str | None:
    if (answer := _latest(messages, "assistant")) is None:
        return None
    parts = answer["parts"] if isinstance(answer["parts"], list) else []
    texts = [x.get("text") for x in parts if isinstance(x, dict) and x.get("type") == "text"]
    return str(texts[-1]) if texts else ""


def _answers(run: Outcome[Any], shown: Iterable[Item]) -> dict[str, list[Item]]:
    """Divide a run's items into the assistant's messages, by id. Each typed yes begins another."""
    prompt_id = ids.message_id(run)
    parts: list[Item] = []
    answers = {prompt_id + _ANSWER: parts}
    for item in shown:
        if isinstance(item, Text) and item.is_yes:
            answers[item.id + _ANSWER] = parts = []
        elif item.id != prompt_id:
            parts.append(item)
    return answers


def _messages(run: Outcome[Any], permissions: Permissions) -> Iterator[Object]:
    shown, questions = items.final_items(run, permissions)
    shown |= {question.id: question for question in questions}
    answers = _answers(run, shown.values())
    for answer_id, parts in answers.items():
        if isinstance(said := shown.get(answer_id.removesuffix(_ANSWER)), Text):
            yield {"id": said.id, "role": "user", "parts": _said(said)}
        yield {
            "id": answer_id,
            "role": "assistant",
            "parts": [_part(item) for item in parts],
            "metadata": items.status_of(run),
        }


def _said(message: Text) -> list[Object]:
    parts: list[Object] = [
        {"type": "file", "mediaType": file.type, "filename": file.name, "url": file.url}
        for file in message.files
    ]
    if message.text or not parts:
        parts.append({"type": "text", "text": message.text})
    return parts


def _part(item: Item) -> Object:
    if isinstance(item, Text):
        if item.role == "user":
            return {"type": "steering-message", "id": item.id, "parts": _said(item)}
        return {"type": _kind(item), "text": item.text, "state": "done"}
    part: Object = {"type": f"tool-{item.name}", **_call_fields(item), "input": item.arguments}
    if item.state == "approval":
        approval = {"id": item.question} | ({"requestReason": item.quote} if item.quote else {})
        return part | {"state": "approval-requested", "approval": approval}
    if item.state == "denied":
        refusal = {"id": item.id, "approved": False, **item.why_denied}
        return part | {"state": "output-denied", "approval": refusal}
    if item.error:
        return part | {"state": "output-error", "errorText": item.error}
    if item.has_ended:
        return part | {"state": "output-available", "output": item.result}
    return part | {"state": "input-available"}


def _kind(text: Text) -> str:
    return "reasoning" if text.role == "reasoning" else "text"


def _call_fields(call: CallItem) -> Object:
    # The client runs each call without this mark, and sends a request once those have results.
    return {"toolCallId": call.id, "providerExecuted": call.state != "result"}


def _response(shown: RunStream, permissions: Permissions, last_answer: str | None) -> Response:
    chunks = _chunks(shown, permissions, last_answer)
    return web.EventStream(chunks, **{"x-vercel-ai-ui-message-stream": "v1"})


async def _chunks(
    shown: RunStream, permissions: Permissions, last_answer: str | None
) -> AsyncGenerator[web.Batch, None]:
    """Yield the stream. `last_answer` is the id of the assistant's last message on the page."""
    # After a typed answer, the page still has the buttons of the question.
    for run in filter(items.was_declined, shown.earlier[-1:]):
        declined = _answers(run, items.items_of(run, permissions))
        if last_answer in declined:
            status: Object = {"type": "message-metadata", "messageMetadata": items.status_of(run)}
            yield [*_drawn(last_answer, declined[last_answer]), status]
    async with aclosing(shown.changes) as batches:
        async for changes in batches:
            chunks: list[Object] = []
            for change in changes:
                if not isinstance(change, page.Redraw):
                    chunks += _write(change)
                    continue
                answers = _answers(shown.run, change.items)
                order = list(answers)
                first = order.index(last_answer) if last_answer in answers else -1
                for answer_id in order[first:]:
                    chunks += _drawn(answer_id, answers[answer_id])
                last_answer = order[-1]
            yield chunks
    yield ["[DONE]"]


def _drawn(answer_id: str, parts: list[Item]) -> Iterator[Object]:
    yield {"type": "start", "messageId": answer_id}
    yield {"type": "reset-step"}
    for item in parts:
        if isinstance(item, CallItem):
            yield from _call(item)
        elif item.role == "user":
            yield _part(item)
        else:
            for step in (page.Opened(item), item, page.Closed(item)):
                yield from _write(step)


def _write(change: page.Change) -> Iterator[Object]:
    match change:
        case page.Opened(text):
            yield {"type": f"{_kind(text)}-start", "id": text.id}
        case Text():
            yield {"type": f"{_kind(change)}-delta", "id": change.id, "delta": change.text}
        case page.Closed(text):
            yield {"type": f"{_kind(text)}-end", "id": text.id}
        case CallItem():
            yield from _call(change)
        case page.Status(value):
            yield {"type": "message-metadata", "messageMetadata": value}
        case page.Progress(value):
            yield {"type": "data-progress", "data": value, "transient": True}
        case page.Finished(questions):
            yield {"type": "finish", "finishReason": "tool-calls" if questions else "stop"}
        case page.Failed(_, sentence):
            yield {"type": "error", "errorText": sentence}


def _call(call: CallItem) -> Iterator[Object]:
    own = _call_fields(call)
    yield {"type": "tool-input-available", **own, "toolName": call.name, "input": call.arguments}
    approval = {"approvalId": call.question or call.id}
    if call.state in ("approval", "denied"):
        quote = {"reason": call.quote} if call.quote else {}
        yield {"type": "tool-approval-request", "toolCallId": call.id, **approval, **quote}
    if call.state == "denied":
        yield {"type": "tool-approval-response", **approval, "approved": False, **call.why_denied}
        yield {"type": "tool-output-denied", "toolCallId": call.id}
    elif call.error:
        yield {"type": "tool-output-error", **own, "errorText": call.error}
    elif call.has_ended:
        yield {"type": "tool-output-available", **own, "output": call.result}
