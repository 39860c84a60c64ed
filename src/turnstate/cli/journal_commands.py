"""The commands that read or tidy a store."""

from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o

States = Annotated[
    list[str] | None, Option("--state", help="Only runs in this state.", metavar="STATE")
]


def runs(
    states: States = None,
    agent: Annotated[str | None, Option(help="Only this agent's runs.", metavar="NAME")] = None,
    limit: Annotated[int, Option(min=0, help="How many; 0 for all.")] = 20,
    store: o.Store = None,
    as_json: o.AsJson = False,
) -> int:
    """List runs, the newest first."""
    from turnstate.cli.listing import list_runs

    return list_runs(store, states or [], agent, limit or None, as_json=as_json)


def show(run_id: o.RunId, store: o.Store = None, as_json: o.AsJson = False) -> int:
    """Say what is known of a run, what is not, and which tools ran."""
    from turnstate.cli.showing import show_run

    return show_run(store, run_id, as_json=as_json)


def report(
    run_id: o.RunId,
    output: o.Output = None,
    machine: o.Machine = None,
    guards: o.Guards = None,
    store: o.Store = None,
) -> int:
    """Write a run as one HTML page."""
    from turnstate.cli.drawing import write_report

    return write_report(run_id, output, machine, guards, store)


def delete(
    run_ids: Annotated[list[str] | None, Argument(metavar="[RUN]...")] = None,
    older_than: Annotated[
        float | None, Option(min=0, help="Ended runs that are this old.", metavar="DAYS")
    ] = None,
    force: Annotated[bool, Option("--force", help="Also runs that have not ended.")] = False,
    store: o.Store = None,
) -> int:
    """Delete runs for good."""
    from turnstate.cli.listing import delete_runs

    return delete_runs(store, run_ids or [], older_than, force=force)


COMMANDS = (runs, show, report, delete)
