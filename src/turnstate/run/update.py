"""One update of a run: what guards may read, and how the machines are fired and recorded."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.ledger import Entry
from turnstate.journal.task_records import Ruled
from turnstate.machine.firing import GuardFailure, Machine, OnRow
from turnstate.machine.spec import Action, Row
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import Reply, WireCall
from turnstate.protocols.requests import Tuner
from turnstate.run import effects as fx
from turnstate.run.answer.markup import with_text_calls
from turnstate.run.call import Call
from turnstate.run.consent import Quote, quote_for
from turnstate.run.folding import apply
from turnstate.run.ledger import as_started, content_of, server_entries, status_of
from turnstate.run.plan import Plan
from turnstate.run.policy import echoes_of, judge, restatements
from turnstate.run.retries import done_by_earlier_tries
from turnstate.run.state import Run
from turnstate.task.keys import KeyRuling, ruling_by_arguments

_Action = TypeVar("_Action", bound=Action)
_NO_FAULT, _NO_KEY = Fault(""), KeyRuling()


class Actions(dict[str, Action]):
    """Registers functions as actions, under their own names."""

    def add(self, action: _Action) -> _Action:
        self[action.__name__] = action
        return action


@dataclass(frozen=True, slots=True)
class Takeover:
    """What a run's new owner knows, beyond the journal."""

    came_to_stop: bool = False
    """It is only there to cancel the run, and has no tools at hand."""
    decided: Collection[str] = ()
    """The calls on which it brings a person's word."""
    known_here: Collection[str] = ()
    """The calls whose threads are, or were, in this very process."""
    finds_tool_at_work: bool = False
    """The store says that an earlier owner still has a thread inside one of the run's tools."""


@dataclass(slots=True)
class Facts:
    """What the guards of a run's machine may read."""

    plan: Plan
    run: Run
    closed_call: tuple[WireCall, c.CallSpec] | None = None
    """A call that is whole, in a response that is still under way."""
    takeover: Takeover = Takeover()
    has_news: bool = False
    """Whether a resume has recorded anything about a call."""
    messages: Sequence[r.MessageReceived] = ()
    """The messages in the run's inbox."""
    deps: object = None
    taken_keys: frozenset[str] = frozenset()
    """The digests of business keys that the store has found other conversations to have."""
    is_leaving: bool = False
    """Whether the run's owner is about to let it go."""

    @property
    def fault(self) -> Fault:
        return self.run.reply.error or _NO_FAULT

    @property
    def tuner(self) -> Tuner:
        run, request = self.run, self.run.attempt.request
        replies = [x.replies[-1].reply for x in run.attempts[run.turn.first_attempt :] if x.replies]
        draft = partial(
            self.plan.requests.draft,
            container=run.server.container,
            is_first_turn=not run.spent.turns,
            wants_format=run.turn.wants_format,
        )
        replies = replies or [run.reply]
        return Tuner(
            self.plan.requests, run.server.tuning, request.cap, request.cap_field, replies, draft
        )


