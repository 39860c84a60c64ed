"""Play the schedule that a seed stands for: a storm, a calm in which all must end, a verdict."""

import asyncio
import hashlib
from collections import Counter
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from devtools.simulation.actors.agents import desk
from devtools.simulation.actors.callers import Callers, Unheard
from devtools.simulation.choices import Setup
from devtools.simulation.database import empty_sql_store
from devtools.simulation.judge import complaints_about
from devtools.simulation.loop import Stuck
from devtools.simulation.seams import seams
from devtools.simulation.world import LEASE_SECONDS, WORLD, World
from turnstate import Agent, UnknownConversation
from turnstate.store.memory.store import MemoryStore

_STORM_SECONDS = 20
_SWEEPS = 20


@dataclass(frozen=True)
class Played:
    seed: int
    setup: Setup
    complaints: list[str]
    trace: list[tuple[object, ...]]
    exercised: Counter[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.trace).encode()).hexdigest()

    @property
    def verdict(self) -> str:
        replay = f"Replay it with: .venv/bin/python -m devtools.simulation --replay {self.seed}"
        lines = "".join(f"\n  {x}" for x in dict.fromkeys([*self.complaints, replay]))
        return f"Seed {self.seed} " + (f"fails:{lines}" if self.complaints else "passes.")


def play(seed: int) -> Played:
    return Context().run(_play, seed)


def _play(seed: int) -> Played:
    WORLD.set(world := World(seed))
    setup = world.setup
    store = empty_sql_store() if setup.is_durable else MemoryStore()
    agents = {name: desk(setup.build, name).with_store(store) for name in setup.policies}
    world.exercised["store: sqlite" if setup.is_durable else "store: memory"] += 1

    def note_callback_error(_: object, context: dict[str, Any]) -> None:
        # The others come from the garbage collector, at a time that no seed decides.
        if "handle" in context:
            world.truth.surprises.append(f"a callback raised {context.get('exception')!r}")

    async def main() -> Played:
        with suppress(Unheard):  # The truth has it among the surprises.
            await _storm_and_calm(world, agents)
        # Now, since what is left of dead processes still has to be unwound.
        complaints = complaints_about(world.truth, setup.build)
        world.is_calm = True
        return Played(seed, setup, complaints, list(world.trace), world.exercised.copy())

    world.loop.set_exception_handler(note_callback_error)
    with seams(world.loop, seed):
        try:
            return world.loop.play(main())
        except Stuck as error:
            return Played(seed, setup, [f"stuck: {error}"], world.trace, world.exercised)


async def _storm_and_calm(world: World, agents: dict[str, Agent[Any]]) -> None:
    callers, agent = Callers(world, agents), agents[world.setup.policies[0]]
    callers.start(callers.message(), 0.002)
    for _ in range(world.random.randint(1, 4)):
        callers.start(callers.act(), 8)
    asyncio.create_task(callers.serve_jobs())  # noqa: RUF006 - The loop keeps its tasks.
    await _until_idle(world, callers, _STORM_SECONDS)
    world.is_calm = True
    world.note("calm")
    last_trouble = max(max(x.paused_until, x.store_is_away_until) for x in world.processes)
    await asyncio.sleep(last_trouble - world.loop.now)
    was_settled = False
    for _ in range(_SWEEPS):
        is_idle = await _until_idle(world, callers, LEASE_SECONDS)
        runs = await callers.ask("sweep", "all", agent.runs.find(limit=None))
        unended = [x for x in runs if x.kind != "final" and not x.parent]
        # Twice in a row, as a detached run has no caller, and may be on its way to the store.
        if was_settled and is_idle and not unended:
            break
        was_settled = is_idle and not unended
        for run in unended:
            if not run.has_owner:
                callers.start(callers.decide(run.run_id), 0.01)
        await asyncio.sleep(LEASE_SECONDS)
    if not await _until_idle(world, callers, 0):
        world.truth.unanswered_callers = sum(not task.done() for task in callers.tasks)
    await callers.ask("read", "all", _read_everything(world, agent))


async def _until_idle(world: World, callers: Callers, seconds: float) -> bool:
    """Whether every caller has finished within that time."""
    end = world.loop.now + seconds
    while (busy := [x for x in callers.tasks if not x.done()]) and world.loop.now < end:
        await asyncio.wait(busy, timeout=end - world.loop.now + 0.001)
    for task in callers.tasks:
        if task.done():
            task.result()
    return not busy


async def _read_everything(world: World, agent: Agent[Any]) -> None:
    truth = world.truth
    for summary in await agent.runs.find(limit=None):
        truth.last_runs[summary.run_id] = await agent.runs.get(summary.run_id)
        if summary.parent:
            truth.parents[summary.run_id] = summary.parent
    for name in world.setup.conversations:
        truth.transcripts[name] = []
        with suppress(UnknownConversation):
            messages = (await agent.conversations.get(name)).messages
            truth.transcripts[name] = [x.text for x in messages if x.role == "user"]
    world.note("transcripts", truth.transcripts)
