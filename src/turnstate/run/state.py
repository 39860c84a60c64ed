"""A run as the fold of its records. No guard and no user code runs here."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal.receipts import Effect, Evidence, Receipt, as_given
from turnstate.journal.rulings import Ruled
from turnstate.machine.spec import Kind
from turnstate.protocols import PROTOCOLS
from turnstate.protocols.faults import Fault
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Reply, Usage
from turnstate.protocols.server_actions import ServerAction
from turnstate.protocols.server_state import Anchor, anchor_after
from turnstate.protocols.server_tools import may_have_effects
from turnstate.protocols.values import Object, copied
from turnstate.run.call import IN_FLIGHT, Call, as_call
from turnstate.task.policy import moved


@dataclass(slots=True)
class Attempt:
    """One request to the model. Reading the same response again adds to `replies`."""

    request: r.Requested
    replies: list[r.Replied] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    is_kept: bool = False
    job_id: str | None = None

    @property
    def fullest(self) -> r.Replied | None:
        """The latest reply that told something about the response itself."""
        telling = (x for x in reversed(self.replies) if x.reply.response_id or x.reply.text)
        return next(telling, self.replies[0] if self.replies else None)


@dataclass(slots=True)
class Run:
    start: r.Started
    duty: r.Duty | None = None
    inherited: r.Inheritance = field(default=r.Inheritance())
    awaits_turn: bool = False
    """Whether it is in a conversation's line and has not been admitted. It may have ended there."""
    earlier: "Run | None" = field(default=None, compare=False, repr=False)
    """The run before it in its conversation, which has ended."""
    rendered: Any = field(default=None, compare=False, repr=False)
    """Kept by the view of a later run, so that each run is rendered once."""
    state: str = "ready"
    kind: Kind = "working"
    journal: list[r.Record] = field(default_factory=list)
    path: list[r.Transition] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    due: list[Call] = field(default_factory=list)
    """The calls whose results the model has yet to be told."""
    unended: dict[str, Call] = field(default_factory=dict)
    """Those of them that have not reached a final state, in the model's order."""
    in_flight: dict[str, Call] = field(default_factory=dict)
    tuning: Tuning = field(default_factory=Tuning)
    container: str | None = None
    verdict: r.Checked | None = None
    stopping: r.StopTrigger | None = None
    turns: int = 0
    turn_start: int = 0
    """The index of the current turn's first attempt."""
    retries: int = 0
    repairs: int = 0
    tokens: int = 0
    cost: float = 0
    has_uncounted_turn: bool = False
    has_unpriced_turn: bool = False
    anchor: Anchor | None = None
    is_ahead_of_anchor: bool = False
    """Whether something was said since the model's latest turn."""
    errored: set[str] = field(default_factory=set)
    """The writes that reported an error, by name and arguments."""
    rounds_seen: set[str] = field(default_factory=set)
    stale_rounds: int = 0
    wants_format: bool = False
    worked_seconds: float = 0
    last_seen: float = 0
    task_states: r.States = field(default_factory=dict)
    task_graphs: dict[str, Object] = field(default_factory=dict)
    """Those that differ from an earlier run's."""
    evidence: list[Evidence] = field(default_factory=list)
    """What facts are folded from, in order."""
    learnt: Any = field(default=None, compare=False, repr=False)
    """Kept by `standing.py`, so that each receipt is folded once."""
    not_followed: list[Call] = field(default_factory=list)
    ending_call: Call | None = None
    """The call whose receipt ends the run, and whose result is the output."""
    task_path: list[r.TaskMoved] = field(default_factory=list)
    done_once: dict[tuple[str, str | None], Receipt] = field(default_factory=dict)
    """Receipts by tool and business key."""

    @property
    def id(self) -> str:
        return self.start.run_id

    @property
    def id_prefix(self) -> str:
        """For the ids of the latest response's calls, where the server gives none."""
        return f"{self.start.nonce[:8]}_{len(self.attempts)}"

    @property
    def reply(self) -> Reply:
        """The latest attempt's. A user's row may ask before there is one, and gets a blank."""
        replies = self.attempt.replies
        return replies[-1].reply if replies else Reply()

    @property
    def attempt(self) -> Attempt:
        """The latest, or a blank before the first request."""
        return self.attempts[-1] if self.attempts else Attempt(r.Requested(0, None, None, False))

    @property
    def task_state(self) -> str | None:
        """That of the first machine without `per`."""
        names = (task.name for task in self.start.tasks if task.state != "" and not task.per)
        return next((self.task_states[name][""] for name in names), None)

    @property
    def answer(self) -> str:
        if self.ending_call is None:
            return self.reply.answer
        result = self.ending_call.receipt and self.ending_call.receipt.result
        return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)

    @property
    def is_busy(self) -> bool:
        # An early read can outlast the response that asked for it, and its result is recorded.
        return self.kind == "working" or bool(self.in_flight)

    @property
    def is_over(self) -> bool:
        """Nothing more will be recorded."""
        return self.kind == "final" and not self.is_busy

    def __reduce__(self) -> tuple[Any, ...]:
        """As a flat list, since a long conversation would be too deep to pickle or to copy."""
        return _unfolded, ([with_earlier(run.journal, None) for run in self.lineage()][::-1],)

    def lineage(self) -> "Iterator[Run]":
        """This run, and then each one that it follows, back to the conversation's first."""
        run: Run | None = self
        while run:
            yield run
            run = run.earlier

    def at_this_task(self) -> "Iterator[Run]":
        """Its lineage, back to the run that began its task."""
        for run in self.lineage():
            yield run
            if not (run.inherited.is_same_task or (run.awaits_turn and run is not self)):
                return

    def graph_of_task(self, name: str) -> Object | None:
        return next(filter(None, (run.task_graphs.get(name) for run in self.lineage())), None)

    def first_receipt(self, call: Call) -> Receipt | None:
        """That of an earlier call with the same business key."""
        if call.terms.key is None:
            return None
        found = (run.done_once.get((call.name, call.terms.key)) for run in self.lineage())
        return next(filter(None, found), None)

    def receipts(self, *, seen_by_model: bool = False) -> list[Receipt]:
        """Those of the whole task, which may have begun in an earlier run."""
        found: list[Receipt] = []
        for run in self.at_this_task():
            found[:0] = run.own_receipts(seen_by_model=seen_by_model or run is not self)
            found[:0] = map(Receipt.copy, run.inherited.receipts)
        return list({(receipt.on_server, receipt.id): receipt for receipt in found}.values())

    def own_receipts(self, *, seen_by_model: bool = False) -> list[Receipt]:
        calls = (call for call in self.calls.values() if call.is_due or not seen_by_model)
        found = list(filter(None, (call.receipt for call in calls)))
        for action in self.server_actions():
            if action.state == "succeeded":
                effect: Effect = (
                    "write" if action.server or may_have_effects(action.name) else "read"
                )
                found.append(
                    Receipt(
                        action.id,
                        action.name,
                        action.arguments,
                        action.result,
                        effect,
                        on_server=True,
                    )
                )
        return found

    def server_actions(self) -> list[ServerAction]:
        replies = [x.reply for attempt in self.attempts if (x := attempt.fullest)]
        if not any(reply.server_items for reply in replies):
            return []
        return PROTOCOLS[self.start.protocol].server_actions(replies)

    @property
    def waits(self) -> list[c.Wait]:
        return [wait for call in self.unended.values() for wait in call.waits]

    @property
    def blocking_waits(self) -> list[c.Wait]:
        """Those that hold the run up. An approval is not asked for while an effect is in doubt."""
        state = "unknown" if self.state == "unknown_effect" else "awaiting_approval"
        return [wait for wait in self.waits if wait.state == state]

    @property
    def waiting(self) -> list[Call]:
        """The calls that hold the run up, each under the id by which a person decides on it."""
        return [
            as_call(x) if x.ref.is_inner else replace(self.calls[x.ref.path[0]], id=str(x.ref))
            for x in self.blocking_waits
        ]

    def lost_reply(self) -> Reply | None:
        """What is known of the response that was under way when the run's owner was lost."""
        if self.state != "generating":
            return None
        cause = Fault("the process that was reading the response was lost", should_retry=True)
        return Reply(response_id=self.attempts[-1].job_id, error=cause)


