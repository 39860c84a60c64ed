"""Make ledger entries of a run's calls, and of what the server's own tools did in it."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from turnstate.journal.call_events import CONFIRMED
from turnstate.journal.ledger import Content, Entry, Ledger, Status
from turnstate.protocols.server_tools import ServerAction, may_have_effects
from turnstate.run.call import STARTED, Call
from turnstate.run.state import Run

ANY_SERVER_TOOL = "the server's tools"
"""The name of the entry for a lost response, in which any of them may have written."""

_UNDER_WAY = (*STARTED, "unknown", "awaiting_result", "held")


def content_of(run: Run, call: Call) -> Content:
    # A person or a hook can vouch for a call, or withhold its result, and leave none.
    is_missing = call.recorded_result in (None, CONFIRMED) and (
        call.took("applied") or call.note_for_model is not None
    )
    result = (call.recorded_result,) if call.state == "succeeded" and not is_missing else None
    terms = call.terms
    return Content(call.wire.text, call.values, terms.exact, run.start.given, terms.key, result)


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
        call.inner_run_id if call.terms.delegates else None,
        round=call.ref.round,
        content=content_of(run, call),
    )


def status_of(entry: Entry, state: str, ledger: Ledger) -> Status:
    """Say what it means for a started call's entry that the call is in that state now."""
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
                (action.name, f"{action.server}_{action.name}")
                if action.server
                else (action.name,),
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
    seen = (name for replied in attempt.replies for name in replied.reply.server_items)
    is_whole = any(x.reply.transport in ("complete", "retrieved") for x in attempt.replies)
    could_write = attempt.request.may_write or any(map(may_have_effects, seen))
    return could_write and attempt.has_begun and not is_whole


def contents_in(run: Run) -> dict[str, Content]:
    """Return, by the id of each entry that points into this run's journal, what it points to."""
    calls = {x.idempotency_key: content_of(run, x) for x in run.calls.values() if x.took("start")}
    actions = run.numbered_server_actions().items()
    return calls | {entry_id: _content_of_action(run, action) for entry_id, action in actions}
