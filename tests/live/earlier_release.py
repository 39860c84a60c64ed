"""Leave workflows open, as an upgrade finds them. It runs on an earlier release's source.

Arguments: Temporal's address, the task queue, the model's URL and the store. A fifth names a folder
for the workflows' histories, which is how those in tests/fixtures/temporal were made.
"""

import asyncio
import json
import sys
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from turnstate import Agent, Limits, tool
from turnstate.temporal import TemporalAgent, worker
from turnstate.temporal.workflow import RunWorkflow
from turnstate.testing import call, say

NAMES = ["waiting", "timed", "approved_once", "expired_once", "not_begun"]


@tool(approval=True)
def pay(cents: int):
    return "paid"


def script(request):
    made = sum(message["role"] == "tool" for message in request.history)
    return call("pay", cents=made) if made < 2 else say("Done.")


def make(base_url, store):
    limits = Limits(lease_seconds=4)
    return Agent("ollama:scripted", base_url=base_url, tools=[pay], store=store, limits=limits)


async def waiting_call(remote, run_id, other_than=None):
    while (status := await remote.status(run_id)).is_working or status.waiting == [other_than]:
        await asyncio.sleep(0.05)
    return status.waiting[0]


async def main(address, queue, base_url, store, folder=None):
    client, agent = await Client.connect(address, identity="clerk"), make(base_url, store)

    def remote(approval_seconds=None):
        return TemporalAgent(agent, client, task_queue=queue, approval_seconds=approval_seconds)

    async def start(name, approval_seconds=None):
        run_id = await remote(approval_seconds).start("Pay twice.", run_id=f"{queue}-{name}")
        return run_id, await waiting_call(remote(), run_id)

    async with worker(client, agent, task_queue=queue):
        await start("waiting")
        await start("timed", 86_400)
        run_id, first = await start("approved_once")
        await remote().resume(run_id, approve=[first])
        await waiting_call(remote(), run_id, other_than=first)
        run_id, first = await start("expired_once", 3)
        await waiting_call(remote(), run_id, other_than=first)
    # This worker schedules the first step, and leaves it to the next.
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue=queue, workflows=[RunWorkflow], workflow_runner=runner):
        handle = remote().handle(await remote().start("Pay twice.", run_id=f"{queue}-not_begun"))
        while not (await handle.describe()).raw_description.pending_activities:
            await asyncio.sleep(0.05)
    for name in NAMES if folder else ():
        history = await remote().handle(f"{queue}-{name}").fetch_history()
        Path(folder, f"{name}.json").write_text(json.dumps(history.to_json_dict()) + "\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
