"""The HTTP of an endpoint: who gets in, how much is read, and how events go out."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from turnstate.conversation.names import checked_conversation_id
from turnstate.errors import UsageError
from turnstate.protocols.values import Object
from turnstate.ui.endpoints.handler import RequestHandler
from turnstate.ui.endpoints.settings import EndpointConfig, Permissions

PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
MOST_ITEMS = 10_000
KEEP_ALIVE_SECONDS = 15.0
Batch = Iterable[Object | str]
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class RequestModel(BaseModel):
    """A part of a request. Fields that it does not name are dropped."""

    model_config = ConfigDict(alias_generator=to_camel, strict=True)


S = TypeVar("S", bound=RequestModel)


def app_of(routes: Sequence[Route]) -> Starlette:
    return Starlette(
        routes=routes,
        middleware=[Middleware(_ignoring_closed_tabs)],
        exception_handlers={HTTPException: _refusal},
    )


def _ignoring_closed_tabs(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await app(scope, receive, send)

    return serve


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    # FastAPI's subclass, which `authorize` may raise, takes any data as its detail.
    kind = PlainTextResponse if isinstance(error.detail, str) else JSONResponse
    return kind(error.detail, error.status_code, {**PRIVATE, **(error.headers or {})})


async def handler_for(
    config: EndpointConfig, request: Request, conversation: str
) -> RequestHandler:
    """Return a handler, or raise `HTTPException` if the user may not use the conversation."""
    if not _is_own_site(request) and request.headers.get("origin") not in config.origins:
        raise HTTPException(403, "The request comes from a site that is not among the origins.")
    try:
        checked_conversation_id(conversation)
    except UsageError as error:
        raise HTTPException(400, str(error)) from None
    try:
        deps = await config.authorize(request, conversation)
    except PermissionError:
        deps = None
    # Whoever writes `return user == owner`, or `return sessions.get(cookie)`, means no.
    if deps is None or deps is False:
        raise HTTPException(403, "You may not use this conversation.")
    return RequestHandler(Permissions(config, deps), conversation)


class _Stop(RequestModel):
    id: str


def stop_route(config: EndpointConfig) -> Route:
    """Make the route that stops an answer. Neither protocol has one of its own."""

    async def stop(request: Request) -> Response:
        request, body = await parse_body(config, request, _Stop)
        handler = await handler_for(config, request, body.id)
        await handler.stop()
        return Response(None, 204, PRIVATE)

    return Route("/stop", stop, methods=["POST"])


def _is_own_site(request: Request) -> bool:
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is None or origin.partition("://")[2] == headers.get("host")


async def parse_body(config: EndpointConfig, request: Request, model: type[S]) -> tuple[Request, S]:
    """Parse the body. Return a request from which `authorize` can read it again, and the result."""
    # A form cannot send this type, and another site's script needs the server's leave for it.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "The Content-Type must be application/json.")
    too_large = HTTPException(413, f"A request may have {config.max_bytes:,} bytes at most.")
    declared, received = request.headers.get("content-length", ""), 0
    if declared.isdecimal() and float(declared) > config.max_bytes:
        raise too_large

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        if (received := received + len(message.get("body", b""))) > config.max_bytes:
            raise too_large
        return message

    bounded = Request(request.scope, receive)
    try:
        with refusing_invalid_data():
            return bounded, model.model_validate_json(await bounded.body())
    except ClientDisconnect:
        raise HTTPException(400, "The request broke off.") from None


@contextmanager
def refusing_invalid_data() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "The body"
        raise HTTPException(400, f"{place}: {first['msg']}.") from None


def text_in(parts: Sequence[tuple[object, Any]]) -> str:
    """Join the texts of parts that are each a type and a text."""
    if not all(kind == "text" and isinstance(text, str) for kind, text in parts):
        raise HTTPException(400, "A result may hold only text. A message may add images and PDFs.")
    return "\n\n".join(text for _, text in parts)


class EventStream(StreamingResponse):
    """Server-sent events, a batch in each write. A string goes as it is, and the rest as JSON."""

    def __init__(self, batches: AsyncGenerator[Batch, None], **headers: str) -> None:
        all_headers = {**PRIVATE, "x-accel-buffering": "no", **headers}
        super().__init__((), 200, all_headers, "text/event-stream")
        self._batches = batches

    async def stream_response(self, send: Send) -> None:
        async def write(body: bytes, *, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        async def keep_alive() -> None:
            # Proxies close a connection that is silent, as it is during a slow tool.
            with suppress(OSError):
                while True:
                    await asyncio.sleep(KEEP_ALIVE_SECONDS)
                    await write(b": waiting\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keeping_alive = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._batches) as batches:
                async for batch in batches:
                    if body := b"".join(map(_frame, batch)):
                        await write(body)
        finally:
            keeping_alive.cancel()
        await write(b"", is_last=True)


def _frame(event: Object | str) -> bytes:
    return f"data: {event if isinstance(event, str) else _to_json(event)}\n\n".encode()
