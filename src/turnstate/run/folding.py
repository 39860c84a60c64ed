"""Add up a run from its records. No guard and no user code runs here."""

import copyreg
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from rpds import HashTrieMap

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal import view_changes as v
from turnstate.journal.beginnings import Inheritance, TaskStart
from turnstate.journal.ledger import UNREAD, Ledger
from turnstate.journal.receipts import Receipt
from turnstate.journal.rulings import (
    Ruled,
    StatesDoubted,
    StatesRefolded,
    TaskDrawn,
    TaskMoved,
    TasksChanged,
)
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Usage
from turnstate.protocols.server_state import anchor_after
from turnstate.protocols.values import copied
from turnstate.run.call import IN_FLIGHT, Call
from turnstate.run.state import Attempt, Run, Summary

_NO_STATES: "HashTrieMap[str, str | None]" = HashTrieMap()


def fold(records: Sequence[r.Record], earlier: Run | None = None) -> Run:
    """`earlier` is the run that it follows, where the records do not bring that along."""
    start = records[0]
    assert isinstance(start, r.Started)
    run = Run(
        start,
        Origin(start.protocol, start.model),
        start.duty,
        # A blocked prompt never gets its turn, and so leaves the conversation as it was.
        awaits_turn=start.if_busy is not None or start.is_blocked,
        earlier=earlier,
        journal=[start],
        last_seen=start.at,
        is_ahead_of_anchor=bool(start.parts),
        task_id=start.run_id if start.parent else start.nonce,
        task_graphs={task.name: task.graph for task in start.tasks if task.graph},
    )
    _take_files(run, start.tasks)
    _inherit(run, start.inherited)
    for record in records[1:]:
        apply(run, record)
    return run


def rewind(run: Run, length: int, ledger: Ledger) -> None:
    """Take back the records from there on, which were not stored, and go on from that ledger."""
    then = fold(run.journal[:length], run.earlier)
    then.ledger, then.outer_tasks = ledger, run.outer_tasks
    for each in fields(run):
        setattr(run, each.name, getattr(then, each.name))


def with_earlier(records: Sequence[r.Record], earlier: Run | None) -> list[r.Record]:
    """The records, bringing that run along as the one before."""
    return [
        replace(record, inherited=replace(record.inherited, earlier=earlier))
        if isinstance(record, r.Started | r.Admitted) and record.inherited
        else record
        for record in records
    ]


def _unfolded(journals: Sequence[Sequence[r.Record]], ledger: Ledger | None) -> Run | None:
    run = None
    for journal in journals:
        run = fold(journal, run)
    if run and ledger:
        run.ledger = ledger
    return run


def _take_files(run: Run, files: list[TaskStart]) -> None:
    """A machine that the run had before keeps its states, and any other is in its first."""
    before = {(file.name, file.per): run.task_states.get(file.name) for file in run.task_files}
    run.task_files, run.task_states = files, {}
    for file in (file for file in files if file.state != ""):
        first = _NO_STATES if file.per else _NO_STATES.insert("", file.state)
        run.task_states[file.name] = before.get((file.name, file.per)) or first


def _inherit(run: Run, inherited: Inheritance | None) -> None:
    if inherited is None:
        return
    run.inherited, run.earlier = inherited, inherited.earlier or run.earlier
    run.tuning, run.container, run.anchor = inherited.tuning, inherited.container, inherited.anchor
    run.is_ahead_of_anchor |= inherited.is_ahead_of_anchor or bool(inherited.nudge)
    run.origin, run.holder = run.first_origin, inherited.holder
    earlier = [latest_at_work(run.earlier)] if run.earlier else []
    if inherited.is_same_task:
        run.task_id = inherited.task or next((x.task_id for x in earlier), run.task_id)
    for file in (file for file in run.task_files if file.name in run.task_states):
        if file.lasts and run.earlier:
            _carry_states(run, file, run.earlier.lineage())
        elif inherited.is_same_task:
            _carry_states(run, file, earlier)
    run.task_states |= {name: HashTrieMap(copies) for name, copies in inherited.states.items()}


def _carry_states(run: Run, file: TaskStart, earlier: Iterable[Run]) -> None:
    """Other agents may have had the conversation since a machine was last in use."""
    for other in (other for other in earlier if not other.awaits_turn):
        is_same = any((x.name, x.per) == (file.name, file.per) for x in other.task_files)
        if is_same and file.name in other.task_states:
            run.task_states[file.name] = other.task_states[file.name]
            return


def latest_at_work(earlier: Run) -> Run:
    """A run that was cancelled in the line adds its prompt, and nothing else."""
    return next((run for run in earlier.lineage() if not run.awaits_turn), earlier)


