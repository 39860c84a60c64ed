"""SDK clients that believe they are talking to the vendor, and reach a scripted model."""

import anthropic
import httpx2
import openai

from tests.support.shop import quick
from turnstate import Agent


class ToLoopback(httpx2.AsyncHTTPTransport):
    def __init__(self, base_url):
        super().__init__()
        self._target = httpx2.URL(base_url)

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(
            scheme="http", host=self._target.host, port=self._target.port
        )
        return await super().handle_async_request(request)


def vendor_agent(model, name="scripted", key="k", **settings):
    make = anthropic.AsyncAnthropic if model.protocol == "messages" else openai.AsyncOpenAI
    http = httpx2.AsyncClient(transport=ToLoopback(model.base_url), trust_env=False)
    settings.setdefault("limits", quick())
    return Agent(f"{model.protocol}:{name}", client=make(api_key=key, http_client=http), **settings)
