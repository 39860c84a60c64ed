"""A run, as its records add up to it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from rpds import HashTrieMap

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.ledger import UNREAD, Effect, Ledger, Receipt
from turnstate.journal.task_records import TaskMoved, TaskStart, TextRuled
from turnstate.journal.view_changes import Compacted, Mended, Summarised, SummaryAsked
from turnstate.machine.spec import Kind
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.faults import Fault
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Reply
from turnstate.protocols.server_state import Anchor
from turnstate.protocols.server_tools import ServerAction, actions_in, may_have_effects
from turnstate.protocols.values import Object
from turnstate.run.answer.markup import without_reasoning
from turnstate.run.call import Call, as_call, wait_for_server
from turnstate.run.consent import before_own_words
from turnstate.support.deferred import Deferrable

_CALLS_BY_STATE = {"unknown_effect": "unknown"} | {
    state: state for state in ("awaiting_result", "awaiting_confirmation")
}
WITH_REPLY = ("completed", "awaiting_user", "awaiting_confirmation")


@dataclass(slots=True)
class Attempt:
    """One request to the model. Reading the same response again adds to `replies`."""

    request: r.Requested
    replies: list[r.Replied] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    is_kept: bool = False
    is_released: bool = False
    """Whether its owner let the run go while the response was under way."""
    job_id: str | None = None
    origin: Origin = field(kw_only=True)
    checked: r.Checked | None = None
    text_ruled: TextRuled | None = None
    told: list[r.ToldUser] = field(default_factory=list)

    @property
    def text_beside_calls(self) -> str:
        """What the user may see of its text, if that is no answer."""
        has_passed = self.text_ruled is not None and not self.text_ruled.broken
        return self.replies[-1].reply.text if has_passed or not self.request.is_held_back else ""

    @property
    def replacement(self) -> str | None:
        """What a hook made of its answer."""
        return self.checked.replacement if self.checked else None

    @property
    def has_begun(self) -> bool:
        """Whether the server may have done any work on it."""
        return not (self.replies and self.replies[0].reply.never_started)

    @property
    def shows_server_write(self) -> bool:
        """Whether a reply holds work by a tool of the server's that may have effects."""
        return any(may_have_effects(name) for x in self.replies for name in x.reply.server_items)

    @property
    def fullest(self) -> r.Replied | None:
        """The latest reply that told something about the response itself."""
        telling = (x for x in reversed(self.replies) if x.reply.response_id or x.reply.text)
        return next(telling, self.replies[0] if self.replies else None)


@dataclass(slots=True)
class Summary:
    asked: SummaryAsked
    turn: int
    """How many turns the run had when it asked."""
    ended: Summarised | None = None
    is_used: bool = False

    @property
    def why_unused(self) -> str:
        if self.ended is None:
            return "no answer was read"
        if self.text is not None:
            return "it was no shorter"
        error = self.ended.attempts[-1].reply.error if self.ended.attempts else None
        if error is None:
            return f"it ended {self.ended.state}"
        status = f"HTTP {error.status}: " if error.status else ""
        return f"it ended {self.ended.state} ({status}{error.message[:200]})"

    @property
    def text(self) -> str | None:
        """The summary, without the reasoning that came before it. None unless it is whole."""
        if not (self.ended and self.ended.state == "completed"):
            return None
        return without_reasoning(self.ended.attempts[-1].reply.answer)


@dataclass(slots=True)
class Spending:
    """How much of its `Limits` a run has used."""

    turns: int = 0
    repairs: int = 0
    handoffs: int = 0
    tokens: int = 0
    cost: float = 0
    has_uncounted_turn: bool = False
    has_unpriced_turn: bool = False
    rounds_seen: set[str] = field(default_factory=set)
    """The fingerprint of each round of calls and results."""
    stale_rounds: int = 0
    """How many rounds in a row had been seen before."""
    seconds: float = 0
    counted_until: float = 0
    """The time up to which `seconds` are counted."""


@dataclass(slots=True)
class CurrentTurn:
    """What has happened since a response was last kept. It starts afresh with each turn."""

    first_attempt: int = 0
    """An index into `Run.attempts`."""
    retries: int = 0
    wants_format: bool = False
    compaction_steps: int = 0
    is_compact: bool = False
    """Whether nothing more could be left out."""
    mending_steps: int = 0
    unanswered: list[r.MessageReceived] = field(default_factory=list)


@dataclass(slots=True)
class ServerSide:
    """What the model's server accepts, what it holds, and what its own tools have written."""

    tuning: Tuning = field(default_factory=Tuning)
    container: str | None = None
    anchor: Anchor | None = None
    is_ahead_of_anchor: bool = False
    """Whether something was said since the model's latest turn."""
    settlements: dict[str, r.ServerWriteSettled] = field(default_factory=dict)
    """By entry id."""
    reported_writes: set[str] = field(default_factory=set)
    """The writes that the model has been told of, as in `ServerWritesReported.about`."""


