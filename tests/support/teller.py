"""An agent in a process of its own, which pays into a ledger file and can be made to die."""

import multiprocessing
import signal
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from turnstate import Agent, Applied, Context, Limits, NotApplied, RunBusy, receipt, tool
from turnstate.store.database import Database
from turnstate.store.statements import runs
from turnstate.testing import call, say

# Children are forked from a clean process that has the slow imports behind it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["tests.support.teller", "turnstate.transport.client", "psycopg_pool"]
)


def script(request):
    steps = [call("look"), call("pay", cents=5), say("Paid.")]
    return steps[len(request.results)]


@dataclass
class Teller:
    base_url: str
    store: str
    ledger: Path
    reconciles: bool = False
    approval: bool = False
    lease_seconds: float = 10
    signal_at: int | str | None = None
    signal_number: int = signal.SIGKILL

    def rows(self, run_id):
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        return lines.count(run_id)

    def reach(self, *names):
        if self.signal_at in names:
            signal.raise_signal(self.signal_number)

    def agent(self):
        @tool(effect="read")
        def look():
            return "owed"

        def find(ctx: Context[None]):
            # Right in these tests alone, where an earlier owner is known to be dead.
            return Applied("paid") if self.rows(ctx.run_id) else NotApplied()

        @tool(reconcile=find if self.reconciles else None, approval=self.approval)
        def pay(ctx: Context[None], cents: int):
            self.reach("before paying")
            with self.ledger.open("a") as ledger:
                ledger.write(f"{ctx.run_id}\n")
            self.reach("after paying")
            return "paid"

        return Agent(
            "ollama:scripted",
            base_url=self.base_url,
            tools=[look, pay],
            done_when=[receipt(pay)],
            store=self.store,
            limits=Limits(lease_seconds=self.lease_seconds, backoff_seconds=0),
        )

    def run(self, *run_ids, barrier=None, approve=None):
        """The child's work. Points 2n and 2n + 1 lie before and after its nth journal write."""
        points, plain = count(), Database.run

        def counted(database, work, *arguments, **options):
            is_write = work in (runs.create, runs.append)
            self.reach(*[next(points)] if is_write else [])
            result = plain(database, work, *arguments, **options)
            self.reach(*[next(points)] if is_write else [])
            return result

        Database.run = counted
        agent = self.agent()
        if barrier:
            barrier.wait()
        try:
            for run_id in run_ids:
                if approve:
                    assert agent.resume_sync(run_id, approve=approve).ok
                else:
                    assert self.work(agent, run_id).ok
        except RunBusy:
            raise SystemExit(3) from None

    def work(self, agent, run_id):
        return agent.run_sync("Pay.", run_id=run_id)

    def spawn(self, *run_ids, **options):
        process = PROCESSES.Process(target=self.run, args=run_ids, kwargs=options, daemon=True)
        process.start()
        return process

    def take_over(self, run_id):
        agent, deadline = self.agent(), time.monotonic() + 60
        while True:
            try:
                return self.work(agent, run_id)
            except RunBusy:
                assert time.monotonic() < deadline
                time.sleep(0.05)


def exit_code(process):
    process.join(60)
    return process.exitcode
