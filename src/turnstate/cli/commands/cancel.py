"""`turnstate cancel`."""

from turnstate.agent import Agent
from turnstate.cli import options as o
from turnstate.cli.home import default_store, existing_runs
from turnstate.cli.launch import Launch
from turnstate.cli.streams import complain


def cancel(run_id: o.RunId, store: o.Store = None) -> int:
    earlier = existing_runs(store).get_sync(run_id)
    # Cancelling runs no tool, but a background job is stopped on the server that has it.
    launch = Launch.recall(earlier.label)
    needs_server = launch and earlier.model.startswith("responses:")
    agent = launch.build() if launch and needs_server else Agent(earlier.model)
    outcome = agent.with_store(store or default_store()).cancel_sync(run_id)
    complain(f"{outcome.state}: {outcome.explanation}")
    return 0
