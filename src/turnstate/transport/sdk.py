"""The `openai` and `anthropic` clients, for their authentication and routes."""

import importlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import httpx2

from turnstate.protocols.model_spec import CacheMark, Route
from turnstate.protocols.values import Object
from turnstate.support.credentials import hide_in_logs_of, in_fields, in_request
from turnstate.support.http import TIMEOUT
from turnstate.transport.aiohttp_client import AiohttpClient
from turnstate.transport.connection import CannotSend, Connection


@dataclass(frozen=True)
class Sdk:
    module: str
    client_class: str
    key_variable: str
    url_variable: str
    own_hosts: re.Pattern[str]


OPENAI = Sdk(
    "openai",
    "AsyncOpenAI",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    re.compile(r"(.+\.)?(api\.openai|(openai|cognitiveservices|services\.ai)\.azure)\.com"),
)
ANTHROPIC = Sdk(
    "anthropic",
    "AsyncAnthropic",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_BASE_URL",
    re.compile(
        r"api\.anthropic\.com|bedrock[\w.-]*\.(amazonaws\.com|api\.aws)"
        r"|([\w-]+-)?aiplatform\.([\w.]+\.)?googleapis\.com|.+\.services\.ai\.azure\.com"
    ),
)
SDKS = {"responses": OPENAI, "chat": OPENAI, "messages": ANTHROPIC}

_NO_KEY = "no-key"
# These belong to one request, unless the user has set them.
_PER_REQUEST = (b"content-length", b"cookie", b"traceparent", b"tracestate", b"baggage")
_CLOUD_CLIENT = re.compile(
    r"AsyncAnthropic(Bedrock|Vertex|Foundry|AWS|GoogleCloud)|AsyncAzureOpenAI"
)


class _Reframed(httpx2.AsyncByteStream):
    """Bedrock wraps each event in a binary frame, which only the SDK's own stream can open."""

    def __init__(self, events: Any, status_error: Any) -> None:
        self._events, self._status_error = events, status_error

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for event in self._events:
                yield f"data: {json.dumps(event)}\n\n".encode()
        except self._status_error as error:
            yield f"event: error\ndata: {json.dumps(error.body)}\n\n".encode()

    async def aclose(self) -> None:
        await self._events.close()


