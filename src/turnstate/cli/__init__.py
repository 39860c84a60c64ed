"""The `turnstate` command. Each command imports what it needs, so that `--help` is quick."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from turnstate.cli import exit_status, journal_commands, machine_commands, run_commands
from turnstate.cli.text import complain, complain_in_lines
from turnstate.errors import MachineError, RunBusy, StoreError, TurnstateError

app = typer.Typer(
    help="Run an agent loop as an explicit state machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_STATUS_BY_ERROR = {RunBusy: exit_status.BUSY, StoreError: exit_status.STORE}


def _add(command: Callable[..., int]) -> None:
    @functools.wraps(command)
    def with_errors_as_one_line(**options: Any) -> None:
        try:
            status = command(**options)
        except TurnstateError as error:
            (complain_in_lines if isinstance(error, MachineError) else complain)(f"error: {error}")
            status = _STATUS_BY_ERROR.get(type(error), exit_status.USAGE)
        raise typer.Exit(status)

    app.command()(with_errors_as_one_line)


for _module in (run_commands, journal_commands, machine_commands):
    for _command in _module.COMMANDS:
        _add(_command)
