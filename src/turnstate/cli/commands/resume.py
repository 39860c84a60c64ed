"""`turnstate resume`."""

from contextlib import closing
from typing import Annotated

from typer import Option

from turnstate.cli import options as o
from turnstate.cli.decisions import Decisions
from turnstate.cli.ending import report_ending
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner


def resume(
    run_id: o.RunId,
    approve: Annotated[
        list[str] | None, Option(help="Allow a call, or `all` that wait.", metavar="CALL")
    ] = None,
    deny: Annotated[
        list[str] | None, Option(help="Refuse a call, or `all` that wait.", metavar="CALL")
    ] = None,
    reason: Annotated[str, Option(help="Why, for the model.", metavar="TEXT")] = "",
    edit: Annotated[
        list[str] | None, Option(help="Allow a call with other arguments.", metavar="CALL=JSON")
    ] = None,
    result: Annotated[
        list[str] | None, Option(help="A deferred call's result.", metavar="CALL=RESULT")
    ] = None,
    error: Annotated[
        list[str] | None, Option(help="Why a deferred call had no effect.", metavar="CALL=MESSAGE")
    ] = None,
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
    task: o.Task = None,
    text_calls: o.TextCalls = False,
    fallback: o.Fallback = None,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    """By default it uses the options that started the run."""
    decisions = Decisions.parse(
        approve or [], deny or [], reason, settle or [], result or [], error or [], edit or []
    )
    launch = Launch.of(
        *(model, base_url, api_key_env, tools, mcp, instructions),
        *(agent, deps, task, text_calls, fallback),
    )
    with closing(Runner(launch, store, earlier_run=run_id)) as runner:
        outcome = runner.resume(run_id, decisions, take_over=take_over)
    return report_ending(outcome, as_json=as_json, where=runner.where)
