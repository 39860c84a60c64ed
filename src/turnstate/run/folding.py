"""Add up a run from its records. No guard and no user code runs here."""

import copyreg
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from rpds import HashTrieMap

from turnstate.journal import call_events as c
from turnstate.journal import records as r
from turnstate.journal import task_records as t
from turnstate.journal import view_changes as v
from turnstate.journal.ledger import UNREAD, Ledger, Receipt
from turnstate.protocols.history.translation import Origin
from turnstate.protocols.learnt import Tuning
from turnstate.protocols.reply import Usage
from turnstate.protocols.server_state import anchor_after
from turnstate.protocols.values import copied
from turnstate.run.call import IN_FLIGHT, Call, apply_event, apply_transition, note_needs
from turnstate.run.state import (
    Attempt,
    CurrentTurn,
    Run,
    ServerSide,
    Spending,
    Summary,
    TaskProgress,
)

_NO_STATES: "HashTrieMap[str, str | None]" = HashTrieMap()


def fold(records: Sequence[r.Record], earlier: Run | None = None) -> Run:
    """Add up a run. `earlier` is the run before it, where the records do not bring one along."""
    start = records[0]
    assert isinstance(start, r.Started)
    graphs = {task.name: task.graph for task in start.tasks if task.graph}
    run = Run(
        start,
        Origin(start.protocol, start.model),
        TaskProgress(start.run_id if start.parent else start.nonce, graphs=graphs),
        start.duty,
        # A blocked prompt never gets its turn, and so leaves the conversation as it was.
        awaits_turn=start.if_busy is not None or start.is_blocked,
        earlier=earlier,
        journal=[start],
        spent=Spending(counted_until=start.at),
        server=ServerSide(is_ahead_of_anchor=bool(start.parts)),
    )
    _take_files(run, start.tasks)
    _inherit(run, start.inherited)
    for record in records[1:]:
        apply(run, record)
    return run


def rewind(run: Run, length: int, ledger: Ledger) -> None:
    """Take back the records after `length`, which were not stored, and go on from `ledger`."""
    then = fold(run.journal[:length], run.earlier)
    then.ledger, then.outer_tasks = ledger, run.outer_tasks
    for each in fields(run):
        setattr(run, each.name, getattr(then, each.name))


def with_earlier(records: Sequence[r.Record], earlier: Run | None) -> list[r.Record]:
    """Return the records, with `earlier` attached as the run before."""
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


def _take_files(run: Run, files: list[t.TaskStart]) -> None:
    """Set the run's task files. A machine that it had keeps its states, and a new one starts."""
    before = {(file.name, file.per): run.task.states.get(file.name) for file in run.task.files}
    run.task.files, run.task.states = files, {}
    for file in (file for file in files if file.state != ""):
        first = _NO_STATES if file.per else _NO_STATES.insert("", file.state)
        run.task.states[file.name] = before.get((file.name, file.per)) or first


def _inherit(run: Run, inherited: r.Inheritance | None) -> None:
    if inherited is None:
        return
    run.inherited, run.earlier = inherited, inherited.earlier or run.earlier
    while inherited.replaces and run.earlier and run.earlier.start.nonce in inherited.replaces:
        run.earlier = run.earlier.earlier
    run.server.tuning = inherited.tuning
    run.server.container = inherited.container
    run.server.anchor = inherited.anchor
    run.server.is_ahead_of_anchor |= inherited.is_ahead_of_anchor or bool(inherited.nudge)
    run.origin, run.active_agent = run.first_origin, inherited.holder
    earlier = [latest_at_work(run.earlier)] if run.earlier and inherited.is_same_task else []
    if inherited.is_same_task:
        run.task.id = inherited.task or next((x.task.id for x in earlier), run.task.id)
    for file in (file for file in run.task.files if file.name in run.task.states):
        if file.lasts and run.earlier:
            _carry_states(run, file, run.earlier.lineage())
        elif inherited.is_same_task:
            _carry_states(run, file, earlier)
    run.task.states |= {name: HashTrieMap(copies) for name, copies in inherited.states.items()}


def _carry_states(run: Run, file: t.TaskStart, earlier: Iterable[Run]) -> None:
    """Take a machine's states from the latest run that had it, which may be some agents ago."""
    for other in (other for other in earlier if not other.awaits_turn):
        is_same = any((x.name, x.per) == (file.name, file.per) for x in other.task.files)
        if is_same and file.name in other.task.states:
            run.task.states[file.name] = other.task.states[file.name]
            return


