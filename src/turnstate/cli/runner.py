"""Drive a run for the command line."""

import asyncio
import math
import signal
import sys
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, redirect_stdout
from types import FrameType
from typing import Any

import typer

from turnstate.choices import Decisions
from turnstate.cli.decisions import ask_for_approvals, expand_all
from turnstate.cli.exit_status import BY_STATE
from turnstate.cli.launch import LaunchOptions
from turnstate.cli.progress import progress_display
from turnstate.cli.stores import default_store, latest_run, store_option, stored_run
from turnstate.cli.streams import print_err
from turnstate.errors import UnknownRun, UsageError
from turnstate.journal.records import MessageReceived
from turnstate.observe.events import Progress
from turnstate.outcome.outcome import Outcome

Events = AsyncGenerator[Progress | Outcome[Any], None]

_SAME_PRESS_SECONDS = 0.3


class Runner:
    def __init__(
        self,
        launch: LaunchOptions,
        store: str | None,
        *,
        earlier_run: str | None = None,
        conversation: str | None = None,
    ) -> None:
        if earlier_run is not None and not launch.agent:
            launch = _continuing(launch, stored_run(store, earlier_run))
        elif conversation and not launch.agent:
            latest = latest_run(store, conversation)
            launch = launch if latest is None else _continuing(launch, latest)
        launch = launch.with_default_model()
        agent = launch.build()
        self.deps = launch.load_deps()
        own = agent.runs.durable_store
        self.agent = agent.with_store(store or own or default_store(), label=launch.remember())
        self.where = store_option(store) or (" --agent ..." if own else "")
        """The options that find its runs."""
        self._loop = asyncio.Runner()

    def close(self) -> None:
        self._loop.close()

    def start(self, prompt: str | None, run_id: str | None, **options: Any) -> Outcome[Any]:
        run_id = f"run-{uuid.uuid4().hex[:10]}" if run_id is None else run_id
        events = self.agent.stream(prompt, deps=self.deps, run_id=run_id, **options)
        outcome = self._drive(run_id, events)
        received = (x for x in outcome.journal if isinstance(x, MessageReceived))
        if outcome.run_id != run_id and not any(x.id == run_id and x.answers for x in received):
            print_err(f"The message was left with run {outcome.run_id}.")
        return self.with_approvals(outcome)

    def resume(self, run_id: str, decisions: Decisions, *, take_over: bool = False) -> Outcome[Any]:
        expand_all(decisions, self.agent.runs.get_sync(run_id))
        outcome = self._resume(run_id, decisions, take_over)
        return self.with_approvals(outcome, decisions.by, decisions.role)

    def with_approvals(
        self, outcome: Outcome[Any], by: str | None = None, role: str | None = None
    ) -> Outcome[Any]:
        """Ask the person at the terminal, if there is one, for as long as they decide."""
        while decisions := ask_for_approvals(outcome, by, role):
            try:
                outcome = self._resume(outcome.run_id, decisions)
            except UsageError as error:
                now = self.agent.runs.get_sync(outcome.run_id)
                if now.waiting == outcome.waiting:
                    raise
                print_err(f"Someone else has decided meanwhile. {error}")
                outcome = now
        return outcome

    def _resume(self, run_id: str, decisions: Decisions, take_over: bool = False) -> Outcome[Any]:
        events = self.agent.resume_stream(
            run_id, deps=self.deps, take_over=take_over, **vars(decisions)
        )
        return self._drive(run_id, events)

    def _drive(self, run_id: str, events: Events) -> Outcome[Any]:
        # Stdout is for the answer alone, whatever a tool prints.
        with redirect_stdout(sys.stderr):
            return self._loop.run(self._watch(run_id, events))

    async def _watch(self, run_id: str, events: Events) -> Outcome[Any]:
        try:
            with _one_ctrl_c_at_a_time(), progress_display() as show:
                async with aclosing(events):
                    async for event in events:
                        if isinstance(event, Outcome):
                            return event
                        show(event)
        except asyncio.CancelledError:
            pass  # Ctrl-C. The run has wound down, and its journal says what is known.
        try:
            return await self.agent.runs.get(run_id)
        except UnknownRun:
            raise typer.Exit(BY_STATE["cancelled"]) from None


@contextmanager
def _one_ctrl_c_at_a_time() -> Iterator[None]:
    """Ignore a Ctrl-C that a wrapper passes on twice, since a second one ends the program."""
    handler, latest = signal.getsignal(signal.SIGINT), -math.inf
    if not (callable(handler) and threading.current_thread() is threading.main_thread()):
        yield
        return

    def unless_just_pressed(number: int, frame: FrameType | None) -> None:
        nonlocal latest
        if (now := time.monotonic()) - latest > _SAME_PRESS_SECONDS:
            latest = now
            handler(number, frame)

    signal.signal(signal.SIGINT, unless_just_pressed)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _continuing(given: LaunchOptions, earlier: Outcome[Any]) -> LaunchOptions:
    if remembered := LaunchOptions.of_run(earlier):
        return given.over(remembered)
    if given.model:
        return given
    raise UsageError(
        f"How run {earlier.run_id!r} was started is not known here. Pass --agent FILE.py:NAME, "
        f"or --model {earlier.model} with its --tools."
    )
