"""An MCP server of 2025-11-25 on loopback, which keeps sessions and can misbehave on cue."""

import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = None


def error(status, code=-32000, message="No.", **more):
    return status, {"error": {"code": code, "message": message, **more}}


def result(**fields):
    return 200, {"result": fields}


def listed(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


class SessionServer:
    """`on[METHOD]` is a function of the params, which returns a status and the body's fields."""

    def __init__(self):
        self.capabilities = {"tools": {}}
        self.sessions, self.asked, self.ran = set(), [], []
        self.for_a_lost_session = error(404)
        self.headers = {}
        self.on = {
            "initialize": self.initialize,
            "ping": lambda _: result(),
            "tools/list": lambda _: result(tools=[listed("pay"), listed("slow")]),
            "tools/call": self.run,
        }
        self._numbers = itertools.count()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.script = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/mcp"

    def initialize(self, _):
        about = {"name": "sessions", "version": "1"}
        return result(
            protocolVersion="2025-11-25", capabilities=self.capabilities, serverInfo=about
        )

    def run(self, params):
        self.ran.append(params["name"])
        return result(content=[{"type": "text", "text": "done"}])

    def answer(self, message, session):
        self.asked.append(method := message["method"])
        if method == "initialize":
            self.sessions.add(session := f"s{next(self._numbers)}")
        if session not in self.sessions:
            return session, self.for_a_lost_session if session else error(400)
        if "id" not in message:
            return session, (202, None)
        return session, self.on[method](message.get("params") or {})

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stop()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # The client may have stopped waiting.
            super().handle()

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        session, answer = self.server.script.answer(message, self.headers["mcp-session-id"])
        if answer is HANG_UP:
            return
        status, fields = answer
        self.send_response(status)
        for name, value in self.server.script.headers.items():
            self.send_header(name, value)
        if session:
            self.send_header("mcp-session-id", session)
        if isinstance(fields, str):
            kind, body = "text/event-stream", fields
        else:
            whole = {"jsonrpc": "2.0", "id": message.get("id")} | (fields or {})
            kind, body = ("application/json", json.dumps(whole)) if fields else ("text/plain", "")
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.send_error(405)

    def do_DELETE(self):
        self.send_error(405)

    def log_message(self, *_):
        pass
