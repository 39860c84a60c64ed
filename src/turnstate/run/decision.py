"""One decision in the making: fire the machines, and collect the records and effects."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from turnstate.machine.spec import Row
from turnstate.machine.step import GuardFailure, Machine
from turnstate.protocols.reply import Reply
from turnstate.run.call import Call
from turnstate.run.call_guards import CallFacts
from turnstate.run.events import Effect
from turnstate.run.guards import Facts
from turnstate.run.plan import Plan
from turnstate.run.records import CallNoted, Record, Replied, StopTrigger, Transition
from turnstate.run.state import Run, apply

Action = Callable[["Decision"], None]
CallAction = Callable[["Decision", Call], None]


def show_own_guards(machine: Machine, trigger: str, facts: Facts) -> None:
    """Let a user's guards see the latest reply as what it means without their rows."""
    if machine.parent and machine.spec.own_guards:
        row = machine.parent.fire(facts.run.state, trigger, facts, may_spend=False)
        replies = facts.run.attempt.replies
        replies[-1] = replace(replies[-1], establishes=row.dest or "unknown_disconnect")


class Decision:
    """Each record is applied at once, so that the next guard sees it."""

    def __init__(
        self,
        plan: Plan,
        run: Run,
        at: float,
        actions: Mapping[str, Action],
        call_actions: Mapping[str, CallAction],
    ) -> None:
        self.plan, self.run, self.at = plan, run, at
        self.facts = Facts(plan, run)
        self.stop_trigger: StopTrigger | None = None
        self.effects: list[Effect] = []
        self._actions, self._call_actions = actions, call_actions

    def record(self, record: Record) -> None:
        apply(self.run, record)

    def take_reply(self, reply: Reply) -> None:
        self.fire(reply.trigger, self.note_reply(reply, reply.trigger))

    def note_reply(self, reply: Reply, trigger: str | None) -> Row | None:
        """Record what the reply establishes, and return the row that it leads to."""
        # Guards read the reply from the run, so it goes in before its meaning is known.
        machine, state = self.plan.machine, self.run.state
        replies = self.run.attempts[-1].replies
        replies.append(Replied(self.at, reply, "unknown_disconnect"))
        if trigger:
            show_own_guards(machine, trigger, self.facts)
        row = verdict = None
        with suppress(GuardFailure):
            row = verdict = machine.fire(state, trigger, self.facts) if trigger else None
            if trigger and row and machine.spends(row):
                verdict = machine.fire(state, trigger, self.facts, may_spend=False)
        replies.pop()
        self.record(Replied(self.at, reply, (verdict and verdict.dest) or "unknown_disconnect"))
        return row

    def note_call(self, news: CallNoted) -> None:
        call = self.run.calls[news.call_id]
        # A reconciler's answer can arrive after a stop has moved the call on.
        if self.plan.call_machine.accepts(call.state, news.trigger):
            self.record(news)
            self.fire_call(call, news.trigger)

    def fire(self, trigger: str | None, row: Row | None = None) -> None:
        """Fire a trigger, and then the `next` trigger of each state that it leads through."""
        machine = self.plan.machine
        while trigger:
            try:
                row = row or machine.fire(self.run.state, trigger, self.facts)
            except GuardFailure as failure:
                trigger = "guard_failed"
                row = replace(machine.fire(self.run.state, trigger, self.facts), why=str(failure))
            on_enter, trigger = self._enter(machine, row, trigger, None)
            for name in (*row.after, *on_enter):
                self._actions[name](self)
            row = None

    def fire_call(self, call: Call, trigger: str | None) -> None:
        machine = self.plan.call_machine
        while trigger:
            row = machine.fire(call.state, trigger, CallFacts(self.plan, self.run, call))
            on_enter, trigger = self._enter(machine, row, trigger, call.id)
            for name in (*row.after, *on_enter):
                self._call_actions[name](self, call)

    def _enter(
        self, machine: Machine, row: Row, trigger: str, call_id: str | None
    ) -> tuple[tuple[str, ...], str | None]:
        if row.dest is None:
            return (), None
        state = machine.spec.states[row.dest]
        why = row.why or (state.doc if state.kind == "final" and not call_id else "")
        self.record(
            Transition(
                self.at,
                machine.spec.name,
                row.source,
                trigger,
                state.name,
                state.kind,
                why,
                call_id,
            )
        )
        # After a wait, a state carries on where it left off.
        has_waited = machine.spec.states[row.source].kind == "waiting"
        return state.on_enter, None if has_waited else state.next
