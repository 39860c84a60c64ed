"""A loopback HTTP server that can also misbehave."""

import select
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

_KEEP_ALIVE_SECONDS = 0.02


@dataclass(frozen=True)
class Answer:
    status: int
    headers: Mapping[str, str]
    chunks: Sequence[bytes]
    then: Literal["close", "cut", "stall"] = "close"
    keep_alive: bytes = b""


Respond = Callable[[str, str, Mapping[str, str], bytes], Answer]


def _chunked(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "LoopbackServer"

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        try:
            with suppress(OSError):
                super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self) -> None:
        length = int(self.headers.get("content-length", 0))
        if len(body := self.rfile.read(length)) < length:
            # The client was killed or cancelled while it was sending. That is no bad history.
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.respond(self.command, self.path, headers, body)
        fields = {**answer.headers, "transfer-encoding": "chunked"}
        head = [f"HTTP/1.1 {answer.status} Scripted", *(f"{k}: {v}" for k, v in fields.items())]
        data = ["\r\n".join([*head, "", ""]).encode(), *map(_chunked, filter(None, answer.chunks))]
        # HTTP chunks keep their borders however they travel, so one write will do.
        self.wfile.write(b"".join(data) + (_chunked(b"") if answer.then == "close" else b""))
        self.close_connection = answer.then != "close"
        while answer.then == "stall" and not self._has_hung_up():
            if answer.keep_alive:
                self.wfile.write(_chunked(answer.keep_alive))

    do_GET = do_DELETE = do_POST

    def _has_hung_up(self) -> bool:
        return bool(select.select([self.connection], [], [], _KEEP_ALIVE_SECONDS)[0])

    def log_message(self, format: str, *args: Any) -> None:
        return


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, respond: Respond) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.connections: set[socket.socket] = set()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self) -> None:
        # The inherited one also looks up the host's name, which can take seconds.
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
