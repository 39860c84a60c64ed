"""The commands, and an agent's tools, at a usual size and at ten times that."""

import json
import os
import re
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import yaml

from benchmarks.contenders import print_table
from benchmarks.server import instant_model
from benchmarks.workloads import Job, lookup
from turnstate import Agent, Limits, tool
from turnstate.testing import ScriptedModel, call, say

Rows = Iterator[list[str]]

_EXAMPLES = Path(__file__).parents[1] / "examples"
_REFUNDS, _AIRLINE = _EXAMPLES / "refund_rules.yaml", _EXAMPLES / "airline" / "policy.yaml"


def _seconds(*arguments: object) -> float:
    """Return the CPU time of a command, with that of the processes which it starts."""
    command = [sys.executable, "-m", "turnstate", *map(str, arguments)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    ended = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert ended.returncode == 0, ended
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _least(*arguments: object) -> str:
    return f"{min(_seconds(*arguments) for _ in range(3)):.2f}"


@tool(effect="read")
def find_order(order_id: str) -> dict[str, Any]:
    """Look up an order."""
    return {"customer": "ann", "is_paid": True, "cents": 900}


def issue_refund(order_id: str, cents: int) -> str:
    """Pay money back."""
    return "refunded"


def _chat(path: Path, messages: int) -> list[Any]:
    """Store a chat in which each message refunds an order, and return it as the model read it."""
    script = []
    for order in map("A-{}".format, range(messages)):
        script += [call(find_order, order_id=order), call(issue_refund, order_id=order, cents=5)]
        script += [say(f"I have refunded {order}.")]
    with ScriptedModel("chat", script) as model:
        agent = model.agent(tools=[find_order, issue_refund], store=path)
        for number in range(messages):
            outcome = agent.run_sync(
                f"Refund A-{number}.", conversation="c", run_id=f"r{number}", given={"user": "ann"}
            )
    return list(outcome.history)


def _multiply(path: Path, count: int) -> None:
    """Copy the store's one conversation under other ids, until it has that many."""
    renamed = {"id", "run_id", "follows", "conversation"}
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < {count})"
    with closing(sqlite3.connect(path)) as database, database:
        for table in ("turnstate_runs", "turnstate_records", "turnstate_ledger"):
            names = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(f"{x} || '-' || i" if x in renamed else x for x in names)
            database.execute(f"{numbers} INSERT INTO {table} SELECT {values} FROM n, {table}")
        database.execute("UPDATE turnstate_runs SET started_at = started_at - rowid * 1e-6")


def _starting(folder: Path, url: str) -> Rows:
    _chat(store := folder / "small.db", 1)
    for command in (["runs"], ["show", "r0"], ["report", "r0", "-o", folder / "r0.html"]):
        yield [f"s for `{command[0]}`", _least(*command, "--store", store), ""]
    for protocol, base_url in {"responses": f"{url}/v1", "messages": url}.items():
        options = "--model", f"{protocol}:m", "--base-url", base_url, "--store", store
        yield [f"s for `run` on {protocol.title()}", _least("run", Job().prompt, *options), ""]


def _numbered_tool(number: int) -> Callable[..., str]:
    def change(order_id: str, count: int = 1, by: Literal["air", "sea"] | None = None) -> str:
        """Change an order.

        Args:
            order_id: The id of the order.
            count: How many are wanted.
        """
        return "changed"

    return tool(name=f"change_{number}")(change)


def _with_tools(url: str, count: int) -> tuple[float, float]:
    tools, job = [lookup, *map(_numbered_tool, range(1, count))], Job(turns=50)
    start = time.process_time()
    agent = Agent("messages:m", base_url=url, tools=tools, limits=Limits(turns=job.turns))
    making = time.process_time() - start
    agent.run_sync(Job().prompt)
    start = time.process_time()
    assert agent.run_sync(job.prompt).output == job.answer
    return making, (time.process_time() - start) / job.turns


def _tools(url: str) -> Rows:
    _, *sizes = [_with_tools(url, count) for count in (1, 100, 1000)]
    yield ["s to make an agent: 100 tools, 1,000", *(f"{making:.2f}" for making, _ in sizes)]
    yield ["ms for a turn of that agent", *(f"{turn * 1000:.1f}" for _, turn in sizes)]


def _departments(policy: Path, count: int, folder: Path) -> list[Path]:
    """Write copies of a policy, each about tools and facts of its own."""
    text = policy.read_text()
    spec = yaml.safe_load(text)
    tools = re.findall(r"\w+", " ".join(re.findall(r"(?:tools|from): (\[.*?\]|\w+)", text)))
    own = "|".join({spec["name"], *tools, *spec["facts"], *spec["rules"]})
    # A field may have the name of a fact.
    name = re.compile(rf"(?<![.\w])({own})\b")
    copies = [folder / f"{policy.stem}_{number}.yaml" for number in range(count)]
    for number, copy in enumerate(copies):
        copy.write_text(name.sub(rf"\1_{number}", text))
    return copies


def _proofs(folder: Path) -> Rows:
    for title, policy in {"the refund rules": _REFUNDS, "the airline's policy": _AIRLINE}.items():
        tenfold = _seconds("check", *_departments(policy, 10, folder))
        yield [f"s for `check`: {title}, ten copies", _least("check", policy), f"{tenfold:.1f}"]


def _stored(folder: Path, count: int) -> list[float]:
    """Return the times to audit a log of so many chats, to audit a store, and to erase that."""
    store, log = folder / f"{count}.db", folder / f"{count}.jsonl"
    line = json.dumps({"given": {"user": "ann"}, "messages": _chat(store, 2)})
    log.write_text(f"{line}\n" * count)
    _multiply(store, count)
    audits = [_seconds("audit", _REFUNDS, source) for source in (log, store)]
    start = time.perf_counter()
    erasing = _seconds("delete", "--older-than", 0, "--store", store)
    return [*audits, erasing, time.perf_counter() - start]


def _audits_and_erasing(folder: Path) -> Rows:
    titles = [
        "s for `audit` of a log: 1,000 chats, 10,000",
        "s for `audit` of a store with those chats",
        "s for `delete --older-than` to erase them",
        "The same in wall time",
    ]
    for title, *times in zip(titles, _stored(folder, 1000), _stored(folder, 10_000), strict=True):
        yield [title, *(f"{seconds:.1f}" for seconds in times)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name, instant_model() as url:
        folder = Path(name)
        # As after an installation, each module is compiled once.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ |= {"PYTHONPYCACHEPREFIX": f"{name}/compiled", "XDG_DATA_HOME": name}
        parts = _starting(folder, url), _tools(url), _proofs(folder), _audits_and_erasing(folder)
        rows = [row for part in parts for row in part]
    print_table("Commands", ["CPU time", "Usual", "Tenfold"], rows)
