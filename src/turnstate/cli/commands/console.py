"""`turnstate console`."""

import signal
import webbrowser
from contextlib import closing, suppress
from typing import Annotated, Any

from typer import Option

from turnstate.cli import options as o
from turnstate.cli.home import existing_store
from turnstate.cli.inputs import given_in, labels_in, object_in
from turnstate.cli.launch import Launch
from turnstate.cli.runner import Runner
from turnstate.cli.streams import complain, deliver
from turnstate.conversation.names import checked_labels
from turnstate.errors import UsageError, needs_extra
from turnstate.tools.declare import is_async


def console(
    port: Annotated[int, Option(min=0, max=65535, help="By default, a free one.")] = 0,
    opens: Annotated[bool, Option("--open", help="Open it in your browser.")] = False,
    labels: o.Labels = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    api_key_env: o.ApiKeyEnv = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    instructions: o.Instructions = None,
    agent: o.AgentName = None,
    deps: o.Deps = None,
    deps_for: Annotated[
        str | None,
        Option(
            help="An async function from a conversation's id to its deps.", metavar="FILE.py:NAME"
        ),
    ] = None,
    task: o.Task = None,
    text_calls: o.TextCalls = False,
    fallback: o.Fallback = None,
    given: o.Given = None,
    store: o.Store = None,
) -> int:
    """Without an agent it only looks. With one, you can chat, and decide on calls."""
    with needs_extra("ui", "The console"):
        from turnstate.ui.console.desk import Desk
        from turnstate.ui.console.serving import serve

    launch = Launch.of(
        *(model, base_url, api_key_env, tools, mcp, instructions),
        *(agent, deps, task, text_calls, fallback),
    )
    desk = None
    if launch != Launch():
        options = {"labels": checked_labels(labels_in(labels)), "given": given_in(given)}
        with closing(Runner(launch, store)) as runner:
            desk = Desk(runner.agent, runner.deps, options, _function(deps_for))
    opened = (desk and desk.agent.runs.durable_store) or existing_store(store)

    def announce(address: str) -> None:
        deliver(address)
        complain("Whoever has this address can use the console. Ctrl-C ends it.")
        if opens:
            webbrowser.open(address)

    # These end the console as Ctrl-C does, and so leave none of its runs interrupted.
    for number in (x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    with suppress(KeyboardInterrupt):
        serve(opened, desk, port, lambda label: Launch.recall(label) is not None, announce)
    return 0


def _function(reference: str | None) -> Any:
    found: Any = object_in(reference, "--deps-for") if reference else None
    if reference and not is_async(found):
        raise UsageError(f"--deps-for takes an async function, and {reference} is not one.")
    return found
