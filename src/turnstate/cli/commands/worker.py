"""`turnstate worker`."""

import asyncio
import signal
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from turnstate.agent import Agent
from turnstate.cli import exit_status
from turnstate.cli import options as o
from turnstate.cli.launch import LaunchOptions
from turnstate.cli.streams import print_err

_CREDENTIALS = ("api_key", "rpc_metadata")
# The last is Ctrl-Break, which only Windows has.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGBREAK")


def worker(
    agent: Annotated[str, Option(help="The Agent to run.", metavar="FILE.py:NAME")],
    deps: o.Deps = None,
    store: Annotated[
        str | None,
        Option(envvar="TURNSTATE_STORE", help="By default, the agent's own.", metavar="URL"),
    ] = None,
    address: Annotated[
        str | None, Option(help="The Temporal server's address.", metavar="HOST:PORT")
    ] = None,
    namespace: Annotated[str | None, Option(help="The Temporal namespace.", metavar="NAME")] = None,
    task_queue: Annotated[str, Option(help="One for each agent.", metavar="NAME")] = "turnstate",
    max_runs: Annotated[int, Option(min=1, help="How many at once.")] = 100,
) -> int:
    server = {"target_host": address, "namespace": namespace}
    launch = LaunchOptions(agent=agent, deps=deps)
    built, given = launch.build(), launch.load_deps()
    built = built.with_store(store) if store else built
    return asyncio.run(_serve(built, given, server, task_queue, max_runs))


async def _serve(
    agent: Agent[Any], deps: Any, server: dict[str, str | None], queue: str, max_runs: int
) -> int:
    from turnstate import temporal  # isort: skip (it names the extra if the rest is missing)
    from temporalio.client import Client
    from temporalio.envconfig import ClientConfig

    await agent.runs.find(limit=1)  # A wrong store is better found now than by each run.
    # TLS and API keys come from Temporal's own environment variables and profiles.
    settings = _with_options(ClientConfig.load_client_connect_config(), server)
    try:
        client = await Client.connect(**settings)
    except RuntimeError:
        print_err(
            f"error: cannot connect to Temporal at {settings['target_host']}. "
            "Start it with `temporal server start-dev`, or pass --address."
        )
        return exit_status.OTHER
    stopping = _event_for_signals()
    async with temporal.worker(client, agent, task_queue=queue, deps=deps, max_runs=max_runs):
        print_err(f"Working on the task queue {queue!r}. Ctrl-C stops.")
        await stopping.wait()
    return 0


def _with_options(profile: Mapping[str, Any], options: dict[str, str | None]) -> dict[str, Any]:
    """Lay the options over Temporal's settings. A key for one address does not go to another."""
    given = {key: value for key, value in options.items() if value}
    settings = {"target_host": "localhost:7233", **profile, **given}
    is_elsewhere = profile.get("target_host") not in (None, settings["target_host"])
    if is_elsewhere and any(key in profile for key in _CREDENTIALS):
        print_err(f"Temporal's key and headers are for {profile['target_host']}, and are not sent.")
        return {key: value for key, value in settings.items() if key not in _CREDENTIALS}
    return settings


def _event_for_signals() -> asyncio.Event:
    """Return an event that is set by a signal to stop. Windows lacks `add_signal_handler`."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (x for x in signal.Signals if x.name in _STOP_SIGNALS):
        try:
            loop.add_signal_handler(number, stopping.set)
        except NotImplementedError:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
    return stopping
