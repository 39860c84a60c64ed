"""Add up a run from its records. No guard and no user code runs here."""

import copyreg
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal import view_changes as v
from turnstate.journal.beginnings import Inheritance
from turnstate.journal.receipts import Evidence, Receipt, as_given
from turnstate.journal.rulings import NotFollowed, Ruled, TaskDrawn, TaskMoved
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Usage
from turnstate.protocols.server_state import anchor_after
from turnstate.protocols.values import copied
from turnstate.run.call import IN_FLIGHT, Call
from turnstate.run.state import Attempt, Run, Summary
from turnstate.task.policy import moved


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
        task_states={x.name: {} if x.per else {"": x.state} for x in start.tasks if x.state != ""},
        task_graphs={task.name: task.graph for task in start.tasks if task.graph},
    )
    _inherit(run, start.inherited)
    for record in records[1:]:
        apply(run, record)
    return run


def rewind(run: Run, length: int) -> None:
    """Take back the records from there on, which were not stored."""
    then = fold(run.journal[:length], run.earlier)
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


def _unfolded(journals: Sequence[Sequence[r.Record]]) -> Run | None:
    run = None
    for journal in journals:
        run = fold(journal, run)
    return run


def _inherit(run: Run, inherited: Inheritance | None) -> None:
    if inherited is None:
        return
    run.inherited, run.earlier = inherited, inherited.earlier or run.earlier
    run.tuning, run.container, run.anchor = inherited.tuning, inherited.container, inherited.anchor
    run.is_ahead_of_anchor |= inherited.is_ahead_of_anchor or bool(inherited.nudge)
    run.origin, run.holder = run.first_origin, inherited.holder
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
            run.task_states = moved(run.task_states, [record])
            run.task_path.append(record)
            if record.ends_run and (call := run.calls[record.call_id]).receipt:
                run.ending_call = run.ending_call or call
        case TaskDrawn(name=name, graph=graph):
            run.task_graphs[name] = graph
        case NotFollowed(call_id=call_id):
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
        case v.ModelChanged() | v.HandedOff() | v.Compacted():
            _edit_view(run, record)
        case v.NotCompacted():
            run.is_compact = True
        case v.SummaryAsked():
            run.summaries.append(Summary(record, run.turns))
        case v.Summarised():
            run.summaries[-1].ended = record
            for attempt in record.attempts:
                _count(run, attempt.reply.usage, 1)


def _edit_view(run: Run, record: v.ModelChanged | v.HandedOff | v.Compacted) -> None:
    run.anchor, run.edited_at = None, len(run.attempts)
    match record:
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
    if call.terms.hands_to and call.state == "succeeded":
        run.handoff = call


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


def _flattened(run: Run) -> tuple[Any, ...]:
    """As a flat list, since a long conversation would be too deep to pickle or to copy."""
    return _unfolded, ([with_earlier(each.journal, None) for each in run.lineage()][::-1],)


copyreg.pickle(Run, _flattened)
