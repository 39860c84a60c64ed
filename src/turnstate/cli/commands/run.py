"""The commands that act on one run: `run`, `resume`, `send` and `cancel`."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from turnstate.agent import Agent
from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.decisions import parse_decisions
from turnstate.cli.display import report_ending
from turnstate.cli.inputs import given_in, labels_in, read_prompt
from turnstate.cli.launch import LaunchOptions, takes_launch_options
from turnstate.cli.runner import Runner
from turnstate.cli.stores import default_store, stored_run
from turnstate.cli.streams import print_err
from turnstate.errors import Blocked, UsageError
from turnstate.journal.records import IfBusy
from turnstate.outcome.outcome import explanation_of


@takes_launch_options
def run(
    prompt: Annotated[
        str | None, Argument(help="The task. Leave it out, or write -, to read stdin.")
    ] = None,
    *,
    launch: LaunchOptions,
    given: o.Given = None,
    by: o.By = None,
    store: o.Store = None,
    run_id: Annotated[str | None, Option(help="A name for this run.", metavar="ID")] = None,
    after: Annotated[str | None, Option(help="Go on from this run.", metavar="RUN")] = None,
    conversation: o.Conversation = None,
    labels: o.Labels = None,
    if_busy: Annotated[
        IfBusy, Option(help="What to do while an earlier message is being dealt with.")
    ] = "wait",
    as_json: o.AsJson = False,
) -> int:
    with closing(Runner(launch, store, earlier_run=after, conversation=conversation)) as runner:
        outcome = runner.start(
            read_prompt(prompt, is_needed=after is None),
            run_id,
            after=after,
            conversation=conversation,
            labels=labels_in(labels),
            if_busy=if_busy,
            given=given_in(given),
            by=by,
        )
    return report_ending(outcome, as_json=as_json, where=runner.where)


@takes_launch_options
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
    by: o.By = None,
    role: Annotated[
        str | None, Option("--role", help="As what. `user` answers a confirmation.", metavar="ROLE")
    ] = None,
    take_over: Annotated[
        bool, Option("--take-over", help="Even if an agent of another name began it.")
    ] = False,
    *,
    launch: LaunchOptions,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    """By default it uses the options that started the run."""
    decisions = parse_decisions(
        approve or [], deny or [], reason, settle=settle, result=result, error=error, edit=edit
    )
    decisions.by, decisions.role = by, role
    with closing(Runner(launch, store, earlier_run=run_id)) as runner:
        outcome = runner.resume(run_id, decisions, take_over=take_over)
    return report_ending(outcome, as_json=as_json, where=runner.where)


def send(
    run_id: o.RunId,
    text: Annotated[
        str | None, Argument(help="The message. Leave it out, or write -, to read stdin.")
    ] = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    store: o.Store = None,
) -> int:
    """The model gets it with its next request. For a run that has ended, the status is 5."""
    if not (agent or LaunchOptions.of_run(stored_run(store, run_id))):
        raise UsageError(f"Run {run_id!r} was not started from here. Pass --agent FILE.py:NAME.")
    launch = LaunchOptions(agent=agent, deps=deps).with_absolute_paths()
    with closing(Runner(launch, store, earlier_run=run_id)) as runner:
        try:
            message = read_prompt(text, is_needed=True) or ""
            runner.agent.send_sync(run_id, message, deps=runner.deps)
        except Blocked as block:
            print_err(f"blocked: {block}")
            return exit_status.BY_STATE["blocked"]
    print_err(f"The message was left with run {run_id}.")
    return 0


def cancel(run_id: o.RunId, store: o.Store = None) -> int:
    earlier = stored_run(store, run_id)
    # Cancelling runs no tool, but a background job is stopped on the server that has it.
    launch = LaunchOptions.of_run(earlier)
    needs_server = launch and earlier.model.startswith("responses:")
    agent = launch.build() if launch and needs_server else Agent(earlier.model)
    outcome = agent.with_store(store or default_store()).cancel_sync(run_id)
    print_err(f"{outcome.state}: {explanation_of(outcome, 'shell')}")
    return 0