class SdkConnection(Connection):
    def __init__(
        self,
        sdk: Sdk,
        base_url: str | None,
        api_key: str | None,
        client: Any,
        headers: dict[str, str],
    ) -> None:
        self._module = module = importlib.import_module(sdk.module)
        self._query = "?beta=true" if "anthropic-beta" in headers and sdk is ANTHROPIC else ""
        self._status_error = module.APIStatusError
        self._is_ours = self.takes_bytes = client is None
        if client is None:
            self._http = AiohttpClient()
            make = partial(getattr(module, sdk.client_class), http_client=self._http)
            client = _make_client(sdk, make, base_url, api_key)
        self._client = client
        hide_in_logs_of(client)
        key = getattr(self._client, "api_key", None)
        defaults = _headers_without_environment(module, client) if base_url else {}
        if key == _NO_KEY:
            defaults["authorization"] = module.Omit()
        self._options: Object = {
            "max_retries": 0,  # The SDK's own would regenerate behind the machine's back.
            "follow_redirects": False,
            "timeout": TIMEOUT,
            "headers": defaults | headers,
        }
        self._passing = {*_PER_REQUEST} - {name.encode() for name in headers}
        self.url = self._client.base_url
        self.secrets = in_request(self.url, headers.items()) | in_fields(
            {name: value for name, value in vars(client).items() if value != _NO_KEY}, depth=1
        )
        # With a fixed key, the SDK would work out the same URL and headers for every turn, and
        # that is a quarter of a turn's CPU time. So it is asked once.
        self._may_repeat = self._is_ours and isinstance(key, str)
        self._first_request: tuple[httpx2.URL, httpx2.Headers, Object] | None = None
        is_cloud = any(_CLOUD_CLIENT.search(kind.__name__) for kind in type(self._client).__mro__)
        on_blocks: CacheMark = "block" if is_cloud and sdk.module == "anthropic" else None
        self.route = Route(
            is_imitation=not (is_cloud or sdk.own_hosts.fullmatch(self.url.host)),
            cache_mark="request" if self.url.host == "api.anthropic.com" else on_blocks,
        )
        self.key_hint = (
            "Pass the right api_key= (--api-key-env on the command line); an explicit base URL "
            "gets no key from the environment."
            if base_url
            else f"Check the key in api_key= or {sdk.key_variable}."
        )

    async def _send(
        self, method: str, target: str | httpx2.URL, body: Object | bytes | None
    ) -> httpx2.Response:
        if not isinstance(target, str):
            return await self._through_sdk(method, str(target), body)
        path = target + self._query
        if not (isinstance(body, bytes) and self._may_repeat):
            return await self._through_sdk(method, path, body)
        if first := self._first_request:
            stream = httpx2.ByteStream(body)
            request = httpx2.Request(
                "POST", first[0], headers=first[1], stream=stream, extensions=first[2]
            )
            request.headers["content-length"] = str(len(body))
            return await self._http.send(request, stream=True)
        response = await self._through_sdk(method, path, body)
        if response.is_success:
            sent = response.request
            fixed = [pair for pair in sent.headers.raw if pair[0].lower() not in self._passing]
            self._first_request = sent.url, httpx2.Headers(fixed), dict(sent.extensions)
        return response

    async def _through_sdk(
        self, method: str, path: str, body: Object | bytes | None
    ) -> httpx2.Response:
        send = getattr(self._client, method.lower())
        extra: Object = {} if method == "DELETE" else {"stream": True}
        if body is not None:
            extra["content" if isinstance(body, bytes) else "body"] = body
        try:
            response: httpx2.Response = await send(
                path, cast_to=httpx2.Response, options=dict(self._options), **extra
            )
        except self._status_error as error:
            return error.response  # type: ignore[no-any-return]
        if "amazon.eventstream" in response.headers.get("content-type", ""):
            events = self._module.AsyncStream(
                cast_to=object, response=response, client=self._client
            )
            headers = {"request-id": response.headers.get("x-amzn-requestid", "")}
            body_as_text = _Reframed(events, self._status_error)
            return httpx2.Response(response.status_code, headers=headers, stream=body_as_text)
        return response

    def _identity(self) -> list[str]:
        names = ("api_key", "organization", "project")
        return [str(getattr(self._client, name, None)) for name in names]

    async def aclose(self) -> None:
        if self._is_ours:
            await self._client.close()


def _headers_without_environment(module: ModuleType, client: Any) -> Object:
    """Leave out all of a client's own headers, and name the few that a request needs.

    The constructors take headers from the environment, and have no switch for it.
    """
    return {
        **{name.lower(): module.Omit() for name in client.default_headers},
        "accept": "application/json",
        "content-type": "application/json",
        "user-agent": client.user_agent,
        "anthropic-version": client.default_headers.get("anthropic-version", module.Omit()),
        **{name.lower(): value for name, value in client.auth_headers.items()},
    }


def _make_client(
    sdk: Sdk, make: Callable[..., Any], base_url: str | None, api_key: str | None
) -> Any:
    if base_url:
        return make(base_url=base_url, api_key=api_key or _NO_KEY)
    url = os.environ.get(sdk.url_variable) or None
    api_key = api_key or os.environ.get(sdk.key_variable, "").strip() or None
    if api_key or sdk is ANTHROPIC:
        # Anthropic's client also knows tokens and profiles.
        client = make(api_key=api_key)
        if api_key or client.auth_token or client.credentials:
            return client
    if url:
        return make(api_key=_NO_KEY)
    raise CannotSend("there is no API key", f"Set {sdk.key_variable}, or pass api_key=.")