def fold(records: Sequence[r.Record], earlier: Run | None = None) -> Run:
    """`earlier` is the run that it follows, where the records do not bring that along."""
    start = records[0]
    assert isinstance(start, r.Started)
    run = Run(
        start,
        start.duty,
        awaits_turn=start.if_busy is not None,
        earlier=earlier,
        journal=[start],
        last_seen=start.at,
        is_ahead_of_anchor=bool(start.parts),
        task_states={x.name: {} if x.per else {"": x.state} for x in start.tasks if x.state != ""},
        task_graphs={task.name: task.graph for task in start.tasks if task.graph},
    )
    _inherit(run, start.inherited)
    for record in records[1:]:
        apply(run, record)
    return run


def with_earlier(records: Sequence[r.Record], earlier: Run | None) -> list[r.Record]:
    """The records, bringing that run along as the one before."""
    return [
        replace(record, inherited=replace(record.inherited, earlier=earlier))
        if isinstance(record, r.Started | r.Admitted) and record.inherited
        else record
        for record in records
    ]


def _unfolded(journals: Sequence[Sequence[r.Record]]) -> Run | None:
    run = None
    for journal in journals:
        run = fold(journal, run)
    return run


def _inherit(run: Run, inherited: r.Inheritance | None) -> None:
    if inherited is None:
        return
    run.inherited, run.earlier = inherited, inherited.earlier or run.earlier
    run.tuning, run.container, run.anchor = inherited.tuning, inherited.container, inherited.anchor
    run.is_ahead_of_anchor |= inherited.is_ahead_of_anchor or bool(inherited.nudge)
    run.errored = set(inherited.errored)
    run.done_once = {(receipt.name, receipt.key): receipt for receipt in inherited.done_once}
    run.task_states = run.task_states | inherited.states
    # Format 1 kept only these receipts.
    kept = {receipt.id: receipt for receipt in [*inherited.done_once, *inherited.receipts]}
    run.evidence = [*inherited.evidence] or [
        Evidence(as_given(receipt, {}), run.start.at)
        for receipt in kept.values()
        if not receipt.on_server
    ]