def latest_at_work(earlier: Run) -> Run:
    """Return the latest run that got its turn. One cancelled in the line adds only its prompt."""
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
                call.wire = call.spec.read_as or wire
                call.internal = call.internal._replace(is_due=True)
            run.unended = {call.id: call for call in run.due if not call.has_ended}
        case c.CallEvent():
            _note_call(run, run.calls[record.call_id], record)
        case r.ResultsReturned(fingerprint=fingerprint):
            run.due, run.server.is_ahead_of_anchor = [], True
            if fingerprint:
                is_stale = fingerprint in run.spent.rounds_seen
                run.spent.stale_rounds = run.spent.stale_rounds + 1 if is_stale else 0
                run.spent.rounds_seen.add(fingerprint)
        case r.Checked():
            run.verdict = run.attempt.checked = record
        case r.Forbidden(call_id=call_id, message=message):
            run.calls[call_id].error = message
        case r.RepairAsked():
            run.server.is_ahead_of_anchor = True
            run.spent.repairs += 1
            run.turn.wants_format = bool(run.verdict and run.verdict.lacks_only_format)
        case r.Admitted(inherited=inherited):
            run.awaits_turn = False
            _inherit(run, inherited)
        case r.MessageReceived(answers=None):
            run.server.is_ahead_of_anchor, run.turn.wants_format = True, False
            run.turn.unanswered.append(record)
        case r.ToldUser():
            run.attempt.told.append(record)
            run.task.notices_told = len(run.task.notices)
        case c.ConfirmationAsked():
            run.calls[record.call_id].quote = record.quote
        case t.TextRuled():
            run.attempt.text_ruled = record
        case r.Acknowledged(response_id=response_id):
            run.attempts[-1].job_id = response_id
        case t.TaskMoved():
            _move_task(run, record)
        case t.TaskDrawn(name=name, graph=graph):
            run.task.graphs[name] = graph
        case t.TasksChanged(tasks=files):
            _take_files(run, files)
        case t.StatesRefolded(machine=machine):
            if record.is_whole:
                run.task.states[machine] = _NO_STATES
            _set_states(run, machine, record.states)
        case t.StatesDoubted(causes=causes):
            run.task.doubts = causes
        case r.ServerWriteSettled(entry_id=entry_id):
            run.server.settlements[entry_id] = record
        case r.ServerWritesReported(about=about):
            run.server.anchor = None
            run.server.reported_writes.update(about)
        case t.Ruled():
            _note_ruling(run.calls[record.call_id], record)
        case r.RequirementsChanged(duty=requirements):
            run.requirements = requirements
        case r.Recovered(at=at):
            run.spent.counted_until = at
        case r.Released(at=at):
            _note_release(run, at)
        case r.Tuned(tuning=tuning):
            run.server.tuning = tuning
        case r.Stopping(trigger=trigger):
            run.stopping = trigger
        case v.ModelChanged() | v.HandedOff() | v.Compacted() | v.Mended():
            _edit_view(run, record)
        case v.NotCompacted():
            run.turn.is_compact = True
        case v.SummaryAsked():
            run.edits.summaries.append(Summary(record, run.spent.turns))
        case v.Summarised():
            run.edits.summaries[-1].ended = record
            for attempt in record.attempts:
                _count(run, attempt.reply.usage, 1)


def _move_task(run: Run, moved: t.TaskMoved) -> None:
    # A copy whose row could not be evaluated, and that stays, is as if it was not tried.
    if not (moved.why and moved.dest):
        _set_states(run, moved.machine, {moved.key: moved.dest})
    run.task.path.append(moved)
    if moved.ends_run and (call := run.calls[moved.call_id]).receipt:
        run.ending_call = run.ending_call or call
    if moved.tells_model:
        call = run.calls[moved.call_id]
        guidance = (*call.internal.guidance, moved.tells_model)
        call.internal = call.internal._replace(guidance=guidance)
    if moved.tells_user:
        run.task.notices.append(moved.tells_user)


def _set_states(run: Run, machine: str, states: dict[str, str | None]) -> None:
    run.task.states[machine] = run.task.states.get(machine, _NO_STATES).update(states)


def _edit_view(run: Run, record: v.ModelChanged | v.HandedOff | v.Compacted | v.Mended) -> None:
    run.server.anchor, run.edits.latest_at = None, len(run.attempts)
    match record:
        case v.Mended():
            run.edits.mends.append(record)
        case v.ModelChanged():
            is_same_server = record.to.is_like(run.origin)
            run.origin, run.server.tuning, run.turn.retries = record.to, Tuning(), 0
            run.server.container = run.server.container if is_same_server else None
        case v.HandedOff():
            run.active_agent, run.handoff = record.agent, None
            run.spent.handoffs += 1
        case v.Compacted():
            run.edits.compactions.append(record)
            if record.summarised:
                run.edits.summaries[-1].is_used = True
            # To read again what was left out is no lack of progress.
            run.spent.rounds_seen.clear()