@dataclass(slots=True)
class CallFacts:
    """What the guards of a call's machine may read."""

    plan: Plan
    run: Run
    call: Call
    takeover: Takeover
    at: float
    deps: object
    taken_keys: frozenset[str]
    is_leaving: bool
    _ruling: Ruled | None = field(default=None, init=False)
    _key: KeyRuling | None = field(default=None, init=False)

    @property
    def entry(self) -> Entry:
        """The entry that the ledger would have if the call started now."""
        entry = as_started(self.run, self.call, self.at, self.plan.aliases_of(self.call.name))
        return replace(entry, now=now) if (now := self.plan.fixed_now) else entry

    @property
    def quote(self) -> str:
        """What the call would do if it started now, in the words of its tool and of the files."""
        return self._quote_under(self.ruling).text

    def _quote_under(self, ruled: Ruled) -> Quote:
        tool = self.plan.tools[self.call.name]
        own = Quote(self.call.internal.quoted, tool.quoted_arguments)
        return quote_for(
            self.entry, ruled, tool.schema.description, own if callable(tool.confirm) else None
        )

    @property
    def key(self) -> KeyRuling:
        """What the ledger says of its business key, by the tool as it is declared today.

        In a retry, all the arguments of a write without one stand for it.
        """
        if self._key is None:
            if key := self.plan.key_of(self.call.name):
                self._key = key.ruling(self.run.ledger, self.entry, self.taken_keys)
            else:
                done = done_by_earlier_tries(self.plan, self.run)
                self._key = ruling_by_arguments(done, self.entry) if done else _NO_KEY
        return self._key

    @property
    def ruling(self) -> Ruled:
        """What the task files say of the call now. They do not govern the server's tools."""
        if self._ruling is None:
            plan, call = self.plan, self.call
            is_governed = plan.policies or self.run.task.files
            if is_governed and not plan.protocol.runs_on_server(call.wire):
                self._ruling = ruled = judge(plan, self.run, call.id, entry := self.entry)
                is_quoted = plan.confirms(call.name) or ruled.asks_user
                if is_quoted and call.name in plan.tools and not ruled.forbidding:
                    echoes = echoes_of(plan, self.run, entry)
                    ruled.broken.extend(echoes.broken_by_quote(self._quote_under(ruled)))
            else:
                self._ruling = Ruled(call.id, self.at)
        return self._ruling


def show_own_guards(machine: Machine, trigger: str, facts: Facts) -> None:
    """Let a user's guards see the latest reply as what it means without their rows."""
    if machine.parent and machine.spec.own_guards:
        row = machine.parent.peek(facts.run.state, trigger, facts)
        replies = facts.run.attempt.replies
        replies[-1] = replace(replies[-1], establishes=row.dest or "unknown_disconnect")


