"""`turnstate diagram` and `report`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o
from turnstate.cli.inputs import guards_in
from turnstate.cli.progress_bar import progress_bar
from turnstate.cli.stores import existing_runs, stored_run
from turnstate.cli.streams import print_err, writing_to_stdout
from turnstate.errors import UsageError
from turnstate.outcome import diagrams
from turnstate.outcome.graphs import Drawable
from turnstate.run.machines import load_alone

BY_SUFFIX = {".dot": "dot", ".gv": "dot", ".svg": "svg", ".png": "png", ".json": "json"}


def diagram(
    name: Annotated[
        str | None,
        Argument(help="responses, messages, chat, ollama, loop, call, line, or a YAML file."),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            help="By default, as the output file ends, or mermaid.",
            metavar="mermaid|dot|svg|png|json",
        ),
    ] = None,
    run: Annotated[
        str | None,
        Option(
            help="Number this run's path. NAME may then be left out, or be `task` or `task:NAME`.",
            metavar="RUN",
        ),
    ] = None,
    group: Annotated[
        str | None,
        Option(
            help="Draw one group of states in full. `main` has the states in no group.",
            metavar="GROUP",
        ),
    ] = None,
    detail: Annotated[
        bool, Option("--detail", help="Draw every state, and every row with its guards.")
    ] = False,
    counts: Annotated[
        bool, Option("--counts", help="Show how often the store's runs took each edge.")
    ] = False,
    output: o.Output = None,
    guards: o.Guards = None,
    store: o.Store = None,
) -> int:
    format = format or BY_SUFFIX.get(output.suffix.lower() if output else "", "mermaid")
    if format == "png" and not output and sys.stdout.isatty():
        raise UsageError("A PNG is no text. Write it to a file with -o.")
    outcome = None if run is None else stored_run(store, run)
    machine = _machine_to_draw(name, guards)
    steps = None
    if counts:
        with progress_bar():
            steps = existing_runs(store).count_steps_sync()
    drawn = diagrams.diagram(machine, format, run=outcome, group=group, detail=detail, counts=steps)
    data = drawn.encode() if isinstance(drawn, str) else drawn
    if output is None:
        with writing_to_stdout() as stdout:
            stdout.write(data)
    else:
        with writing_to(output):
            output.write_bytes(data)
    return 0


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
    # A diagram needs neither the templates nor an agent.
    from turnstate import reporting
    from turnstate.cli.launch import LaunchOptions

    if not output and sys.stdout.isatty():
        raise UsageError("Name the page's file, as in -o run.html.")
    run, drawn = stored_run(store, run_id), _machine_to_draw(machine, guards)
    given = LaunchOptions(agent=agent, deps=deps).with_absolute_paths()
    agent = given.agent or ("" if LaunchOptions.of_run(run) else None)
    if output is None:
        page = reporting.report(run, drawn, agent=agent, deps=given.deps).encode()
        with writing_to_stdout() as stdout:
            reporting.write_privately(stdout, page)
    else:
        with writing_to(output):
            reporting.write_report(run, output, drawn, agent=agent, deps=given.deps)
    return 0


def _machine_to_draw(name: str | Path | None, guards: Path | None) -> Drawable:
    return load_alone(name, guards_in(guards)) if name and guards else name


@contextmanager
def writing_to(output: Path) -> Iterator[None]:
    if output.suffix.lower() in (".yaml", ".yml", ".db", ".py"):
        raise UsageError(f"{output} looks like an input. Choose another file to write to.")
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from None
    print_err(f"Wrote {output}.")
