"""`turnstate check`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.inputs import guards_in
from turnstate.cli.streams import counted, print_err_lines, print_out
from turnstate.errors import MachineError
from turnstate.machine.firing import Machine
from turnstate.machine.load import shipped_machines
from turnstate.run.machines import load_alone
from turnstate.support.blocking import run_blocking
from turnstate.support.escaping import harmless
from turnstate.task.policy import Policy


def check(
    files: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help="By default, the shipped machines.")
    ] = None,
    agent: Annotated[
        str | None,
        Option(help="Check its task files, or these, against its tools.", metavar="FILE.py:NAME"),
    ] = None,
    guards: o.Guards = None,
) -> int:
    """Task files that are named together may use one another's facts."""
    own_guards, status, machines = guards_in(guards), 0, dict[str, Machine]()
    for source in files or (() if agent else shipped_machines()):
        try:
            machines[source] = load_alone(source, own_guards)
        except MachineError as error:
            print_err_lines(str(error))
            status = exit_status.OTHER
    tasks = [machine for machine in machines.values() if machine.spec.is_task]
    try:
        policy = Policy(tasks) if tasks else None
        about_agent = list(_about_agent(agent, policy)) if agent and not status else []
    except MachineError as error:
        # It may only lack the facts of a file that did not load.
        print_err_lines(
            "The other task files can be checked once that is mended." if status else str(error)
        )
        machines = {source: x for source, x in machines.items() if not x.spec.is_task}
        status, about_agent = exit_status.OTHER, []
    for line in [*(line for pair in machines.items() for line in _proved(*pair)), *about_agent]:
        print_out(harmless(line))
    return status


def _proved(source: str | Path, machine: Machine) -> Iterator[str]:
    spec, business = machine.spec, machine.spec.business
    parts = [f"{len(spec.states)} states, {len(spec.rows)} rows"] if spec.states else []
    counts = {
        "fact": len(business.facts),
        "rule": len(business.rules),
        "quote": len(business.quotes),
    }
    parts += (counted(count, noun) for noun, count in counts.items() if count)
    if business.given is not None:
        parts.append(f"{counted(len(business.given['properties']), 'field')} of given")
    yield f"{source}: ok ({', '.join(parts) or 'lets alone'})"
    yield from (f"  {proved}" for proved in machine.proved)
    if confirmed := [tool for quote in business.quotes for tool in quote.tools]:
        yield f"  The user must say yes to a quote before: {', '.join(confirmed)}."
    if any(counts.values()) or business.lets or any(row.when for row in spec.rows):
        yield "  Every expression is valid, and uses only names that it can see."


def _about_agent(reference: str, policy: Policy | None) -> Iterator[str]:
    from turnstate.cli.launch import LaunchOptions
    from turnstate.governance import survey

    own, writes = run_blocking(
        partial(survey, LaunchOptions(agent=reference).build()._runtime, policy)
    )
    for task in own.tasks if own and not policy else ():
        yield from _proved(task.spec.place.file, task.machine)
    if own:
        yield "Every tool and every field that the task files name is there, where types say."
    yield f"Write tools that nothing governs: {', '.join(writes) or 'none'}."
