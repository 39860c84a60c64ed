"""`create_agent` over a streaming chat model."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from benchmarks.runners import MAX_TURNS, Function, Run

PACKAGE = "langchain"


def make(protocol: str, url: str, tool: Function) -> Run:
    common = {"model": "m", "api_key": "k", "streaming": True}
    model = (
        ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, **common)
        if protocol == "responses"
        else ChatAnthropic(base_url=url, **common)
    )
    agent = create_agent(model, [tool])

    async def run(prompt: str) -> str:
        state = await agent.ainvoke(
            {"messages": [("user", prompt)]}, {"recursion_limit": MAX_TURNS}
        )
        return str(state["messages"][-1].text)

    return run
