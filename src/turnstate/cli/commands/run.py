"""`turnstate run`."""

from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o
from turnstate.cli.inputs import read_prompt
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner


def run(
    prompt: Annotated[
        str | None, Argument(help="The task. Leave it out, or write -, to read stdin.")
    ] = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    instructions: o.Instructions = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    store: o.Store = None,
    run_id: Annotated[str | None, Option(help="A name for this run.", metavar="ID")] = None,
    after: Annotated[
        str | None, Option(help="Continue this run's conversation.", metavar="RUN")
    ] = None,
    as_json: o.AsJson = False,
) -> int:
    launch = Launch.of(model, base_url, api_key_env, tools, mcp, instructions, agent, deps)
    runner = Runner(launch, store, earlier_run=after, as_json=as_json)
    return runner.start(read_prompt(prompt, is_needed=after is None), run_id, after)
