"""The commands that need no run."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from turnstate.cli import options as o


class DiagramFormat(StrEnum):
    MERMAID = "mermaid"
    DOT = "dot"


def diagram(
    name: Annotated[
        str, Argument(help="responses, messages, chat, ollama, loop, call, or a YAML file.")
    ],
    format: Annotated[DiagramFormat, Option(help="What to print.")] = DiagramFormat.MERMAID,
) -> int:
    """Draw a machine from the rows that run."""
    from turnstate.run import machines

    sys.stdout.write(machines.diagram(name, format.value))
    return 0


def explain(
    files: Annotated[
        list[Path], Argument(help="Response bodies: SSE, NDJSON or JSON. - is stdin.")
    ],
    protocol: Annotated[str, Option(help="responses, messages, chat or ollama.")],
    as_json: o.AsJson = False,
) -> int:
    """Say what captured responses establish, and what may happen next."""
    from turnstate.cli.explaining import explain_files

    return explain_files(protocol, files, as_json=as_json)


COMMANDS = (diagram, explain)