def apply(run: Run, record: r.Record) -> None:
    """Add a record to the run, in place: a copy for each record would make runs quadratic."""
    run.journal.append(record)
    match record:
        case r.Transition(call_id=None):
            _move_run(run, record)
        case r.Transition(call_id=str(call_id)):
            _move_call(run, run.calls[call_id], record)
        case r.Requested():
            run.attempts.append(Attempt(record, origin=run.origin))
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
            run.verdict = run.attempt.checked = record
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
            run.unanswered.append(record)
        case r.Acknowledged(response_id=response_id):
            run.attempts[-1].job_id = response_id
        case TaskMoved():
            # A copy whose row could not be evaluated, and that stays, is as if it was not tried.
            if not (record.why and record.dest):
                _set_states(run, record.machine, {record.key: record.dest})
            run.task_path.append(record)
            if record.ends_run and (call := run.calls[record.call_id]).receipt:
                run.ending_call = run.ending_call or call
        case TaskDrawn(name=name, graph=graph):
            run.task_graphs[name] = graph
        case TasksChanged(tasks=files):
            _take_files(run, files)
        case StatesRefolded(machine=machine):
            if record.is_whole:
                run.task_states[machine] = _NO_STATES
            _set_states(run, machine, record.states)
        case StatesDoubted(causes=causes):
            run.state_doubts = causes
        case r.ServerWriteSettled(entry_id=entry_id):
            run.server_settlements[entry_id] = record
        case r.Told(about=about):
            run.anchor = None
            run.told.update(about)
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
        case v.ModelChanged() | v.HandedOff() | v.Compacted() | v.Mended():
            _edit_view(run, record)
        case v.NotCompacted():
            run.is_compact = True
        case v.SummaryAsked():
            run.summaries.append(Summary(record, run.turns))
        case v.Summarised():
            run.summaries[-1].ended = record
            for attempt in record.attempts:
                _count(run, attempt.reply.usage, 1)


def _set_states(run: Run, machine: str, states: dict[str, str | None]) -> None:
    run.task_states[machine] = run.task_states.get(machine, _NO_STATES).update(states)


def _edit_view(run: Run, record: v.ModelChanged | v.HandedOff | v.Compacted | v.Mended) -> None:
    run.anchor, run.edited_at = None, len(run.attempts)
    match record:
        case v.Mended():
            run.mends.append(record)
        case v.ModelChanged():
            is_same_server = record.to.is_like(run.origin)
            run.origin, run.tuning, run.retries = record.to, Tuning(), 0
            run.container = run.container if is_same_server else None
        case v.HandedOff():
            run.holder, run.handoff, run.handoffs = record.agent, None, run.handoffs + 1
        case v.Compacted():
            run.compactions.append((record, run.summaries[-1].text if record.summarised else None))
            if record.summarised:
                run.summaries[-1].is_used = True
            # To read again what was left out is no lack of progress.
            run.rounds_seen.clear()


def _count(run: Run, usage: Usage | None, sign: int) -> None:
    if usage:
        run.tokens += sign * usage.total_tokens
        run.cost += sign * (usage.cost or 0)


def _keep_turn(run: Run) -> None:
    attempt, reply = run.attempts[-1], run.reply
    attempt.is_kept = True
    run.container = reply.container or run.container
    run.turns += 1
    run.compaction_steps, run.is_compact, run.unanswered = 0, False, []
    run.mending_steps, run.mends_that_helped = 0, len(run.mends)
    run.turn_start, run.retries, run.wants_format = len(run.attempts), 0, False
    run.has_uncounted_turn |= reply.usage is None
    run.has_unpriced_turn |= reply.usage is None or reply.usage.cost is None
    basis, run.is_ahead_of_anchor = attempt.request.basis, False
    run.anchor = None
    if basis and attempt.replacement is None:
        run.anchor = anchor_after(basis, attempt.replies[0].reply, reply)


def _note_call(run: Run, call: Call, event: c.CallEvent) -> None:
    used_before = call.usage
    call.note(event)
    if call.usage is not used_before:
        _count(run, used_before, -1)
        _count(run, call.usage, 1)


def _tick(run: Run, at: float) -> None:
    if run.kind == "working" and not run.awaits_turn:
        run.worked_seconds += max(0, at - run.last_seen)
    run.last_seen = at


def _move_run(run: Run, step: r.Transition) -> None:
    _tick(run, step.at)
    run.path.append(step)
    run.state, run.kind = step.dest, step.kind
    run.retries += step.dest == "backing_off"
    run.mending_steps += step.dest == "mending"
    if step.dest == "compacting":
        run.compaction_steps += 1
        if step.source != "summarising":
            run.has_overflowed = step.trigger != "send"


def _move_call(run: Run, call: Call, step: r.Transition) -> None:
    _tick(run, step.at)
    call.move(step)
    if step.kind == "final":
        run.unended.pop(call.id, None)
    if step.dest in IN_FLIGHT:
        run.in_flight[call.id] = call
    else:
        run.in_flight.pop(call.id, None)
    if step.dest == "repeated":
        call.repeats = call.repeats or _first_receipt(run, call)
        call.result, call.error = copied(call.repeats and call.repeats.result), None
    if call.terms.ends_run and step.dest in ("succeeded", "repeated"):
        run.ending_call = run.ending_call or call
    if call.terms.hands_to and step.dest == "succeeded":
        run.handoff = call


def _first_receipt(run: Run, call: Call) -> Receipt | None:
    """Formats 1 and 2 did not record the receipt of a repeated call if the history had it."""
    key = call.name, call.terms.key
    for each in run.lineage():
        same = (x.receipt for x in each.calls.values() if (x.name, x.terms.key) == key)
        for receipt in filter(None, [*same, *each.inherited.done_once]):
            if (receipt.name, receipt.key) == key:
                return receipt
    return None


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


def _flattened(run: Run) -> tuple[Any, ...]:
    """As a flat list, since a long conversation would be too deep to pickle or to copy."""
    journals = [with_earlier(each.journal, None) for each in run.lineage()][::-1]
    return _unfolded, (journals, None if run.ledger is UNREAD else run.ledger)


copyreg.pickle(Run, _flattened)
