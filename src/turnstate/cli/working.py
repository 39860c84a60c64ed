"""`turnstate worker`."""

import asyncio
import signal
from typing import Any

from turnstate.agent import Agent
from turnstate.cli import exit_status, loading
from turnstate.cli.launch import Launch
from turnstate.cli.text import complain


def run_worker(
    launch: Launch, store: str | None, server: dict[str, str | None], queue: str, max_runs: int
) -> int:
    agent = launch.build()
    deps = loading.object_in(launch.deps, "--deps") if launch.deps else None
    agent = agent.with_store(store) if store else agent
    return asyncio.run(_serve(agent, deps, server, queue, max_runs))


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
