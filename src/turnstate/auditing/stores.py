"""Past conversations in a store."""

import heapq
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import takewhile

from turnstate.auditing.past import PastChange, PastConversation, PastRun, PastText
from turnstate.errors import UnknownRun
from turnstate.journal.call_events import CallDecision
from turnstate.journal.ledger import Entry, Ledger
from turnstate.journal.records import MessageReceived
from turnstate.protocols.values import Object
from turnstate.run.dialogue import dialogue_in
from turnstate.run.ledger import as_started
from turnstate.run.state import Run
from turnstate.store.base import Store, StoredConversation
from turnstate.store.summaries import Query
from turnstate.support.progress import report_progress, with_progress
from turnstate.task.facts import Dialogue
from turnstate.task.policy import entry_for_text

_NEVER_JUDGED = ("invalid", "duplicate", "skipped", "handed_over", "repeated")


async def conversations_in_store(
    store: Store, agent: str | None, given: Object
) -> AsyncIterator[PastConversation]:
    report_progress("Listing conversations")
    newest_first = await store.find_conversations(Query())
    for summary in with_progress("Auditing", newest_first[::-1]):
        with suppress(UnknownRun):
            stored = await store.read_conversation(summary.id)
            listed = sorted([*stored.line, *stored.branches], key=lambda run: run.start.at)
            # Copies, since the store's cache shares its runs with others.
            listed = [replace(run, ledger=stored.ledger, inner={}) for run in listed]
            if any(agent in (None, run.requirements and run.requirements.agent) for run in listed):
                runs = [await store.surround(run) for run in listed]
                yield PastConversation(summary.id, _in_order(stored, runs, agent, given))


def _in_order(
    stored: StoredConversation, listed: list[Run], agent: str | None, given: Object
) -> list[PastChange | PastText]:
    by_nonce = _past_runs(listed, agent)
    texts = [x for run in listed for x in _texts(run, by_nonce[run.start.nonce], given)]
    steps: list[Iterable[PastChange | PastText]] = [
        _changes(stored, listed, by_nonce, given),
        sorted(texts, key=lambda text: text.entry.at),
    ]
    return list(heapq.merge(*steps, key=lambda step: _moment(step.entry)))


def _texts(run: Run, past: PastRun, given: Object) -> Iterator[PastText]:
    for number, attempt in enumerate(run.attempts, 1):
        if not attempt.is_kept:
            continue
        replied, checked = attempt.replies[-1], attempt.checked
        if text := replied.reply.saying(attempt.replacement).text:
            no_call = entry_for_text(replied.at, run.tasks, given | run.start.given, None)
            dialogue = replace(_dialogue_in_store(run, number, replied.at, None), text=text)
            if checked:
                was_seen = not checked.problems or checked.lacks_only_evidence
            else:
                was_seen = bool(attempt.text_beside_calls)
            yield PastText(past, no_call, number, dialogue, was_seen)


def _around_calls(
    run: Run, outer: Dialogue | None = None
) -> Iterator[tuple[str, tuple[Dialogue, list[CallDecision]]]]:
    """Yield the dialogue and the decisions of each call, inner ones too, by its entry's id."""
    for number, attempt in enumerate(run.attempts, 1):
        for call in attempt.calls:
            at = call.path[0].at if call.path else run.start.at
            dialogue = _dialogue_in_store(run, number, at, outer)
            yield call.idempotency_key, (dialogue, call.decisions)
            if inner := run.inner.get(call.id):
                inner = replace(inner, ledger=run.ledger, outer_tasks=run.tasks)
                yield from _around_calls(inner, dialogue)


def _changes(
    stored: StoredConversation, listed: list[Run], by_nonce: dict[str, PastRun], given: Object
) -> Iterator[PastChange]:
    """Yield the ledger's changes and, each at its time, the calls that never started."""
    of_no_run = dict[str, PastRun]()
    around = dict(each for run in listed for each in _around_calls(run))
    unstarted = [x for run in listed for x in _unstarted(run, stored)]
    first = sorted(unstarted, key=_moment)
    for entry in heapq.merge(first, stored.ledger.changes_since(0), key=_moment):
        run = by_nonce.get(entry.id.partition("-")[0]) or of_no_run.setdefault(
            entry.tasks[0], PastRun(None, None, False, is_counted=False)
        )
        entry = replace(entry, content=replace(entry.content, given=given | entry.content.given))
        dialogue, decisions = around.get(entry.id, (Dialogue(), []))
        yield PastChange(run, entry, entry.call_id, dialogue, decisions=decisions)
        if entry.status == "started" and stored.ledger.get(entry.id) is None:
            yield PastChange(run, replace(entry, status="void"), entry.call_id, dialogue)


def _moment(entry: Entry) -> tuple[float, bool]:
    """Order by time. Within one step, a call ends before the next is judged."""
    return entry.at, entry.status == "started"


def _past_runs(listed: list[Run], agent: str | None) -> dict[str, PastRun]:
    """Return, by the nonce of each run and of its inner runs, the message that it belongs to."""
    counted = {
        x.start.nonce for x in listed if agent in (None, x.requirements and x.requirements.agent)
    }
    read: dict[str, PastRun] = {}
    by_id: dict[str | None, PastRun] = {}

    def is_unread(run: Run) -> bool:
        return run.start.nonce not in read

    for latest in listed:
        for run in reversed(list(takewhile(is_unread, latest.lineage()))):
            # Format 1 names the run before, and does not bring it along.
            earlier = (
                read[run.earlier.start.nonce] if run.earlier else by_id.get(run.inherited.after)
            )
            is_same_task = run.inherited.is_same_task or not run.start.parts
            by_id[run.id] = past = PastRun(
                run.id,
                earlier,
                is_same_task or (None if run.start.is_chat else False),
                run.start.nonce in counted,
            )
            read |= dict.fromkeys((each.start.nonce for each in _family(run)), past)
    return read


def _family(run: Run) -> Iterator[Run]:
    yield run
    for inner in run.inner.values():
        yield from _family(inner)


def _unstarted(run: Run, stored: StoredConversation) -> Iterator[Entry]:
    for each in _family(run):
        for call in each.calls.values():
            is_judged = call.effect and call.state not in _NEVER_JUDGED
            if is_judged and stored.ledger.get(call.idempotency_key) is None:
                yield as_started(each, call, call.path[-1].at)


def _dialogue_in_store(run: Run, attempts: int, at: float, outer: Dialogue | None) -> Dialogue:
    """Return the dialogue as it was at a time, when the run had made so many requests."""

    @cache
    def then() -> Dialogue:
        changes = (entry for entry in run.ledger.changes_since(0) if entry.at <= at)
        earlier = replace(
            run,
            attempts=run.attempts[:attempts],
            calls={call.id: call for each in run.attempts[:attempts] for call in each.calls},
            journal=[x for x in run.journal if not isinstance(x, MessageReceived) or x.at <= at],
            ledger=Ledger().with_changes(changes),
        )
        return dialogue_in(earlier, outer, {})

    return Dialogue(lambda: then().user_texts(), lambda: then().shown(), lambda: then().calls())
