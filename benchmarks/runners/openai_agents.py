"""It does not speak Messages."""

import agents
import openai

from benchmarks.runners import MAX_TURNS, Function, Run

PACKAGE = "openai-agents"
agents.set_tracing_disabled(True)


def make(protocol: str, url: str, tool: Function, session: agents.Session | None = None) -> Run:
    kind = agents.OpenAIChatCompletionsModel if protocol == "chat" else agents.OpenAIResponsesModel
    model = kind("m", openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k"))
    agent = agents.Agent(name="agent", model=model, tools=[agents.function_tool(tool)])

    async def run(prompt: str) -> str | None:
        result = agents.Runner.run_streamed(agent, prompt, max_turns=MAX_TURNS, session=session)
        async for _ in result.stream_events():
            pass
        return None if result.final_output is None else str(result.final_output)

    return run


async def make_chat(url: str, tool: Function, path: str) -> Run:
    return make("responses", url, tool, agents.SQLiteSession("chat-7", path))
