"""`turnstate console`."""

import signal
import webbrowser
from contextlib import closing, suppress
from typing import Annotated, Any

from typer import Option

from turnstate.cli import options as o
from turnstate.cli.inputs import given_in, labels_in, object_in
from turnstate.cli.launch import LaunchOptions, takes_launch_options
from turnstate.cli.runner import Runner
from turnstate.cli.stores import existing_store
from turnstate.cli.streams import print_err, print_out
from turnstate.conversation.names import checked_labels
from turnstate.errors import UsageError, needs_extra
from turnstate.tools.declare import is_async


@takes_launch_options
def console(
    port: Annotated[int, Option(min=0, max=65535, help="By default, a free one.")] = 0,
    opens: Annotated[bool, Option("--open", help="Open it in your browser.")] = False,
    labels: o.Labels = None,
    *,
    launch: LaunchOptions,
    deps_for: Annotated[
        str | None,
        Option(
            help="An async function from a conversation's id to its deps.", metavar="FILE.py:NAME"
        ),
    ] = None,
    given: o.Given = None,
    store: o.Store = None,
) -> int:
    """Without an agent it only looks. With one, you can chat, and decide on calls."""
    with needs_extra("ui", "The console"):
        from turnstate.ui.console.actions import Actions
        from turnstate.ui.console.server import serve

    actions = None
    if launch != LaunchOptions():
        options = {"labels": checked_labels(labels_in(labels)), "given": given_in(given)}
        with closing(Runner(launch, store)) as runner:
            actions = Actions(runner.agent, runner.deps, options, _function(deps_for))
    opened = (actions and actions.agent.runs.durable_store) or existing_store(store)

    def announce(address: str) -> None:
        print_out(address)
        print_err("Whoever has this address can use the console. Ctrl-C ends it.")
        if opens:
            webbrowser.open(address)

    # These end the console as Ctrl-C does, so that it hands its runs over.
    for number in (x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    with suppress(KeyboardInterrupt):
        serve(opened, actions, port, lambda run: LaunchOptions.of_run(run) is not None, announce)
    return 0


def _function(reference: str | None) -> Any:
    found: Any = object_in(reference, "--deps-for") if reference else None
    if reference and not is_async(found):
        raise UsageError(f"--deps-for takes an async function, and {reference} is not one.")
    return found
