"""An MCP server on loopback, at /mcp and at /sse, which can be its own authorization server."""

import socket
import threading
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.sse import SseServerTransport
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response

CLIENT_SECRET = "client-s3cr3t"


class Site:
    def __init__(self, base):
        self.base, self.tools = base, ["echo", "fail", "wait"]
        self.needs_token, self.issues_tokens = False, True
        self.tokens, self.grants, self.paths = [], [], []
        self.message_status = self.sign_in = None
        self.is_waiting, self.may_go_on = threading.Event(), threading.Event()
        self._server = Server("site", on_list_tools=self._list, on_call_tool=self._call)
        self._http, self._sse = self._server.streamable_http_app(), SseServerTransport("/messages")

    async def _list(self, context, params):
        if self.tools is None:
            raise MCPError(types.INTERNAL_ERROR, "No list today.")
        tools = [types.Tool(name=x, input_schema={"type": "object"}) for x in self.tools]
        return types.ListToolsResult(tools=tools)

    async def _call(self, context, params):
        headers = context.request.headers
        text = f"{headers.get('x-team')} {headers.get('authorization')}"
        if params.name == "fail":
            raise MCPError(types.INTERNAL_ERROR, text)
        if params.name == "sign_in":
            url, state = self.sign_in
            asked = types.ElicitRequest(params=types.ElicitRequestURLParams(url=url, message="Hi."))
            return types.InputRequiredResult(input_requests={"a": asked}, request_state=state)
        if params.name == "wait":
            self.is_waiting.set()
            await anyio.to_thread.run_sync(self.may_go_on.wait, 20)
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)])

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            self.paths.append(path := request.url.path)
            if response := await self._of_oauth(request, path) or self._refusal(request, path):
                return await response(scope, receive, send)
            if path == "/messages":
                return await self._sse.handle_post_message(scope, receive, send)
            if path == "/sse":
                async with self._sse.connect_sse(scope, receive, send) as streams:
                    options = self._server.create_initialization_options()
                    return await self._server.run(*streams, options)
        return await self._http(scope, receive, send)

    def _refusal(self, request, path):
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self.needs_token and token not in self.tokens:
            where = f"{self.base}/.well-known/oauth-protected-resource{path}"
            return Response(None, 401, {"www-authenticate": f'Bearer resource_metadata="{where}"'})
        if path == "/sse" and request.method != "GET":
            return Response(None, 405)
        return path == "/messages" and self.message_status and Response(None, self.message_status)

    async def _of_oauth(self, request, path):
        if (rest := path.removeprefix("/.well-known/oauth-protected-resource")) != path:
            resource = self.base + rest.replace("/messages", "/sse")
            return JSONResponse({"resource": resource, "authorization_servers": [self.base]})
        if path == "/.well-known/oauth-authorization-server":
            ends = {"authorization": "authorize", "token": "token", "registration": "register"}
            return JSONResponse(
                {f"{kind}_endpoint": f"{self.base}/{end}" for kind, end in ends.items()}
                | {"issuer": self.base, "response_types_supported": ["code"]}
                | {"code_challenge_methods_supported": ["S256"]}
            )
        if path == "/register":
            return JSONResponse(await request.json() | {"client_id": "registered"}, 201)
        if path == "/authorize":
            query = urlencode({"code": "granted", "state": request.query_params["state"]})
            return RedirectResponse(f"{request.query_params['redirect_uri']}?{query}")
        return await self._token(request) if path == "/token" else None

    async def _token(self, request):
        if not self.issues_tokens:
            refusal = {"error": "invalid_client", "error_description": f"Not {CLIENT_SECRET}"}
            return JSONResponse(refusal, 401)
        self.grants.append(dict(parse_qsl((await request.body()).decode()))["grant_type"])
        self.tokens.append(token := f"access-s3cr3t-{len(self.grants)}")
        issued = {"access_token": token, "refresh_token": "refresh-s3cr3t", "expires_in": 3600}
        return JSONResponse(issued | {"token_type": "Bearer"})


@contextmanager
def serving():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = Site(f"http://127.0.0.1:{listener.getsockname()[1]}")
        config = uvicorn.Config(
            site, log_config=None, access_log=False, timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        try:
            yield site
        finally:
            site.may_go_on.set()
            server.should_exit = True
            thread.join()
