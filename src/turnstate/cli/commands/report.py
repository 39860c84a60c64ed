"""`turnstate report`."""

import sys

from turnstate.cli import options as o
from turnstate.cli.home import existing_runs
from turnstate.cli.launch import Launch
from turnstate.cli.pictures import machine_to_draw, writing_to
from turnstate.cli.streams import writing_to_stdout
from turnstate.errors import UsageError
from turnstate.observe import report as reports


def report(
    run_id: o.RunId,
    output: o.Output = None,
    machine: o.Machine = None,
    guards: o.Guards = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    store: o.Store = None,
) -> int:
    """--agent and --deps are not loaded. They only complete the commands on the page."""
    if not output and sys.stdout.isatty():
        raise UsageError("Name the page's file, as in -o run.html.")
    run, drawn = existing_runs(store).get_sync(run_id), machine_to_draw(machine, guards)
    given = Launch.of_agent(agent, deps)
    agent = given.agent or ("" if Launch.recall(run.label) else None)
    if output is None:
        page = reports.report(run, drawn, agent=agent, deps=given.deps).encode()
        with writing_to_stdout() as stdout:
            reports.write_privately(stdout, page)
    else:
        with writing_to(output):
            reports.write_report(run, output, drawn, agent=agent, deps=given.deps)
    return 0
