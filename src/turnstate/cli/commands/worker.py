"""`turnstate worker`."""

import asyncio
import signal
from typing import Annotated, Any

from typer import Option

from turnstate.agent import Agent
from turnstate.cli import exit_status, inputs
from turnstate.cli import options as o
from turnstate.cli.launch import Launch
from turnstate.cli.streams import complain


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
    built = Launch(agent=agent, deps=deps).build()
    given = inputs.object_in(deps, "--deps") if deps else None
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
    settings: Any = {"target_host": "localhost:7233", **ClientConfig.load_client_connect_config()}
    settings |= {key: value for key, value in server.items() if value}
    try:
        client = await Client.connect(**settings)
    except RuntimeError:
        complain(
            f"error: cannot connect to Temporal at {settings['target_host']}. "
            "Start it with `temporal server start-dev`, or pass --address."
        )
        return exit_status.OTHER
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with temporal.worker(client, agent, task_queue=queue, deps=deps, max_runs=max_runs):
        complain(f"Working on the task queue {queue!r}. Ctrl-C stops.")
        await stopping.wait()
    return 0
