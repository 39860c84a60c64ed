"""The console's routes, and who may use them."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from turnstate.errors import RunBusy, StoreError, TurnstateError, UnknownRun
from turnstate.ui.console.desk import Desk
from turnstate.ui.console.pages import Pages

_MOST_BYTES = 2**20
_OWN_NAMES = ("127.0.0.1", "localhost")
_STATUS_BY_ERROR = {UnknownRun: 404, RunBusy: 409, StoreError: 503, TurnstateError: 400}


def console(pages: Pages, desk: Desk | None, token: str) -> ASGIApp:
    """The token is the first part of every path. A cookie would also go to other local ports."""

    def status_of(error: Exception) -> int:
        return next(status for kind, status in _STATUS_BY_ERROR.items() if isinstance(error, kind))

    def refused(request: Request, error: Exception) -> Response:
        if request.method == "POST":
            return PlainTextResponse(str(error), status_of(error))
        return pages.problem(str(error), status_of(error))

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
    for path, action in {"send": desk.send, "act": desk.act}.items() if desk else ():
        routes.append(Route(f"/{token}/{path}", partial(_submitted, action), methods=["POST"]))
    app = Starlette(routes=routes, exception_handlers={TurnstateError: refused})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and _is_welcome(scope, token):
            await app(scope, receive, send)
        elif scope["type"] == "http":
            refusal = "Open the address that `turnstate console` printed when it started."
            await PlainTextResponse(refusal, 403)(scope, receive, send)

    return guarded


def _is_welcome(scope: Scope, token: str) -> bool:
    headers = Headers(scope=scope)
    host, given = headers.get("host", ""), [*scope["path"].split("/"), ""][1]
    # Another site can point a name of its own at this machine, and so seem to be this origin.
    is_own_name = host.partition(":")[0] in _OWN_NAMES
    is_own_page = headers.get("origin", f"http://{host}") == f"http://{host}"
    return secrets.compare_digest(given.encode(), token.encode()) and is_own_name and is_own_page


async def _submitted(
    action: Callable[[dict[str, str]], Awaitable[None]], request: Request
) -> Response:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_BYTES:
            return PlainTextResponse("That is over the console's limit of 1 MiB.", 413)
    await action(dict(parse_qsl(body.decode(errors="replace"))))
    return Response(status_code=204)
