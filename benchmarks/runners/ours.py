"""turnstate with default settings, apart from limits that would end the long runs."""

from typing import Any

from benchmarks.runners import MAX_TURNS, Function, Run
from turnstate import Agent, Limits, Outcome, Preview

PACKAGE = "turnstate"


def agent_for(protocol: str, url: str, tool: Function, **settings: Any) -> Agent[str]:
    limits = Limits(turns=MAX_TURNS, tool_calls=MAX_TURNS)
    base_url = url + "/v1" * (protocol != "messages")
    return Agent(f"{protocol}:m", base_url=base_url, tools=[tool], limits=limits, **settings)


def make(protocol: str, url: str, tool: Function, **settings: Any) -> Run:
    agent = agent_for(protocol, url, tool, **settings)

    async def run(prompt: str) -> str | None:
        outcome = await agent.run(prompt)
        return outcome.output if outcome.ok else None

    return run


def make_live(protocol: str, url: str, tool: Function, **settings: Any) -> Run:
    agent = agent_for(protocol, url, tool, **settings)

    async def run(prompt: str) -> str | None:
        shown = []
        async for event in agent.stream(prompt):
            if isinstance(event, Preview):
                shown.append(event.text)
        return "".join(shown) if isinstance(event, Outcome) and event.ok else None

    return run


async def make_chat(url: str, tool: Function, path: str) -> Run:
    agent = agent_for("responses", url, tool, store=path)

    async def run(prompt: str) -> str | None:
        return (await agent.run(prompt, conversation="chat-7", labels={"user": "u-19"})).reply

    return run


def make_app(url: str, tool: Function, store: str) -> Any:
    from starlette.applications import Starlette
    from starlette.routing import Mount

    from turnstate import ui

    agent = agent_for("chat", url, tool, name="desk", store=store)

    async def authorize(request: Any, conversation: str) -> str:
        return "u-19"

    routes = [
        Mount("/vercel", ui.vercel(agent, authorize=authorize)),
        Mount("/ag-ui", ui.ag_ui(agent, authorize=authorize)),
    ]
    return Starlette(routes=routes, lifespan=lambda _: agent.serving())
