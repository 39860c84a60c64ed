"""`create_agent` over a streaming chat model."""

import aiosqlite
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from benchmarks.runners import MAX_TURNS, Function, Run

PACKAGE = "langchain"


def make(protocol: str, url: str, tool: Function, saver: AsyncSqliteSaver | None = None) -> Run:
    common = {"model": "m", "api_key": "k", "streaming": True}
    model = (
        ChatOpenAI(base_url=f"{url}/v1", use_responses_api=protocol == "responses", **common)
        if protocol != "messages"
        else ChatAnthropic(base_url=url, **common)
    )
    agent = create_agent(model, [tool], checkpointer=saver)
    config = {"recursion_limit": MAX_TURNS, "configurable": {"thread_id": "chat-7"}}

    async def run(prompt: str) -> str:
        state = await agent.ainvoke({"messages": [("user", prompt)]}, config)
        return str(state["messages"][-1].text)

    return run


async def make_chat(url: str, tool: Function, path: str) -> Run:
    return make("responses", url, tool, AsyncSqliteSaver(await aiosqlite.connect(path)))
