"""What the user had written and the model had read, at each response of a past conversation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice

from turnstate.conversation.phrases import NOT_ACCEPTED
from turnstate.journal.ledger import Ledger
from turnstate.journal.records import MessageReceived
from turnstate.protocols.history.messages import Message
from turnstate.protocols.values import Object
from turnstate.run.dialogue import HIDDEN_BY_SUMMARY, dialogue_in, is_summary, server_tools_in
from turnstate.run.state import Run
from turnstate.task.cel.values import Failed
from turnstate.task.facts import Dialogue


def dialogues_in_log(
    items: list[Object],
    said: Sequence[tuple[int, Message]],
    names_of: Callable[[str], tuple[str, ...]],
) -> Iterator[Dialogue]:
    """Yield one for each message. Only the first message of a response has the response's text."""
    user_texts, shown, items_read = list[str](), frozenset[str](), 0
    has_summary = False
    for is_models, group in groupby(said, lambda each: each[1].role == "assistant"):
        places, messages = zip(*group, strict=True)
        if not is_models:
            user_texts += (x.text for x in messages if _is_by_user(x))
            has_summary = has_summary or any(map(is_summary, messages))
            yield from (Dialogue() for _ in messages)
            continue
        shown = shown.union(server_tools_in(items[items_read : places[-1] + 1]))
        items_read = places[-1] + 1
        calls = [call for message in messages for call in message.calls]
        dialogue = Dialogue(
            partial(islice, user_texts, len(user_texts)),
            _hidden if has_summary else shown.copy,
            [{"tool": call.name, "args": call.arguments} for call in calls].copy,
        )
        yield replace(dialogue, text="\n\n".join(x.text for x in messages if x.text))
        yield from (dialogue for _ in messages[1:])
        shown = shown.union(*(names_of(call.name) for call in calls))


def _hidden() -> list[str]:
    raise Failed(HIDDEN_BY_SUMMARY)


def _is_by_user(message: Message) -> bool:
    is_ours = is_summary(message) or message.text.startswith(NOT_ACCEPTED)
    return message.role == "user" and not is_ours


def dialogue_in_store(run: Run, attempts: int, at: float, outer: Dialogue | None) -> Dialogue:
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
