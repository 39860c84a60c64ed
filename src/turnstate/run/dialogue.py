"""What rules may know of a run's conversation: the user's words, and what the model has read."""

from collections.abc import Iterator
from functools import partial

from turnstate.journal.records import MessageReceived, Started
from turnstate.protocols.history.messages import read_history
from turnstate.protocols.values import Object
from turnstate.run.plan import Plan
from turnstate.run.state import Run
from turnstate.task.facts import Dialogue


def dialogue_of(plan: Plan, run: Run, text: str = "") -> Dialogue:
    outer = plan.parent_policy.dialogue
    user_texts = outer.user_texts if outer else partial(user_texts_in, run)
    return Dialogue(user_texts, partial(_shown, run, outer), partial(_latest_calls, run), text)


def user_texts_in(run: Run) -> Iterator[str]:
    """Yield the prompts of a conversation.

    A model wrote those of an inner run, and in a `history=` a summary looks like a user's message.
    """
    for each in (each for each in run.lineage() if each.start.parent is None):
        for message in (x for x in each.journal if isinstance(x, Started | MessageReceived)):
            yield from (part for part in message.parts if isinstance(part, str))


def _shown(run: Run, outer: Dialogue | None) -> Iterator[str]:
    """Yield the tools that have run in the conversation, apart from the calls still to be told."""
    unread = {x for call in run.attempt.calls for x in (call.idempotency_key, call.inner_run_id)}
    for entry in run.ledger.entries():
        is_around = entry.inner_run in run.tasks
        if not is_around and entry.id not in unread and unread.isdisjoint(entry.tasks):
            yield from entry.names
    for each in run.lineage():
        yield from (x.name for message in read_history(each.start.history) for x in message.calls)
        # The error of a `confirm` function reaches the model, and is in no ledger.
        quoted = (x for x in each.calls.values() if x.idempotency_key not in unread)
        yield from (call.name for call in quoted if call.took("declined") and not call.tries)
    if outer:
        yield from outer.shown()


def _latest_calls(run: Run) -> list[Object]:
    return [{"tool": call.name, "args": call.arguments} for call in run.reply.calls]
