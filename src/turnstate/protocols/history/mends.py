"""The mends: ways to leave out or replace a part of the history that a server has rejected.

The journal stores a mend by its name. To change what one does is to change the history of stored
runs, and so takes a new name.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from turnstate.protocols.base import Protocol
from turnstate.protocols.faults import MendName
from turnstate.protocols.history import shapes
from turnstate.protocols.history.messages import messages_in
from turnstate.protocols.history.normalising import CARRY_ON, HAVE_RESULTS, NOTHING
from turnstate.protocols.values import JSON, Object, at_path, from_path, json_text, overlay, without

Items = list[Object]

_REASONING_FIELDS = (*shapes.REASONING_FIELDS, "extra_content", "thought_signature")
_SIGNATURE = "extra_content.google.thought_signature"
_LONGEST_TEXT = 2000


@dataclass(frozen=True)
class Mend:
    says: str
    """What was done, for people."""
    change: Callable[[Items, Protocol], Items] = lambda items, _: items
    """From the items of one entry of a transcript to those that are sent in their place."""


def _of_each(change: Callable[[Object], Object]) -> Callable[[Items, Protocol], Items]:
    return lambda items, _: list(map(change, items))


def _with_reasoning(text: str, item: Object) -> Object:
    if item.get("role") != "assistant" or item.get("reasoning_content"):
        return item
    return item | {"reasoning_content": text}


def _with_signature(item: Object) -> Object:
    """Sign a turn's first call with the value Google documents for calls Gemini did not make."""
    if not (calls := item.get("tool_calls")) or from_path(calls[0], _SIGNATURE):
        return item
    signed = overlay(calls[0], at_path(_SIGNATURE, "skip_thought_signature_validator"))
    return item | {"tool_calls": [signed, *calls[1:]]}


def _close_tool_loop(items: Items, protocol: Protocol) -> Items:
    """Add a user's turn after results. Servers want their reasoning only since the latest one."""
    if not (items and any(x.role == "tool" for x in messages_in(items[-1]))):
        return items
    return [*items, *protocol.model_turn(HAVE_RESULTS), protocol.user_message(CARRY_ON)]


def _drop_reasoning(items: Items, _: Protocol) -> Items:
    others = (x for x in items if x.get("type") != "reasoning" and "encrypted_content" not in x)
    return list(map(_without_reasoning, others))


def _without_reasoning(item: Object) -> Object:
    if item.get("role") != "assistant" and item.get("type") != "function_call":
        return item
    # On Responses, an item's id binds it to the reasoning before it.
    plain = without(item, "id", *_REASONING_FIELDS)
    if calls := plain.get("tool_calls"):
        plain["tool_calls"] = [without(call, *_REASONING_FIELDS) for call in calls]
    plain = shapes.with_parts(
        plain, lambda x: None if x.get("type") in shapes.REASONING_PARTS else x
    )
    return plain | {"content": NOTHING} if plain.get("content") == [] else plain


def _retell_server_work(items: Items, protocol: Protocol) -> Items:
    """Put the work of a server's tools as text, so that the model does not do it again."""

    def as_text(work: Object) -> str:
        return f"[A tool of the server's: {_cut(json_text(work))}]"

    def retold(part: Object) -> Object:
        if str(part.get("type")).endswith(("_tool_use", "_tool_result")):
            return shapes.note_for(part, as_text(part))
        return without(part, "citations")

    mended: Items = []
    for item in items:
        if str(item.get("type")).endswith("_call") and "call_id" not in item:
            mended += protocol.model_turn(as_text(item))
        else:
            mended.append(shapes.with_parts(item, retold))
    return mended


def _without_media(kinds: Collection[str], item: Object) -> Object:
    def left_out(part: Object) -> Object:
        if part.get("type") not in kinds:
            return part
        return shapes.note_for(part, _not_taken(is_image=part["type"] in shapes.IMAGES))

    if item.get("images") and "image" in kinds:  # Ollama has them beside the text.
        text = f"{item.get('content') or ''}\n\n{_not_taken(is_image=True)}".lstrip()
        return without(item, "images") | {"content": text}
    return shapes.with_parts(item, left_out)


def _not_taken(*, is_image: bool) -> str:
    return f"[Left out: {'an image' if is_image else 'a PDF'} that the server did not take.]"


def _cut(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    rest = len(text) - _LONGEST_TEXT
    return f"{text[:_LONGEST_TEXT]}\n[Cut: {rest:,} more characters did not fit.]"


def cut_values(data: JSON) -> JSON:
    """Cut each long text in a call's arguments."""
    if isinstance(data, dict):
        return {key: cut_values(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(cut_values, data))
    return _cut(data) if isinstance(data, str) else data


def without_refused(items: Items) -> Items:
    """Leave out the user's words and media that no turn of the model's has followed."""
    turns = (place + 1 for place, item in enumerate(items) if item.get("role") == "assistant")
    answered = max(turns, default=0)
    mended = items[:answered]
    for item in items[answered:]:
        item = _without_media((*shapes.IMAGES, *shapes.PDFS), item)
        if shapes.user_words(item):
            item = shapes.with_user_words(item, "[Left out: a message that was refused.]")
        mended.append(item)
    return mended


MENDS: dict[MendName, Mend] = {
    "empty_reasoning": Mend(
        "turns without reasoning got an empty one", _of_each(partial(_with_reasoning, ""))
    ),
    "blank_reasoning": Mend(
        "turns without reasoning got a space", _of_each(partial(_with_reasoning, " "))
    ),
    "skip_signatures": Mend("calls without a signature got a stand-in", _of_each(_with_signature)),
    "close_tool_loop": Mend("the model was asked to go on in a new turn", _close_tool_loop),
    "drop_reasoning": Mend("earlier reasoning was left out", _drop_reasoning),
    "retell_server_work": Mend("the work of server tools was put as text", _retell_server_work),
    # It is about neighbours, so the `Normaliser` does it.
    "alternate_roles": Mend("short turns were added so that roles alternate"),
    "drop_images": Mend("images were left out", _of_each(partial(_without_media, shapes.IMAGES))),
    "drop_pdfs": Mend("PDFs were left out", _of_each(partial(_without_media, shapes.PDFS))),
    "drop_media": Mend(
        "older images or PDFs were left out",
        _of_each(partial(_without_media, (*shapes.IMAGES, *shapes.PDFS))),
    ),
    "cut_texts": Mend(
        "an earlier text that did not fit was cut",
        _of_each(partial(shapes.with_texts, change=_cut)),
    ),
    # It must know what became of each call, so the view does it.
    "drop_refused": Mend("a message that was refused was left out"),
}
