"""`turnstate send`."""

from contextlib import closing
from typing import Annotated

from typer import Argument

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.home import existing_runs
from turnstate.cli.inputs import read_prompt
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner
from turnstate.cli.streams import complain
from turnstate.errors import Blocked, UsageError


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
    if not (agent or Launch.recall(existing_runs(store).get_sync(run_id).label)):
        raise UsageError(f"Run {run_id!r} was not started from here. Pass --agent FILE.py:NAME.")
    with closing(Runner(Launch.of_agent(agent, deps), store, earlier_run=run_id)) as runner:
        try:
            runner.send(run_id, read_prompt(text, is_needed=True) or "")
        except Blocked as block:
            complain(f"blocked: {block}")
            return exit_status.BY_STATE["blocked"]
    complain(f"The message was left with run {run_id}.")
    return 0
