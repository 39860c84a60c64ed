"""Types carry through to a user's program."""

from mypy import api

PROGRAM = """
from typing import assert_type

from pydantic import BaseModel

from turnstate import Agent, Context, Outcome, tool


class Reply(BaseModel):
    text: str


@tool(effect="read")
def look(ctx: Context[Reply], word: str) -> int:
    assert_type(ctx.deps, Reply)
    return 1


async def main(ctx: Context[Reply]) -> None:
    assert_type(look(ctx, "x"), int)
    assert_type(Agent("chat:m").run_sync("Hi").output, str)
    agent = Agent("chat:m", tools=[look, {"type": "web_search"}], output=Reply, store="runs.db")
    assert_type((await agent.run("Hi")).output, Reply)
    assert_type((await agent.resume("r")).output, Reply)
    assert_type(Agent("chat:m", output=list[int]).run_sync("Hi").output, list[int])
    async for event in agent.stream("Hi"):
        if isinstance(event, Outcome):
            assert_type(event.output, Reply)
    # Strict mode reports an ignore that is not needed.
    agent.run_sync("Hi").output.txt  # type: ignore[attr-defined]
    ctx.deps.txt  # type: ignore[attr-defined]
    Agent("chat:m", tols=[])  # type: ignore[call-overload]
"""


def test_outputs_and_deps_are_checked():
    report, errors, status = api.run(["--command", PROGRAM, "--config-file", "", "--strict"])
    assert status == 0, report + errors