@dataclass(slots=True)
class TaskProgress:
    """A run's task files, and where their machines stand."""

    id: str
    """The nonce of the run that began the task. An inner run's is its own id."""
    files: list[TaskStart] = field(default_factory=list)
    states: "dict[str, HashTrieMap[str, str | None]]" = field(default_factory=dict)
    """By machine and key, as the journal tells them. Runs share what is the same."""
    doubts: dict[str, str] = field(default_factory=dict)
    """By call id, why the call leaves a machine's state in doubt."""
    graphs: dict[str, Object] = field(default_factory=dict)
    """Only the graphs that differ from an earlier run's."""
    path: list[TaskMoved] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """The `tells_user` of each state that the run, or an inner one, has entered."""
    notices_told: int = 0

    @property
    def state(self) -> str | None:
        """The state of the first machine without `per`."""
        names = (file.name for file in self.files if file.state != "" and not file.per)
        return next((self.states[name][""] for name in names), None)


@dataclass(slots=True)
class ViewEdits:
    """The compactions and mends by which a run has changed what the model is shown."""

    compactions: list[Compacted] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)
    has_overflowed: bool = False
    """Whether the latest compaction was begun because the server found the request too long."""
    mends: list[Mended] = field(default_factory=list)
    mends_that_helped: int = 0
    """How many of the mends a kept turn has followed."""
    latest_at: int = -1
    """How many attempts there were when the view was last changed in any way but by growing."""

    @property
    def summary_in_use(self) -> Summary | None:
        return next((x for x in reversed(self.summaries) if x.is_used), None)


