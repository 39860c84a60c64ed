"""A run's part in the ledger: entries for its calls and the server's, and settling them."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile

from turnstate.errors import UsageError
from turnstate.journal import call_events as c
from turnstate.journal.ledger import Content, Entry, Ledger, Status
from turnstate.journal.records import ServerWriteSettled, ServerWritesReported
from turnstate.protocols.server_tools import ServerAction
from turnstate.run.call import STARTED, Call, wait_for_server
from turnstate.run.state import Run

ANY_SERVER_TOOL = "the server's tools"
"""The name of the entry for a lost response, in which any of them may have written."""

_UNDER_WAY = (*STARTED, "unknown", "awaiting_result", "held")

_LONGEST = 2000
_HEADING = (
    "[From turnstate, not the user: a response of yours was lost after the server ran tools.]"
)
_FATES = {
    "succeeded": "succeeded. Do not repeat it",
    "errored": "reported an error, possibly after some effect",
    "started": "was started, and whether it had its effect is not known. Do not repeat it",
    "void": "had no effect, as a person has found",
}


def content_of(run: Run, call: Call) -> Content:
    # A person or a hook can vouch for a call, or withhold its result, and leave none.
    is_missing = call.internal.recorded_result in (None, c.CONFIRMED) and (
        call.took("applied") or call.internal.note_for_model is not None
    )
    result = (
        (call.internal.recorded_result,) if call.state == "succeeded" and not is_missing else None
    )
    spec = call.spec
    return Content(call.wire.text, call.values, spec.exact, run.start.given, spec.key, result)


def as_started(run: Run, call: Call, at: float, aliases: tuple[str, ...] = ()) -> Entry:
    """Return the entry that the call would have if it started now."""
    return Entry(
        call.idempotency_key,
        (call.name, *aliases),
        call.effect or "write",
        "started",
        at,
        run.tasks,
        run.id,
        call.inner_run_id if call.spec.delegates else None,
        round=call.ref.round,
        content=content_of(run, call),
    )


def status_of(entry: Entry, state: str, ledger: Ledger) -> Status:
    """Return the status that a started call's entry has once the call is in `state`."""
    if state == "succeeded":
        return "succeeded"
    if state in _UNDER_WAY or (state == "queued" and not entry.is_write):
        return "started"
    if not entry.is_write:
        return "failed"
    if state != "errored":
        return "void"
    if entry.inner_run is None:
        return "errored"
    since = takewhile(lambda other: other.id != entry.id, ledger.latest_changes())
    inside = (ledger.get(other.id) or other for other in since if entry.inner_run in other.tasks)
    return "errored" if any(x.is_write and x.status != "void" for x in inside) else "void"


def as_repeat(first: Entry, entry_id: str, tasks: tuple[str, ...], at: float) -> Entry:
    """Return the entry by which a task takes an earlier call's receipt for its own."""
    return replace(
        first, id=entry_id, status="repeated", at=at, tasks=tasks, run_id=None, repeats=first.id
    )


def server_entries(run: Run, at: float) -> Iterator[Entry]:
    """Yield an entry for each action of the server that has been started, as far as is known."""
    heard = {x.id for x in run.server_actions(kept_only=True) if x.state != "unknown"}
    unknown = run.unknown_server_writes()
    for entry_id, action in run.numbered_server_actions().items():
        if action.state == "succeeded" or entry_id in unknown or _may_have_half_failed(action):
            yield Entry(
                entry_id,
                names_of(action),
                "write" if action.may_write else "read",
                _SERVER_STATUS[action.state],
                at,
                run.tasks,
                run.id,
                server_id=action.id,
                is_unheard=action.id not in heard,
                content=_content_of_action(run, action),
            )
    if run.kind == "final" and _may_hide_writes(run):
        entry_id = f"{run.start.nonce}-r{len(run.attempts)}"
        yield Entry(entry_id, (ANY_SERVER_TOOL,), "write", "started", at, run.tasks, server_id="")


_SERVER_STATUS: dict[str, Status] = {
    "succeeded": "succeeded",
    "failed": "errored",
    "unknown": "started",
}


def names_of(action: ServerAction) -> tuple[str, ...]:
    return (action.name, f"{action.server}_{action.name}") if action.server else (action.name,)


def _may_have_half_failed(action: ServerAction) -> bool:
    return action.state == "failed" and action.server is not None


def _content_of_action(run: Run, action: ServerAction) -> Content:
    arguments = action.arguments if isinstance(action.arguments, dict) else {}
    result = (action.result,) if action.state == "succeeded" else None
    written = json.dumps(action.arguments, ensure_ascii=False)
    return Content(written, arguments, given=run.start.given, result=result)


def _may_hide_writes(run: Run) -> bool:
    """Whether the run's last response was not read to its end, and the server could write in it."""
    attempt = run.attempt
    is_whole = any(x.reply.transport in ("complete", "retrieved") for x in attempt.replies)
    could_write = attempt.request.may_write or attempt.shows_server_write
    return could_write and attempt.has_begun and not is_whole


def contents_in(run: Run) -> dict[str, Content]:
    """Return the content of each entry that points into the run's journal, by the entry's id."""
    calls = {x.idempotency_key: content_of(run, x) for x in run.calls.values() if x.took("start")}
    actions = run.numbered_server_actions().items()
    return calls | {entry_id: _content_of_action(run, action) for entry_id, action in actions}


class _UnheardWrites:
    first: tuple[Entry, ...] = ()

    def concerns(self, entry: Entry) -> bool:
        return entry.is_write and entry.server_id is not None

    def step(self, value: tuple[Entry, ...], entry: Entry) -> tuple[Entry, ...]:
        return (*value, entry) if entry.is_unheard else value