def apply(run: Run, record: r.Record) -> None:
    """Add a record to the run, in place: a copy for each record would make runs quadratic."""
    run.journal.append(record)
    match record:
        case r.Transition(call_id=None):
            _move_run(run, record)
        case r.Transition(call_id=str(call_id)):
            _move_call(run, run.calls[call_id], record)
        case r.Requested():
            run.attempts.append(Attempt(record))
        case r.Replied(reply=reply):
            run.attempts[-1].replies.append(record)
            _count(run, reply.usage, 1)
        case r.TurnKept():
            _keep_turn(run)
        case r.CallOpened():
            _open_call(run, record)
        case r.CallsDue(call_ids=call_ids):
            run.due = [run.calls[call_id] for call_id in call_ids]
            for call, wire in zip(run.due, run.reply.calls, strict=True):
                call.wire, call.is_due = call.terms.read_as or wire, True
            run.unended = {call.id: call for call in run.due if not call.has_ended}
        case c.CallEvent():
            _note_call(run, run.calls[record.call_id], record)
        case r.ResultsReturned(fingerprint=fingerprint):
            run.due, run.is_ahead_of_anchor = [], True
            if fingerprint:
                run.stale_rounds = run.stale_rounds + 1 if fingerprint in run.rounds_seen else 0
                run.rounds_seen.add(fingerprint)
        case r.Checked():
            run.verdict = record
        case r.Forbidden(call_id=call_id, message=message):
            run.calls[call_id].error = message
        case r.RepairAsked():
            run.is_ahead_of_anchor = True
            run.repairs += 1
            run.wants_format = bool(run.verdict and run.verdict.lacks_only_format)
        case r.Admitted(inherited=inherited):
            run.awaits_turn = False
            _inherit(run, inherited)
        case r.Heard():
            run.is_ahead_of_anchor, run.wants_format = True, False
        case r.Acknowledged(response_id=response_id):
            run.attempts[-1].job_id = response_id
        case r.TaskMoved():
            run.task_states = moved(run.task_states, [record])
            run.task_path.append(record)
            if record.ends_run and (call := run.calls[record.call_id]).receipt:
                run.ending_call = run.ending_call or call
        case r.TaskDrawn(name=name, graph=graph):
            run.task_graphs[name] = graph
        case r.NotFollowed(call_id=call_id):
            run.not_followed.append(run.calls[call_id])
        case Ruled():
            _note_ruling(run.calls[record.call_id], record)
        case r.DutyChanged(duty=duty):
            run.duty = duty
        case r.Recovered(at=at):
            run.last_seen = at
        case r.Tuned(tuning=tuning):
            run.tuning = tuning
        case r.Stopping(trigger=trigger):
            run.stopping = trigger


