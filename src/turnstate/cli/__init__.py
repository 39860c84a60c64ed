"""The `turnstate` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from turnstate.cli.exit_status import USAGE
from turnstate.cli.text import complain
from turnstate.errors import TurnstateError

app = typer.Typer(
    help="Run an agent loop as an explicit state machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class DiagramFormat(StrEnum):
    MERMAID = "mermaid"
    DOT = "dot"


@contextmanager
def _errors_as_one_line() -> Iterator[None]:
    try:
        yield
    except TurnstateError as error:
        complain(f"error: {error}")
        raise typer.Exit(USAGE) from None


@app.command()
def run(
    prompt: Annotated[
        str | None, typer.Argument(help="The task. Leave it out, or write -, to read stdin.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="As in ollama:qwen3:8b.", metavar="PROTOCOL:NAME"),
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(help="As that protocol's SDK takes it.", metavar="URL")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(help="The variable that holds the key.", metavar="NAME")
    ] = None,
    tools: Annotated[
        list[Path] | None, typer.Option(help="A Python file of tools.", metavar="FILE.py")
    ] = None,
    instructions: Annotated[str, typer.Option(help="The system prompt.", metavar="TEXT")] = "",
    agent: Annotated[
        str | None,
        typer.Option(help="Your own Agent, in place of the options above.", metavar="FILE.py:NAME"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole outcome.")] = False,
) -> None:
    """Run an agent. The answer goes to stdout, and only when the run is completed."""
    from turnstate.cli.loading import AgentOptions, read_prompt
    from turnstate.cli.running import run_agent

    with _errors_as_one_line():
        built = AgentOptions(model, base_url, api_key_env, tools or [], instructions, agent).build()
        raise typer.Exit(run_agent(built, read_prompt(prompt), as_json=as_json))


@app.command()
def diagram(
    name: Annotated[
        str, typer.Argument(help="responses, messages, chat, ollama, loop, call, or a YAML file.")
    ],
    format: Annotated[DiagramFormat, typer.Option(help="What to print.")] = DiagramFormat.MERMAID,
) -> None:
    """Draw a machine from the rows that run."""
    from turnstate.run import machines

    with _errors_as_one_line():
        sys.stdout.write(machines.diagram(name, format.value))


@app.command()
def explain(
    files: Annotated[
        list[Path], typer.Argument(help="Response bodies: SSE, NDJSON or JSON. - is stdin.")
    ],
    protocol: Annotated[str, typer.Option(help="responses, messages, chat or ollama.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per file.")] = False,
) -> None:
    """Say what captured responses establish, and what may happen next."""
    from turnstate.cli.explaining import explain_files

    with _errors_as_one_line():
        raise typer.Exit(explain_files(protocol, files, as_json=as_json))
