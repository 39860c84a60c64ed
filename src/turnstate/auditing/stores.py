"""Past conversations in a store."""

from collections.abc import AsyncIterator
from contextlib import suppress

from turnstate.auditing.past import PastCall, PastRun
from turnstate.errors import UnknownRun
from turnstate.journal.receipts import as_given
from turnstate.protocols.values import Object
from turnstate.run.folding import fold
from turnstate.run.state import Run
from turnstate.store.base import Store
from turnstate.store.summaries import Query

_NEVER_JUDGED = ("invalid", "duplicate", "skipped", "handed_over")


async def runs_in_store(store: Store, agent: str | None, given: Object) -> AsyncIterator[PastRun]:
    for summary in reversed(await store.find_conversations(Query())):
        with suppress(UnknownRun):
            stored = await store.read_conversation(summary.id)
            listed = sorted([*stored.line, *stored.branches], key=lambda run: run.start.at)
            counted = {
                run.start.nonce for run in listed if agent in (None, run.duty and run.duty.agent)
            }
            read: dict[str, PastRun] = {}
            by_id: dict[str | None, PastRun] = {}
            for latest in listed:
                unread = []
                for run in latest.lineage():
                    if run.start.nonce in read:
                        break
                    unread.append(run)
                for run in reversed(unread):
                    # Format 1 names the run before, and does not bring it along.
                    earlier = (
                        read[run.earlier.start.nonce]
                        if run.earlier
                        else by_id.get(run.inherited.after)
                    )
                    is_same_task = (
                        run.inherited.is_same_task
                        or not run.start.parts
                        or (None if run.start.is_chat else False)
                    )
                    read[run.start.nonce] = by_id[run.id] = past = PastRun(
                        *(summary.id, run.id, earlier, given | run.start.given, is_same_task),
                        await _calls(store, run),
                        run.start.nonce in counted,
                    )
                    yield past


async def _calls(store: Store, run: Run) -> list[PastCall]:
    calls = []
    for call in (x for x in run.calls.values() if x.state not in _NEVER_JUDGED and x.effect):
        inner: list[PastCall] = []
        if call.tries and call.effect == "idempotent":
            with suppress(UnknownRun):
                inner = await _calls(store, fold(await store.read(call.inner_run_id)))
        at = next((step for step in call.path if step.dest == "running"), call.path[-1]).at
        if first := call.repeats and as_given(call.repeats, call.terms.defaults):
            told = (first.result,)
            past = PastCall(
                first.id, call.name, first.arguments, at, call.effect, told, (), first.key, True
            )
        else:
            result = (call.recorded_result,) if call.state == "succeeded" else None
            past = PastCall(
                call.id, call.name, call.values, at, call.effect, result, inner, call.terms.key
            )
        calls.append(past)
    return calls
