"""The `turnstate` command. Only the command that is asked for is imported, so `--help` is quick."""

import errno
import functools
import gc
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
import typer.core

from turnstate.cli import exit_status
from turnstate.cli.streams import OutputLost, discard_stdout, print_err, print_err_lines, print_out
from turnstate.errors import MachineError, NotErased, RunBusy, RunEnded, StoreError, TurnstateError
from turnstate.support.advice import message_of

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
SUMMARIES = {
    "run": "Run an agent. Only a checked answer, or a question for you, goes to stdout.",
    "chat": "Talk with an agent in the terminal.",
    "resume": "Continue a waiting or interrupted run.",
    "send": "Leave a message with a run that has not ended.",
    "cancel": "Stop a run, in whichever process it is.",
    "worker": "Drive runs for Temporal.",
    "runs": "List runs, the newest first.",
    "conversations": "List conversations, the one with the newest message first.",
    "show": "Say what is known of a run and which tools ran, or show a conversation.",
    "console": "Look at a store in your browser, and chat with an agent there.",
    "report": "Write a run as one HTML page.",
    "delete": "Delete runs, or erase conversations, for good.",
    "diagram": "Draw a state machine, or the path that a run took through it.",
    "check": "Prove a machine's properties. A failure prints the shortest offending path.",
    "audit": "Say what task files would have blocked in past conversations.",
    "schema": "Print the JSON Schema of machine files, for editors.",
    "explain": "Say what captured responses establish, and what may happen next.",
}
_MODULES = {
    "resume": "run",
    "send": "run",
    "cancel": "run",
    "runs": "listing",
    "conversations": "listing",
    "report": "pictures",
    "diagram": "pictures",
    "schema": "check",
}
"""The module in `commands` of each command that has none of its own name."""


class _Commands(typer.core.TyperGroup):
    """Until a command is picked, a stand-in with its name and summary takes its place."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, summary in SUMMARIES.items():
            self.add_command(typer.core.TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (name := args[0]) in SUMMARIES:
            module = importlib.import_module(f"{__name__}.commands.{_MODULES.get(name, name)}")
            command = getattr(module, name)
            alone = typer.Typer(add_completion=False, rich_markup_mode=None)
            help = f"{SUMMARIES[name]}\n\n{inspect.getdoc(command) or ''}".strip()
            alone.command(name, help=help)(_with_exit_status(command))
            self.add_command(typer.main.get_command(alone))
        return super().resolve_command(ctx, args)


class _App(typer.Typer):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the app, and report a full disk even if Typer itself was writing the help."""
        # The SDKs' imports, a store's runs and a worker's streams all make many objects that stay.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            return super().__call__(*args, **kwargs)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            print_err(f"error: {discard_stdout(error)}")
            sys.exit(exit_status.OTHER)


app = _App(
    cls=_Commands,
    help="Run an agent loop as an explicit state machine.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_STATUS_BY_ERROR = {
    RunBusy: exit_status.BUSY,
    RunEnded: exit_status.ENDED,
    StoreError: exit_status.STORE,
    OutputLost: exit_status.OTHER,
    NotErased: exit_status.OTHER,
}


def _with_exit_status(command: Callable[..., int]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_errors_as_one_line(**options: Any) -> None:
        try:
            status = command(**options)
        except TurnstateError as error:
            message = f"error: {message_of(error, 'shell')}"
            (print_err_lines if isinstance(error, MachineError) else print_err)(message)
            statuses = (x for kind, x in _STATUS_BY_ERROR.items() if isinstance(error, kind))
            status = next(statuses, exit_status.USAGE)
        raise typer.Exit(status)

    return with_errors_as_one_line


def _print_version() -> int:
    from importlib.metadata import version

    print_out(f"turnstate {version('turnstate')}")
    return 0


def _on_version(is_asked: bool) -> None:
    if is_asked:
        _with_exit_status(_print_version)()


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version.", callback=_on_version, is_eager=True),
    ] = False,
) -> None:
    pass
