"""An event handler makes `run` stream."""

from typing import Any

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.runners import MAX_TURNS, Function, Run

PACKAGE = "pydantic-ai-slim"


async def _drain(context: Any, events: Any) -> None:
    async for _ in events:
        pass


def make(protocol: str, url: str, tool: Function) -> Run:
    kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
    model = (
        kind("m", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="k"))
        if protocol != "messages"
        else AnthropicModel("m", provider=AnthropicProvider(base_url=url, api_key="k"))
    )
    agent, limits = Agent(model, tools=[tool]), UsageLimits(request_limit=MAX_TURNS)

    async def run(prompt: str) -> str:
        result = await agent.run(prompt, event_stream_handler=_drain, usage_limits=limits)
        return str(result.output)

    return run


def make_app(url: str, tool: Function, store: str) -> Any:
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="k"))
    agent = Agent(model, tools=[tool])

    async def vercel(request: Any) -> Any:
        return await VercelAIAdapter.dispatch_request(request, agent=agent)

    async def ag_ui(request: Any) -> Any:
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    routes = {"/vercel/": vercel, "/ag-ui/": ag_ui}
    return Starlette(routes=[Route(path, x, methods=["POST"]) for path, x in routes.items()])