_UNHEARD_WRITES = _UnheardWrites()


def news_for_model(run: Run) -> ServerWritesReported | None:
    """Return what the history lacks of the server's writes, unless the model has been told."""
    ledger = run.ledger
    if not ledger.length or (run.attempts and not run.server.settlements):
        return None
    settled = filter(None, map(ledger.get, run.server.settlements))
    started = (entry for entry in ledger.started.values() if entry.is_unheard)
    untold = {
        f"{entry.id} {entry.status}": entry
        for entry in [*ledger.fold(_UNHEARD_WRITES), *started, *settled]
        if entry.tasks[1:] == run.tasks[1:]
    }
    for each in run.lineage():
        untold = {mark: x for mark, x in untold.items() if mark not in each.server.reported_writes}
        if not untold:
            return None
    return ServerWritesReported("\n".join([_HEADING, *accounts_of(untold.values())]), [*untold])


def accounts_of(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield a sentence for each entry. What a tool wrote stays inside its JSON."""
    for entry in entries:
        content, name = entry.content, json.dumps(entry.name)
        account = f"The server's {name}({content.written[:_LONGEST]}) {_FATES[entry.status]}."
        if content.result:
            account += f" Its result: {json.dumps(*content.result, ensure_ascii=False)[:_LONGEST]}"
        yield account


def settlements_due(run: Run) -> Iterator[ServerWriteSettled]:
    """Yield what a person has said in the ledger of the server's writes that the run waits for."""
    for entry_id in run.unknown_server_writes() if run.waits_for_server else ():
        if (entry := run.ledger.get(entry_id)) and entry.is_settled:
            yield ServerWriteSettled(entry_id, entry.status == "succeeded", entry.receipt.result)


def waits_inside(inner_run: str, ledger: Ledger) -> list[c.Wait]:
    """Return the server's writes of an ended inner run of which nothing is known."""
    return [
        wait_for_server(entry.id, entry.name, entry.content.arguments)
        for entry in ledger.started.values()
        if entry.server_id is not None and inner_run in entry.tasks
    ]


def entry_meant_by(decision: c.Decision, run: Run) -> Entry | None:
    """Find the entry that a settlement names. None for a call that its run still follows."""
    if not isinstance(decision.verdict, c.FoundApplied | c.FoundNotApplied):
        return None
    if (entry := _named(run.ledger, decision.ref.path[-1])) is None:
        return None
    if entry.status == "started" and entry.run_id and entry.server_id is None:
        if decision.ref.path[0] not in run.calls:
            raise UsageError(
                f"Call {decision.ref} is open in run {entry.run_id!r}. Settle it there."
            )
        return None
    # "It did not happen" speaks of one try, and must not vouch for the next.
    is_for_another_try = isinstance(decision.verdict, c.FoundNotApplied) and (
        decision.ref.round != entry.round
    )
    return None if is_for_another_try or entry.status == "repeated" else entry


def _named(ledger: Ledger, name: str) -> Entry | None:
    found = [entry for entry in ledger.entries() if name in (entry.call_id, entry.server_id)]
    in_doubt = [entry for entry in found if entry.is_in_doubt]
    return (in_doubt or found)[-1] if found else None


Doubted = Mapping[str, Collection[str]]
"""By the id of each entry that is the cause of a doubt, the subjects that lack only a waiver."""


def settled(entry: Entry, verdict: c.Verdict, doubted: Callable[[], Doubted]) -> Entry | None:
    """Return the entry as the verdict leaves it, or None if there is nothing to settle."""
    if isinstance(verdict, c.FoundApplied):
        return _applied(entry, verdict, doubted)
    if entry.status == "succeeded" and entry.is_write:
        if entry.is_settled or entry.id in doubted():
            raise UsageError(f"Call {entry.call_id} has succeeded, so it cannot be not applied.")
        return None
    if not (entry.is_in_doubt or entry.id in doubted()):
        return entry if entry.is_settled else None
    content = replace(entry.content, result=None)
    return replace(entry, status="void", run_id=None, is_settled=True, content=content, claims=None)


def _applied(entry: Entry, verdict: c.FoundApplied, doubted: Callable[[], Doubted]) -> Entry | None:
    if entry.status == "void" and entry.is_settled:
        raise UsageError(f"Call {entry.call_id} has been settled as not applied.")
    content, has_happened = entry.content, entry.status == "succeeded"
    result = None if verdict.result is None else (verdict.result,)
    brings_result = has_happened and result and not content.result
    if not (entry.is_in_doubt or brings_result or entry.id in doubted()):
        return entry if entry.is_settled else None
    may_waive = has_happened and entry.is_write and result is None
    return replace(
        entry,
        status="succeeded",
        run_id=None,
        is_settled=True,
        waived=tuple(sorted({*entry.waived, *(doubted()[entry.id] if may_waive else ())})),
        content=replace(content, result=result or content.result),
        claims=None,
    )


def require_same_result(entry: Entry, verdict: c.Verdict, run: Run) -> None:
    """Refuse a settlement that would correct an earlier one's result, and not pass over it."""
    call = run.calls.get(entry.call_id)
    is_on_a_word = entry.is_settled or (call is not None and call.took("applied"))
    result = verdict.result if isinstance(verdict, c.FoundApplied) else None
    if is_on_a_word and result is not None and entry.content.result not in (None, (result,)):
        raise UsageError(
            f"Call {entry.call_id} has been settled with another result, which stands."
        )
