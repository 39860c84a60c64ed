"""The `turnstate` command. Each command imports what it needs, so that `--help` is quick."""

import errno
import functools
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from turnstate.cli import exit_status, journal_commands, machine_commands, run_commands
from turnstate.cli.text import OutputLost, complain, complain_in_lines, deliver, lose_output
from turnstate.errors import MachineError, RunBusy, StoreError, TurnstateError


class _App(typer.Typer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Typer writes the help text itself."""
        try:
            return super().__call__(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            complain(f"error: {lose_output(error)}")
            sys.exit(exit_status.OTHER)


app = _App(
    help="Run an agent loop as an explicit state machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_STATUS_BY_ERROR = {
    RunBusy: exit_status.BUSY,
    StoreError: exit_status.STORE,
    OutputLost: exit_status.OTHER,
}


def _exiting(command: Callable[..., int]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_errors_as_one_line(**options: Any) -> None:
        try:
            status = command(**options)
        except TurnstateError as error:
            (complain_in_lines if isinstance(error, MachineError) else complain)(f"error: {error}")
            status = _STATUS_BY_ERROR.get(type(error), exit_status.USAGE)
        raise typer.Exit(status)

    return with_errors_as_one_line


def _print_version() -> int:
    from importlib.metadata import version

    deliver(f"turnstate {version('turnstate')}")
    return 0


def _on_version(is_asked: bool) -> None:
    if is_asked:
        _exiting(_print_version)()


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_on_version, is_eager=True),
    ] = False,
) -> None:
    pass


for _module in (run_commands, journal_commands, machine_commands):
    for _command in _module.COMMANDS:
        app.command()(_exiting(_command))
