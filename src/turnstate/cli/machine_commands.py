"""The commands about machines."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o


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
            help="Number this run's path. NAME may then be left out, or be `task`.", metavar="RUN"
        ),
    ] = None,
    output: o.Output = None,
    guards: o.Guards = None,
    store: o.Store = None,
) -> int:
    """Draw a machine from the rows that run."""
    from turnstate.cli.drawing import draw

    return draw(name, format, run, output, guards, store)


def check(
    files: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help="By default, the shipped machines.")
    ] = None,
    guards: o.Guards = None,
) -> int:
    """Prove a machine's properties. A failure prints the shortest offending path."""
    from turnstate.cli.checking import check_files

    return check_files(files or [], guards)


def schema() -> int:
    """Print the JSON Schema of machine files, for editors."""
    from turnstate.cli.text import deliver
    from turnstate.machine.load import SCHEMA

    deliver(SCHEMA.read_text(encoding="utf-8").rstrip())
    return 0


def explain(
    files: Annotated[
        list[Path], Argument(help="Response bodies: SSE, NDJSON or JSON. - is stdin.")
    ],
    protocol: Annotated[str | None, Option(help="responses, messages, chat or ollama.")] = None,
    machine: o.Machine = None,
    guards: o.Guards = None,
    as_json: o.AsJson = False,
) -> int:
    """Say what captured responses establish, and what may happen next."""
    from turnstate.cli.explaining import explain_files

    return explain_files(protocol, machine, guards, files, as_json=as_json)


COMMANDS = (diagram, check, schema, explain)
