"""`turnstate diagram`."""

import sys
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o
from turnstate.cli.home import existing_runs
from turnstate.cli.pictures import machine_to_draw, writing_to
from turnstate.cli.streams import writing_to_stdout
from turnstate.errors import UsageError
from turnstate.outcome import diagrams

_BY_SUFFIX = {".dot": "dot", ".gv": "dot", ".svg": "svg", ".png": "png", ".json": "json"}


def diagram(
    name: Annotated[
        str | None,
        Argument(help="responses, messages, chat, ollama, loop, call, or a YAML file."),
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
    detail: Annotated[bool, Option("--detail", help="Label edges with their guards too.")] = False,
    counts: Annotated[
        bool, Option("--counts", help="Show how often the store's runs took each edge.")
    ] = False,
    output: o.Output = None,
    guards: o.Guards = None,
    store: o.Store = None,
) -> int:
    format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "mermaid")
    if format == "png" and not output and sys.stdout.isatty():
        raise UsageError("A PNG is no text. Write it to a file with -o.")
    outcome = None if run is None else existing_runs(store).get_sync(run)
    machine = machine_to_draw(name, guards)
    steps = existing_runs(store).count_steps_sync() if counts else None
    drawn = diagrams.diagram(machine, format, run=outcome, detail=detail, counts=steps)
    data = drawn.encode() if isinstance(drawn, str) else drawn
    if output is None:
        with writing_to_stdout() as stdout:
            stdout.write(data)
    else:
        with writing_to(output):
            output.write_bytes(data)
    return 0
