"""What rules may know of a run's conversation: the user's words, and what the model has read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from turnstate.journal.records import MessageReceived, Started
from turnstate.protocols.history.messages import Message, read_history
from turnstate.protocols.history.shapes import objects
from turnstate.protocols.reply import Reply
from turnstate.protocols.server_tools import actions_in
from turnstate.protocols.values import Object
from turnstate.run.ledger import names_of
from turnstate.run.plan import Plan, ToolPlan
from turnstate.run.state import Run
from turnstate.task.cel.values import Failed
from turnstate.task.facts import Dialogue

HIDDEN_BY_SUMMARY = "a summary does not say which tools were read"
_SUMMARY_OPENING = "[The beginning of this conversation is left out to save room."


def dialogue_of(plan: Plan, run: Run, text: str = "") -> Dialogue:
    return replace(dialogue_in(run, plan.parent_policy.dialogue, plan.tools), text=text)


def dialogue_in(run: Run, outer: Dialogue | None, tools: Mapping[str, ToolPlan]) -> Dialogue:
    user_texts = outer.user_texts if outer else partial(user_texts_in, run)
    return Dialogue(user_texts, partial(_shown, run, outer, tools), partial(_latest_calls, run))


def user_texts_in(run: Run) -> Iterator[str]:
    """Yield the prompts of a conversation.

    A model wrote those of an inner run, and in a `history=` a summary looks like a user's message.
    """
    for each in (each for each in run.lineage() if each.start.parent is None):
        for message in (x for x in each.journal if isinstance(x, Started | MessageReceived)):
            yield from (part for part in message.parts if isinstance(part, str))


def _shown(run: Run, outer: Dialogue | None, tools: Mapping[str, ToolPlan]) -> Iterator[str]:
    """Yield the tools that have run in the conversation, apart from the calls still to be told."""
    unread = {x for call in run.attempt.calls for x in (call.idempotency_key, call.inner_run_id)}
    for entry in run.ledger.entries():
        is_around = entry.inner_run in run.tasks
        if not is_around and entry.id not in unread and unread.isdisjoint(entry.tasks):
            yield from entry.names
    for each in run.lineage():
        yield from _shown_in_history(each.start.history, tools)
        # A read that failed on the server is in no ledger.
        yield from (name for action in each.server_actions() for name in names_of(action))
        # The error of a `confirm` function reaches the model, and is in no ledger.
        quoted = (x for x in each.calls.values() if x.idempotency_key not in unread)
        yield from (call.name for call in quoted if call.took("declined") and not call.tries)
    if outer:
        yield from outer.shown()


def _shown_in_history(items: Sequence[Object], tools: Mapping[str, ToolPlan]) -> Iterator[str]:
    """Yield the tools that have run in a `history=`. Raises `Failed` if it may hide some."""
    for message in read_history(items):
        if is_summary(message):
            raise Failed(HIDDEN_BY_SUMMARY)
        for call in message.calls:
            tool = tools.get(call.name)
            if tool and tool.delegates:
                raise Failed(f"the history does not say what the agent {call.name} has read")
            yield call.name
            yield from tool.aliases if tool else ()
    yield from server_tools_in(items)


def server_tools_in(items: Sequence[Object]) -> Iterator[str]:
    """Yield the names of the tools that a server has run in a history."""
    blocks = [block for item in items for block in objects(item.get("content"))]
    for action in actions_in([Reply(items=[*items, *blocks])]):
        yield from names_of(action)


def is_summary(message: Message) -> bool:
    return message.role == "user" and _SUMMARY_OPENING in message.text


def _latest_calls(run: Run) -> list[Object]:
    return [{"tool": call.name, "args": call.arguments} for call in run.reply.calls]
