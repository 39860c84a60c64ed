"""Decide about a conversation's line, for every store. Each call is made inside a transaction."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from turnstate.errors import RunBusy, UnknownConversation, UsageError
from turnstate.journal.records import Record, Started, Transition
from turnstate.run.folding import fold
from turnstate.run.line import TAKEN_IN, WITHDRAWN, Activity, LineFacts, LineMessage, Verdict
from turnstate.run.machines import load_machine
from turnstate.run.state import Run
from turnstate.store.refusals import unknown_run
from turnstate.store.summaries import RunSummary
from turnstate.support.cached import cached_property


class Activities(dict[str, Activity]):
    """By id, the runs of one conversation that have not ended or that have an owner."""

    def __init__(self, runs: Iterable[Activity] = ()) -> None:
        super().__init__((run.run_id, run) for run in runs)

    @cached_property
    def line(self) -> list[Activity]:
        """The runs of the line that have not ended, from the front."""
        unended = (run for run in self.values() if run.place and run.kind != "final")
        return sorted(unended, key=lambda run: run.place or 0)

    def has_owner(self, run_id: str) -> bool:
        return run_id in self and self[run_id].has_owner


class Line(ABC):
    """One conversation's line. A store supplies only the ways to read and change it."""

    @abstractmethod
    def activities(self) -> Activities: ...

    @abstractmethod
    def journal(self, run_id: str) -> Sequence[Record]: ...

    @abstractmethod
    def stop(self, run_id: str) -> None: ...

    @abstractmethod
    def post(self, message_id: str, receiver: str) -> None: ...

    @abstractmethod
    def set_aside(self, message_id: str, ending: Transition) -> None:
        """End the message's journal, and take its run out of the line and away from its owner."""

    @abstractmethod
    def blank(self, start: Started, blank: Started) -> None:
        """Replace a message's first record, and take back the labels that only it has given."""

    def arrive(
        self, start: Started, latest: RunSummary | None, lease_seconds: float
    ) -> tuple[Started, Verdict | None]:
        """Return a new run's first record as it is to be stored, or raise if it is refused.

        `latest` is the last run of the line. Pass a verdict to `carry_out` once the run is stored.
        """
        if latest is None and start.if_busy and start.has_made_up_conversation:
            raise UnknownConversation(
                f"The store has no conversation {start.conversation!r}. The memory store forgets "
                "one that has no name, so pass conversation= from its first message on."
            )
        if latest and start.if_busy and start.history:
            raise UsageError(
                f"history= begins a conversation, and {start.conversation!r} has begun already."
            )
        inherited = start.inherited
        if inherited and inherited.must_be_next and inherited.after != (latest and latest.run_id):
            raise RunBusy(f"Run {inherited.after!r} is no longer the last of its conversation.")
        verdict = None
        if start.if_busy:
            ahead = self.activities().line if latest else []
            ended = latest.started_at if latest and latest.kind == "final" else None
            message = LineMessage(start, follows_ended=ended)
            verdict = self._decide(message, "look", ahead, lease_seconds)
            if verdict.refusal:
                raise verdict.refusal
            start = replace(start, answers=verdict.question)
        if latest and start.at <= latest.started_at:
            # So that listings by time agree with the line, whatever the senders' clocks say.
            start = replace(start, at=math.nextafter(latest.started_at, math.inf))
        return start, verdict

    def look(self, message: LineMessage, trigger: str, lease_seconds: float) -> Verdict:
        """Decide what a stored message does next, and do the store's part of that."""
        activities = self.activities()
        own = activities[message.start.run_id]
        if own.kind == "final" or (own.is_stop_wanted and trigger == "look"):
            return Verdict(message.state, is_stopped=True)
        ahead = activities.line[: activities.line.index(own)] if own.place else []
        verdict = self._decide(message, trigger, ahead, lease_seconds)
        self.carry_out(own.run_id, verdict)
        if verdict.state == WITHDRAWN:
            # Its sender could not find these to erase them, since the conversation is not theirs.
            blank = replace(message.start, parts=[], history=[], given={}, labels={}, by=None)
            self.blank(message.start, blank)
            self.set_aside(own.run_id, _ending(own.state, trigger, WITHDRAWN))
        return verdict

    def carry_out(self, message_id: str, verdict: Verdict) -> None:
        for run_id in verdict.stops:
            self.stop(run_id)
        if verdict.receiver:
            self.post(message_id, verdict.receiver)

    def take_in(self, message_id: str, receiver: str) -> None:
        """End the run of a message that is now in its receiver's journal."""
        self.post(message_id, receiver)
        self.set_aside(message_id, ending_when_heard(fold(self.journal(message_id))))

    def _decide(
        self, message: LineMessage, trigger: str, ahead: list[Activity], lease_seconds: float
    ) -> Verdict:
        verdict = Verdict(message.state, ahead)
        facts = LineFacts(message, verdict, lease_seconds, lambda x: fold(self.journal(x)))
        verdict.state = (
            load_machine("line").fire(message.state, trigger, facts).dest or verdict.state
        )
        return verdict


def verdict_for_missing(run_id: str, trigger: str) -> Verdict:
    """Answer for a message that is gone. An error that its owner has met already matters more."""
    if trigger == "fail":
        return Verdict(WITHDRAWN)
    raise unknown_run(run_id)


def ending_when_heard(message: Run) -> Transition:
    row = load_machine("line").fire("in_line", "heard", None)
    return _ending(message.state, "heard", row.dest or TAKEN_IN)


def _ending(source: str, trigger: str, dest: str) -> Transition:
    state = load_machine("line").spec.states[dest]
    return Transition(time.time(), "line", source, trigger, dest, state.kind, state.doc)
