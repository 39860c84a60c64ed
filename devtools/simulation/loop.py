"""An event loop whose time jumps, and whose processes can be paused or killed between any steps."""

import asyncio
import heapq
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_MOST_STEPS = 400_000


class Stuck(Exception):
    """The simulation has nothing left to do, or never stops doing it."""


@dataclass(eq=False)
class Process:
    """Its tasks and timers are those whose context has it as `PROCESS`."""

    name: str
    death: asyncio.Future[None]
    told_to_leave: asyncio.Future[None]
    is_serving: bool = False
    paused_until: float = 0.0
    store_is_away_until: float = 0.0
    store_is_busy_until: float = 0.0
    values: dict[object, Any] = field(default_factory=dict)
    """What the product keeps for each process."""

    @property
    def is_dead(self) -> bool:
        return self.death.done()


PROCESS: ContextVar[Process] = ContextVar("simulated_process")


class _NumberedTask(asyncio.Task[T]):
    """Tasks are kept in sets, whose order must not depend on memory addresses."""

    def __init__(self, number: int, coroutine: Any, **options: Any) -> None:
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._number


class VirtualLoop(asyncio.BaseEventLoop):
    """`store_delay` gives the seconds of each trip to or from a store's thread."""

    _ready: deque[Any]

    def __init__(self, store_delay: Callable[[], float]) -> None:
        super().__init__()
        self.now = 0.0
        self._store_delay = store_delay
        self._timers: list[tuple[float, int, Any]] = []
        self._timer_numbers = count()
        self._frozen: list[Any] = []
        """What dead processes would have done next."""
        self._tasks: list[asyncio.Task[Any]] = []
        self._steps = 0
        self._is_clearing_up = False

    def time(self) -> float:
        return self.now

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task: asyncio.Task[Any] = _NumberedTask(len(self._tasks), coro, loop=self, **options)
        self._tasks.append(task)
        return task

    def call_at(
        self,
        when: float,
        callback: Callable[[*Ts], object],
        *args: *Ts,
        context: Context | None = None,
    ) -> asyncio.TimerHandle:
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._timer_numbers), timer))
        return timer

    def run_in_executor(
        self, executor: Any, func: Callable[[*Ts], T], *args: *Ts
    ) -> asyncio.Future[T]:
        """A store's jobs take time, and keep their order. Any other is done at once."""
        future = self.create_future()
        if getattr(executor, "_name", None) != "turnstate-store":
            future.set_result(func(*args))
            return future

        def report(tell: Callable[[Any], None], value: object) -> None:
            if not future.cancelled():
                tell(value)

        def work() -> None:
            if future.cancelled():
                return
            try:
                self.call_at(end, report, future.set_result, func(*args))
            except Exception as error:
                self.call_at(end, report, future.set_exception, error)

        process = PROCESS.get()
        start = max(self.now, process.store_is_busy_until) + self._store_delay()
        process.store_is_busy_until = end = start + self._store_delay()
        self.call_at(start, work)
        return future

    def play(self, main: Coroutine[Any, Any, T]) -> T:
        """Run it, unwind all that is left, and close. Raises `Stuck`."""
        try:
            return self.run_until_complete(main)
        finally:
            self._clear_up()

    def _clear_up(self) -> None:
        # Left to the garbage collector, their `finally` blocks would run inside a later schedule.
        self._is_clearing_up, self._steps = True, 0
        self._ready += self._frozen
        while unfinished := [task for task in self._tasks if not task.done()]:
            for task in unfinished:
                task.cancel()
            self.run_until_complete(asyncio.wait(unfinished, timeout=1))
        for task in self._tasks:
            if not task.cancelled():
                task.exception()
        self.close()

    def _run_once(self) -> None:
        ready, timers = self._ready, self._timers
        while not ready:
            if not timers:
                raise Stuck("Everything waits, and no timer is set.")
            if not timers[0][2].cancelled():
                self.now = max(self.now, timers[0][0])
            while timers and (timers[0][0] <= self.now or timers[0][2].cancelled()):
                ready.append(heapq.heappop(timers)[2])
        self._steps += len(ready)
        if self._steps > _MOST_STEPS:
            raise Stuck(f"It is still at work after {_MOST_STEPS} steps.")
        for _ in range(len(ready)):
            if (handle := ready.popleft())._cancelled:
                continue
            process = None if self._is_clearing_up else handle._context.get(PROCESS)
            if process and process.is_dead:
                self._frozen.append(handle)
            elif process and process.paused_until > self.now:
                heapq.heappush(timers, (process.paused_until, next(self._timer_numbers), handle))
            else:
                handle._run()

    def _write_to_self(self) -> None:
        """There is no other thread to be woken by."""