@dataclass(slots=True, kw_only=True)
class RunUpdate(Facts):
    """What the actions of a run's machine work on.

    Each record is applied at once, so that the next guard sees it.
    """

    at: float
    stop_trigger: r.StopTrigger | None = None
    admission: r.Admitted | None = None
    superseded_by: str | None = None
    effects: list[fx.Effect] = field(default_factory=list)

    def record(self, record: r.Record) -> None:
        apply(self.run, record)

    def fire(self, trigger: str | None, on_row: OnRow | None = None) -> None:
        """Fire a trigger, and then the `next` trigger of each state that it leads through.

        `on_row` hears of the first row that is taken, before anything is recorded.
        """
        machine, why = self.plan.machine, ""
        while trigger and not self.is_too_late(trigger):
            enter = partial(self._record_row, machine, trigger, None, why, on_row)
            try:
                row = machine.fire(self.run.state, trigger, self, enter)
            except GuardFailure as failure:
                trigger, why = "guard_failed", str(failure)
            else:
                trigger, why, on_row = _next_trigger(machine, row), "", None

    def fire_call(self, call: Call, trigger: str | None) -> None:
        machine = self.plan.call_machine
        subject = CallUpdate(
            self.plan,
            self.run,
            call,
            self.takeover,
            self.at,
            self.deps,
            self.taken_keys,
            self.is_leaving,
            self,
        )
        while trigger and not self.is_too_late(trigger, call):
            enter = partial(self._move_call, subject, trigger)
            trigger = _next_trigger(machine, machine.fire(call.state, trigger, subject, enter))

    def is_too_late(self, trigger: str, call: Call | None = None) -> bool:
        """Whether the machine ignores the trigger now. If so, that is recorded."""
        machine = self.plan.call_machine if call else self.plan.machine
        state = call.state if call else self.run.state
        if is_ignored := machine.ignores(state, trigger):
            self.record(r.Ignored(state, trigger, call.id if call else None))
        return is_ignored

    def take_call_event(self, event: c.CallEvent) -> None:
        if not self.is_too_late(event.trigger, call := self.run.calls[event.call_id]):
            if isinstance(event, c.WithDecider) and event.decider:
                event = replace(event, decider=replace(event.decider, at=self.at))
            self.record(event)
            self.fire_call(call, event.trigger)

    def take_reply(self, reply: Reply) -> None:
        if not self.is_too_late(reply.trigger):
            plan = self.plan
            if reply.trigger in plan.endings_with_text_calls:
                reply = with_text_calls(reply, plan.protocol, plan.tools, self.run.id_prefix)
            self._show_reply(reply)
            self.fire(reply.trigger, self._record_reply)

    def note_reply(self, reply: Reply) -> None:
        """Record a reply that a stop has overtaken, and take no row for it."""
        if reply.transport in ("complete", "retrieved"):
            self._show_reply(reply)
            self._record_reply(None)
        else:
            self.record(r.Replied(self.at, reply, "unknown_disconnect"))

    def _show_reply(self, reply: Reply) -> None:
        """Put the reply in the run before its meaning is known, since guards read it there."""
        self.run.attempts[-1].replies.append(r.Replied(self.at, reply, "unknown_disconnect"))
        show_own_guards(self.plan.machine, reply.trigger, self)

    def _record_reply(self, row: Row | None) -> None:
        machine, reply = self.plan.machine, self.run.reply
        if row is None or machine.spends(row):
            with suppress(GuardFailure):
                row = machine.peek(self.run.state, reply.trigger, self)
        establishes = row.dest if row and row.trigger != "guard_failed" else None
        self.run.attempts[-1].replies.pop()
        self.record(r.Replied(self.at, reply, establishes or "unknown_disconnect"))

    def _move_call(self, subject: "CallUpdate", trigger: str, row: Row) -> None:
        """Record the row, and enter in the ledger whatever it changes there."""
        run, call = self.run, subject.call
        self._record_row(self.plan.call_machine, trigger, call.id, "", None, row)
        if row.dest is None:
            return
        before = run.ledger.get(call.idempotency_key)
        if before and before.status == "started":
            if (status := status_of(before, call.state, run.ledger)) != "started":
                content, number = content_of(run, call), call.ref.round
                self.enter(
                    replace(
                        before,
                        status=status,
                        at=self.at,
                        now=self.plan.fixed_now,
                        content=content,
                        round=number,
                        claims=None,
                    )
                )
        elif call.state == "running":
            self.enter(replace(subject.entry, claims=subject.key.claims))

    def enter(self, entry: Entry) -> None:
        self.run.ledger = self.run.ledger.with_change(entry)

    def enter_server_actions(self) -> None:
        for entry in server_entries(self.run, self.at) if self.run.has_server_work else ():
            before = self.run.ledger.get(entry.id)
            is_known = (
                before and before.status == entry.status and before.is_unheard == entry.is_unheard
            )
            if not (is_known or (before and before.is_settled)):
                self.enter(entry)

    def restate_tasks(self, *, drops_files: bool = False) -> None:
        for record in restatements(self.plan, self.run, drops_files=drops_files):
            self.record(record)

    def _record_row(
        self,
        machine: Machine,
        trigger: str,
        call_id: str | None,
        why: str,
        on_row: OnRow | None,
        row: Row,
    ) -> None:
        if on_row:
            on_row(row)
        if row.dest is None:
            return
        state = machine.spec.states[row.dest]
        why = why or row.why or (state.doc if state.kind == "final" and not call_id else "")
        pattern = None if row.trigger == trigger else row.trigger
        waits = self.run.waits_in(state.name) if state.kind == "waiting" and not call_id else ()
        self.record(
            r.Transition(
                self.at,
                machine.spec.name,
                row.source,
                trigger,
                state.name,
                state.kind,
                why,
                call_id,
                pattern,
                tuple(dict.fromkeys(role for wait in waits for role in wait.deciding_roles)),
                self.run.deadline_in(state.name) if waits else None,
            )
        )


@dataclass(slots=True)
class CallUpdate(CallFacts):
    """What the actions of a call's machine work on."""

    update: RunUpdate


def _next_trigger(machine: Machine, row: Row) -> str | None:
    states = machine.spec.states
    # After a wait, a state carries on where it left off.
    return states[row.dest].next if row.dest and states[row.source].kind != "waiting" else None
