"""What a message costs a worker that has not seen its long chat, and its trips to PostgreSQL."""

import asyncio
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from benchmarks.contenders import print_table
from benchmarks.server import instant_model
from benchmarks.waiting import counting
from benchmarks.workloads import MESSAGE, MESSAGE_TEXT, lookup
from devtools.local_postgres import local_postgres
from turnstate import Agent, Limits, Model, summarise, tool
from turnstate.testing import ScriptedModel, say

_MESSAGES, _SHORT, _SAMPLE = 1500, 50, 11
_RULES = """
name: desk
rules:
  small: {tools: [lookup], require: "args.size < 100000"}
"""
_FACTS = f"""{_RULES}
facts:
  found: {{from: lookup, key: args.number, value: size(result)}}
"""


def _chat(
    url: str, summary_url: str, store: str, name: str, count: int, task: Path | None = None
) -> list[float]:
    """Return the CPU ms of each message, after one in a short chat, which pays for imports."""
    agent = Agent(
        "chat:m",
        base_url=f"{url}/v1",
        tools=[tool(effect="read")(lookup)],
        store=store,
        task=task,
        compact=summarise(Model("chat:scripted", base_url=summary_url)),
        limits=Limits(context_tokens=20_000),
    )

    async def chat() -> list[float]:
        await agent.run(MESSAGE_TEXT, conversation="short")
        times = []
        for _ in range(count):
            began = time.process_time()
            outcome = await agent.run(MESSAGE_TEXT, conversation=name)
            times.append(1000 * (time.process_time() - began))
            assert outcome.reply == MESSAGE.answer, outcome.explanation
        return times

    return asyncio.run(chat())


async def _round_trips(url: str, store: str) -> int:
    trips = [0]
    async with counting(store, trips) as relayed:
        write = tool(effect="write")(lookup)
        agent = Agent("chat:m", base_url=f"{url}/v1", tools=[write], store=relayed)
        for _ in range(3):
            trips[0] = 0
            assert (await agent.run(MESSAGE_TEXT, conversation="chat-7")).receipts
    return trips[0]


def main() -> None:
    with (
        instant_model() as url,
        ScriptedModel("chat", lambda _: say("A summary.")) as summariser,
        tempfile.TemporaryDirectory() as folder,
        local_postgres() as postgres,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        chat = _chat, url, summariser.base_url, str(Path(folder, "runs.db"))
        warm = median(pool.submit(*chat, "chat-7", _MESSAGES).result()[-_SAMPLE:])
        summaries = len(summariser.requests)
        pool.submit(*chat, "short", _SHORT).result()
        cold = median(pool.submit(*chat, "chat-7", 1).result()[0] for _ in range(5))

        def cold_with(policy: str) -> float:
            (task := Path(folder, "task.yaml")).write_text(policy)
            pool.submit(*chat, "chat-7", 1, task).result()
            return median(pool.submit(*chat, "chat-7", 1, task).result()[0] for _ in range(5))

        with_rules, with_facts = cold_with(_RULES), cold_with(_FACTS)
        trips = asyncio.run(_round_trips(url, postgres.new_database()))
    rows = [
        [f"CPU ms for message 1,500, after {summaries} summaries", f"{warm:.1f}"],
        ["The same in a worker that has not seen the chat", f"{cold:.0f}"],
        ["The same with a task file of rules", f"{with_rules:.0f}"],
        ["The same with a fact that every message adds to", f"{with_facts:.0f}"],
        ["Round trips to PostgreSQL for a message with one write", str(trips)],
    ]
    print_table("Workers", ["Measure", "Figure"], rows)
