"""How long the console's pages take over a SQLite store of 100,000 runs."""

import asyncio
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import httpx2

from benchmarks.contenders import print_table
from examples.orders import QUESTION, find_order
from turnstate.store.locate import open_store
from turnstate.testing import ScriptedModel, call, say
from turnstate.ui.console.pages import Pages
from turnstate.ui.console.server import console

RUNS = 100_000
_PAGES = {
    "Inbox": "",
    "Runs": "runs",
    "Runs, a page half way down": f"runs?before={RUNS // 2}:x",
    "Runs, in a state that none has": "runs?state=failed",
    "Runs, by a label": "runs?label=user%3Du-7",
    "Conversations": "conversations",
    "Conversations, in a state that none has": "conversations?state=failed",
    "One run": "run?id=r-777",
    "One conversation": "chat?id=c-777",
}


def _fill(path: Path) -> None:
    """With copies of one real run, each in a conversation of its own."""
    with ScriptedModel("ollama", [call(find_order, order_id="A-1042"), say("Shipped.")]) as model:
        model.agent(tools=[find_order], store=path).run_sync(QUESTION, conversation="c", run_id="r")
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            f"""
            CREATE TEMP TABLE numbers AS WITH RECURSIVE up (n) AS
                (SELECT 1 UNION ALL SELECT n + 1 FROM up WHERE n < {RUNS - 1}) SELECT n FROM up;
            INSERT INTO turnstate_runs (id, model, prompt, started_at, updated_at, state, kind,
                length, conversation, place, labels, owned_until)
            SELECT 'r-' || n, model, prompt, n, n, state, kind, length, 'c-' || n, 1,
                char(10) || 'user' || char(9) || 'u-' || (n % 1000) || char(10), 0
            FROM numbers, turnstate_runs WHERE id = 'r';
            INSERT INTO turnstate_labels
            SELECT 'c-' || n, 'user', 'u-' || (n % 1000), n, FALSE FROM numbers;
            INSERT INTO turnstate_records SELECT 'r-' || n, position, records
            FROM numbers, turnstate_records WHERE run_id = 'r';
            """
        )


async def _measure(path: Path) -> list[list[str]]:
    store = open_store(path)
    app = console(Pages(store, None, lambda _: False), None, "token")
    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(
        transport=transport, base_url="http://localhost/token/"
    ) as client:

        async def milliseconds(page: str) -> float:
            start = time.process_time()
            (await client.get(page)).raise_for_status()
            return (time.process_time() - start) * 1000

        rows = [
            [name, f"{median([await milliseconds(page) for _ in range(5)]):,.0f}"]
            for name, page in _PAGES.items()
        ]
        rows.append(["Machines, the first time", f"{await milliseconds('machines'):,.0f}"])
    await store.delete("r-777", force=False)
    start = time.process_time()
    await store.count_steps()
    seconds = time.process_time() - start
    return [*rows, ["Its next count, after a change", f"{seconds * 1000:.0f}"]]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _fill(path := Path(folder) / "runs.db")
        print_table(
            f"The console, with {RUNS:,} runs", ["Page", "CPU ms"], asyncio.run(_measure(path))
        )
