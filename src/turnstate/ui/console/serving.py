"""Serve the console on loopback."""

import secrets
import socket
from collections.abc import Callable

import uvicorn

from turnstate.errors import UsageError
from turnstate.store.base import Store
from turnstate.ui.console.app import console
from turnstate.ui.console.desk import Desk
from turnstate.ui.console.pages import Pages


def serve(
    store: Store,
    desk: Desk | None,
    port: int,
    is_remembered: Callable[[str | None], bool],
    announce: Callable[[str], None],
) -> None:
    """Until it is interrupted. `announce` gets the address, which holds a new secret."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port}: {error.strerror}.") from None
    token = secrets.token_urlsafe(24)
    app = console(Pages(store, desk, is_remembered), desk, token)
    # An access log would hold the token.
    config = uvicorn.Config(
        app, lifespan="off", ws="none", access_log=False, log_config=None, proxy_headers=False
    )
    with listener:
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        uvicorn.Server(config).run([listener])
