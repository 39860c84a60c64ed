"""What large tables, long conversations and large results cost. The model is a mock transport."""

import gc
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import httpx2

from benchmarks.contenders import print_table
from turnstate import Agent, Model, tool
from turnstate.testing import call, say
from turnstate.testing.wire import WIRES, Turn

_ROW_BYTES = 52
_POLICY = """
name: shop
lasts: conversation
per: order
initial: unseen
tools: [look_up]
states:
  unseen: {accepting: true}
  seen: {accepting: true, tools: [refund]}
transitions:
  - {source: unseen, trigger: look_up, dest: seen}
facts:
  lines: {from: look_up, each: result, key: args.order + '/' + string(item.id)}
rules:
  cheap: {tools: [refund], require: "lines[args.order + '/0'].price < 50"}
"""


def _agent(folder: str, rows: int, *, has_policy: bool = True) -> Agent[str]:
    """For each message, its model looks a new order up, which has that many rows."""
    numbers, wire = count(1), WIRES["ollama"]
    result = [{"id": x, "name": "x" * 16, "price": 1.5} for x in range(rows)]

    def respond(request: httpx2.Request) -> httpx2.Response:
        if request.url.path != wire.path:
            return httpx2.Response(404)
        step = call("look_up", order=f"A{n}") if (n := next(numbers)) % 2 else say("Done.")
        content = b"".join(wire.render(step, Turn(n, n, 10)).frames)
        return httpx2.Response(200, headers={"content-type": wire.content_type}, content=content)

    @tool(effect="read")
    async def look_up(order: str) -> Any:
        return result

    def refund(order: str) -> None: ...

    (task := Path(folder, "shop.yaml")).write_text(_POLICY, encoding="utf-8")
    client = httpx2.AsyncClient(
        transport=httpx2.MockTransport(respond), base_url="http://127.0.0.1"
    )
    return Agent(
        Model("ollama:mock", client=client),
        tools=[look_up, refund],
        task=task if has_policy else None,
        store=Path(folder, f"{rows}.db"),
    )


def _peak_megabytes() -> int:
    gc.collect()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def _seconds_for_rows(folder: str, rows: int) -> str:
    _agent(folder, 1).run_sync("Go.")
    agent, start = _agent(folder, rows), time.process_time()
    assert agent.run_sync("Go.").ok
    return f"{time.process_time() - start:.2f}"


def _megabytes_for_messages(folder: str, messages: int) -> str:
    (agent := _agent(folder, 1)).run_sync("Go.")
    before = _peak_megabytes()
    for _ in range(messages):
        outcome = agent.run_sync("Go.", conversation="c")
    assert len(outcome.task_states["shop"]) == messages
    return str(_peak_megabytes() - before)


def _megabytes_for_result(folder: str, megabytes: int) -> str:
    _agent(folder, 1, has_policy=False).run_sync("Go.")
    agent = _agent(folder, megabytes * 10**6 // _ROW_BYTES, has_policy=False)
    before = _peak_megabytes()
    assert agent.run_sync("Go.").ok
    return str(_peak_megabytes() - before)


def _in_new_process(measure: Callable[[str, int], str], size: int) -> str:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, tempfile.TemporaryDirectory() as at:
        return pool.submit(measure, at, size).result()


def main() -> None:
    measures = [
        ("CPU s for a fact with `each`: 10,000 rows, 100,000", _seconds_for_rows, (10**4, 10**5)),
        ("MB for a conversation: 1,000 messages, 5,000", _megabytes_for_messages, (1000, 5000)),
        ("MB for a structured result: 7 MB, 50 MB", _megabytes_for_result, (7, 50)),
    ]
    rows = [
        [title, ", ".join(_in_new_process(measure, size) for size in sizes)]
        for title, measure, sizes in measures
    ]
    print_table("Ledger", ["Measure", "Figures"], rows)
