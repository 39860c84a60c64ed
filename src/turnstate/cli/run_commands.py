"""The commands that move a run."""

from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o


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
    """Run an agent. The answer goes to stdout, and only when the run is completed."""
    from turnstate.cli.launch import Launch
    from turnstate.cli.loading import read_prompt
    from turnstate.cli.running import Runner

    launch = Launch.of(model, base_url, api_key_env, tools, mcp, instructions, agent, deps)
    runner = Runner(launch, store, earlier_run=after, as_json=as_json)
    return runner.start(read_prompt(prompt, is_needed=after is None), run_id, after)


def resume(
    run_id: o.RunId,
    approve: Annotated[
        list[str] | None, Option(help="Allow a call, or `all` that wait.", metavar="CALL")
    ] = None,
    deny: Annotated[
        list[str] | None, Option(help="Refuse a call, or `all` that wait.", metavar="CALL")
    ] = None,
    reason: Annotated[str, Option(help="Why, for the model.", metavar="TEXT")] = "",
    settle: Annotated[
        list[str] | None,
        Option(help="CALL=applied, CALL=applied:RESULT or CALL=not-applied.", metavar="CALL=WHAT"),
    ] = None,
    take_over: Annotated[
        bool, Option("--take-over", help="Even if an agent of another name began it.")
    ] = False,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    instructions: o.Instructions = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    """Continue a waiting or interrupted run.

    By default it uses the options that started the run.
    """
    from turnstate.cli.decisions import Decisions
    from turnstate.cli.launch import Launch
    from turnstate.cli.running import Runner

    decisions = Decisions.parse(approve or [], deny or [], reason, settle or [])
    launch = Launch.of(model, base_url, api_key_env, tools, mcp, instructions, agent, deps)
    runner = Runner(launch, store, earlier_run=run_id, as_json=as_json)
    return runner.resume(run_id, decisions, take_over=take_over)


def cancel(run_id: o.RunId, store: o.Store = None) -> int:
    """Stop a run, in whichever process it is."""
    from turnstate.cli.running import cancel_run

    return cancel_run(run_id, store)


def worker(
    agent: Annotated[str, Option(help="The Agent to run.", metavar="FILE.py:NAME")],
    deps: o.Deps = None,
    store: Annotated[
        str | None,
        Option(envvar="TURNSTATE_STORE", help="By default, the agent's own.", metavar="URL"),
    ] = None,
    address: Annotated[str | None, Option(help="Temporal's.", metavar="HOST:PORT")] = None,
    namespace: Annotated[str | None, Option(help="Temporal's.", metavar="NAME")] = None,
    task_queue: Annotated[str, Option(help="One for each agent.", metavar="NAME")] = "turnstate",
    max_runs: Annotated[int, Option(min=1, help="How many at once.")] = 100,
) -> int:
    """Drive runs for Temporal."""
    from turnstate.cli.launch import Launch
    from turnstate.cli.working import run_worker

    server = {"target_host": address, "namespace": namespace}
    return run_worker(Launch(agent=agent, deps=deps), store, server, task_queue, max_runs)


COMMANDS = (run, resume, cancel, worker)
