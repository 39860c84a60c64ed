"""One schedule's randomness, processes, faults and trace."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from contextvars import ContextVar, copy_context
from itertools import count
from random import Random
from typing import Any, TypeVar

from devtools.simulation.choices import AT_ANY_TIME, setup_from
from devtools.simulation.loop import PROCESS, Process, VirtualLoop
from devtools.simulation.truth import Moment, Truth, Try

T = TypeVar("T")

LEASE_SECONDS = 2.0
_MOST_FAULTS = 4
_WAKING_SECONDS = 1.0


class World:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.setup = setup_from(self.random)
        self.loop = VirtualLoop(self._store_delay)
        self.truth = Truth()
        self.trace: list[tuple[object, ...]] = []
        self.exercised = Counter[str]()
        self.numbers = count(1)
        self.price = 100
        """Of a night. It only rises, so that no quote comes back."""
        self.is_calm = False
        """Nothing goes wrong any more, so that every run can end."""
        self.at_work: dict[Try, Process | None] = {}
        """The tries that may still land. One with no process is a job outside."""
        self.jobs = asyncio.Queue[tuple[Try | None, str, str]]()
        """Deferred work, each with the ids of its run and its call."""
        self._faults_left = _MOST_FAULTS
        self.processes = [self._new_process() for _ in range(3 if self.setup.is_durable else 1)]

    def note(self, kind: str, *details: object) -> Moment:
        process = PROCESS.get(None)
        self.trace.append((self.loop.now, process.name if process else "-", kind, *details))
        self.exercised[kind] += 1
        return len(self.trace)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def goes_wrong(self, share: float) -> bool:
        return not self.is_calm and self.chance(share)

    def seconds(self, longest: float) -> float:
        """Each order of magnitude is as likely as the next, so that small windows are hit too."""
        return float(0.001 * (longest * 1000) ** self.random.random())

    def start_in(self, process: Process, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        (context := copy_context()).run(PROCESS.set, process)
        return self.loop.create_task(work, context=context)

    def is_waking(self, process: Process) -> bool:
        """It is paused, or has not yet caught up with what it missed."""
        return bool(process.paused_until) and self.loop.now < process.paused_until + _WAKING_SECONDS

    def fault(self, *kinds: str) -> str | None:
        """Now and then, bring one of these on the present process. Returns which."""
        if not (self.setup.faults and self._faults_left and self.goes_wrong(self.setup.fault_rate)):
            return None
        if (kind := self.random.choice(self.setup.faults)) not in kinds:
            return None
        process = PROCESS.get()
        if process.is_dead or (kind == "deploy" and process.told_to_leave.done()):
            return None
        self._faults_left -= 1
        self.note(f"fault: {kind}")
        until = self.loop.now + self.random.uniform(0.1, 4) * LEASE_SECONDS
        if kind in ("crash", "deploy"):
            (process.death if kind == "crash" else process.told_to_leave).set_result(None)
            if process in self.processes:
                self.processes[self.processes.index(process)] = self._new_process()
        elif kind == "pause":
            process.paused_until = until
        elif kind == "outage":
            for other in self.processes if self.chance(0.5) else [process]:
                other.store_is_away_until = until
        return kind

    async def take_time(self, longest: float) -> None:
        """In a tool or a response, where the process may stop too."""
        self.fault(*AT_ANY_TIME)
        await asyncio.sleep(self.seconds(longest))

    def _new_process(self) -> Process:
        name = f"p{next(self.numbers)}"
        return Process(name, self.loop.create_future(), self.loop.create_future())

    def _store_delay(self) -> float:
        return self.random.random() * (0.2 if self.chance(0.03) else 0.003)


WORLD: ContextVar[World] = ContextVar("simulated_world")
POLICY: ContextVar[str] = ContextVar("simulated_policy")
"""That of the agent which the present call of the API was made on."""
