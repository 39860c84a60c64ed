"""What guards are asked about."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from turnstate.journal.call_events import Terms
from turnstate.journal.ledger import Entry
from turnstate.journal.records import Heard
from turnstate.journal.rulings import Ruled
from turnstate.protocols.faults import Fault
from turnstate.protocols.reply import WireCall
from turnstate.protocols.requests import Tuner
from turnstate.run.call import Call
from turnstate.run.ledger.entries import as_started
from turnstate.run.ledger.standings import judge
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.task.keys import KeyRuling

_NO_FAULT, _NO_KEY = Fault(""), KeyRuling()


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
    """For the guards of a run's machine."""

    plan: Plan
    run: Run
    closed_call: tuple[WireCall, Terms] | None = None
    """A call that is whole, in a response that is still under way."""
    takeover: Takeover = Takeover()
    has_news: bool = False
    """Whether a resume has recorded anything about a call."""
    messages: Sequence[Heard] = ()
    """Those in the run's inbox."""
    deps: object = None
    taken_keys: frozenset[str] = frozenset()
    """The digests of business keys that the store has found other conversations to have."""

    @property
    def fault(self) -> Fault:
        return self.run.reply.error or _NO_FAULT

    @property
    def tuner(self) -> Tuner:
        run, request = self.run, self.run.attempt.request
        replies = [x.replies[-1].reply for x in run.attempts[run.turn_start :] if x.replies]
        draft = partial(
            self.plan.requests.draft,
            container=run.container,
            is_first_turn=not run.turns,
            wants_format=run.wants_format,
        )
        replies = replies or [run.reply]
        return Tuner(self.plan.requests, run.tuning, request.cap, request.cap_field, replies, draft)


@dataclass(slots=True)
class CallFacts:
    """For the guards of a call's machine."""

    plan: Plan
    run: Run
    call: Call
    takeover: Takeover
    at: float
    deps: object
    taken_keys: frozenset[str]
    _ruling: Ruled | None = field(default=None, init=False)
    _key: KeyRuling | None = field(default=None, init=False)

    @property
    def entry(self) -> Entry:
        """As it would stand in the ledger if the call started now."""
        return as_started(self.run, self.call, self.at, self.plan.aliases_of(self.call.name))

    @property
    def key(self) -> KeyRuling:
        """What the ledger says of its business key, by the tool as it is declared today."""
        if self._key is None:
            key = self.plan.key_of(self.call.name)
            self._key = key.ruling(self.run.ledger, self.entry, self.taken_keys) if key else _NO_KEY
        return self._key

    @property
    def ruling(self) -> Ruled:
        """What the task files say of the call now. They do not govern the server's tools."""
        if self._ruling is None:
            plan, call = self.plan, self.call
            is_governed = plan.policies or self.run.task_files
            if is_governed and not plan.protocol.runs_on_server(call.wire):
                self._ruling = judge(plan, self.run, call.id, self.entry)
            else:
                self._ruling = Ruled(call.id, self.at)
        return self._ruling
