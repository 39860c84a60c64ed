"""Serve the console on loopback: its routes, and who may use them."""

import secrets
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from turnstate.errors import RunBusy, StoreError, TurnstateError, UnknownRun, UsageError
from turnstate.outcome.outcome import Outcome
from turnstate.serving.service import in_custody
from turnstate.store.base import Store
from turnstate.support.advice import message_of
from turnstate.ui.console.actions import Actions
from turnstate.ui.console.pages import Pages

_MOST_BYTES = 2**20
_OWN_NAMES = ("127.0.0.1", "localhost")
_STATUS_BY_ERROR = {UnknownRun: 404, RunBusy: 409, StoreError: 503, TurnstateError: 400}


def serve(
    store: Store,
    actions: Actions | None,
    port: int,
    is_remembered: Callable[[Outcome[Any]], bool],
    announce: Callable[[str], None],
) -> None:
    """Serve until interrupted. `announce` gets the address, which holds a new secret."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}.") from None
    token = secrets.token_urlsafe(24)
    app = console(Pages(store, actions, is_remembered), actions, token)
    # An access log would hold the token.
    config = uvicorn.Config(
        app,
        ws="none",
        access_log=False,
        log_config=None,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    with listener:
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(config).run([listener])


def console(pages: Pages, actions: Actions | None, token: str) -> ASGIApp:
    """Make the app. The token begins every path, as a cookie would also go to other local ports."""

    def status_of(error: Exception) -> int:
        return next(status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind))

    def refused(request: Request, error: Exception) -> Response:
        if request.method == "POST":
            return PlainTextResponse(message_of(error, "page"), status_of(error))
        return pages.problem(message_of(error, "page"), status_of(error))

    routes = [
        Route(f"/{token}/{path}", handler)
        for path, handler in {
            "": pages.inbox,
            "runs": pages.runs,
            "run": pages.run,
            "conversations": pages.conversations,
            "chat": pages.chat,
            "machines": pages.machines,
        }.items()
    ]
    for path, action in {"send": actions.send, "act": actions.act}.items() if actions else ():
        routes.append(Route(f"/{token}/{path}", partial(_handle_form, action), methods=["POST"]))
    # The console keeps and hands over its own runs as a service does, and takes up no others.
    lifespan = (lambda _: in_custody(actions.agent._runtime)) if actions else None
    app = Starlette(routes=routes, exception_handlers={TurnstateError: refused}, lifespan=lifespan)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_authorized(scope, token):
            await app(scope, receive, send)
        else:
            refusal = "Open the address that `turnstate console` printed when it started."
            await PlainTextResponse(refusal, 403)(scope, receive, send)

    return guarded


def _is_authorized(scope: Scope, token: str) -> bool:
    headers = Headers(scope=scope)
    host, given = headers.get("host", ""), [*scope["path"].split("/"), ""][1]
    # Another site can point a name of its own at this machine, and so seem to be this origin.
    is_own_name = host.partition(":")[0] in _OWN_NAMES
    is_own_page = headers.get("origin", f"http://{host}") == f"http://{host}"
    return secrets.compare_digest(given.encode(), token.encode()) and is_own_name and is_own_page


async def _handle_form(
    action: Callable[[dict[str, str]], Awaitable[None]], request: Request
) -> Response:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_BYTES:
            return PlainTextResponse("That is over the console's limit of 1 MiB.", 413)
    await action(dict(parse_qsl(body.decode(errors="replace"))))
    return Response(status_code=204)