def _count(run: Run, usage: Usage | None, sign: int) -> None:
    if usage:
        run.spent.tokens += sign * usage.total_tokens
        run.spent.cost += sign * (usage.cost or 0)


def _keep_turn(run: Run) -> None:
    attempt, reply = run.attempts[-1], run.reply
    attempt.is_kept = True
    run.server.container = reply.container or run.server.container
    run.spent.turns += 1
    run.turn = CurrentTurn(first_attempt=len(run.attempts))
    run.edits.mends_that_helped = len(run.edits.mends)
    run.spent.has_uncounted_turn |= reply.usage is None
    run.spent.has_unpriced_turn |= reply.usage is None or reply.usage.cost is None
    basis, run.server.is_ahead_of_anchor = attempt.request.basis, False
    run.server.anchor = None
    if basis and attempt.replacement is None:
        run.server.anchor = anchor_after(basis, attempt.replies[0].reply, reply)


def _note_call(run: Run, call: Call, event: c.CallEvent) -> None:
    used_before = call.usage
    apply_event(call, event)
    if isinstance(event, c.WithResult | c.WithoutResult):
        run.task.notices += event.notices
    if call.usage is not used_before:
        _count(run, used_before, -1)
        _count(run, call.usage, 1)


def _tick(run: Run, at: float) -> None:
    if run.kind == "working" and not run.awaits_turn:
        run.spent.seconds += max(0, at - run.spent.counted_until)
    run.spent.counted_until = at


def _note_release(run: Run, at: float) -> None:
    """Give back the tries that an owner cuts off by leaving."""
    _tick(run, at)
    if run.state == "generating":
        run.attempt.is_released = True
        run.turn.retries -= 1
    for call in (call for call in run.in_flight.values() if call.state == "running"):
        call.internal = call.internal._replace(released_tries=call.internal.released_tries + 1)


def _move_run(run: Run, step: r.Transition) -> None:
    _tick(run, step.at)
    run.path.append(step)
    run.state, run.kind = step.dest, step.kind
    run.turn.retries += step.dest == "backing_off"
    run.turn.mending_steps += step.dest == "mending"
    if step.dest == "compacting":
        run.turn.compaction_steps += 1
        if step.source != "summarising":
            run.edits.has_overflowed = step.trigger != "send"


def _move_call(run: Run, call: Call, step: r.Transition) -> None:
    _tick(run, step.at)
    apply_transition(call, step)
    if step.kind == "final":
        run.unended.pop(call.id, None)
    if step.dest in IN_FLIGHT:
        run.in_flight[call.id] = call
    else:
        run.in_flight.pop(call.id, None)
    if step.dest == "repeated":
        first = call.internal.repeats or _first_receipt(run, call)
        call.internal = call.internal._replace(repeats=first)
        call.result, call.error = copied(first and first.result), None
    if call.spec.ends_run and step.dest in ("succeeded", "repeated"):
        run.ending_call = run.ending_call or call
    if call.spec.hands_to and step.dest == "succeeded":
        run.handoff = call


def _first_receipt(run: Run, call: Call) -> Receipt | None:
    """Find the receipt of a repeated call, which formats 1 and 2 left to the history."""
    key = call.name, call.spec.key
    for each in run.lineage():
        same = (x.receipt for x in each.calls.values() if (x.name, x.spec.key) == key)
        for receipt in filter(None, [*same, *each.inherited.done_once]):
            if (receipt.name, receipt.key) == key:
                return receipt
    return None


def _note_ruling(call: Call, ruled: t.Ruled) -> None:
    call.passed_rules, call.broken_rules = ruled.passed, ruled.broken
    note_needs(call)
    if call.state == "forbidden":
        call.error = " ".join(dict.fromkeys(broken.says for broken in ruled.forbidding))


def _open_call(run: Run, opened: r.CallOpened) -> None:
    asked, spec = opened.asked, opened.terms
    wire = spec.read_as or (run.reply.calls[asked] if isinstance(asked, int) else asked)
    run.calls[opened.id] = call = Call(
        opened.id,
        wire.name,
        copied(wire.arguments),
        spec.effect,
        error=spec.problem,
        idempotency_key=f"{run.start.nonce}-{len(run.calls) + 1}",
        wire=wire,
        spec=spec,
    )
    run.attempts[-1].calls.append(call)


def _flattened(run: Run) -> tuple[Any, ...]:
    """Reduce a run to a flat list, since a long conversation is too deep to pickle or copy."""
    journals = [with_earlier(each.journal, None) for each in run.lineage()][::-1]
    return _unfolded, (journals, None if run.ledger is UNREAD else run.ledger)


copyreg.pickle(Run, _flattened)