def _count(run: Run, usage: Usage | None, sign: int) -> None:
    if usage:
        run.tokens += sign * usage.total_tokens
        run.cost += sign * (usage.cost or 0)


def _keep_turn(run: Run) -> None:
    attempt, reply = run.attempts[-1], run.reply
    attempt.is_kept = True
    run.container = reply.container or run.container
    run.turns += 1
    run.turn_start, run.retries, run.wants_format = len(run.attempts), 0, False
    run.has_uncounted_turn |= reply.usage is None
    run.has_unpriced_turn |= reply.usage is None or reply.usage.cost is None
    basis, run.is_ahead_of_anchor = attempt.request.basis, False
    run.anchor = anchor_after(basis, attempt.replies[0].reply, reply) if basis else None


def _note_call(run: Run, call: Call, event: c.CallEvent) -> None:
    used_before = call.usage
    call.note(event)
    if call.usage is not used_before:
        _count(run, used_before, -1)
        _count(run, call.usage, 1)
    if isinstance(event, c.KeyTaken):
        run.done_once[call.name, call.terms.key] = event.receipt


def _tick(run: Run, at: float) -> None:
    if run.kind == "working" and not run.awaits_turn:
        run.worked_seconds += max(0, at - run.last_seen)
    run.last_seen = at


def _move_run(run: Run, step: r.Transition) -> None:
    _tick(run, step.at)
    run.path.append(step)
    run.state, run.kind = step.dest, step.kind
    run.retries += step.dest == "backing_off"


def _move_call(run: Run, call: Call, step: r.Transition) -> None:
    _tick(run, step.at)
    call.move(step)
    if step.kind == "final":
        run.unended.pop(call.id, None)
    if step.dest in IN_FLIGHT:
        run.in_flight[call.id] = call
    else:
        run.in_flight.pop(call.id, None)
    if step.dest == "errored" and call.effect == "write":
        run.errored.add(call.signature)
    if step.dest == "repeated":
        call.repeats = run.first_receipt(call)
        assert call.repeats, "a run is read with those before it"
        call.result, call.error = copied(call.repeats.result), None
    elif call.terms.key is not None and (receipt := call.receipt):
        run.done_once[call.name, receipt.key] = receipt
    if step.kind == "final":
        _take_evidence(run, call, step.at)


def _take_evidence(run: Run, call: Call, at: float) -> None:
    # An inner run's repeated call brings a receipt that this run may have counted.
    call.evidence = [
        x
        for x in call.evidence
        if x.receipt.key is None or not has_evidence(run.lineage(), x.receipt)
    ]
    if call.state == "succeeded" and call.effect:
        own = Receipt(
            call.id, call.name, call.values, call.recorded_result, call.effect, call.terms.key
        )
        call.evidence.append(Evidence(own, at))
    elif call.repeats and not has_evidence(run.lineage(), call.repeats):
        # It was earned on another branch, or in an inner run.
        call.evidence.append(Evidence(as_given(call.repeats, call.terms.defaults), at))
    run.evidence += call.evidence
    if call.terms.ends_run and call.state in ("succeeded", "repeated"):
        run.ending_call = run.ending_call or call


def has_evidence(runs: Iterator[Run], receipt: Receipt) -> bool:
    return any(each.receipt.id == receipt.id for run in runs for each in run.evidence)


def _note_ruling(call: Call, ruled: Ruled) -> None:
    call.passed_rules, call.broken_rules = ruled.passed, ruled.broken
    if call.state == "forbidden":
        call.error = " ".join(dict.fromkeys(broken.says for broken in ruled.forbidding))


def _open_call(run: Run, opened: r.CallOpened) -> None:
    asked, terms = opened.asked, opened.terms
    wire = terms.read_as or (run.reply.calls[asked] if isinstance(asked, int) else asked)
    run.calls[opened.id] = call = Call(
        *(opened.id, wire.name, copied(wire.arguments), terms.effect),
        error=terms.problem,
        idempotency_key=f"{run.start.nonce}-{len(run.calls) + 1}",
        wire=wire,
        terms=terms,
    )
    run.attempts[-1].calls.append(call)