@dataclass(slots=True)
class Run(Deferrable):
    start: r.Started
    origin: Origin
    """The model that reads the conversation."""
    task: TaskProgress
    requirements: r.Requirements | None = None
    inherited: r.Inheritance = field(default=r.Inheritance())
    awaits_turn: bool = False
    """Whether it is in a conversation's line and has not been admitted. It may have ended there."""
    state: str = "ready"
    kind: Kind = "working"
    stopping: r.StopTrigger | None = None
    journal: list[r.Record] = field(default_factory=list)
    path: list[r.Transition] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    verdict: r.Checked | None = None

    calls: dict[str, Call] = field(default_factory=dict)
    due: list[Call] = field(default_factory=list)
    """The calls whose results the model has yet to be told."""
    unended: dict[str, Call] = field(default_factory=dict)
    """The due calls that have not reached a final state, in the model's order."""
    in_flight: dict[str, Call] = field(default_factory=dict)
    ending_call: Call | None = None
    """The call whose receipt ends the run, and whose result is the output."""
    handoff: Call | None = None
    """The call that is about to hand the conversation on."""
    active_agent: str | None = None
    """The agent to which the conversation has been handed."""

    spent: Spending = field(default_factory=Spending)
    turn: CurrentTurn = field(default_factory=CurrentTurn)
    server: ServerSide = field(default_factory=ServerSide)
    edits: ViewEdits = field(default_factory=ViewEdits)

    # The rest is not in the run's own journal.
    earlier: "Run | None" = field(default=None, compare=False, repr=False)
    """The run before it in its conversation, which has ended."""
    inner: "dict[str, Run]" = field(default_factory=dict, compare=False, repr=False)
    """By call id. They are read from the store once the run is to become an outcome."""
    kept_in: str | None = field(default=None, compare=False, repr=False)
    """As `Store.location`."""
    rendered: Any = field(default=None, compare=False, repr=False)
    """Kept by the view of a later run, so that each run is rendered once."""
    ledger: Ledger = field(default=UNREAD, compare=False, repr=False)
    """Its conversation's, as last read, and with the run's own changes since."""
    outer_tasks: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The task ids of the runs around it, the outermost first. Its owner knows them."""

    @property
    def id(self) -> str:
        return self.start.run_id

    @property
    def tasks(self) -> tuple[str, ...]:
        return (*self.outer_tasks, self.task.id)

    @property
    def has_new_input(self) -> bool:
        """Whether it begins with new words for the model, and does not merely carry a turn on."""
        return bool(self.start.parts or self.server.reported_writes)

    @property
    def first_origin(self) -> Origin:
        """The model in whose format `start.history` is."""
        return self.inherited.origin or Origin(self.start.protocol, self.start.model)

    @property
    def mends_in_force(self) -> list[Mended]:
        """The mends that hold now.

        One that did not help would only cost the model what it hides.
        """
        mends = self.edits.mends
        return mends[: self.edits.mends_that_helped] if self.kind == "final" else mends

    @property
    def ended_in_overflow(self) -> bool:
        error = self.reply.error
        return self.state == "incomplete" and error is not None and error.is_context_overflow

    @property
    def awaits_switch(self) -> bool:
        return self.state in ("falling_back", "handing_off") and not self.in_flight

    @property
    def next_agent_and_rank(self) -> tuple[str | None, int]:
        """The agent that is to carry it on, and the rank of that agent's model."""
        if self.state == "handing_off" and self.handoff:
            return self.handoff.spec.hands_to, 0
        rank = self.origin.rank if self.attempts else 0
        return self.active_agent, rank + (self.state == "falling_back")

    @property
    def is_bound_to_protocol(self) -> bool:
        return bool(self.attempts) and self.state not in ("falling_back", "handing_off")

    @property
    def id_prefix(self) -> str:
        """The prefix for the ids of the latest response's calls, where the server gives none."""
        return f"{self.start.nonce[:8]}_{len(self.attempts)}"

    @property
    def reply(self) -> Reply:
        """The latest attempt's reply.

        A user's row may ask before there is one, and gets a blank.
        """
        replies = self.attempt.replies
        return replies[-1].reply if replies else Reply()

    @property
    def attempt(self) -> Attempt:
        """The latest attempt, or a blank before the first request."""
        if self.attempts:
            return self.attempts[-1]
        return Attempt(r.Requested(0, None, None, False), origin=self.origin)

    @property
    def answering(self) -> Reply:
        """The latest reply, with the answer that the hooks have let stand."""
        return self.reply.saying(self.attempt.replacement)

    @property
    def answer(self) -> str:
        if self.ending_call is None or self.attempt.replacement is not None:
            return self.answering.answer
        result = self.ending_call.receipt and self.ending_call.receipt.result
        if result is None and self.ending_call.internal.note_for_model:
            return ""  # The result is missing.
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    @property
    def words_for_user(self) -> str | None:
        """The reply: the model's text, and after it turnstate's own words."""
        if self.state not in WITH_REPLY:
            return None
        told = self.attempt.told
        if self.state == "awaiting_confirmation":
            text = self.attempt.text_beside_calls if len(told) == 1 else ""
            # With the question's closing words, it could pass a quote of its own for the real one.
            text = "" if told[-1].text.rpartition("\n\n")[2] in text else text
        elif told and not told[-1].question:
            text = self.answer
        else:
            return self.answer
        return f"{before_own_words(text).rstrip()}\n\n{told[-1].text}".lstrip()

    @property
    def question(self) -> r.ToldUser | None:
        """The question to which the user's next message can say yes."""
        return self.attempt.told[-1] if self.state == "awaiting_confirmation" else None

    @property
    def yeses(self) -> dict[str, r.MessageReceived]:
        """The messages that it has taken as a yes, by their ids."""
        if not any(attempt.told for attempt in self.attempts):
            return {}
        return {x.id: x for x in self.journal if isinstance(x, r.MessageReceived) and x.answers}

    @property
    def is_busy(self) -> bool:
        # An early read can outlast the response that asked for it, and its result is recorded.
        return self.kind == "working" or bool(self.in_flight)

    @property
    def is_over(self) -> bool:
        """Whether nothing more will be recorded."""
        return self.kind == "final" and not self.is_busy

    @property
    def is_in_line(self) -> bool:
        """Whether it is a message that still waits for its turn."""
        return self.awaits_turn and self.kind != "final"

    def lineage(self) -> "Iterator[Run]":
        """Yield the run, and then each one that it follows, back to the conversation's first."""
        run: Run | None = self
        while run:
            yield run
            run = run.earlier

    def back_to(self, is_last: "Callable[[Run], object]") -> "Iterator[Run]":
        """Yield its lineage, up to and including the first run that passes the test."""
        for run in self.lineage():
            yield run
            if is_last(run):
                return

    def since_summary(self) -> "Iterator[Run]":
        """Yield its lineage, back to the run in which the latest summary's part ends."""
        summary = None
        for run in self.lineage():
            yield run
            if summary is None and run.edits.summaries:
                summary = run.edits.summary_in_use
            if summary and summary.asked.span.nonce == run.start.nonce:
                return

    def since_latest_turn(self) -> "Iterator[Run]":
        """Yield its lineage, back to the latest run in which the model had a turn."""
        return self.back_to(lambda run: run.spent.turns)

    def at_this_task(self) -> "Iterator[Run]":
        """Yield its lineage, back to the run that began its task."""
        for run in self.lineage():
            yield run
            if not (run.inherited.is_same_task or (run.awaits_turn and run is not self)):
                return

    def graph_of_task(self, name: str) -> Object | None:
        return next(filter(None, (run.task.graphs.get(name) for run in self.lineage())), None)

    def receipts(self, *, seen_by_model: bool = False) -> list[Receipt]:
        """Return the receipts of the whole task, which may have begun in an earlier run."""
        found: list[Receipt] = []
        for run in self.at_this_task():
            found[:0] = run.own_receipts(seen_by_model=seen_by_model or run is not self)
            found[:0] = map(Receipt.copy, run.inherited.receipts)
        return list({(receipt.on_server, receipt.id): receipt for receipt in found}.values())

    def own_receipts(self, *, seen_by_model: bool = False) -> list[Receipt]:
        calls = (call for call in self.calls.values() if call.internal.is_due or not seen_by_model)
        found = list(filter(None, (call.receipt for call in calls)))
        return found + [_receipt_of(x) for x in self.server_actions() if x.state == "succeeded"]

    @property
    def has_server_work(self) -> bool:
        replies = (replied.reply for attempt in self.attempts for replied in attempt.replies)
        return self.attempt.request.may_write or any(reply.server_items for reply in replies)

    @property
    def has_approved_server_call(self) -> bool:
        return any(call.state == "handed_over" for call in self.calls.values())

    def numbered_server_actions(self) -> dict[str, ServerAction]:
        """Return the server's actions by their ids in the ledger, as a person has settled them."""
        found = {}
        for number, action in enumerate(_server_actions(self.attempts), 1):
            if settled := self.server.settlements.get(entry_id := f"{self.start.nonce}-s{number}"):
                state: Any = "succeeded" if settled.is_applied else "failed"
                action = replace(action, state=state, result=settled.result)
            found[entry_id] = action
        return found

    def server_actions(self, *, kept_only: bool = False) -> list[ServerAction]:
        if kept_only:
            return _server_actions([attempt for attempt in self.attempts if attempt.is_kept])
        return list(self.numbered_server_actions().values())

    def unknown_server_writes(self) -> dict[str, ServerAction]:
        """Return the server's writes that may have run. One that a kept turn left open has not."""
        actions = self.numbered_server_actions().items()
        unknown = {name: x for name, x in actions if x.state == "unknown" and x.may_write}
        since = self.attempts[self.turn.first_attempt :]
        if unknown and PROTOCOLS[self.origin.protocol].leaves_server_calls_open:
            # With a call's result for an answer, the server would run it for a later message.
            return unknown if self.ending_call or any(x.has_begun for x in since) else {}
        return unknown

    @property
    def waits_for_server(self) -> bool:
        """Whether it waits with an answer, for a word on a write by one of the server's tools."""
        return self.state == "unknown_effect" and not self.due

    @property
    def waits(self) -> list[c.Wait]:
        if self.waits_for_server:
            writes = self.unknown_server_writes().items()
            return [wait_for_server(name, x.name, x.arguments) for name, x in writes]
        return [wait for call in self.unended.values() for wait in call.waits]

    @property
    def blocking_waits(self) -> list[c.Wait]:
        """The waits that hold the run up. No approval is asked for while an effect is in doubt."""
        return self.waits_in(self.state)

    def waits_in(self, state: str) -> list[c.Wait]:
        """Return the waits that would hold the run up in a state."""
        of_calls = _CALLS_BY_STATE.get(state, "awaiting_approval")
        return [wait for wait in self.waits if wait.state == of_calls]

    def deadline_in(self, state: str) -> float | None:
        """Return when the first wait would run out in a state. Nothing moves past a doubt."""
        waits = () if state == "unknown_effect" else self.waits
        return min((wait.deadline for wait in waits if wait.deadline), default=None)

    @property
    def waiting(self) -> list[Call]:
        """The calls that hold the run up, each under the id by which a person decides on it."""
        return [
            as_call(x)
            if x.ref.is_inner or self.waits_for_server
            else replace(self.calls[x.ref.path[0]], id=str(x.ref))
            for x in self.blocking_waits
        ]

    def lost_reply(self) -> Reply | None:
        """Return what is known of the response that was under way when the run's owner was lost."""
        if self.state != "generating":
            return None
        cause = Fault("the process that was reading the response was lost", should_retry=True)
        if self.attempt.is_released:
            cause = Fault("the run was handed to another process", should_retry=True, retry_after=0)
        return Reply(response_id=self.attempts[-1].job_id, error=cause)


def _server_actions(attempts: list[Attempt]) -> list[ServerAction]:
    found = []
    for _, group in groupby(attempts, lambda attempt: attempt.origin.protocol):
        replies = [x.reply for attempt in group if (x := attempt.fullest)]
        if any(reply.server_items for reply in replies):
            found += actions_in(replies)
    return found


def _receipt_of(action: ServerAction) -> Receipt:
    effect: Effect = "write" if action.may_write else "read"
    return Receipt(action.id, action.name, action.arguments, action.result, effect, on_server=True)
